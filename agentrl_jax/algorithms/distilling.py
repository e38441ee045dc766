"""Methods in which a teacher scores the sampled tokens: OCSD, StepOPSD and SCOPE."""

import re
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import MinLen
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import IMITATION, EpisodeRows, group_relative, observations, transcript
from agentrl_jax.algorithms.recipe import DUAL_CLIP, Batch, Recipe, takes
from agentrl_jax.algorithms.signals import GROUPS
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import credit
from agentrl_jax.kernels.types import Fraction

PLACEHOLDER = "[not shown]"
EXAMPLE = "A successful attempt at this task:\n{}"


def future(episode: Episode, turn: int, *, shown: bool) -> str:
    """OCSD's block: the next observation, and if there are more, the next action's verb and what followed that."""
    seen = [text if shown else PLACEHOLDER for text in observations(episode)[turn + 1 : turn + 3]]
    lines = [f"Next observation: {seen[0]}"]
    if len(seen) > 1:
        generic = re.sub(r"(\w+)\W.*", r"\1 ...", episode.turns[turn + 1].action, count=1, flags=re.DOTALL)
        lines += [f"Next action: {generic}", f"Observation after that: {seen[1]}"]
    return "\n".join(lines)


@takes(credit.ocsd)
def ocsd(*, ratio: Fraction = 0.2, **options: Any) -> Recipe:
    """The most surprising `ratio` of an episode's turns are scored with and without what came after them."""

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        terms, places = batch.terms, [(episode, t) for episode in batch.episodes for t in range(len(episode.turns))]
        ahead = np.array([any(observations(episode)[t + 1 : t + 3]) for episode, t in places], np.float32)
        selected = np.asarray(
            credit.ocsd_select(batch.steps, advantage, ahead, terms.old_logp, terms.mask, ratio=ratio)
        )
        views = [[future(*place, shown=shown) for place in places] for shown in (True, False)]
        full, ablated = (batch.trainer.score(terms, terms.mask & selected[:, None], notes=view).logp for view in views)
        batch.log(selected=selected.mean())
        return credit.ocsd(advantage, full, ablated, terms.mask, selected, **options)

    return Recipe(advantage=group_relative, token_credit=token_credit, loss_args=DUAL_CLIP, needs=[GROUPS])


@takes(credit.stepopsd)
def stepopsd(
    *,
    lambda_mix: Fraction = 0.2,
    anneal: PositiveInt = 50,
    refresh: PositiveInt = 10,
    spans: Literal["action", "reply"] = "action",
    **options: Any,
) -> Recipe:
    """The teacher is a snapshot, renewed every `refresh` iterations. For a failure it sees the group's first success.

    `lambda_mix` falls linearly to 0 over `anneal` iterations.
    """

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        terms, mix = batch.terms, lambda_mix * max(1 - (batch.iteration - 1) / anneal, 0)
        batch.log(lambda_mix=mix)
        if not mix:
            return advantage[:, None]
        if (batch.iteration - 1) % refresh == 0:
            batch.state["teacher"] = batch.trainer.snapshot()
        examples = {e.job.group: EXAMPLE.format(transcript(e)) for e in reversed(batch.episodes) if e.success}
        notes = ["" if e.success else examples.get(e.job.group, "") for e in batch.episodes for _ in e.turns]
        scored = (terms.is_action if spans == "action" else terms.mask) & (advantage != 0)[:, None]
        teacher = batch.trainer.score(terms, scored, notes=notes, where="start", model=batch.state["teacher"]).logp
        rows, turn = EpisodeRows(terms), np.asarray(batch.steps.turn)[:, None]
        logps, step_ids = map(rows.gather, (teacher, terms.old_logp)), rows.gather(np.where(scored, turn, -1))
        # As multipliers of the sign, because the penalty for an invalid turn makes an episode's advantages differ.
        sign = np.sign(np.bincount(terms.episode, advantage))
        shaped = credit.stepopsd(sign, *logps, rows.mask, step_ids, lambda_mix=mix, **options)
        return advantage[:, None] * np.where(batch.by_step(sign)[:, None], np.abs(rows.scatter(shaped)), 1)

    return Recipe(
        advantage=group_relative,
        token_credit=token_credit,
        loss_args=DUAL_CLIP,
        state=lambda trainer: {"teacher": trainer.snapshot()},
        needs=[GROUPS],
    )


@takes(credit.scope)
def scope(*, teacher: Annotated[str, MinLen(1)], **options: Any) -> Recipe:
    """Successes are imitated, and failures distilled from `teacher`: a hub name or folder with the same tokenizer."""

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        terms, rows = batch.terms, EpisodeRows(batch.terms)
        correct, groups = np.array([episode.success for episode in batch.episodes]), terms.group[rows.first_steps]
        wrong = terms.mask & ~batch.by_step(correct)[:, None]
        teacher_logp = batch.trainer.score(terms, wrong, model=teacher).logp
        weights = credit.scope(*map(rows.gather, (terms.old_logp, teacher_logp)), rows.mask, groups, correct, **options)
        batch.terms = terms.with_signals(imitate=batch.by_step(weights.student)[:, None] * terms.mask)
        gap = (teacher_logp - terms.old_logp) * wrong
        batch.log(teacher_gap=gap.sum() / max(wrong.sum(), 1))
        return batch.by_step(weights.teacher)[:, None] * gap

    return Recipe(token_credit=token_credit, extra_losses=[IMITATION], models=[teacher])
