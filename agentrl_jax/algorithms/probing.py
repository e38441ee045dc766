"""Methods that probe the answer after each reasoning step: MIG, SWAP, SPAE and VSRM."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.gating import standardised
from agentrl_jax.algorithms.parts import IMITATION, continuations_of, mean_over, outcomes, pattern, ragged_mask
from agentrl_jax.algorithms.reasoning import ANSWERS, CUE, Reasoning, Split, checked_split, cued, one_reply, step_ends
from agentrl_jax.algorithms.recipe import Batch, Recipe, takes
from agentrl_jax.algorithms.signals import FREE_TEXT, GROUPS, RESTORING
from agentrl_jax.algorithms.temporal import ppo
from agentrl_jax.kernels import advantages, credit, losses, text
from agentrl_jax.kernels.types import Count, Fraction, NonNegative, Positive
from agentrl_jax.requests import Branch
from agentrl_jax.terms import Loss

_NEEDS = GROUPS, FREE_TEXT, ANSWERS
_REFLECTING = r"(?i)\b(wait|but|however|alternatively|hmm|maybe|let me (re)?check)\b"


def mig(
    *,
    split: Split = "paragraph",
    cue: str = CUE,
    process_weight: NonNegative = 1.0,
    imitation_weight: NonNegative = 0.1,
) -> Recipe:
    """Beside the outcome's loss: one on the reasoning, for its gains, and imitation of correct, well-formed replies."""
    checked_split(split)

    def advantage(batch: Batch) -> ArrayLike:
        terms, steps, (_, groups, correct) = batch.terms, Reasoning(batch, split), outcomes(batch)
        gains = np.asarray(credit.mig(*steps.answer_probe(cue), steps.mask)).sum(axis=1)
        thinking = terms.mask & (steps.ids >= 0)
        batch.terms = terms.with_signals(
            process=np.asarray(advantages.grpo(gains, groups))[:, None] * thinking,
            thinking=thinking,
            imitate=np.float32(imitation_weight) * (correct & batch.steps.valid)[:, None] * terms.mask,
        )
        batch.log(gain=gains.mean())
        return standardised(batch)

    process = Loss(
        "process",
        lambda x: losses.ppo(x.logp, x.old_logp, x.signals["process"], x.mask),
        lambda t: (
            process_weight
            * mean_over(t.signals["thinking"])
            * (t.signals["process"] != 0)
            * t.signals.get("importance", 1)
        ),
        tokenwise=True,
    )
    return Recipe(advantage=advantage, extra_losses=[process, IMITATION], needs=_NEEDS)


@takes(credit.swap)
def swap(*, split: Split = 350, most_steps: PositiveInt = 20, cue: str = CUE, **options: Any) -> Recipe:
    """Only correct replies are probed."""
    checked_split(split)

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        steps, (_, groups, correct) = Reasoning(batch, split, most_steps), outcomes(batch)
        levels, lengths = steps.answer_probe(cue, correct), np.float32(batch.terms.mask.sum(axis=1))
        return advantage[:, None] + steps.spread(credit.swap(*levels, lengths, groups, correct, steps.mask, **options))

    return Recipe(advantage=standardised, token_credit=token_credit, needs=_NEEDS)


@takes(credit.spae)
def spae(
    *,
    split: Split = r"\.\n\n",
    cue: str = CUE,
    samples: PositiveInt = 5,
    probe_tokens: PositiveInt = 10,
    probe_temperature: Positive = 0.6,
    **options: Any,
) -> Recipe:
    """Both probes after every step. The result is standardised over the batch's tokens."""
    checked_split(split)

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        steps = Reasoning(batch, split)
        probes = (
            steps.answer_probe(cue, probability=True)[0],
            steps.sampled_probe(cue, samples, probe_tokens, probe_temperature),
        )
        potential = np.asarray(credit.spae_potential(*probes, steps.mask))
        factor, bonus = credit.spae(potential, steps.mask, **options)
        sure, correct = (potential > options.get("saturated", 0.9)).any(axis=1), outcomes(batch).correct
        checking = steps.spread(np.asarray(factor) < 1)[correct].sum() / max(correct.sum(), 1)
        batch.log(
            potential=potential[steps.mask].mean(), checking_tokens=checking, right_to_wrong=(sure & ~correct).mean()
        )
        return advantages.whiten(advantage[:, None] * steps.spread(factor, 1) + steps.spread(bonus), batch.terms.mask)

    return Recipe(
        advantage=lambda batch: batch.by_step(advantages.dr_grpo(*outcomes(batch)[:2])),
        token_credit=token_credit,
        needs=_NEEDS,
    )


def reflection_cuts(pieces: Sequence[str], words: re.Pattern[str], first: int, gap: int) -> list[int]:
    """The tokens that begin a sentence of the thinking with one of the words, `first` characters in and `gap` apart."""
    ids, starts, cuts = text.split_steps(pieces, "sentence"), np.cumsum([0, *map(len, pieces)]), list[int]()
    for begin, end in pairwise([0, *step_ends(ids)]):
        if starts[begin] >= (starts[cuts[-1]] + gap if cuts else first) and words.search("".join(pieces[begin:end])):
            cuts.append(begin)
    return cuts


@takes(ppo)
def vsrm(
    *,
    words: str = _REFLECTING,
    first: Count = 1000,
    gap: Count = 400,
    cue: str = CUE,
    samples: PositiveInt = 5,
    decay: Fraction = 0.7,
    look_ahead: Count = 4,
    place: Literal["first", "last"] = "first",
    **options: Any,
) -> Recipe:
    """At each cut the policy is made to answer, and the environment marks it. PPO with a critic gets the changes.

    A segment's reward goes on its `first` token, as in the authors' code, or on its `last`.
    """
    reflecting = pattern(words, "words")

    def rewards(batch: Batch) -> ArrayLike:
        trainer, bounds, asked = batch.trainer, [], []
        for episode in batch.episodes:
            pieces = trainer.pieces((turn := one_reply(episode)).reply.tolist())
            cuts = reflection_cuts(pieces, reflecting, first, gap)
            bounds.append(cuts + step_ends(text.split_steps(pieces, "turn")) * bool(cuts))
            asked += [Branch(source=episode, turn=0, begun=cued(trainer, turn, cut, cue)) for cut in bounds[-1]]
        mask = ragged_mask(list(map(len, bounds)))
        accuracy, placed = np.zeros(mask.shape, np.float32), np.zeros_like(batch.terms.old_logp)
        accuracy[mask] = [
            fmean([e.success for e in answers] or [0]) for answers in continuations_of(batch, asked, samples)
        ]
        earned = np.asarray(
            credit.vsrm(accuracy[:, 1:], accuracy[:, 0], mask[:, 1:], gamma=decay, look_ahead=look_ahead)
        )
        for row, cuts in enumerate(bounds):
            for segment, (begin, end) in enumerate(pairwise(cuts)):
                placed[row, begin if place == "first" else end - 1] = earned[row, segment]
            placed[row, len(batch.terms.turns[row].reply) - 1] = 0  # the outcome's place
        batch.terms = batch.terms.with_signals(reward=placed)
        batch.log(cuts=mask[:, 1:].sum() / len(mask), step_reward=np.abs(placed).sum() / len(mask))
        return batch.steps.reward

    return replace(ppo(**options), rewards=rewards, needs=[FREE_TEXT, RESTORING])
