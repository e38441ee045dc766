"""From replies and their paths in the cache to the arguments of the compiled programs, in a few fixed shapes."""

from collections.abc import Mapping, Sequence

import numpy as np
from agentrl_models.attention import Tiling
from agentrl_models.forest import Forest, merge
from agentrl_models.output import candidate_table

from agentrl_jax.sampler import attending
from agentrl_jax.sampler.cache import PrefixCache
from agentrl_jax.sampler.compute import MOST_DRAWS, Stride, Work
from agentrl_jax.sampler.reply import Reply

_SMALLEST = 8
LONGEST_STRIDE = 16


def power_of_two(count: int) -> int:
    return max(_SMALLEST, 1 << (count - 1).bit_length())


def _padded(values: Sequence | np.ndarray, size: int, fill: int = 0, dtype: type = np.int32) -> np.ndarray:
    out: np.ndarray = np.full(size, fill, dtype)
    out[: len(values)] = values
    return out


def _work(
    cache: PrefixCache, forest: Forest, queries: np.ndarray, seeing: np.ndarray, size: int, cpu: bool
) -> tuple[Work, Tiling]:
    """Each of the nodes `queries` sees the node at its place in `seeing`, which is sorted, and that one's ancestors."""
    slots, before = forest.tokens, np.cumsum(np.bincount(seeing + 1, minlength=len(forest.tokens) + 1))
    first, end = before[:-1], before[forest.end]
    seen = first < end
    keys, first, end = slots[seen], first[seen], end[seen]
    tiling = attending.choose(first, end, size, cpu)
    room = min(tiling.width * tiling.keys, cache.slots) if tiling.once else cache.slots  # no tiling has two shapes
    work = Work(
        _padded(cache.token[slots[queries]], size),
        _padded(forest.depth[queries], size),
        _padded(slots[queries], size, fill=cache.slots),
        *(_padded(x, room) for x in (keys, first, end)),
    )
    return work, tiling


def next_pass(cache: PrefixCache, paths: Sequence[np.ndarray], most: int, cpu: bool) -> tuple[Work, Tiling]:
    """The first of the paths' tokens that are not computed yet."""
    forest = merge(paths)
    new = np.flatnonzero(~cache.computed[forest.tokens])
    size = min(power_of_two(len(new)), most)
    if size > 4 * _SMALLEST and len(new) < 0.75 * size:
        size //= 2  # a full pass now; the rest joins the next one
    return _work(cache, forest, new[:size], new[:size], size, cpu)


def stride(cache: PrefixCache, paths: Mapping[Reply, np.ndarray], passes: int) -> tuple[list[Reply], Stride, Tiling]:
    """Passes over the last slots of each path, all but the first of which are empty. Also the order of the replies."""
    forest, given, size = merge(list(paths.values())), list(paths), power_of_two(len(paths))
    nodes = np.array([path[-passes:] for path in forest.paths])
    order = np.argsort(nodes[:, -1])
    replies, nodes = [given[index] for index in order], nodes[order]
    work, tiling = _work(cache, forest, nodes[:, 0], nodes[:, -1], size, cpu=False)

    born, slots = np.zeros(len(work.keys), np.int8), np.full((LONGEST_STRIDE, size), cache.slots, np.int32)
    uniform = np.zeros(slots.shape, np.float32)
    born[nodes], slots[:passes, : len(replies)] = np.arange(passes), forest.tokens[nodes].T
    uniform[:passes, : len(replies)] = np.transpose([reply.uniform[len(reply.tokens) :][:passes] for reply in replies])
    return replies, Stride(work, born, slots, uniform), tiling


def draws(replies: Sequence[Reply], slots: Sequence[int]) -> tuple[tuple, tuple]:
    """For `compute.draw`: slots and uniform, and then candidates, allowed and within. All replies are of one kind."""
    constrained = replies[0].choices is not None
    size = max(power_of_two(len(replies)), MOST_DRAWS * constrained)  # those are cheap, so one shape serves
    places = _padded(slots, size), _padded([r.uniform[len(r.tokens)] for r in replies], size, dtype=np.float32)
    if not constrained:
        return places, (None, None, None)
    candidates, allowed = candidate_table([tuple(reply.choices or ()) for reply in replies], size)
    if not any(reply.within for reply in replies):
        return places, (candidates, allowed, None)
    within = allowed.copy()
    for row, reply in zip(within, replies, strict=False):
        row &= np.isin(candidates, list(reply.within or reply.choices or ()))
    return places, (candidates, allowed, within)
