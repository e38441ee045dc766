"""Blockwise attention in which each key is visible to one contiguous range of queries.

That rule covers causal rows, prefix forests, and new tokens over a cache. Only tiles that hold a visible pair are
computed, a round of them at a time, so memory is linear in the length.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Float, Int

from agentrl_models import cudnn
from agentrl_models.numerics import einsum, kept
from agentrl_models.sharding import AnyMesh, is_tpu, spec

_HIDDEN = -1e30  # finite, so that a query which sees nothing yet gives no NaN

Heads = Float[Array, "tokens heads head_dim"]
Fetch = Callable[[Array], tuple[Array, Array]]  # key blocks [n] -> keys, values [n, kv_heads, block, head_dim]


class Tiles(NamedTuple):
    """Key j is visible to query i when `first[j] <= i < end[j]`."""

    first: Int[Array, "key_blocks block"]
    end: Int[Array, "key_blocks block"]
    order: Int[Array, "most_rounds width"]  # every tile's flat index, the non-empty ones first; a row is a round
    rounds: Int[Array, ""]  # how many rounds hold a non-empty tile

    @property
    def blocks(self) -> tuple[int, int]:
        """Of keys and of queries."""
        return len(self.first), self.order.size // len(self.first)


def plan_tiles(first: Array, end: Array, queries: int, query_block: int, key_block: int, width: int = 1) -> Tiles:
    """A round has a tile for each block of queries, or about `width` tiles if that is more."""
    first, end = first.reshape(-1, key_block), end.reshape(-1, key_block)
    starts = jnp.arange(0, queries, query_block)[:, None]
    earliest = jnp.where(first < end, first, queries).min(axis=1)
    live = (earliest < starts + query_block) & (end.max(axis=1) > starts)
    width = len(starts) * math.gcd(len(first), 1 << max(width // len(starts), 1).bit_length() - 1)
    return Tiles(first, end, jnp.argsort(~live.ravel()).reshape(-1, width), -(-live.sum() // width))


def _to_blocks(x: Array, blocks: int, kv_heads: int) -> Array:
    """[tokens, heads, dim] -> [blocks, kv_heads, heads per kv head * block, dim]."""
    x = x.reshape(blocks, -1, *x.shape[1:]).swapaxes(1, 2)
    return x.reshape(blocks, kv_heads, -1, x.shape[-1])


def _from_blocks(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(len(x), shape[1], -1, shape[2]).swapaxes(1, 2).reshape(shape)


def _scores(q: Array, k: Array, tiles: Tiles, rows: Array, columns: Array, block: int, dtype: str) -> Array:
    query = (rows[:, None] * block + jnp.arange(q.shape[2]) % block)[:, None, :, None]
    visible = (tiles.first[columns][:, None, None] <= query) & (query < tiles.end[columns][:, None, None])
    return jnp.where(visible, einsum("nhqd,nhkd->nhqk", q, k, dtype), -jnp.inf)


def attend(q: Heads, fetch: Fetch, tiles: Tiles, kv_heads: int, dtype: str) -> tuple[Heads, Array]:
    """Softmax attention for queries that are already scaled. Also returns the log-normalisers, in blocks."""
    key_blocks, blocks = tiles.blocks
    queries = _to_blocks(q, blocks, kv_heads)

    def add_round(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = state
        rows, columns = jnp.divmod(tiles.order[index], key_blocks)
        k, v = fetch(columns)
        scores = _scores(queries[rows], k, tiles, rows, columns, len(q) // blocks, dtype)
        new_peak = peak.at[rows].max(scores.max(axis=-1, keepdims=True))
        p, decay = jnp.exp(scores - new_peak[rows]), jnp.exp(peak - new_peak)
        total = (total * decay).at[rows].add(p.sum(axis=-1, keepdims=True))
        return new_peak, total, (out * decay).at[rows].add(einsum("nhqk,nhkd->nhqd", p, v, dtype))

    zeros = jnp.zeros(queries.shape, jnp.float32)
    peak, total, out = jax.lax.fori_loop(0, tiles.rounds, add_round, (zeros[..., :1] + _HIDDEN, zeros[..., :1], zeros))
    total = jnp.maximum(total, 1)  # the peak contributes 1, unless the query sees nothing
    return _from_blocks(out / total, q.shape), peak + jnp.log(total)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _self_attention(q: Heads, k: Heads, v: Heads, tiles: Tiles, dtype: str) -> Heads:
    return _forward(q, k, v, tiles, dtype)[0]


def _forward(q: Heads, k: Heads, v: Heads, tiles: Tiles, dtype: str) -> tuple[Heads, tuple]:
    keys, values = (_to_blocks(x, len(tiles.first), k.shape[1]) for x in (k, v))
    out, normaliser = attend(q, lambda columns: (keys[columns], values[columns]), tiles, k.shape[1], dtype)
    out = kept(out, dtype)
    return out, (q, keys, values, tiles, out, kept(normaliser, "float32"))


def _backward(dtype: str, saved: tuple, d_out: Heads) -> tuple[Heads, Heads, Heads, None]:
    q, keys, values, tiles, out, normaliser = saved
    (key_blocks, blocks), kv_heads = tiles.blocks, keys.shape[1]
    expected = (out * d_out).sum(axis=-1, keepdims=True)
    queries, d_out, expected = (_to_blocks(x, blocks, kv_heads) for x in (q, d_out, expected))

    def add_round(index: Array, gradients: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk, dv = gradients
        rows, columns = jnp.divmod(tiles.order[index], key_blocks)
        query, k, d_tile = queries[rows], keys[columns], d_out[rows]
        p = jnp.exp(_scores(query, k, tiles, rows, columns, len(q) // blocks, dtype) - normaliser[rows])
        d_scores = p * (einsum("nhqd,nhkd->nhqk", d_tile, values[columns], dtype) - expected[rows])
        return (
            dq.at[rows].add(einsum("nhqk,nhkd->nhqd", d_scores, k, dtype)),
            dk.at[columns].add(einsum("nhqk,nhqd->nhkd", d_scores, query, dtype)),
            dv.at[columns].add(einsum("nhqk,nhqd->nhkd", p, d_tile, dtype)),
        )

    zeros = tuple(jnp.zeros_like(x) for x in (queries, keys, values))
    dq, dk, dv = jax.lax.fori_loop(0, tiles.rounds, add_round, zeros)
    kv_shape = (len(q), kv_heads, q.shape[2])
    return _from_blocks(dq, q.shape), _from_blocks(dk, kv_shape), _from_blocks(dv, kv_shape), None


_self_attention.defvjp(_forward, _backward)


def _block(length: int) -> int:
    """Small tiles skip more, and large ones multiply faster."""
    return min(length, 64 if length <= 2048 else 128 if length <= 4096 else 256)


def _row_plan(end: Int[Array, "tokens"]) -> Tiles:
    block = _block(len(end))
    return plan_tiles(jnp.arange(len(end)), end, len(end), block, block)


def _by_row(function: Callable[..., Any], mesh: AnyMesh | None, inputs: Any, outputs: PartitionSpec) -> Any:
    """Over the leading axis of every argument. Each device works on its own rows and heads."""

    def local(*args: Any) -> Any:
        if len(args[0]) > 1:
            return jax.vmap(function)(*args)
        row = function(*jax.tree.map(lambda x: x[0], args))  # vmap would mask each round of its loops
        return jax.tree.map(lambda x: jnp.asarray(x)[None], row)

    if mesh is None or mesh.size == 1:
        return local
    return jax.shard_map(local, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def forest_attention(
    end: Int[Array, "rows tokens"], head_dim: int, dtype: str, mesh: AnyMesh | None = None, *, interpret: bool = False
) -> Callable[[Array, Array, Array], Array]:
    """Differentiable attention over rows in which query i sees key j when `j <= i < end[j]`.

    A mesh of TPUs gets the splash kernel, which `interpret` runs on any device. One of GPUs gets cuDNN's if it suits.
    """
    length = end.shape[1]
    plan: Callable[..., Any] = _row_plan
    kernel: Callable[..., Any] = _self_attention
    multiple = _block(length)
    if is_tpu(mesh) or interpret:
        from agentrl_models import splash  # importing Pallas takes a while

        plan, kernel, multiple = partial(splash.plan, interpret=interpret), splash.attend, splash.MULTIPLE
    elif cudnn.suits(mesh, length, head_dim, dtype):
        plan, kernel, multiple = cudnn.plan, cudnn.attend, cudnn.MULTIPLE

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -length % multiple)] + [(0, 0)] * (x.ndim - 2))

    rows, heads = spec("rows"), spec("rows", None, "keys")
    plans = _by_row(plan, mesh, rows, rows)(pad(end))
    each = _by_row(lambda *args: kernel(*args, dtype), mesh, (heads, heads, heads, rows), heads)
    return lambda q, k, v: each(pad(q), pad(k), pad(v), plans)[:, :length]
