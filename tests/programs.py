"""A config's compiled programs at a published model's shapes, with no weights."""

import jax
import numpy as np
from agentrl_models import Architecture, Decoder
from agentrl_models.published import CONFIGS
from agentrl_models.sharding import abstract_weights, row_shards, sharding

from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.learner import optimizer
from agentrl_jax.learner.packing import TERMS_PER_NODE, Rows
from agentrl_jax.learner.passes import Passes
from agentrl_jax.run import memory
from agentrl_jax.sampler import attending, compute


def architecture(config):
    return config.lora.adapt(Architecture.from_huggingface(CONFIGS[config.model.name.removesuffix("-Instruct")]))


def learner(config, mesh):
    """The gradient's and the optimizer's programs, each with its arguments."""
    shape, losses = architecture(config), build_method(config.algorithm, max_length=512).losses
    model = Decoder(shape, {}, dtype=config.model.dtype, remat=config.model.remat)
    passes = Passes(model, losses, mesh, temperature=1.0, row_tokens=config.learner.row_tokens)
    trained = {name: x for name, x in abstract_weights(shape, mesh).items() if name in shape.trained()}

    def column(dtype, per_node=TERMS_PER_NODE):
        size = row_shards(mesh), per_node * config.learner.row_tokens
        return jax.ShapeDtypeStruct(size, dtype, sharding=sharding(mesh, "rows"))

    def scalar(dtype):
        return jax.ShapeDtypeStruct((), dtype, sharding=sharding(mesh))

    number, flag, index = column(np.float32), column(bool), column(np.int32)
    rows = Rows(*[column(np.int32, 1)] * 3, index, index, flag, index, index, None, None)
    columns = {"old_logp": number, "coefficient": number, "is_action": flag, "episode": index}
    columns |= {"signals": {"ref_logp": number}, "weights": [number] * len(losses)}
    weights = abstract_weights(shape, mesh, config.model.dtype) | trained
    state = optimizer.TrainState(trained, trained, trained, scalar(np.int32))
    return [
        (passes.accumulate, (trained, weights, rows, columns, None, scalar(bool))),
        (optimizer.apply, (config.optimizer, state, trained, scalar(np.float32), scalar(np.float32))),
    ]


def sampler(config, mesh):
    """The forward pass and the draw, each with its arguments."""
    shape, dtype, slots = architecture(config), config.model.dtype, config.sampler.cache_tokens
    weights, memory = abstract_weights(shape, mesh, dtype), compute.abstract_memory(shape, slots, dtype, mesh)

    def array(size, dtype=np.int32):
        return jax.ShapeDtypeStruct((size,), dtype, sharding=sharding(mesh))

    work = compute.Work(*[array(count := config.sampler.batch_tokens)] * 3, *[array(slots)] * 3)
    tiling = attending.choose(np.zeros(2048, int), np.full(2048, count), count, cpu=False)
    draws = array(compute.MOST_DRAWS), array(compute.MOST_DRAWS, np.float32)
    draw = jax.jit(lambda *args: compute.draw(*args, None, None, None, 1.0, dtype=dtype, greedy=False))
    return [
        (compute.forward_program(shape, dtype, mesh), (weights, memory, work, tiling)),
        (draw, (weights[shape.head], memory.hidden, *draws)),
    ]


def estimated_and_compiled(part, config, mesh):
    """GiB on each device for the part's main program: `plan`'s estimate, and XLA's."""
    sizes = memory.ESTIMATES[part](config, architecture(config), mesh)
    elsewhere = sizes.get("reference", 0) + sizes.get("gradient and Adam", 0) * 2 / 3
    program, arguments = {"learner": learner, "sampler": sampler}[part](config, mesh)[0]
    found = program.lower(*arguments).compile().memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return (sum(sizes.values()) - elsewhere) / 2**30, (held + found.temp_size_in_bytes) / 2**30
