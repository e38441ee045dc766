"""GRSD: the policy reflects on its episodes, and the guidance that it draws from them makes it its own teacher."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import UserFunction, by_group, group_relative, mean_over, transcript
from agentrl_jax.algorithms.recipe import DUAL_CLIP, Batch, Recipe, takes
from agentrl_jax.algorithms.signals import GROUPS
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import advantages, credit, losses
from agentrl_jax.kernels.types import NonNegative
from agentrl_jax.terms import Loss, Terms

REFLECT = "Here is an attempt at a task.\n\n{}\n\nThe attempt {}. Say briefly which decisions led to that."
CONTRAST = (
    "Here are reflections on attempts at one task.\n\nOn successes:\n{}\n\nOn failures:\n{}\n\n"
    "Compare them, and write brief guidance for the next attempt: what to do, and what to avoid."
)
GUIDANCE = "Guidance for this task:\n{}"


def _judged(batch: Batch, judge: UserFunction, episodes: Sequence[Episode], written: Sequence[Episode]) -> Terms:
    """The reflections' terms, with GRPO's advantage of their scores."""
    scores = judge.numbers(batch, episodes, [one.turns[0].text for one in written])
    terms, groups = Terms.from_episodes(written), np.array([episode.job.group for episode in episodes])
    advantage = np.asarray(advantages.grpo(scores, groups, ddof=0))
    return replace(terms, group=groups, coefficient=advantage[:, None] * terms.mask)


@takes(credit.grsd)
def grsd(
    *,
    lam: NonNegative = 0.5,
    anneal: PositiveInt | None = None,
    reflection_tokens: PositiveInt = 256,
    judge: str | None = None,
    judge_weight: NonNegative = 0.01,
    **options: Any,
) -> Recipe:
    """Acts on groups with both a success and a failure. With `anneal`, `lam` falls linearly to 0.

    `judge` names a function of an episode and its reflection's text. The reflections are then trained on its scores.
    """
    scorer = UserFunction(judge, "judge") if judge else None

    def advantage(batch: Batch) -> ArrayLike:
        terms, base = batch.terms, group_relative(batch)
        groups = {group: [batch.episodes[i] for i in members] for group, members in by_group(batch.episodes).items()}
        mixed = {group: members for group, members in groups.items() if len({e.success for e in members}) == 2}
        strength = lam * max(1 - (batch.iteration - 1) / (anneal or math.inf), 0)
        batch.log(guided_groups=len(mixed) * (strength > 0), lam=strength)
        if not (mixed and strength):
            return base
        episodes = [episode for members in mixed.values() for episode in members]
        asked = [REFLECT.format(transcript(e), "succeeded" if e.success else "failed") for e in episodes]
        written = batch.trainer.write(asked, reflection_tokens)
        if scorer:
            batch.asides = _judged(batch, scorer, episodes, written)
        texts = {episode: one.turns[0].text for episode, one in zip(episodes, written, strict=True)}
        contrasts = [
            CONTRAST.format(*("\n".join(f"- {texts[e]}" for e in members if e.success == won) for won in (True, False)))
            for members in mixed.values()
        ]
        guidance = dict(zip(mixed, batch.trainer.write(contrasts, reflection_tokens), strict=True))
        notes = [GUIDANCE.format(guidance[group].turns[0].text) if group in mixed else "" for group in terms.group]
        valid = np.isin(terms.group, list(mixed))
        teacher = batch.trainer.score(terms, terms.mask & valid[:, None], notes=notes, where="start").logp
        return credit.grsd(base, teacher, terms.old_logp, terms.mask, terms.group, valid, lam=strength, **options)

    reflection = Loss(
        "reflection",
        lambda x: losses.ppo(x.logp, x.old_logp, x.coefficient, x.mask, **DUAL_CLIP),
        lambda terms: judge_weight * mean_over(terms.mask & ~terms.acted) * (terms.coefficient != 0),
        tokenwise=True,
    )
    return Recipe(advantage=advantage, loss_args=DUAL_CLIP, extra_losses=[reflection] * bool(judge), needs=[GROUPS])
