"""Estimates of the bytes that one device needs, from shapes alone. Tests compare them with XLA's own analysis."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from agentrl_models import Architecture
from agentrl_models.sharding import AnyMesh, abstract_trained, abstract_weights, is_cpu, is_gpu, is_tpu, row_shards

from agentrl_jax.learner.packing import TERMS_PER_NODE, row_length
from agentrl_jax.learner.scoring import chunk_size
from agentrl_jax.run.schema import Config
from agentrl_jax.sampler.attending import KEY_BLOCK, ROUND_KEYS, ROUND_PAIRS
from agentrl_jax.sampler.compute import MOST_DRAWS, abstract_memory

Bytes = dict[str, int]  # by what they hold


def _held(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _layer_size(a: Architecture) -> int:
    return a.hidden * (2 * (a.heads + a.kv_heads) * a.head_dim + 3 * a.mlp)


def learner(config: Config, a: Architecture, mesh: AnyMesh) -> Bytes:
    dtype, tensor = config.model.dtype, mesh.shape["tensor"]
    narrow, trained = jnp.dtype(dtype).itemsize, abstract_trained(a, mesh)
    context = config.rollout.context(a)
    tokens = row_length(max(config.learner.rows(context)["row_tokens"], context))
    attention = 2 * (a.heads + a.kv_heads) * a.head_dim // tensor
    kept = 4 * a.hidden + narrow * (a.hidden + attention + 2 * a.mlp // tensor) * (not config.model.remat)
    full = not a.lora
    # The backward pass works on the output layer first, and then on one layer at a time.
    head_gradients, chunk = full * min(row_shards(mesh), 2), chunk_size(TERMS_PER_NODE * tokens, a.vocabulary, mesh)
    head = a.vocabulary // tensor * (a.hidden * (narrow + 4 * head_gradients) + 12 * chunk)
    head += 8 * TERMS_PER_NODE * tokens * a.hidden
    layer = 4 * tokens * (4 * a.hidden + 3 * attention + 4 * a.mlp // tensor) + _layer_size(a) // tensor * (
        narrow + 4 * full
    )
    # For GPUs, XLA sums a row's gradient over the data axis only after the last layer, so it holds that too.
    unsummed = [x for x in trained.values() if x.ndim == 3 and is_gpu(mesh) and mesh.shape["data"] > 1]
    return {
        "weights": _held(abstract_weights(a, mesh, dtype) | trained),
        "gradient and Adam": 3 * _held(trained),
        "reference": _held(abstract_weights(a, mesh, dtype)) * (full and config.algorithm.kl > 0),
        "activations": a.layers * tokens * kept + 3 * tokens**2 * is_tpu(mesh),
        "working space": max(head, layer) + _held(unsummed),
    }


def sampler(config: Config, a: Architecture, mesh: AnyMesh) -> Bytes:
    settings, dtype, tensor = config.sampler, config.model.dtype, mesh.shape["tensor"]
    slots = settings.slots(config.rollout.tasks * config.rollout.group_size, config.rollout.context(a))
    layer = (
        4 * settings.pass_tokens * (4 * a.hidden + 3 * a.mlp // tensor)
        + _layer_size(a) // tensor * jnp.dtype(dtype).itemsize
    )
    if not is_cpu(mesh):  # the widest round of attention: its keys and values, its scores and its sums
        keys, pairs = min(ROUND_KEYS, 2 * slots), min(ROUND_PAIRS, slots * settings.pass_tokens)
        layer += (2 * keys * a.kv_heads * a.head_dim * jnp.dtype(dtype).itemsize) // tensor
        layer += pairs * a.heads * (6 + 4 * a.head_dim // KEY_BLOCK) // tensor
    return {
        "weights": _held(abstract_weights(a, mesh, dtype)),
        "KV cache": _held(abstract_memory(a, slots, dtype, mesh)),
        "working space": max(layer, 12 * MOST_DRAWS * a.vocabulary // tensor),
    }


ESTIMATES = {"learner": learner, "sampler": sampler}
