"""How a pass's new tokens attend over the cache: the host chooses one of a few tilings, since each is compiled."""

from collections.abc import Callable
from typing import Any

import numpy as np
from agentrl_models import Architecture
from agentrl_models.attention import Heads, Tiling, attend, cache_sized, plan_tiles
from jax import Array

KEY_BLOCK = 64
ROUND_KEYS, ROUND_PAIRS = 1 << 17, 1 << 21  # the most that an accelerator gathers, and scores, at once
_READING = 8  # queries that cost as much as gathering their tile's keys

Read = Callable[[Array], list[Array]]  # slots -> their keys and values in one layer


def choose(first: np.ndarray, end: np.ndarray, count: int, cpu: bool) -> Tiling:
    """For `count` queries, of which those from `first` up to `end` see each key.

    A tile's queries read its keys once, but each scores them all.
    """
    if not cpu:
        return _in_one_round(first, end, count)
    pairs = int((end - first).sum())
    if count >= 256 and pairs > 2048 * count:  # a long prompt
        return cache_sized(256, 256)
    return cache_sized(1 if pairs < 1.25 * len(end) else min(max(count // 8, 4), 64), KEY_BLOCK)


def _in_one_round(first: np.ndarray, end: np.ndarray, count: int) -> Tiling:
    """If they fit. A GPU waits for the host at each turn of a loop whose length it does not know."""
    starts = np.arange(0, len(end), KEY_BLOCK)
    earliest, latest = np.minimum.reduceat(first, starts), np.maximum.reduceat(end, starts) - 1
    needs = {size: int((latest // size - earliest // size + 1).sum()) for size in (4, 64) if size <= count}
    queries = min(needs, key=lambda size: needs[size] * (size + _READING))
    most = min(ROUND_PAIRS // queries, ROUND_KEYS) // KEY_BLOCK
    width = max(1 << (needs[queries] - 1).bit_length(), most // 16)
    return Tiling(queries, KEY_BLOCK, min(width, most), once=width <= most)


def attention(
    slots: Array, first: Array, end: Array, count: int, tiling: Tiling, model: Architecture, dtype: str
) -> Callable[[Heads, Read], Heads]:
    """Planned once for all layers. `slots` are those of the keys."""
    tiles, keys = plan_tiles(first, end, count, tiling), slots.reshape(-1, tiling.keys)
    # A CPU multiplies a transposed operand in float32, which is faster only for few queries.
    layout = "nkhd" if tiling.queries >= 32 else "nhkd"

    def tiled(q: Heads, read: Read) -> Heads:
        def fetch(blocks: Array) -> Any:
            return [x if layout == "nkhd" else x.swapaxes(1, 2) for x in read(keys[blocks])]

        return attend(q, fetch, layout, tiles, model.kv_heads, dtype)[0]

    return tiled
