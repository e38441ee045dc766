"""Methods that judge a turn by what follows it: PAV, ProRL and Hi-Agent's foresight."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import UserFunction, continuations_of, likelihood, only_turn, pattern, rescored
from agentrl_jax.algorithms.recipe import Batch, Recipe, takes
from agentrl_jax.algorithms.signals import FREE_TEXT, GROUPS, RESTORING, Need
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages
from agentrl_jax.requests import Branch


@takes(advantages.pav, but=["best_of"])
def pav(
    *, prover: str | None = None, continuations: PositiveInt = 4, best_of: PositiveInt = 4, **options: Any
) -> Recipe:
    """`prover(episode, turn)` is the chance of success before a turn.

    Without it, the prover is the best of `best_of` tries of the policy, measured by `continuations` from each state.
    """
    given = UserFunction(prover, "prover") if prover else None

    def advantage(batch: Batch) -> ArrayLike:
        places = [(episode, turn) for episode in batch.episodes for turn in range(len(episode.turns))]
        if given:
            return advantages.pav(batch.steps, given.numbers(batch, *zip(*places, strict=True)), **options)
        keys = [(e.job.group, turn, e.turns[turn].state) for e, turn in places]
        states = {key: Branch(source=e, turn=turn) for key, (e, turn) in zip(keys, places, strict=True)}
        played = zip(states.items(), continuations_of(batch, list(states.values()), continuations), strict=True)
        rates = {key: fmean(e.success for e in answers or [branch.source]) for (key, branch), answers in played}
        return advantages.pav(batch.steps, np.float32([rates[key] for key in keys]), best_of=best_of, **options)

    return Recipe(advantage=advantage, needs=[GROUPS] + [RESTORING] * (not prover))


@takes(advantages.prorl, but=["mean", "std"])
def prorl(*, warmup: PositiveInt = 10, stop: str | None = None, **options: Any) -> Recipe:
    """The rewards' statistics are frozen after `warmup` iterations. `stop` matches an action that only stops."""
    stopping = pattern(stop, "stop") if stop else None

    def advantage(batch: Batch) -> ArrayLike:
        stops = np.array([bool(stopping and stopping.search(turn.action)) for turn in batch.terms.turns])
        if batch.iteration <= warmup:
            batch.state["sums"] += (np.asarray(batch.steps.reward, float)[~stops, None] ** np.arange(3)).sum(axis=0)
        count, total, squares = batch.state["sums"].tolist()
        mean = total / max(count, 1)
        std = math.sqrt(max(squares - total * mean, 0) / max(count - 1, 1))
        batch.log(mean=mean, std=std)
        return advantages.prorl(batch.steps, stops, mean=mean, std=std, **options)

    policy = likelihood("policy", lambda terms: terms.coefficient / len(np.unique(terms.episode)))
    return Recipe(advantage=advantage, loss=None, extra_losses=[policy], state={"sums": np.zeros(3)}, needs=[GROUPS])


@takes(advantages.foresight)
def hi_agent(*, judge: str | None = None, tries: PositiveInt = 4, **options: Any) -> Recipe:
    """A reply's reasoning is the subgoal, and its action the execution. One policy writes both.

    At a random turn of an episode of each task, a group of subgoals is drawn, and each is tried `tries` times, to the
    episode's end. `judge(episode, subgoal)` scores a subgoal itself; without it, only its tries count.
    """
    scorer = UserFunction(judge, "judge") if judge else None

    def plan(batch: Batch) -> Sequence[Episode]:
        tasks, size = batch.trainer.draw_tasks(), batch.trainer.facts.group_size
        anchors = [e for e in batch.trainer.play(tasks, [1] * len(tasks)) if e.turns]
        states = [Branch(source=e, turn=int(batch.rng.integers(len(e.turns)))) for e in anchors]
        firsts = [(x, e) for x, own in zip(states, continuations_of(batch, states, size), strict=True) for e in own]
        again = [
            replace(x, begun=tuple(e.turns[x.turn].reply[: e.turns[x.turn].action_span[0]].tolist())) for x, e in firsts
        ]
        subgoals = [batch.trainer.decode(x.begun) for x in again]
        scores = scorer.numbers(batch, [e for _, e in firsts], subgoals) if scorer else np.zeros(len(firsts))
        return rescored(
            batch,
            [
                replace(
                    only_turn(e, x.turn), details={"subgoal": index, "score": scores[index], "tokens": len(x.begun)}
                )
                for index, (x, others) in enumerate(zip(again, continuations_of(batch, again, tries - 1), strict=True))
                for e in [firsts[index][1], *others]
            ],
        )

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        subgoal, score, tokens = (
            np.array([e.details[x] for e in batch.episodes]) for x in ("subgoal", "score", "tokens")
        )
        high, low = advantages.foresight(score, batch.steps.reward, batch.terms.group, subgoal, **options)
        high = np.asarray(high) / np.bincount(subgoal)[subgoal]  # its tokens are there once for each try
        return np.where(np.arange(batch.terms.mask.shape[1]) < tokens[:, None], high[:, None], np.asarray(low)[:, None])

    parsed = Need(lambda facts: bool(facts.parser), "a prompt.parser, to tell a subgoal from its action")
    return Recipe(plan=plan, token_credit=token_credit, needs=[GROUPS, RESTORING, FREE_TEXT, parsed])
