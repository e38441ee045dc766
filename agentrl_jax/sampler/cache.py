"""Which token is in which slot of the KV cache: a prefix tree on the host."""

from collections.abc import Sequence

import numpy as np

_ROOT, _NONE = -1, -2


class PrefixCache:
    """A slot holds one token in one context. A path, the slots of a sequence, is safe from eviction while held.

    When slots run out, the paths that were released longest ago go first.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.token = np.zeros(slots, np.int32)
        self.computed = np.zeros(slots, bool)  # never before its parent is
        self.held = 0  # slots on at least one held path
        self._parent = np.zeros(slots, np.int32)
        # Most slots have one child, so whole runs of them are linked and evicted as arrays. The root's cell is last.
        self._child = np.full(slots + 1, _NONE, np.int32)
        self._other_children: dict[tuple[int, int], int] = {}
        self._holders = np.zeros(slots, np.int32)
        self._released = np.zeros(slots, np.int64)  # a parent is never older than its child
        self._clock = 0
        self._free, self._free_count = np.arange(slots)[::-1].copy(), slots  # a stack

    def match(self, tokens: Sequence[int], slot: int = _ROOT) -> np.ndarray:
        """The slots of the longest known prefix, from the root or below `slot`."""
        path, child_of, token_in = [], self._child.data, self.token.data  # faster than arrays, a cell at a time
        for token in tokens:
            child = child_of[slot]
            slot = (
                child if child != _NONE and token_in[child] == token else self._other_children.get((slot, token), _NONE)
            )
            if slot == _NONE:
                break
            path.append(slot)
        return np.array(path, np.int32)

    def cost(self, path: np.ndarray) -> int:
        """How many more slots would be held with this path."""
        return int(np.count_nonzero(self._holders[path] == 0))

    def hold(self, path: np.ndarray) -> None:
        self.held += self.cost(path)
        self._holders[path] += 1

    def release(self, path: np.ndarray) -> None:
        self._clock += 1
        self._holders[path] -= 1
        self._released[path] = self._clock
        self.held -= self.cost(path)

    def take(self, count: int) -> np.ndarray:
        """Held slots that are in no path yet."""
        while self._free_count < count:
            self._evict()
        self._free_count, self.held = self._free_count - count, self.held + count
        taken = self._free[self._free_count :][:count][::-1].copy()
        self._holders[taken], self.computed[taken], self._child[taken] = 1, False, _NONE
        return taken

    def extend(self, path: np.ndarray, tokens: Sequence[int], taken: np.ndarray | None = None) -> np.ndarray:
        """A held path with more tokens, held too.

        A token that is not known yet gets its own slot of `taken`, if that is given. The others of those are freed.
        """
        last = int(path[-1]) if len(path) else _ROOT
        if start := len(known := self.match(tokens, last)):
            self.hold(known)
            last = int(known[-1])
        new = self.take(len(tokens) - start) if taken is None else taken[start : len(tokens)]
        if taken is not None and len(new) < len(taken):
            self.held -= len(taken) - len(new)
            self._give_back(np.concatenate([taken[:start], taken[len(tokens) :]]))
        if len(new):
            self.token[new], self._parent[new[0]] = tokens[start:], last
            self._parent[new[1:]], self._child[new[:-1]] = new[:-1], new[1:]
            if self._child[last] == _NONE:
                self._child[last] = new[0]
            else:
                self._other_children[last, tokens[start]] = int(new[0])
            if not self.computed[last]:
                self.computed[new] = False
        return np.concatenate([path, known, new], dtype=np.int32)

    def _give_back(self, slots: np.ndarray) -> None:
        self._holders[slots] = 0
        self._free[self._free_count :][: len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _evict(self) -> None:
        unheld = self._holders == 0
        unheld[self._free[: self._free_count]] = False
        idle = np.flatnonzero(unheld)
        ages = self._released[idle]
        victims = idle[ages <= np.quantile(ages, 0.25, method="lower")]
        parents = self._parent[victims]
        other = self._child[parents] != victims
        for key in zip(parents[other].tolist(), self.token[victims[other]].tolist(), strict=True):
            del self._other_children[key]
        self._child[parents[~other]] = _NONE
        self._give_back(victims)
