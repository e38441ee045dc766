"""Small pieces that several recipes use."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from agentrl_jax import plugins
from agentrl_jax.algorithms.recipe import Batch
from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError
from agentrl_jax.kernels import advantages
from agentrl_jax.requests import Branch
from agentrl_jax.terms import Loss, Terms


def group_relative(batch: Batch) -> np.ndarray:
    """What `grpo` gives with its defaults: the base of the methods that reweight GRPO's advantage."""
    return np.asarray(advantages.episode_advantage(batch.steps, episode_stats="trajectories"))


class Outcomes(NamedTuple):
    """One of each for every episode."""

    rewards: np.ndarray
    groups: np.ndarray
    correct: np.ndarray


def outcomes(batch: Batch) -> Outcomes:
    columns = [e.job.group for e in batch.episodes], [e.success for e in batch.episodes]
    return Outcomes(np.bincount(batch.terms.episode, batch.steps.reward).astype(np.float32), *map(np.array, columns))


def pattern(source: str, option: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except re.error as error:
        raise RunError(f"algorithm.args.{option} is not a valid pattern: {error}") from None


class UserFunction:
    """A function that an option names. Its faults are named, and every host gets the same answers."""

    def __init__(self, name: str, option: str) -> None:
        self.key = f"algorithm.args.{option}"
        self._function = plugins.resolve(name, {}, self.key)

    def each(self, batch: Batch, *columns: Sequence[Any]) -> list[Any]:
        def call() -> list[Any]:
            try:
                return [self._function(*row) for row in zip(*columns, strict=True)]
            except Exception as error:
                raise RunError(f"{self.key} failed with {plugins.describe(error)}") from error

        return batch.trainer.once(call)

    def numbers(self, batch: Batch, *columns: Sequence[Any]) -> np.ndarray:
        return self.checked(self.each(batch, *columns), len(columns[0]))

    def checked(self, values: Any, count: int) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError):
            if (numbers := np.array(values, np.float32)).shape == (count,) and np.isfinite(numbers).all():
                return numbers
        raise RunError(f"{self.key} gave scores that are not all finite, or not {count} in number: {values!r:.200}")


def expert_reply(batch: Batch, reply: str | None) -> str:
    """How the expert says an action: by default bare, or in the tags that a built-in parser wants."""
    usual = {"action-tags": "<action>{action}</action>", "think-action": "<think></think><action>{action}</action>"}
    return reply or usual.get(batch.trainer.facts.parser or "", "{action}")


def continuations_of(batch: Batch, branches: Sequence[Branch], count: int = 1) -> list[list[Episode]]:
    """Each branch played `count` times, less those that could not be restored or had no room for a new turn."""
    answers = iter(batch.trainer.branch([branch for branch in branches for _ in range(count)]))
    return [[e for _ in range(count) if (e := next(answers)) and len(e.turns) > branch.turn] for branch in branches]


def only_turn(episode: Episode, turn: int) -> Episode:
    """Cut down to one turn, whose reward is all that was still to come."""
    return replace(episode, turns=(replace(episode.turns[turn], reward=sum(x.reward for x in episode.turns[turn:])),))


def rescored(batch: Batch, episodes: Sequence[Episode]) -> list[Episode]:
    """With the policy's log-probs for every token, those that a branch was made to say too."""
    rows = iter(batch.trainer.score(Terms.from_episodes(episodes)).logp if episodes else ())
    return [replace(e, turns=tuple(replace(t, logp=next(rows)[: len(t.reply)]) for t in e.turns)) for e in episodes]


def mean_over(mask: np.ndarray) -> np.ndarray:
    """The weights of a mean over these tokens."""
    return mask / np.float32(max(mask.sum(), 1))


def likelihood(name: str, weights: Callable[[Terms], np.ndarray]) -> Loss:
    """`-sum(weights * logp)`."""
    return Loss(name, lambda x: -x.logp, weights, tokenwise=True)


def distillation(weights: Callable[[Terms], np.ndarray]) -> Loss:
    """The weighted divergence from the terms' teacher."""
    return Loss("distill", lambda x: x.teacher_kl, weights, tokenwise=True)


def entropy_bonus(name: str, weights: Callable[[Terms], np.ndarray]) -> Loss:
    return Loss(name, lambda x: -x.entropy, weights, tokenwise=True)


# The mean of `-weight * logp` over the tokens to which the signal "imitate" gives a weight.
IMITATION = likelihood("imitation", lambda t: t.signals["imitate"] * mean_over(t.signals["imitate"] != 0))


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


def ragged_mask(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Rows with these many cells, at one of a few widths, so that kernels compile rarely."""
    return np.arange(1 << int(max(16, *lengths) - 1).bit_length()) < np.array(lengths)[:, None]


class EpisodeRows:
    """For kernels whose row is an episode: its turns' chosen tokens, end to end."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._counts = terms, terms.mask.sum(axis=1)
        self._lengths = np.bincount(terms.episode, self._counts).astype(int)
        self.mask = ragged_mask(self._lengths)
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
