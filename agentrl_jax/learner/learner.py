"""One iteration's updates: mini-batches, epochs and the optimizer."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from agentrl_jax.kernels.losses import importance_weights
from agentrl_jax.learner import optimizer
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.learner.passes import Gradient, Passes
from agentrl_jax.learner.settings import LearnerSettings, OptimizerSettings
from agentrl_jax.terms import Scores, Terms, Weights


def minibatches(terms: Terms, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Deal the rows into `count` mini-batches.

    Groups stay whole, since their prefixes are computed once, and those with credit are dealt evenly. If they are
    fewer than the mini-batches, the terms' units, which by default are single turns, are dealt instead.
    """
    has_credit = (terms.mask & (terms.coefficient != 0)).any(axis=1)
    has_credit |= not has_credit.any()  # the losses may need no coefficient
    units = np.unique(terms.group, return_inverse=True)[1]
    if len(np.unique(units[has_credit])) < count:
        units = np.unique(terms.unit, return_inverse=True)[1]
    idle = np.bincount(units, has_credit) == 0
    order = np.lexsort((rng.random(len(idle)), idle))
    hands = (np.argsort(order) % count)[units]
    return (rows for hand in range(count) if len(rows := np.flatnonzero(hands == hand)))


class Learner:
    def __init__(
        self,
        passes: Passes,
        state: TrainState,
        settings: LearnerSettings,
        adam: OptimizerSettings,
        *,
        frozen: Weights | None = None,
        exact_ratio: bool = False,
        stale: bool = False,
    ) -> None:
        """`exact_ratio`: the loss cannot bear the gap between the sampler's log-probs and the learner's.

        `stale`: turns may come from earlier weights.
        """
        self.frozen, self._exact_ratio, self._stale = frozen or {}, exact_ratio, stale
        self.passes, self.state, self._settings, self._adam = passes, state, settings, adam
        self._spent: Weights | None = None  # the last gradient; mapping as much memory anew can take seconds

    @property
    def weights(self) -> Weights:
        return self.frozen | self.state.weights

    def free_gradient(self) -> None:
        """Make room for other work, at the cost of mapping that memory again in the next update."""
        self._spent = None

    def update(
        self,
        terms: Terms,
        *,
        iteration: int,
        seed: int,
        reweigh: Callable[[Terms, Scores], np.ndarray] | None = None,
        train: bool = True,
    ) -> dict[str, float]:
        """Train on a fresh batch, and return its metrics. Without `train`, only measure it.

        `reweigh` gives a mini-batch new coefficients from its scores under the weights as they then are.
        A mini-batch in which no term has weight, or whose gradient is not finite, leaves the state untouched.
        """
        settings, sampler_logp, rate = self._settings, terms.old_logp, self._adam.rate(iteration)
        gap = None
        count = -(-len(terms) // settings.minibatch_turns) if settings.minibatch_turns else settings.minibatches
        on_policy = settings.old_logp == "auto" and count * settings.epochs == 1 and not self._stale
        needs_own = settings.old_logp == "auto" and (self._exact_ratio or self._stale) and not on_policy
        if settings.old_logp == "recompute" or needs_own:
            scores = self.passes.scores(self.weights, terms)
            gap = _gap(scores, sampler_logp)
            correction = np.asarray(importance_weights(scores.logp, sampler_logp, terms.mask))
            terms = replace(terms, old_logp=scores.logp).with_signals(importance=correction)

        rng = np.random.default_rng([seed, iteration])
        applied: list[dict[str, float]] = []
        nodes = tokens = non_finite = 0
        epochs = range(settings.epochs * train)
        for rows in (rows for _ in epochs for rows in minibatches(terms, count, rng)):
            batch = terms.select(rows)
            if reweigh:
                batch = replace(batch, coefficient=reweigh(batch, self.passes.scores(self.weights, batch)))
            spent, self._spent = self._spent, None
            found = self.passes.gradient(self.weights, batch, on_policy=on_policy, spent=spent)
            self._spent = found.gradient or spent
            if found.gradient is None:
                continue
            nodes, tokens = nodes + found.nodes, tokens + found.tokens
            norm = optimizer.global_norm(found.gradient)
            if np.isfinite(norm):
                gap = _gap(found, sampler_logp[rows]) if gap is None else gap
                self.state = optimizer.apply(self._adam, self.state, found.gradient, norm, rate)
                drift = 0.0 if on_policy else _gap(found, batch.old_logp)
                applied.append(
                    {f"loss/{name}": value for name, value in found.losses.items()}
                    | {"learner/grad_norm": float(norm), "learner/logp_drift": drift, "learner/clipped": found.clipped}
                )
            else:
                non_finite += 1
        if gap is None:  # no update was made, so measure it on a few turns
            few = terms.select(np.flatnonzero(terms.mask.any(axis=1))[:8])
            gap = _gap(self.passes.scores(self.weights, few), few.old_logp)

        means = {name: float(np.mean([update[name] for update in applied])) for name in (applied or [{}])[0]}
        return means | {
            "sampler/logp_gap": gap,
            "learner/learning_rate": rate,
            "learner/updates": len(applied),
            "learner/non_finite_updates": non_finite,
            "learner/computed_tokens": nodes,
            "learner/sharing": tokens / max(nodes, 1),
        }


def _gap(scores: Scores | Gradient, logp: np.ndarray) -> float:
    return float(np.abs(scores.logp - logp)[scores.mask].sum() / max(scores.mask.sum(), 1))
