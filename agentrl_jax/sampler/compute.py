"""The sampler's compiled programs: run new tokens over the cache, and draw the next ones."""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture, Decoder, Weights
from agentrl_models.attention import Tiling
from agentrl_models.output import logits, normaliser_and_entropy
from agentrl_models.sharding import AnyMesh, sharding
from jax import Array
from jaxtyping import Bool, Float, Int

from agentrl_jax.sampler import attending
from agentrl_jax.sampler.attending import KEY_BLOCK

MOST_DRAWS = 128


class Memory(NamedTuple):
    kv: tuple[Float[Array, "layers*slots kv_heads head_dim"], ...]  # one index gathers several times faster than two
    hidden: Float[Array, "slots hidden"]  # so that drawing after a cached token needs no forward pass


class Work(NamedTuple):
    """New tokens, and all of their ancestors as keys, each in depth-first order."""

    tokens: Int[np.ndarray, "new"]
    positions: Int[np.ndarray, "new"]
    slots: Int[np.ndarray, "new"]  # past the cache's end for padding
    keys: Int[np.ndarray, "keys"]
    first: Int[np.ndarray, "keys"]  # the new tokens from `first` up to `end` see the key
    end: Int[np.ndarray, "keys"]


def abstract_memory(architecture: Architecture, slots: int, dtype: str, mesh: AnyMesh) -> Any:
    shape = architecture.layers * slots, architecture.kv_heads, architecture.head_dim
    half: Any = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, None, "keys"))
    hidden: Any = jax.ShapeDtypeStruct((slots, architecture.hidden), dtype, sharding=sharding(mesh))
    return Memory((half, half), hidden)


@cache
def forward_program(architecture: Architecture, dtype: str, mesh: AnyMesh) -> Any:
    """`(weights, memory, work, tiling) -> memory`, which stays where it was."""
    places = jax.tree.map(lambda x: x.sharding, abstract_memory(architecture, KEY_BLOCK, dtype, mesh))
    return jax.jit(partial(_forward, architecture, dtype), donate_argnums=1, static_argnums=3, out_shardings=places)


def _forward(
    architecture: Architecture, dtype: str, weights: Weights, memory: Memory, work: Work, tiling: Tiling
) -> Memory:
    slots, (keys, first, end) = len(memory.hidden), map(jnp.asarray, (work.keys, work.first, work.end))
    attend = attending.attention(keys, first, end, len(work.tokens), tiling, architecture, dtype)

    def attention(q: Array, k: Array, v: Array, layer: Array, kv: tuple) -> tuple[Array, tuple]:
        places = jnp.where(work.slots < slots, layer * slots + work.slots, len(kv[0]))
        kv = tuple(x.at[places].set(new.astype(dtype), mode="drop") for x, new in zip(kv, (k, v), strict=True))
        return attend(q, lambda wanted: [x[layer * slots + wanted] for x in kv]), kv

    model = Decoder(architecture, weights, dtype=dtype)
    hidden, kv = model.transform(jnp.asarray(work.tokens), jnp.asarray(work.positions), attention, memory.kv)
    return Memory(kv, memory.hidden.at[work.slots].set(hidden.astype(dtype), mode="drop"))


@partial(jax.jit, static_argnames=("dtype", "greedy"))
def draw(
    head: Float[Array, "vocabulary hidden"],
    hidden: Float[Array, "slots hidden"],
    slots: Int[Array, "draws"],
    uniform: Float[Array, "draws"],
    candidates: Int[Array, "candidates"] | None,
    allowed: Bool[Array, "draws candidates"] | None,
    within: Bool[Array, "draws candidates"] | None,
    temperature: float,
    *,
    dtype: str,
    greedy: bool,
) -> tuple[Int[Array, "draws"], Float[Array, "draws"], Float[Array, "draws"]]:
    """The token after each slot, with its log-prob and the entropy. One uniform number decides each draw.

    `within` narrows what is drawn, but not the distribution that is reported.
    """
    head = head if candidates is None else head[candidates]

    def one(slot: Array, uniform: Array, allowed: Array | None, within: Array | None) -> tuple[Array, Array, Array]:
        normaliser, entropy = normaliser_and_entropy(scores := logits(hidden[slot], head, allowed, temperature, dtype))
        drawn = scores if within is None else jnp.where(within, scores, -1e30)
        choice = drawn.argmax() if greedy else _pick(drawn, uniform)
        return choice if candidates is None else candidates[choice], scores[choice] - normaliser, entropy

    return jax.lax.map(lambda x: one(*x), (slots, uniform, allowed, within), batch_size=min(len(slots), MOST_DRAWS))


def _pick(scores: Float[Array, "candidates"], uniform: Array) -> Array:
    """The inverse of the cumulative distribution: first a block of tokens, and then one of them."""

    def invert(p: Array, uniform: Array) -> tuple[Array, Array]:
        below = jnp.where(p > 0, jnp.cumsum(p), 0)  # rounding in the sum must never select a probability of 0
        target = jnp.maximum(uniform * below.max(), 1e-30)
        index = (below >= target).argmax()
        return index, jnp.clip(1 - (below[index] - target) / p[index], 0, 1)

    blocks = jnp.exp(scores - scores.max()).reshape(-1, math.gcd(len(scores), 128))
    block, rest = invert(blocks.sum(axis=1), uniform)
    return block * blocks.shape[1] + invert(blocks[block], rest)[0]


class Stride(NamedTuple):
    """Several passes of one token for each reply, laid out at once."""

    work: Work  # of the first pass, but with the keys of all
    born: Int[np.ndarray, "keys"]  # the pass that computes each key
    slots: Int[np.ndarray, "most_passes new"]
    uniform: Float[np.ndarray, "most_passes new"]  # for the draw after each pass


@jax.jit
def nth_pass(stride: Stride, index: int, tokens: Int[Array, "new"]) -> tuple[Work, Float[Array, "new"]]:
    work: Any = stride.work
    end = jnp.where(stride.born <= index, work.end, 0)
    work = work._replace(tokens=tokens, positions=work.positions + index, slots=stride.slots[index], end=end)
    return work, jnp.asarray(stride.uniform[index])
