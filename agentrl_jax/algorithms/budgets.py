"""Methods that choose where to spend their episodes: DAPO and DynaMO."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Gt, Le
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import by_group, group_relative
from agentrl_jax.algorithms.recipe import DUAL_CLIP, Batch, Recipe, takes
from agentrl_jax.algorithms.signals import COUNTED_TASKS, GROUPS, Facts, Need
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages, credit
from agentrl_jax.kernels.types import NonNegative
from agentrl_jax.terms import Scores, Terms


def dapo(
    *,
    max_rounds: PositiveInt = 10,
    overlong_factor: NonNegative = 1.0,
    overlong_share: Annotated[float, Gt(0), Le(1)] = 0.2,
) -> Recipe:
    """Plays further tasks until `rollout.tasks` groups are not tied, or for `max_rounds`.

    An episode is penalised if its longest free reply reaches into the last `overlong_share` of the length allowed.
    """

    def plan(batch: Batch) -> Sequence[Episode]:
        kept: list[list[Episode]] = []
        for rounds in range(1, max_rounds + 1):  # noqa: B007
            played = batch.trainer.play(batch.trainer.draw_tasks())
            varied = np.asarray(advantages.dapo_filter([e.reward for e in played], [e.job.group for e in played]))
            kept += [[played[i] for i in members] for members in by_group(played).values() if varied[members[0]]]
            if len(kept) >= batch.trainer.facts.tasks:
                break
        kept = kept[: batch.trainer.facts.tasks]
        batch.log(rounds=rounds, kept_groups=len(kept))
        return [episode for group in kept for episode in group] or played

    def rewards(batch: Batch) -> ArrayLike:
        limit = batch.trainer.facts.max_new_tokens
        longest = [max(len(turn.reply) * (turn.allowed is None) for turn in e.turns) for e in batch.episodes]
        shaping = {"max_length": limit, "buffer": overlong_share * limit, "factor": overlong_factor}
        penalty = batch.by_step(advantages.dapo_length_penalty(np.float32(longest), **shaping))
        return batch.steps.reward + penalty * (batch.steps.turn == 0)

    clips = {"eps_high": 0.28, "dual_clip": 10.0}
    return Recipe(plan=plan, rewards=rewards, advantage=group_relative, loss_args=clips, needs=[GROUPS])


@takes(credit.dynamo)
def dynamo(
    *, n_min: Annotated[int, Ge(2)] | None = None, n_max: Annotated[int, Ge(2)] | None = None, **options: Any
) -> Recipe:
    """A group has from `n_min` to `n_max` episodes: by default half of `rollout.group_size`, and one and a half."""

    def bounds(facts: Facts) -> dict[str, int]:
        return {"n_min": n_min or max(facts.group_size // 2, 2), "n_max": n_max or facts.group_size * 3 // 2}

    def plan(batch: Batch) -> Sequence[Episode]:
        tasks, facts = batch.trainer.draw_tasks(), batch.trainer.facts
        history = {task: counts for task, *counts in batch.state["history"].tolist()}
        priority = credit.dynamo_priority(*np.array([history.get(task, [0, 0]) for task in tasks], np.float32).T)
        sizes = credit.dynamo_allocation(priority, budget=len(tasks) * facts.group_size, **bounds(facts)).tolist()
        episodes = batch.trainer.play(tasks, sizes)
        for episode in episodes:
            successes, rollouts = history.get(episode.job.task, [0, 0])
            history[episode.job.task] = [successes + episode.success, rollouts + 1]
        batch.state["history"] = np.array([[task, *counts] for task, counts in history.items()], np.int64)
        batch.log(smallest_group=min(sizes), largest_group=max(sizes))
        return episodes

    def reweigh(batch: Batch, terms: Terms, now: Scores) -> ArrayLike:
        return credit.dynamo(terms.coefficient, now.logp, terms.old_logp, now.entropy, terms.mask, **options)

    between = Need(
        lambda facts: bounds(facts)["n_min"] <= facts.group_size <= bounds(facts)["n_max"],
        "rollout.group_size to lie between algorithm.args.n_min and algorithm.args.n_max",
    )
    return Recipe(
        plan=plan,
        advantage=group_relative,
        reweigh=reweigh,
        loss_args=DUAL_CLIP | {"eps_high": 0.28} | {name: x for name, x in options.items() if name.startswith("eps_")},
        state={"history": np.zeros((0, 3), np.int64)},  # task, successes, episodes
        needs=[GROUPS, COUNTED_TASKS, between],
    )
