"""The compiled parts of an iteration, each on its own: `python -m benchmarks.parts [MODEL [PART...]]`."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture, Decoder, Weights
from agentrl_models.published import CONFIGS
from agentrl_models.sharding import abstract_weights, is_cpu, make_mesh

from agentrl_jax import runtime
from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.settings import AlgorithmSettings
from agentrl_jax.learner.passes import Passes
from agentrl_jax.sampler import compute, inputs
from agentrl_jax.sampler.cache import PrefixCache
from agentrl_jax.terms import Terms
from benchmarks.measuring import row
from tests import tiny

DTYPE = "bfloat16"
Run = Callable[[], Any]
_ids = partial(np.random.default_rng(0).integers, 2, 2000)


@cache
def _weights(a: Architecture, dtype: str) -> Weights:
    def noise(x: Any) -> jax.Array:
        return jnp.sin(jnp.arange(x.size, dtype="float32") * 1.7 % 1000 * 31).reshape(x.shape)

    wanted = abstract_weights(a, make_mesh(jax.devices()[:1]), dtype)
    return jax.jit(
        lambda: {name: (("norm" in name) + 0.03 * noise(x)).astype(x.dtype) for name, x in wanted.items()},
        out_shardings={name: x.sharding for name, x in wanted.items()},
    )()


def forward(a: Architecture, prompts: int, group: int, length: int, written: int) -> Run:
    """A pass over the replies' last tokens, or with none written, over the prompts."""
    mesh, cache = make_mesh(jax.devices()[:1]), PrefixCache(inputs.power_of_two(prompts * (length + group * written)))
    sequences = [[*prompt, *_ids(written)] for prompt in _ids((prompts, length)) for _ in range(group)]
    paths = [cache.extend(np.zeros(0, np.int32), sequence) for sequence in sequences]
    for path in paths:
        cache.computed[path[:-1]] = written > 0
    work, tiling = inputs.next_pass(cache, paths, prompts * length, is_cpu(mesh))
    program = compute.forward_program(a, DTYPE, mesh)
    empty = compute.abstract_memory(a, cache.slots, DTYPE, mesh)
    memory = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), empty)
    weights, placed = _weights(a, DTYPE), jax.device_put(work)

    def run() -> Any:
        nonlocal memory
        return (memory := program(weights, memory, placed, tiling))

    return run


def gradient(a: Architecture, prompts: int, group: int, length: int, written: int) -> Run:
    """Of one row."""
    turns = [tiny.turn(prompt, _ids(written)) for prompt in _ids((prompts, length)) for _ in range(group)]
    terms = Terms.from_episodes([tiny.episode([turn], index // group) for index, turn in enumerate(turns)])
    terms, weights, spent = replace(terms, coefficient=np.float32(terms.mask)), _weights(a, "float32"), None
    losses, mesh = build_method(AlgorithmSettings(name="grpo"), max_length=written).losses, make_mesh(jax.devices()[:1])
    passes = Passes(Decoder(a, {}), losses, mesh, temperature=1.0, row_tokens=prompts * (length + group * written))

    def run() -> Any:
        nonlocal spent
        return (spent := passes.gradient(weights, terms, on_policy=True, spent=spent).gradient)

    return run


PARTS: dict[str, tuple[Callable[..., Run], int, int, int, int]] = {  # prompts, replies to each, and their lengths
    "decode-shared": (forward, 4, 8, 256, 16),
    "decode-apart": (forward, 128, 1, 530, 64),
    "prefill": (forward, 4, 1, 512, 0),
    "gradient-short": (gradient, 4, 8, 256, 32),
    "gradient-long": (gradient, 12, 1, 530, 130),
}


def milliseconds(run: Run, repeats: int = 5) -> float:
    """The best of three means."""

    def mean() -> float:
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(repeats)][-1])
        return (time.perf_counter() - start) * 1e3 / repeats

    return min(mean() for _ in range(3))


if __name__ == "__main__":
    runtime.configure()
    architecture = Architecture.from_huggingface(CONFIGS[sys.argv[1] if sys.argv[1:] else "Qwen/Qwen2.5-0.5B"])
    for part in sys.argv[2:] or PARTS:
        build, *sizes = PARTS[part]
        row(part, f"{milliseconds(build(architecture, *sizes)):.3g} ms")
