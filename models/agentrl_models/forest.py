"""Merging sequences into prefix trees, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Forest(NamedTuple):
    """Prefix trees laid out depth first. Node i descends from node j, or is it, when `j <= i < end[j]`."""

    tokens: np.ndarray
    depth: np.ndarray
    end: np.ndarray
    paths: list[np.ndarray]  # for each sequence, in the order given, the node of each of its tokens


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    first = (a[:length] != b[:length]).tobytes().find(1)
    return length if first < 0 else first


def prefix_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """An order in which the sequences that share a prefix are adjacent."""
    return sorted(range(len(sequences)), key=lambda i: np.asarray(sequences[i], np.int32).tobytes())


def merge(sequences: Sequence[np.ndarray]) -> Forest:
    """One node for each distinct prefix of the sequences."""
    longest = max(map(len, sequences), default=0)
    path = np.zeros(longest, np.int32)
    paths = [path] * len(sequences)
    branches = []
    previous, size = path[:0], 0
    for index in prefix_order(sequences):
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        branches.append((size, shared, sequence[shared:]))
        path[shared : len(sequence)] = np.arange(size, size + len(sequence) - shared)
        paths[index] = path[: len(sequence)].copy()
        previous, size = sequence, size + len(sequence) - shared

    tokens, depth, end = np.zeros((3, size), np.int32)
    closes = np.full(longest, size)  # by depth, the first later node that is no deeper
    for start, shared, branch in reversed(branches):
        nodes = slice(start, start + len(branch))
        tokens[nodes] = branch
        depth[nodes] = np.arange(shared, shared + len(branch))
        end[nodes] = closes[shared : shared + len(branch)]
        closes[shared:] = start
    return Forest(tokens, depth, end, paths)
