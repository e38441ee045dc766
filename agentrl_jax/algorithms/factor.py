"""FACTOR: how much credit each action gets, from a calibrated value head, and then where among its tokens."""

from statistics import fmean, pstdev
from typing import Annotated, Any

import numpy as np
import optax
from annotated_types import Ge, Lt
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms import value
from agentrl_jax.algorithms.parts import by_group, continuations_of, distillation, mean_over, observations
from agentrl_jax.algorithms.recipe import Batch, Recipe, State, takes
from agentrl_jax.algorithms.signals import GROUPS, RESTORING, Trainer
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages, credit
from agentrl_jax.kernels.advantages.temporal import Baseline
from agentrl_jax.kernels.types import Count, Fraction, NonNegative, Positive
from agentrl_jax.requests import Branch

FEEDBACK = "In hindsight, the reply below is answered with: {}"


def checkpoints(turns: int, rng: np.random.Generator) -> list[int]:
    """The turns of an episode to continue from: one in each half, if it is long enough."""
    if turns < 4:
        return [turns // 2] * (turns > 1)
    return [int(rng.integers(turns // 2)), int(rng.integers(turns // 2, turns))]


def value_targets(
    batch: Batch, baseline: Baseline, continuations: int, max_turns: int
) -> tuple[list[int], list[float]]:
    """Checkpoints as rows of the batch, and the mean outcome of the policy's continuations from each."""
    episodes, starts = batch.episodes, np.flatnonzero(np.asarray(batch.steps.turn) == 0).tolist()
    places = [(i, turn) for i, episode in enumerate(episodes) for turn in checkpoints(len(episode.turns), batch.rng)]
    branches = [Branch(source=episodes[i], turn=turn, max_turns=max_turns) for i, turn in places]
    answers = continuations_of(batch, branches, continuations)
    totals = {group: [episodes[i].reward for i in members] for group, members in by_group(episodes).items()}

    def outcome(episode: Episode, turn: int) -> float:
        if baseline != "standardize":  # what is still to come, since the credits count earlier rewards themselves
            return sum(later.reward for later in episode.turns[turn:])
        group = totals[episode.job.group]
        return (episode.reward - fmean(group)) / (pstdev(group) + 1e-8) if pstdev(group) >= 1e-6 else 0.0

    targets = [
        fmean(outcome(e, x.turn) for e in played or [x.source]) for x, played in zip(branches, answers, strict=True)
    ]
    return [starts[i] + turn for i, turn in places], targets


def _state(trainer: Trainer) -> State:
    critic, none = value.new_critic(trainer.hidden_size), np.zeros(0, np.float32)
    buffer = {"hidden": none.reshape(0, trainer.hidden_size), "target": none, "iteration": np.zeros(0, np.int32)}
    return {"critic": critic, "target_head": critic["head"], "buffer": buffer}


@takes(credit.factor)
def factor(
    *,
    baseline: Baseline = "leave_one_out",
    warmup: Count = 10,
    anneal: PositiveInt = 50,
    eta: Fraction = 0.7,
    distill: NonNegative = 1.0,
    continuations: PositiveInt = 4,
    continuation_turns: PositiveInt = 15,
    buffer_iterations: PositiveInt = 10,
    critic_steps: PositiveInt = 1,
    critic_rate: Positive = 1e-4,
    target_decay: Annotated[float, Ge(0), Lt(1)] = 0.995,
    **options: Any,
) -> Recipe:
    """TD credit and token allocation begin after `warmup`. `eta` and `distill` fall linearly to 0 at `anneal`."""

    def calibrate(batch: Batch, hidden: np.ndarray) -> None:
        state, (rows, targets) = batch.state, value_targets(batch, baseline, continuations, continuation_turns)
        recent = state["buffer"]["iteration"] > batch.iteration - buffer_iterations
        new = {"hidden": hidden[rows], "target": targets, "iteration": [batch.iteration] * len(rows)}
        state["buffer"] = buffer = {
            name: np.concatenate([old[recent], np.asarray(new[name], old.dtype)])
            for name, old in state["buffer"].items()
        }
        state["critic"], loss = value.fit(
            state["critic"], buffer["hidden"], buffer["target"], batch.rng, steps=critic_steps, rate=critic_rate
        )
        state["target_head"] = optax.incremental_update(state["critic"]["head"], state["target_head"], 1 - target_decay)
        batch.log(value_loss=loss, value_targets=len(buffer["target"]))

    def advantage(batch: Batch) -> ArrayLike:
        hidden = batch.trainer.features(batch.terms)
        calibrate(batch, hidden)
        values = value.predict(batch.state["target_head"], hidden)
        batch.log(value=values.mean())
        return advantages.factor(batch.steps, values, baseline=baseline, warmup=batch.iteration <= warmup)

    def token_credit(batch: Batch, td: np.ndarray) -> ArrayLike:
        terms, left = batch.terms, max(1 - batch.iteration / anneal, 0)
        share, teacher_logp = eta * left * (batch.iteration > warmup), terms.old_logp
        batch.terms = terms.with_signals(distill=np.float32(distill * left) * terms.is_action)
        if (share or distill * left) and terms.is_action.any():
            notes = [FEEDBACK.format(text) for episode in batch.episodes for text in observations(episode)[1:]]
            scores = batch.trainer.score(terms, terms.is_action, notes=notes, hidden=distill > 0)
            teacher_logp = scores.logp
            if distill:
                batch.terms = batch.terms.with_teacher(scores, batch.trainer.output_layer())
        actions = np.asarray(credit.factor(td, teacher_logp, terms.old_logp, terms.is_action, eta=share, **options))
        outcome = np.asarray(advantages.factor_outcome(batch.steps, baseline=baseline))

        # An action with no token to train keeps its credit, so it counts as that.
        lengths = terms.is_action.sum(axis=1)
        given = np.bincount(terms.episode, np.where(lengths > 0, actions.sum(axis=1) / np.maximum(lengths, 1), td))
        batch.log(conservation_error=np.abs(batch.by_step(given) - outcome).max(), eta=share, distill=distill * left)
        return np.where(terms.is_action, actions, outcome[:, None])

    return Recipe(
        advantage=advantage,
        token_credit=token_credit,
        reduction="action-mean",
        extra_losses=[distillation(lambda t: t.signals["distill"] * mean_over(t.is_action))],
        state=_state,
        needs=[RESTORING] + [GROUPS] * (baseline != "none"),
    )
