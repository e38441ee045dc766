"""Log-probs and entropies of a micro-batch's terms. The output layer runs only where a term points, in chunks."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from agentrl_models import Decoder
from agentrl_models.decoder import distribution
from jax import Array

from agentrl_jax.kernels.losses import distill
from agentrl_jax.learner.packing import Rows
from agentrl_jax.terms import Teacher

_CHUNK_LOGITS = 1 << 25  # for each row: 128 MB in float32


class Outputs(NamedTuple):
    """[rows, terms] each; 0 on padding."""

    logp: Array
    entropy: Array
    teacher_kl: Array


class _Labels(NamedTuple):
    by_term: tuple  # the targets, the allowed candidates and the teacher's hidden states
    teacher_head: Array | None
    terms: Array  # real terms in the fullest row


def score(model: Decoder, rows: Rows, temperature: float, teacher: Teacher | None = None) -> tuple[Outputs, Array]:
    """The terms' outputs, and the hidden states that they point at. A teacher has a hidden state for each term."""
    inputs: Any = rows
    hidden = model.forest(inputs.tokens, inputs.depth, inputs.end)
    at_terms = jax.vmap(lambda nodes, parents: nodes[parents])(hidden, inputs.parent)

    def candidates(head: Array) -> Array:
        return head if rows.candidates is None else head[rows.candidates]

    by_term = inputs.target, inputs.allowed, teacher.hidden if teacher else None
    labels = _Labels(by_term, candidates(teacher.head) if teacher else None, inputs.mask.sum(axis=1).max())
    outputs = _output_layer(at_terms, candidates(model.head), labels, temperature, model.dtype)
    return Outputs(*(jnp.where(rows.mask, x, 0) for x in outputs)), at_terms


def _chunk_size(hidden: Array, head: Array) -> int:
    return math.gcd(hidden.shape[1], 256, 1 << max(_CHUNK_LOGITS // len(head), 1).bit_length() - 1)


def _take(tree: Any, index: Array, size: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1), tree)


def _put(tree: Any, chunk: Any, index: Array, size: int) -> Any:
    return jax.tree.map(lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, index * size, 1), tree, chunk)


def _chunk(hidden: Array, head: Array, labels: _Labels, temperature: float, dtype: str) -> Outputs:
    target, allowed, teacher_hidden = labels.by_term
    logp, entropy = distribution(hidden, head, allowed, temperature, dtype)
    divergence = jnp.zeros_like(entropy)
    if labels.teacher_head is not None:
        teacher_logp, _ = distribution(teacher_hidden, labels.teacher_head, allowed, temperature, dtype)
        divergence = distill(logp, teacher_logp, jnp.ones(target.shape, bool))
    return Outputs(jnp.take_along_axis(logp, target[..., None], axis=-1)[..., 0], entropy, divergence)


def _take_labels(labels: _Labels, index: Array, size: int) -> _Labels:
    return labels._replace(by_term=_take(labels.by_term, index, size))


# The loops stop after the last real term. Autodiff cannot reverse such a loop, and would keep every chunk's logits.
@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _output_layer(hidden: Array, head: Array, labels: _Labels, temperature: float, dtype: str) -> Outputs:
    size = _chunk_size(hidden, head)

    def add(index: Array, results: Outputs) -> Outputs:
        part = _chunk(_take(hidden, index, size), head, _take_labels(labels, index, size), temperature, dtype)
        return _put(results, part, index, size)

    zeros = jnp.zeros(hidden.shape[:2], jnp.float32)
    return jax.lax.fori_loop(0, -(-labels.terms // size), add, Outputs(zeros, zeros, zeros))


def _forward(hidden: Array, head: Array, labels: _Labels, temperature: float, dtype: str) -> tuple[Any, tuple]:
    return _output_layer(hidden, head, labels, temperature, dtype), (hidden, head, labels)


def _backward(temperature: float, dtype: str, saved: tuple, cotangents: Any) -> tuple[Array, Array, None]:
    hidden, head, labels = saved
    size = _chunk_size(hidden, head)

    def add(index: Array, gradients: tuple[Array, Array]) -> tuple[Array, Array]:
        chunk = partial(_chunk, labels=_take_labels(labels, index, size), temperature=temperature, dtype=dtype)
        d_hidden, d_head = jax.vjp(chunk, _take(hidden, index, size), head)[1](_take(cotangents, index, size))
        return _put(gradients[0], d_hidden, index, size), gradients[1] + d_head

    zeros = jnp.zeros_like(hidden), jnp.zeros_like(head)
    d_hidden, d_head = jax.lax.fori_loop(0, -(-labels.terms // size), add, zeros)
    return d_hidden, d_head, None


_output_layer.defvjp(_forward, _backward)
