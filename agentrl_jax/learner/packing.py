"""Laying turns out as rows of prefix trees, with terms that point at their nodes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from agentrl_models.forest import common_prefix, merge, prefix_order
from agentrl_models.output import candidate_table

from agentrl_jax.episodes import Turn

TERMS_PER_NODE = 2  # fixed, so that a row's length alone decides its compiled shape
_SHORTEST = 64
_OVERHEAD, _CPU_OVERHEAD = 1024, 128  # tokens that take about as long as one more micro-batch
_CPU_CROWDING = 0.16  # a token's extra cost in the longest row; on a CPU, two rows of 1,024 are as fast as one of 2,048


class Rows(NamedTuple):
    """A micro-batch. The node arrays are [rows, nodes] and the term arrays [rows, terms], real terms first."""

    tokens: np.ndarray
    depth: np.ndarray
    end: np.ndarray
    parent: np.ndarray  # the node whose hidden state predicts the term's token
    target: np.ndarray  # that token, as an index into `candidates` if there are any
    mask: np.ndarray
    step: np.ndarray  # the term's turn
    position: np.ndarray  # and its place in that turn's reply
    candidates: np.ndarray | None  # for constrained turns, every id that some term allows
    allowed: np.ndarray | None  # [rows, terms, candidates]


def row_length(nodes: int) -> int:
    """The least of 64, 128, 192, 256, 384, 512, 768, 1024 that holds the nodes. From there, four to each doubling."""
    power = max(1 << (nodes - 1).bit_length(), _SHORTEST)
    step = max(power // (4 if power <= 1024 else 8), _SHORTEST)
    return max(-(-nodes // step), 1) * step


def pack(
    turns: Sequence[Turn], mask: np.ndarray, *, row_tokens: int, rows: int, longest: int = 0, cpu: bool = False
) -> Iterator[Rows]:
    """Micro-batches of `rows` rows that hold a term for each true cell of `mask`, [steps, tokens].

    A tree too large for a row is split between turns, repeating their ancestors. A turn is never split: one that is
    longer than `row_tokens` gets a longer row. Up to `longest` tokens, rows are twice as long as the longest turn, so
    that a long prompt has room for many of its replies.
    """
    positions = {step: np.flatnonzero(mask[step]) for step in np.flatnonzero(mask.any(axis=1)).tolist()}
    # Nothing after the parent of a turn's last term can matter.
    sequences = {
        step: np.concatenate([turns[step].prompt, turns[step].reply[: where[-1]]]) for step, where in positions.items()
    }
    for constrained in (False, True):
        steps = [step for step in positions if (turns[step].allowed is not None) == constrained]
        steps = [steps[index] for index in prefix_order([sequences[step] for step in steps])]
        shared = [0] + [common_prefix(sequences[a], sequences[b]) for a, b in pairwise(steps)]
        sizes = [
            _Size(step, len(sequences[step]), known, len(positions[step]))
            for step, known in zip(steps, shared, strict=False)
        ]
        roomy = min(row_length(2 * max((size.length for size in sizes), default=1)), longest)
        for filled in _balanced(sizes, max(row_tokens, roomy), rows, cpu):
            length = max(length for length, _ in filled)
            yield _lay_out(
                [[turn.step for turn in row] for _, row in filled], length, rows, turns, sequences, positions
            )


class _Size(NamedTuple):
    step: int
    length: int
    shared: int  # with the turn before it, in prefix order
    terms: int


_Filled = list[tuple[int, list[_Size]]]  # each row's padded length, and its turns


def _balanced(turns: list[_Size], row_tokens: int, rows: int, cpu: bool) -> list[_Filled]:
    """Micro-batches, at the row length that costs least. The last is spread evenly over the devices."""
    capacities = sorted({min(row_length(nodes), row_tokens) for nodes in range(1, row_tokens + _SHORTEST, _SHORTEST)})

    def dealt(capacity: int) -> list[_Filled]:
        filled = _fill(turns, capacity)
        full = sorted(filled[: (len(filled) - 1) // rows * rows], key=lambda row: -row[0])
        rest = [turn for _, row in filled[len(full) :] for turn in row]
        last = next(x for size in capacities if len(x := _fill(rest, size)) <= rows or size == capacity)
        return [full[start : start + rows] for start in range(0, len(full), rows)] + [last]

    def cost(batch: _Filled) -> float:
        length = max(length for length, _ in batch)
        return length * (1 + _CPU_CROWDING * length / row_tokens) + _CPU_OVERHEAD if cpu else length + _OVERHEAD

    options = (dealt(size) for size in reversed(capacities) if 2 * size >= row_tokens and turns)
    return min(options, key=lambda batches: sum(map(cost, batches)), default=[])


def _fill(turns: list[_Size], capacity: int) -> _Filled:
    filled: list[list[_Size]] = []
    used: list[tuple[int, int]] = []  # nodes and terms
    room = 0
    for turn in turns:
        nodes, terms = (used[-1][0] + turn.length - turn.shared, used[-1][1] + turn.terms) if used else (1, 0)
        if nodes > room or terms > room * TERMS_PER_NODE:
            filled.append([turn])
            used.append((turn.length, turn.terms))
            room = row_length(turn.length) if turn.length > capacity else capacity
        else:
            filled[-1].append(turn)
            used[-1] = nodes, terms
    return [
        (row_length(max(n, -(-terms // TERMS_PER_NODE))), row) for (n, terms), row in zip(used, filled, strict=True)
    ]


def _lay_out(
    filled: list[list[int]],
    length: int,
    rows: int,
    turns: Sequence[Turn],
    sequences: dict[int, np.ndarray],
    positions: dict[int, np.ndarray],
) -> Rows:
    forests = [merge([sequences[step] for step in steps]) for steps in filled]
    tokens, depth, end = np.zeros((3, rows, length), np.int32)  # an end of 0 hides a padding node from all
    parent, target, turn_of, position = np.zeros((4, rows, length * TERMS_PER_NODE), np.int32)
    mask = np.zeros(parent.shape, bool)
    choices = []
    for row, (steps, forest) in enumerate(zip(filled, forests, strict=True)):
        for out, values in zip((tokens, depth, end), forest[:3], strict=True):
            out[row, : len(values)] = values
        count = 0
        for step, path in zip(steps, forest.paths, strict=True):
            turn, where = turns[step], positions[step]
            terms = row, slice(count, count := count + len(where))
            parent[terms], target[terms] = path[len(turn.prompt) - 1 + where], turn.reply[where]
            turn_of[terms], position[terms], mask[terms] = step, where, True
            choices += [turn.allowed[index] for index in where] if turn.allowed else []
    if not choices:
        return Rows(tokens, depth, end, parent, target, mask, turn_of, position, None, None)
    candidates, real = candidate_table(choices, len(choices))
    allowed = np.zeros((*mask.shape, len(candidates)), bool)
    allowed[mask] = real
    target[mask] = np.searchsorted(candidates[: real.any(axis=0).sum()], target[mask])
    return Rows(tokens, depth, end, parent, target, mask, turn_of, position, candidates, allowed)
