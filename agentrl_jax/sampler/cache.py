"""Which token is in which slot of the KV cache: a prefix tree on the host."""

from collections.abc import Sequence

import numpy as np

_ROOT = -1


class PrefixCache:
    """A slot holds one token in one context. A path, the slots of a sequence, is safe from eviction while held.

    When slots run out, the paths that were released longest ago go first.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.token = np.zeros(slots, np.int32)
        self.computed = np.zeros(slots, bool)
        self.held = 0  # slots on at least one held path
        self._parent = np.zeros(slots, np.int32)
        self._holders = np.zeros(slots, np.int32)
        self._released = np.zeros(slots, np.int64)  # a parent is never older than its child
        self._clock = 0
        self._child: dict[tuple[int, int], int] = {}
        self._free = list(reversed(range(slots)))

    def match(self, tokens: Sequence[int]) -> np.ndarray:
        """The path of the longest known prefix."""
        path, slot, find = [], _ROOT, self._child.get
        for token in tokens:
            if (slot := find((slot, token), _ROOT)) == _ROOT:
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

    def extend(self, path: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """A held path with more tokens, held too."""
        slot, added = int(path[-1]) if len(path) else _ROOT, []
        for token in tokens:
            key = slot, token
            if key not in self._child:
                slot = self._child[key] = (self._free or self._evict()).pop()
                self._parent[slot], self.token[slot], self.computed[slot] = key[0], token, False
            slot = self._child[key]
            self.held += not self._holders[slot]
            self._holders[slot] += 1
            added.append(slot)
        return np.concatenate([path, np.array(added, np.int32)])

    def _evict(self) -> list[int]:
        idle = np.flatnonzero(self._holders == 0)
        ages = self._released[idle]
        victims = idle[ages <= np.quantile(ages, 0.25, method="lower")]
        for key in zip(self._parent[victims].tolist(), self.token[victims].tolist(), strict=True):
            del self._child[key]
        self._free.extend(victims[::-1].tolist())
        return self._free
