"""What a recipe hands to the learner: a term for each sampled token, and the losses to sum over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from jax import Array

from agentrl_jax.episodes import Episode, Turn


@dataclass(frozen=True, kw_only=True, eq=False)
class Terms:
    """Host arrays with one row for each turn. Token arrays are [steps, tokens], padded past each reply."""

    turns: Sequence[Turn]
    group: np.ndarray
    episode: np.ndarray
    mask: np.ndarray  # the tokens that the policy chose
    is_action: np.ndarray  # as against reasoning
    old_logp: np.ndarray
    coefficient: np.ndarray
    signals: dict[str, np.ndarray] = field(default_factory=dict)  # further token arrays, such as "ref_logp"

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode]) -> Self:
        """Terms with the sampler's log-probs, and no credit yet."""
        turns = [turn for episode in episodes for turn in episode.turns]
        lengths = [len(episode.turns) for episode in episodes]
        # A power of two, so that kernels on these arrays compile for few widths.
        shape = len(turns), 1 << (max([16, *(len(turn.reply) for turn in turns)]) - 1).bit_length()
        mask, is_action, logp = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape, np.float32)
        for row, turn in enumerate(turns):
            mask[row, : len(turn.reply)] = turn.chosen
            is_action[row, slice(*turn.action_span)] = True
            logp[row, : len(turn.reply)] = turn.logp
        return cls(
            turns=turns,
            group=np.repeat([episode.job.group for episode in episodes], lengths),
            episode=np.repeat(np.arange(len(episodes)), lengths),
            mask=mask,
            is_action=is_action & mask,
            old_logp=logp,
            coefficient=np.zeros(shape, np.float32),
        )

    def __len__(self) -> int:
        return len(self.turns)

    def select(self, rows: np.ndarray) -> Self:
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        signals = {name: x[rows] for name, x in self.signals.items()}
        return type(self)(turns=[self.turns[row] for row in rows], signals=signals, **arrays)

    def with_signals(self, **signals: np.ndarray) -> Self:
        return replace(self, signals=self.signals | signals)


class Scored(NamedTuple):
    """The terms of a micro-batch, as [rows, terms] on the devices. All terms of a turn are in one row."""

    logp: Array  # under the weights being trained
    entropy: Array
    old_logp: Array
    coefficient: Array
    mask: Array
    is_action: Array
    step: Array  # tells turns apart
    episode: Array
    signals: dict[str, Array]


class Loss(NamedTuple):
    """One part of the objective, `sum(weights * per_term)`.

    `weights` sees a whole mini-batch, before it is split over rows and devices. A turn whose weights are 0 in every
    part is never computed.
    """

    name: str
    per_term: Callable[[Scored], Array]
    weights: Callable[[Terms], np.ndarray]
