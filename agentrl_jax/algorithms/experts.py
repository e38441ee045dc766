"""Methods that learn from the environment's expert: CSO, StepAgent and HABC."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
import optax
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms import value
from agentrl_jax.algorithms.pairs import Pair, dpo, paired
from agentrl_jax.algorithms.parts import UserFunction, continuations_of, expert_reply, likelihood, only_turn, rescored
from agentrl_jax.algorithms.recipe import Batch, Recipe, takes
from agentrl_jax.algorithms.signals import EXPERT, GROUPS, RESTORING
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages
from agentrl_jax.kernels.types import Count, Positive
from agentrl_jax.requests import Branch
from agentrl_jax.terms import Terms


@takes(advantages.cso_select)
def cso(*, prm: str | None = None, beta: Positive = 0.1, reply: str | None = None, **options: Any) -> Recipe:
    """`prm(episode, turn, action)` scores an action at a turn of a failure. Without it, only the expert's is good."""
    scorer = UserFunction(prm, "prm") if prm else None

    def pairs(batch: Batch) -> Sequence[Pair]:
        failures = [episode for episode in batch.trainer.play(batch.trainer.draw_tasks()) if not episode.success]
        asked = [
            Branch(source=e, turn=t, max_turns=1, expert=expert_reply(batch, reply))
            for e in failures
            for t in range(len(e.turns))
        ]
        advised = [
            (x, e.turns[-1].action)
            for x, answer in zip(asked, continuations_of(batch, asked), strict=True)
            for e in answer
        ]
        advised = [(x, action) for x, action in advised if action != x.source.turns[x.turn].action]
        scores = np.tile(np.float32([0, 1]), (len(advised), 1))
        if scorer and advised:
            rows = [
                (x.source, x.turn, each) for x, action in advised for each in (x.source.turns[x.turn].action, action)
            ]
            scores = scorer.numbers(batch, *zip(*rows, strict=True)).reshape(-1, 2)
        selected = np.asarray(advantages.cso_select(scores, np.zeros(len(scores), int), **options).selected)
        critical = [replace(x, max_turns=None) for (x, _), chosen in zip(advised, selected, strict=True) if chosen]
        batch.log(critical_steps=len(critical))
        tried = zip(critical, continuations_of(batch, critical), strict=True)
        verified = [(e, x) for x, answer in tried for e in answer if e.success]
        chosen = rescored(batch, [only_turn(e, x.turn) for e, x in verified])
        return [(e, only_turn(x.source, x.turn)) for e, (_, x) in zip(chosen, verified, strict=True)]

    return paired(pairs, dpo(beta=beta), needs=[EXPERT, RESTORING])


def _beside_the_expert(batch: Batch, reply: str | None) -> list[tuple[Episode, list[Episode]]]:
    """Each of the expert's turns, and a group of the policy's own from the same prefix."""
    shown = batch.trainer.demonstrate(batch.trainer.draw_tasks(), expert_reply(batch, reply))
    places = [Branch(source=e, turn=t, max_turns=1) for e in rescored(batch, shown) for t in range(len(e.turns))]
    answers = continuations_of(batch, places, batch.trainer.facts.group_size)
    found = [
        (only_turn(x.source, x.turn), [only_turn(e, x.turn) for e in own])
        for x, own in zip(places, answers, strict=True)
    ]
    batch.log(agreement=fmean([e.turns[0].action == x.turns[0].action for x, own in found for e in own] or [0]))
    return found


def _last_states(batch: Batch, terms: Terms) -> np.ndarray:
    last = np.arange(terms.mask.shape[1]) == np.array([len(turn.reply) - 1 for turn in terms.turns])[:, None]
    return np.asarray(batch.trainer.score(terms, last, hidden=True).hidden)


def stepagent(
    *,
    variant: Literal["implicit", "inverse"] = "implicit",
    beta: Positive = 0.1,
    reply: str | None = None,
    critic_steps: PositiveInt = 16,
    critic_rate: Positive = 1e-4,
) -> Recipe:
    """The implicit variant prefers the expert's action. The inverse one is rewarded by a head that tells them apart."""

    def pairs(batch: Batch) -> Sequence[Pair]:
        return [
            (x, e) for x, own in _beside_the_expert(batch, reply) for e in own if e.turns[0].action != x.turns[0].action
        ]

    def plan(batch: Batch) -> Sequence[Episode]:
        found = _beside_the_expert(batch, reply)
        agents = [replace(e, job=replace(e.job, group=group)) for group, (_, own) in enumerate(found) for e in own]
        if agents:
            hidden = _last_states(batch, Terms.from_episodes(agents + [x for x, own in found for _ in own]))
            labels = np.repeat(np.float32([0, 1]), len(agents))
            batch.state["critic"], loss = value.fit(
                batch.state["critic"],
                hidden,
                labels,
                batch.rng,
                steps=critic_steps,
                rate=critic_rate,
                error=optax.sigmoid_binary_cross_entropy,
            )
            batch.log(discriminator_loss=loss)
            logits = value.predict(batch.state["critic"]["head"], hidden[: len(agents)]).tolist()
            agents = [replace(e, turns=(replace(e.turns[0], reward=x),)) for e, x in zip(agents, logits, strict=True)]
        return agents

    if variant == "implicit":
        return paired(pairs, dpo(beta=beta), needs=[EXPERT, RESTORING])
    return Recipe(
        plan=plan,
        advantage=lambda batch: advantages.stepagent(batch.steps.reward, batch.terms.group),
        state=lambda trainer: {"critic": value.new_critic(trainer.hidden_size)},
        needs=[EXPERT, RESTORING, GROUPS],
    )


def habc(
    *,
    warmup: Count = 10,
    demonstrations: bool = False,
    reply: str | None = None,
    critic_steps: PositiveInt = 16,
    critic_rate: Positive = 1e-4,
) -> Recipe:
    """Successes are imitated, with more weight on steps that two value heads see as progress after `warmup`."""

    def plan(batch: Batch) -> Sequence[Episode]:
        played = batch.trainer.play(tasks := batch.trainer.draw_tasks())
        shown = rescored(batch, batch.trainer.demonstrate(tasks, expert_reply(batch, reply))) if demonstrations else []
        return played + [replace(episode, details={"demonstrated": True}) for episode in shown]

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        hidden, state = batch.trainer.features(batch.terms), batch.state
        shown = batch.by_step(["demonstrated" in episode.details for episode in batch.episodes])
        heads = [value.predict(state[name]["head"], hidden) for name in ("success", "remaining")]
        weight, labelled, timed, target = map(
            np.asarray, advantages.habc(batch.steps, *heads, shown, warmup=batch.iteration <= warmup)
        )
        for name, rows, targets, error in [
            ("success", labelled, np.asarray(batch.steps.success, np.float32), optax.sigmoid_binary_cross_entropy),
            ("remaining", timed, target, optax.huber_loss),
        ]:
            state[name], loss = value.fit(
                state[name], hidden[rows], targets[rows], batch.rng, steps=critic_steps, rate=critic_rate, error=error
            )
            batch.log(**{f"{name}_loss": loss})
        return weight[:, None]

    return Recipe(
        plan=plan,
        token_credit=token_credit,
        loss=None,
        extra_losses=[likelihood("imitation", lambda terms: terms.coefficient / len(terms))],
        state=lambda trainer: dict.fromkeys(["success", "remaining"], value.new_critic(trainer.hidden_size)),
        needs=[EXPERT] * demonstrations,
    )
