"""SelSkill: preferences between whole episodes, and between continuations that branch at an uncertain turn."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import by_group
from agentrl_jax.algorithms.recipe import Batch, Recipe
from agentrl_jax.algorithms.signals import GROUPS, RESTORING
from agentrl_jax.episodes import Episode, Turn
from agentrl_jax.errors import RunError
from agentrl_jax.kernels import losses
from agentrl_jax.kernels.steps import bucket, pad_rows
from agentrl_jax.kernels.types import Count, Positive
from agentrl_jax.requests import Branch
from agentrl_jax.terms import Loss, Scores, Terms

Pair = tuple[Episode, Episode]  # the chosen and the rejected, each cut down to the turns that are trained


def _cut(pair: Pair, start: int, end: int | None = None) -> Pair:
    return replace(pair[0], turns=pair[0].turns[start:end]), replace(pair[1], turns=pair[1].turns[start:end])


def episode_pairs(group: Sequence[Episode]) -> Iterator[Pair]:
    """Each success against a failure, in turn, from the first reply that differs."""
    wins, defeats = ([episode for episode in group if episode.success == won] for won in (True, False))
    for index in range(max(len(wins), len(defeats)) if wins and defeats else 0):
        pair = wins[index % len(wins)], defeats[index % len(defeats)]
        differs = [a.text != b.text for a, b in zip(pair[0].turns, pair[1].turns, strict=False)]
        if any(differs):
            yield _cut(pair, differs.index(True))


def step_pairs(continuations: Sequence[Episode], turn: int, skill: str | None, turns: int) -> Iterator[Pair]:
    """Success beats failure, and a shorter success a longer one, if they chose differently at the branch."""

    def choice(episode: Episode) -> object:
        action = episode.turns[turn].action
        return bool(re.search(skill, action)) if skill else action

    for a, b in permutations(continuations, 2):
        better = a.success and (not b.success or len(a.turns) < len(b.turns))
        if better and choice(a) != choice(b) and all(later.valid for later in a.turns[turn:]):
            yield _cut((a, b), turn, turn + turns)


def branch_points(episode: Episode, skill: str | None, count: int) -> list[int]:
    """The `count` skill calls and the `count` other actions whose first ten tokens were least certain."""

    def entropy(turn: Turn) -> float:
        action = slice(*turn.action_span)
        return float(np.mean(turn.entropy[action][turn.chosen[action]][:10].tolist() or [0]))

    ranked = sorted((-doubt, t) for t, turn in enumerate(episode.turns) if (doubt := entropy(turn)) > 0)
    calls = [t for _, t in ranked if skill and re.search(skill, episode.turns[t].action)]
    return calls[:count] + [t for _, t in ranked if t not in calls][:count]


@jax.jit
@jax.value_and_grad
def _pair_loss(h: Array, real: Array, beta: float) -> Array:
    """The mean loss of pairs, from each side's mean log-ratio, [pairs, 2, 1]."""
    mask = jax.numpy.broadcast_to(real[:, None, None], h.shape)
    return losses.reduce(losses.preference(h, 0 * h, mask, beta=beta), real)


def selskill(
    *,
    skill: str | None = None,
    beta: Positive = 0.1,
    branch_episodes: Count = 1,
    points: PositiveInt = 3,
    continuations: PositiveInt = 2,
    pair_turns: PositiveInt = 3,
) -> Recipe:
    """`skill` is a pattern for the actions that invoke a skill. Without one, any two different actions can be a pair.

    `branch_episodes` of each group are branched, with `continuations` that invoke and as many that skip.
    """
    try:
        re.compile(skill or "")
    except re.error as error:
        raise RunError(f"algorithm.args.skill is not a valid pattern: {error}") from None
    firsts = [(skill, invoke) if skill else None for invoke in (True, False) for _ in range(continuations)]

    def plan(batch: Batch) -> Sequence[Episode]:
        played = batch.trainer.play(batch.trainer.draw_tasks())
        groups = [[played[i] for i in members] for members in by_group(played).values()]
        whole = [pair for group in groups for pair in episode_pairs(group)]
        places = [(e, t) for group in groups for e in group[:branch_episodes] for t in branch_points(e, skill, points)]
        answers = iter(batch.trainer.branch([Branch(source=e, turn=t, first=x) for e, t in places for x in firsts]))
        branched = [(t, [answer for _ in firsts if (answer := next(answers))]) for _, t in places]
        local = [pair for t, continued in branched for pair in step_pairs(continued, t, skill, pair_turns)]
        batch.log(episode_pairs=len(whole), step_pairs=len(local))
        return [side for pair in whole + local for side in pair]

    def advantage(batch: Batch) -> ArrayLike:
        # The reference is the policy that played. Scored by the learner, it leaves no gap at the first update.
        terms = batch.terms.with_signals(played_logp=batch.trainer.score(batch.terms).logp)
        batch.terms = replace(terms, unit=terms.episode // 2)
        return np.where(terms.episode % 2, -1, 1)

    def reweigh(batch: Batch, terms: Terms, now: Scores) -> ArrayLike:
        """Minus the loss's derivative by each log-prob, so that a pair need not fit in one micro-batch."""
        side = np.unique(terms.episode, return_inverse=True)[1]
        tokens = np.maximum(np.bincount(side, terms.mask.sum(axis=1)), 1)
        h = np.float32(np.bincount(side, (now.logp - terms.signals["played_logp"]).sum(axis=1)) / tokens)
        columns = h.reshape(-1, 2, 1), np.ones(len(tokens) // 2, bool)
        loss, slope = _pair_loss(*(pad_rows(x, bucket(len(x))) for x in columns), beta)
        batch.log(preference_loss=loss)
        return -(np.ravel(slope)[side] / tokens[side])[:, None]

    return Recipe(
        plan=plan,
        advantage=advantage,
        reweigh=reweigh,
        loss=None,
        extra_losses=[Loss("pairs", lambda x: -x.logp, lambda terms: terms.coefficient)],
        needs=[GROUPS, RESTORING],
    )
