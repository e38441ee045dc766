"""Laying turns out as rows of prefix trees, with terms that point at their nodes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from agentrl_models.decoder import candidate_table
from agentrl_models.forest import common_prefix, merge, prefix_order

from agentrl_jax.episodes import Turn

TERMS_PER_NODE = 2  # fixed, so that a row's length alone decides its compiled shape
_SHORTEST = 64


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
    """The least of 64, 128, 192, 256, 384, 512, 768, ... that holds the nodes."""
    power = max(_SHORTEST, 1 << (nodes - 1).bit_length())
    return power * 3 // 4 if power > 128 and nodes <= power * 3 // 4 else power


def pack(turns: Sequence[Turn], mask: np.ndarray, *, row_tokens: int, rows: int) -> Iterator[Rows]:
    """Micro-batches of `rows` rows that hold a term for each true cell of `mask`, [steps, tokens].

    A tree too large for a row is split between turns, repeating their ancestors. A turn is never split: one that is
    longer than `row_tokens` gets a longer row.
    """
    positions = {step: np.flatnonzero(mask[step]) for step in np.flatnonzero(mask.any(axis=1)).tolist()}
    # Nothing after the parent of a turn's last term can matter.
    sequences = {
        step: np.concatenate([turns[step].prompt, turns[step].reply[: where[-1]]]) for step, where in positions.items()
    }
    for constrained in (False, True):
        steps = [step for step in positions if (turns[step].allowed is not None) == constrained]
        steps = [steps[index] for index in prefix_order([sequences[step] for step in steps])]
        filled = _fill(steps, sequences, positions, row_tokens, rows)
        for start in range(0, len(filled), rows):
            yield _lay_out(filled[start : start + rows], rows, turns, sequences, positions)


def _fill(
    steps: list[int], sequences: dict[int, np.ndarray], positions: dict[int, np.ndarray], row_tokens: int, rows: int
) -> list[list[int]]:
    """The turns of each row. `steps` is in prefix order, so a turn adds only what it does not share with the last."""
    lengths = [len(sequences[step]) for step in steps]
    shared = [0] + [common_prefix(sequences[a], sequences[b]) for a, b in pairwise(steps)]
    if rows > 1:  # a small batch is spread over the devices, not left on the first
        row_tokens = min(row_tokens, row_length((sum(lengths) - sum(shared)) // rows + max(lengths, default=0)))
    filled: list[list[int]] = []
    room = term_room = -1
    for step, length, known in zip(steps, lengths, shared, strict=False):
        if length - known > room or len(positions[step]) > term_room:
            filled.append([])
            room, known = max(row_tokens, row_length(length) if length > row_tokens else 0), 0
            term_room = room * TERMS_PER_NODE
        filled[-1].append(step)
        room -= length - known
        term_room -= len(positions[step])
    return filled


def _lay_out(
    filled: list[list[int]],
    rows: int,
    turns: Sequence[Turn],
    sequences: dict[int, np.ndarray],
    positions: dict[int, np.ndarray],
) -> Rows:
    forests = [merge([sequences[step] for step in steps]) for steps in filled]
    most_terms = max(sum(len(positions[step]) for step in steps) for steps in filled)
    length = row_length(max(-(-most_terms // TERMS_PER_NODE), *(len(forest.tokens) for forest in forests)))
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
