"""Log-probs and entropies of a micro-batch's terms. The output layer runs only where a term points, in chunks."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from agentrl_models import Decoder
from agentrl_models.decoder import distribution
from jax import Array

from agentrl_jax.learner.packing import Rows

_CHUNK_LOGITS = 1 << 25  # for each row: 128 MB in float32


def score(model: Decoder, rows: Rows, temperature: float) -> tuple[Array, Array]:
    """[rows, terms] each; 0 on padding."""
    inputs: Any = rows
    hidden = model.forest(inputs.tokens, inputs.depth, inputs.end)
    head = model.head if rows.candidates is None else model.head[rows.candidates]
    at_terms = jax.vmap(lambda nodes, parents: nodes[parents])(hidden, inputs.parent)
    labels = inputs.target, inputs.allowed, inputs.mask.sum(axis=1).max()
    logp, entropy = _output_layer(at_terms, head, labels, temperature, model.dtype)
    return jnp.where(rows.mask, logp, 0), jnp.where(rows.mask, entropy, 0)


def _chunk_size(hidden: Array, head: Array) -> int:
    return math.gcd(hidden.shape[1], 256, 1 << max(_CHUNK_LOGITS // len(head), 1).bit_length() - 1)


def _take(tree: Any, index: Array, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1), tree)


def _put(tree: Any, chunk: Any, index: Array, size: int) -> Any:
    return jax.tree.map(lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, index * size, 1), tree, chunk)


def _chunk(hidden: Array, head: Array, labels: tuple, temperature: float, dtype: str) -> tuple[Array, Array]:
    target, allowed = labels
    logp, entropy = distribution(hidden, head, allowed, temperature, dtype)
    return jnp.take_along_axis(logp, target[..., None], axis=-1)[..., 0], entropy


# The loops stop after the last real term. Autodiff cannot reverse such a loop, and would keep every chunk's logits.
@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _output_layer(hidden: Array, head: Array, labels: tuple, temperature: float, dtype: str) -> tuple[Array, Array]:
    size = _chunk_size(hidden, head)

    def add(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        part = _chunk(_take(hidden, index, size), head, _take(labels[:2], index, size), temperature, dtype)
        return _put(results, part, index, size)

    zeros = jnp.zeros(hidden.shape[:2], jnp.float32)
    return jax.lax.fori_loop(0, -(-labels[2] // size), add, (zeros, zeros))


def _forward(hidden: Array, head: Array, labels: tuple, temperature: float, dtype: str) -> tuple[Any, tuple]:
    return _output_layer(hidden, head, labels, temperature, dtype), (hidden, head, labels)


def _backward(temperature: float, dtype: str, saved: tuple, cotangents: Any) -> tuple[Array, Array, None]:
    hidden, head, labels = saved
    size = _chunk_size(hidden, head)

    def add(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk = partial(_chunk, labels=_take(labels[:2], index, size), temperature=temperature, dtype=dtype)
        d_hidden, d_head = jax.vjp(chunk, _take(hidden, index, size), head)[1](_take(cotangents, index, size))
        return _put(gradients[0], d_hidden, index, size), gradients[1] + d_head

    zeros = jnp.zeros_like(hidden), jnp.zeros_like(head)
    d_hidden, d_head = jax.lax.fori_loop(0, -(-labels[2] // size), add, zeros)
    return d_hidden, d_head, None


_output_layer.defvjp(_forward, _backward)
