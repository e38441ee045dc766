"""Training on pairs, of which the two sides need not fit in one micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from agentrl_jax.algorithms.parts import EpisodeRows, likelihood
from agentrl_jax.algorithms.recipe import Batch, Recipe
from agentrl_jax.episodes import Episode
from agentrl_jax.kernels import losses
from agentrl_jax.kernels.steps import bucket, pad_rows
from agentrl_jax.terms import Scores, Terms

Pair = tuple[Episode, Episode]  # the chosen and the rejected, each cut down to the turns that are trained
PairLoss = Callable[..., Array]  # of logp, ref_logp, the pairs' rewards and the mask, each [pairs, 2, tokens]


def paired(pairs: Callable[[Batch], Sequence[Pair]], loss: PairLoss, *, frozen: bool = True, **slots: Any) -> Recipe:
    """The mean `loss` of the pairs. The reference is the initial model, or if not `frozen` the policy that played.

    A token's reward is its turn's `credit`, if the pair's maker gave it one.
    """

    @jax.jit
    @jax.value_and_grad
    def mean_loss(logp: Array, ref_logp: Array, rewards: Array, mask: Array) -> Array:
        return losses.reduce(loss(logp, ref_logp, rewards, mask), mask.any(axis=(1, 2)))

    def advantage(batch: Batch) -> ArrayLike:
        terms, rewards = batch.terms, np.zeros_like(batch.terms.old_logp)
        for row, turn in zip(rewards, terms.turns, strict=True):
            row[: len(turn.reply)] = 0 if turn.credit is None else turn.credit
        # Scored by the learner, so that there is no gap at the first update.
        reference = batch.trainer.score(terms, model=batch.trainer.facts.model if frozen else None).logp
        batch.terms = replace(terms.with_signals(pair_logp=reference, pair_reward=rewards), unit=terms.episode // 2)
        return np.where(terms.episode % 2, -1, 1)

    def reweigh(batch: Batch, terms: Terms, now: Scores) -> ArrayLike:
        """Minus the loss's derivative by each log-prob."""
        sides = EpisodeRows(replace(terms, episode=np.unique(terms.episode, return_inverse=True)[1]))
        columns = *map(sides.gather, (now.logp, terms.signals["pair_logp"], terms.signals["pair_reward"])), sides.mask
        value, slope = mean_loss(*(pad_rows(x.reshape(-1, 2, x.shape[1]), bucket(len(x) // 2)) for x in columns))
        batch.log(preference_loss=value)
        return -sides.scatter(np.reshape(slope, (-1, sides.mask.shape[1]))[: len(sides.mask)])

    def plan(batch: Batch) -> Sequence[Episode]:
        batch.log(pairs=len(found := pairs(batch)))
        return [side for pair in found for side in pair]

    losses_of_pairs = [likelihood("pairs", lambda terms: terms.coefficient)]
    return Recipe(plan=plan, advantage=advantage, reweigh=reweigh, loss=None, extra_losses=losses_of_pairs, **slots)


def dpo(**options: Any) -> PairLoss:
    return lambda logp, ref_logp, rewards, mask: losses.preference(logp, ref_logp, mask, **options)
