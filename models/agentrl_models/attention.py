"""Blockwise attention in which each key is visible to one contiguous range of queries.

That rule covers causal rows, prefix forests, and new tokens over a cache. Only tiles that hold a visible pair are
computed, a round of them at a time, so memory is linear in the length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jaxtyping import Bool, Float, Int

from agentrl_models.numerics import einsum, kept
from agentrl_models.sharding import AnyMesh, is_cpu, is_tpu, spec

_HIDDEN = -1e30  # finite, so that a query which sees nothing yet gives no NaN

Heads = Float[Array, "tokens heads head_dim"]
Fetch = Callable[[Array], tuple[Array, Array]]  # key blocks [n] -> their keys and values


class Tiling(NamedTuple):
    queries: int  # in a tile
    keys: int
    width: int  # tiles in a round
    once: bool = False  # a round holds every live tile, so there is no loop


class Tiles(NamedTuple):
    """Key j is visible to query i when `first[j] <= i < end[j]`."""

    first: Int[Array, "key_blocks block"]
    end: Int[Array, "key_blocks block"]
    live: Bool[Array, "query_blocks key_blocks"]  # whether a tile holds a visible pair
    order: Int[Array, "most_rounds width"]  # the live tiles' flat indices, then ones past the end; a row is a round

    @property
    def rounds(self) -> Array | int:
        return 1 if len(self.order) == 1 else -(-self.live.sum() // self.order.shape[1])

    def round(self, index: Array) -> tuple[Array, Array]:
        """Its tiles' blocks of queries and of keys."""
        return jnp.divmod(self.order[index], len(self.first))


def plan_tiles(first: Array, end: Array, queries: int, tiling: Tiling) -> Tiles:
    starts = np.arange(0, queries, tiling.queries)[:, None]
    earliest = jnp.where(first < end, first, queries).reshape(-1, tiling.keys).min(axis=1)
    live = (earliest < starts + tiling.queries) & (end.reshape(-1, tiling.keys).max(axis=1) > starts)
    width = min(tiling.width, live.size)
    order = jnp.flatnonzero(live, size=width if tiling.once else -(-live.size // width) * width, fill_value=live.size)
    return Tiles(first.reshape(-1, tiling.keys), end.reshape(-1, tiling.keys), live, order.reshape(-1, width))


def _to_blocks(x: Array, blocks: int, kv_heads: int) -> Array:
    """[tokens, heads, dim] -> [blocks, kv_heads, heads per kv head * block, dim]."""
    x = x.reshape(blocks, -1, *x.shape[1:]).swapaxes(1, 2)
    return x.reshape(blocks, kv_heads, -1, x.shape[-1])


def _from_blocks(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(len(x), shape[1], -1, shape[2]).swapaxes(1, 2).reshape(shape)


def _masked(scores: Array, tiles: Tiles, rows: Array, columns: Array, block: int) -> Array:
    query = (rows[:, None] * block + jnp.arange(scores.shape[2]) % block)[:, None, :, None]
    visible = (tiles.first[columns][:, None, None] <= query) & (query < tiles.end[columns][:, None, None])
    return jnp.where(visible, scores, -jnp.inf)


def attend(q: Heads, fetch: Fetch, layout: str, tiles: Tiles, kv_heads: int, dtype: str) -> tuple[Heads, Array]:
    """Softmax attention for queries that are already scaled. Also returns the log-normalisers, in blocks.

    `layout` orders the axes that `fetch` gives: n for blocks, h for heads, k for keys and d for a head's width.
    """
    blocks = len(tiles.live)
    queries = _to_blocks(q.astype(dtype), blocks, kv_heads)

    def add_round(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, out = state
        rows, columns = tiles.round(index)
        k, v = fetch(columns)
        scores = einsum(f"nhqd,{layout}->nhqk", queries[rows], k, dtype)
        scores = _masked(scores, tiles, rows, columns, len(q) // blocks)
        new_peak = peak.at[rows].max(scores.max(axis=-1, keepdims=True))
        p = jnp.exp(scores - new_peak[rows]).astype(dtype)
        begun = rows[0]  # tiles are in the order of their queries, so no other block of this round has sums yet
        decay = jnp.exp(peak[begun] - new_peak[begun])

        def added(sums: Array, parts: Array) -> Array:
            if len(tiles.order) > 1:
                sums = jax.lax.dynamic_update_index_in_dim(sums, sums[begun] * decay, begun, 0)
            return sums.at[rows].add(parts)

        total = added(total, p.sum(axis=-1, keepdims=True, dtype=jnp.float32))
        return new_peak, total, added(out, einsum(f"nhqk,{layout}->nhqd", p, v, dtype))

    zeros = jnp.zeros(queries.shape, jnp.float32)
    peak, total, out = jax.lax.fori_loop(0, tiles.rounds, add_round, (zeros[..., :1] + _HIDDEN, zeros[..., :1], zeros))
    total = jnp.maximum(total, 1)  # the peak contributes 1, unless the query sees nothing
    return _from_blocks(out / total, q.shape), peak + jnp.log(total)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _self_attention(q: Heads, k: Heads, v: Heads, tiles: Tiles, dtype: str) -> Heads:
    return _forward(q, k, v, tiles, dtype)[0]


def _forward(q: Heads, k: Heads, v: Heads, tiles: Tiles, dtype: str) -> tuple[Heads, tuple]:
    keys, values = (_to_blocks(x.astype(dtype), len(tiles.first), k.shape[1]) for x in (k, v))
    out, normaliser = attend(q, lambda columns: (keys[columns], values[columns]), "nhkd", tiles, k.shape[1], dtype)
    out = kept(out, dtype)
    return out, (q, keys, values, tiles, out, kept(normaliser, "float32"))


def _backward(dtype: str, saved: tuple, d_out: Heads) -> tuple[Heads, Heads, Heads, None]:
    q, keys, values, tiles, out, normaliser = saved
    blocks, kv_heads = len(tiles.live), keys.shape[1]
    expected = _to_blocks((out * d_out).sum(axis=-1, keepdims=True), blocks, kv_heads)
    queries, d_out = (_to_blocks(x.astype(dtype), blocks, kv_heads) for x in (q, d_out))
    # Without the barrier, XLA transposes them again for each tile.
    queries_t, d_out_t = jax.lax.optimization_barrier((queries.mT, d_out.mT))

    def add_round(index: Array, gradients: tuple[Array, ...]) -> tuple[Array, ...]:
        dq, dk_t, dv_t = gradients
        rows, columns = tiles.round(index)
        scores = einsum("nhqd,nhkd->nhqk", queries[rows], k := keys[columns], dtype)
        scores = _masked(scores, tiles, rows, columns, len(q) // blocks)
        p = jnp.exp(scores - normaliser[rows]).astype(dtype)
        d_scores = p * (einsum("nhqd,nhkd->nhqk", d_out[rows], values[columns], dtype) - expected[rows])
        return (
            dq.at[rows].add(einsum("nhqk,nhkd->nhqd", d_scores, k, dtype)),
            dk_t.at[columns].add(einsum("nhdq,nhqk->nhdk", queries_t[rows], d_scores, dtype)),
            dv_t.at[columns].add(einsum("nhdq,nhqk->nhdk", d_out_t[rows], p, dtype)),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (queries, keys.mT, values.mT))
    dq, dk_t, dv_t = jax.lax.fori_loop(0, tiles.rounds, add_round, zeros)
    kv_shape = (len(q), kv_heads, q.shape[2])
    return _from_blocks(dq, q.shape), _from_blocks(dk_t.mT, kv_shape), _from_blocks(dv_t.mT, kv_shape), None


_self_attention.defvjp(_forward, _backward)


def _block(length: int, cpu: bool) -> int:
    """Small tiles skip more, and large ones multiply faster."""
    return min(length, 128 if not cpu else 64 if length <= 2048 else 128 if length <= 4096 else 256)


def cache_sized(queries: int, keys: int) -> Tiling:
    """For a CPU: rounds whose scores stay in its cache."""
    return Tiling(queries, keys, min(max(2**17 // (queries * keys), 2), max(16, 32 // queries)))


def _row_plan(end: Int[Array, "tokens"], cpu: bool) -> Tiles:
    block = _block(len(end), cpu)
    tiling = cache_sized(block, block) if cpu else Tiling(block, block, 4 * len(end) // block)
    return plan_tiles(jnp.arange(len(end)), end, len(end), tiling)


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
    end: Int[Array, "rows tokens"], dtype: str, mesh: AnyMesh | None = None, *, interpret: bool = False
) -> Callable[[Array, Array, Array], Array]:
    """Differentiable attention over rows in which query i sees key j when `j <= i < end[j]`.

    A mesh of TPUs gets the splash kernel, which `interpret` runs on any device.
    """
    length = end.shape[1]
    plan: Callable[..., Any] = partial(_row_plan, cpu=is_cpu(mesh))
    kernel: Callable[..., Any] = _self_attention
    multiple = _block(length, is_cpu(mesh))
    if is_tpu(mesh) or interpret:
        from agentrl_models import splash  # importing Pallas takes a while

        plan, kernel, multiple = partial(splash.plan, interpret=interpret), splash.attend, splash.MULTIPLE

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -length % multiple)] + [(0, 0)] * (x.ndim - 2))

    rows, heads = spec("rows"), spec("rows", None, "keys")
    plans = _by_row(plan, mesh, rows, rows)(pad(end))
    each = _by_row(lambda *args: kernel(*args, dtype), mesh, (heads, heads, heads, rows), heads)
    return lambda q, k, v: each(pad(q), pad(k), pad(v), plans)[:, :length]
