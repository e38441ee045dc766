"""How a pass's new tokens attend over the cache: the host chooses one of a few shapes, since each is compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture
from agentrl_models.attention import Heads, Tiling, attend, cache_sized, live_tiles, plan_tiles
from agentrl_models.sharding import AnyMesh, is_cpu, is_gpu
from jax import Array
from jax.sharding import Mesh

KEY_BLOCK = 64
MOST_KEYS = 1 << 18  # that an accelerator gathers at once
MOST_PAIRS = {"xla": 1 << 21, "cudnn": 1 << 26}  # and scores; cuDNN keeps no scores, only the mask
_FEWEST_KEYS = 1 << 14  # gathering fewer saves no time
_FEW, _MANY = 4, 128  # queries in a block
_READING = 16  # queries that cost as much as gathering their block's keys
_HIDDEN = -(2.0**22)  # much lower, and its rounding error would overflow cuDNN's exponential

Kernel = Literal["tiles", "xla", "cudnn"]
Read = Callable[[Array], list[Array]]  # slots -> their keys and values in one layer


@dataclass(frozen=True)
class Gathering:
    """Each block of queries gathers all the blocks of keys that it sees, and attends over them in one call."""

    queries: int
    blocks: int
    kernel: Any


def kernel_for(architecture: Architecture, dtype: str, mesh: AnyMesh) -> Kernel:
    if is_cpu(mesh):
        return "tiles"
    if not (is_gpu(mesh) and mesh.size == 1 and dtype == "bfloat16" and architecture.head_dim in range(8, 129, 8)):
        return "xla"
    capability = mesh.devices.item().compute_capability if isinstance(mesh, Mesh) else "8.0"
    return "cudnn" if capability[0].isdigit() and float(capability) >= 8 else "xla"


def choose(first: np.ndarray, end: np.ndarray, count: int, kernel: Kernel) -> Tiling | Gathering:
    """For `count` queries, of which those from `first` up to `end` see each key. Keys that none sees come last."""
    keys = np.count_nonzero(end)
    # A GPU waits for the host at each turn of a loop whose length it does not know.
    if kernel != "tiles" and (gathering := _cheapest(first[:keys], end[:keys], count, kernel)):
        return gathering
    # A tile's queries read its keys once, but each scores them all.
    pairs = int((end - first).sum())
    queries = 1 if pairs < 1.25 * keys else min(max(count // 8, 4), 64)
    shape = (256, 256) if count >= 256 and pairs > 2048 * count else (queries, KEY_BLOCK)
    if kernel == "tiles":
        return cache_sized(*shape)
    return Tiling(*shape, min(MOST_PAIRS["xla"] // shape[0], 4 * _FEWEST_KEYS) // shape[1])


def _cheapest(first: np.ndarray, end: np.ndarray, count: int, kernel: Kernel) -> Gathering | None:
    starts, options = np.arange(0, len(end), KEY_BLOCK), {}
    earliest, latest = np.minimum.reduceat(first, starts), np.maximum.reduceat(end, starts) - 1
    for queries in (_FEW, min(count, _MANY), count):
        rows = count // queries
        opened, closed = (np.bincount(x, minlength=rows + 1) for x in (earliest // queries, latest // queries + 1))
        blocks = 1 << int(np.cumsum(opened - closed).max() - 1).bit_length()
        if (keys := rows * blocks * KEY_BLOCK) <= MOST_KEYS and keys * queries <= MOST_PAIRS[kernel]:
            roomy = max(blocks, min(_FEWEST_KEYS // rows, 2048) // KEY_BLOCK)
            options[Gathering(queries, roomy, kernel)] = keys * (queries + _READING) * (1 + (queries > _MANY))
    return min(options, key=options.__getitem__, default=None)


def attention(
    slots: Array, first: Array, end: Array, count: int, shape: Tiling | Gathering, model: Architecture, dtype: str
) -> Callable[[Heads, Read], Heads]:
    """Planned once for all layers. `slots` are those of the keys."""
    if isinstance(shape, Gathering):
        return _gathered(slots, first, end, count, shape, model, dtype)
    tiles, keys = plan_tiles(first, end, count, shape), slots.reshape(-1, shape.keys)
    # A CPU multiplies a transposed operand in float32, which is faster only for few queries.
    layout = "nkhd" if shape.queries >= 32 else "nhkd"

    def tiled(q: Heads, read: Read) -> Heads:
        def fetch(blocks: Array) -> Any:
            return [x if layout == "nkhd" else x.swapaxes(1, 2) for x in read(keys[blocks])]

        return attend(q, fetch, layout, tiles, model.kv_heads, dtype)[0]

    return tiled


def _gathered(
    slots: Array, first: Array, end: Array, count: int, shape: Gathering, model: Architecture, dtype: str
) -> Callable[[Heads, Read], Heads]:
    live = live_tiles(first, end, count, Tiling(shape.queries, KEY_BLOCK, 0))
    blocks = jax.vmap(lambda row: jnp.flatnonzero(row, size=shape.blocks, fill_value=len(row)))(live)
    slots, first, end = (
        x.reshape(-1, KEY_BLOCK).at[blocks].get(mode="fill", fill_value=0).reshape(len(live), -1)
        for x in (slots, first, end)
    )
    lengths = jnp.maximum(live.sum(axis=1, dtype=jnp.int32), 1) * KEY_BLOCK
    # The heads that share keys count as more queries of one head, so that a few queries read their keys only once.
    folded = model.heads // model.kv_heads if shape.queries < _MANY else 1
    query = jnp.repeat(jnp.arange(count), folded).reshape(len(live), 1, -1, 1)
    visible = (first[:, None, None] <= query) & (query < end[:, None, None])
    bias = jnp.where(visible, 0, _HIDDEN).astype(dtype)

    def gathered(q: Heads, read: Read) -> Heads:
        grouped = q.astype(dtype).reshape(count, -1, folded, model.head_dim).swapaxes(1, 2)
        keys, values = read(slots)
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            out = jax.nn.dot_product_attention(
                grouped.reshape(len(live), -1, *grouped.shape[2:]),
                keys,
                values,
                bias,
                scale=1.0,
                key_value_seq_lengths=lengths,
                implementation=shape.kernel,
            )
        return out.reshape(grouped.shape).swapaxes(1, 2).reshape(q.shape)

    return gathered
