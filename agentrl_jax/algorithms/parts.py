"""Small pieces that several recipes use."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from agentrl_jax.algorithms.recipe import Batch
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages
from agentrl_jax.terms import Loss, Terms


def group_relative(batch: Batch) -> np.ndarray:
    """What `grpo` gives with its defaults: the base of the methods that reweight GRPO's advantage."""
    return np.asarray(advantages.episode_advantage(batch.steps, episode_stats="trajectories"))


def mean_over(mask: np.ndarray) -> np.ndarray:
    """The weights of a mean over these tokens."""
    return mask / np.float32(max(mask.sum(), 1))


# The mean of `-weight * logp` over the tokens to which the signal "imitate" gives a weight.
IMITATION = Loss("imitation", lambda x: -x.logp, lambda t: t.signals["imitate"] * mean_over(t.signals["imitate"] != 0))


def observations(episode: Episode) -> list[str]:
    """The one before each turn, and the one after the last."""
    return [*(turn.observation for turn in episode.turns), episode.last_observation]


def transcript(episode: Episode) -> str:
    lines = [f"{turn.observation}\n> {turn.action}" for turn in episode.turns]
    return "\n".join(filter(None, [episode.goal, *lines, episode.last_observation]))


def by_group(episodes: Sequence[Episode]) -> dict[int, list[int]]:
    """The indices of each group's episodes."""
    groups: dict[int, list[int]] = {}
    for index, episode in enumerate(episodes):
        groups.setdefault(episode.job.group, []).append(index)
    return groups


class EpisodeRows:
    """For kernels whose row is an episode: its turns' chosen tokens, end to end."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._counts = terms, terms.mask.sum(axis=1)
        self._lengths = np.bincount(terms.episode, self._counts).astype(int)
        self.mask = np.arange(1 << int(max(self._lengths.max(), 16) - 1).bit_length()) < self._lengths[:, None]
        self.first_steps = np.unique(terms.episode, return_index=True)[1]

    def gather(self, x: ArrayLike) -> np.ndarray:
        """From [steps, tokens], or [steps, 1]."""
        return self.fill(np.broadcast_to(x, self._terms.mask.shape)[self._terms.mask])

    def fill(self, flat: np.ndarray) -> np.ndarray:
        """From one value for each chosen token."""
        rows = np.zeros(self.mask.shape, flat.dtype)
        rows[self.mask] = flat
        return rows

    def scatter(self, rows: ArrayLike) -> np.ndarray:
        """Back to [steps, tokens]."""
        x = np.zeros(self._terms.mask.shape, np.float32)
        x[self._terms.mask] = np.asarray(rows)[self.mask]
        return x

    def rewards(self, step_rewards: ArrayLike) -> np.ndarray:
        """Each reward on the last token chosen before it, so that a forced turn's is not lost."""
        episode, rows = self._terms.episode, np.zeros(self.mask.shape, np.float32)
        last = np.cumsum(self._counts) - (np.cumsum(self._lengths) - self._lengths)[episode] - 1
        np.add.at(rows, (episode, np.maximum(last, 0)), step_rewards)
        return rows
