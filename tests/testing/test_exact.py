import dataclasses
import itertools

import numpy as np
import pytest

from agentrl_jax import advantages, testing
from agentrl_jax.testing import mdps


def rloo(steps):
    return advantages.per_step(steps, advantages.rloo)


@pytest.mark.parametrize("problem", mdps.ALL)
def test_the_exact_gradient_is_the_derivative_of_the_exact_value(problem):
    mdp = problem(6)
    mdp = dataclasses.replace(mdp, logits=np.random.default_rng(0).normal(size=mdp.logits.shape))
    for index in itertools.product(*map(range, mdp.logits.shape)):
        moved = mdp.logits.copy()
        moved[index] += 1e-6
        slope = (dataclasses.replace(mdp, logits=moved).values() - mdp.values())[0, 0] / 1e-6
        assert mdp.gradient()[index] == pytest.approx(slope, abs=1e-6)


@pytest.mark.parametrize("problem", mdps.ALL)
def test_rloo_s_expected_gradient_is_the_true_one(problem):
    result = testing.measure(rloo, problem(6), group_size=4, groups=20_000)
    assert (np.abs(result.mean - problem(6).gradient()) <= 4 * result.standard_error + 1e-9).all()
    assert result.cosine.low > 0.99
    assert result.scale.value == pytest.approx(1, abs=0.03)


def test_centring_with_one_s_own_reward_shrinks_the_gradient_by_a_known_share():
    result = testing.measure(
        lambda steps: advantages.per_step(steps, advantages.dr_grpo), mdps.corridor(6), group_size=4
    )
    assert result.scale.value == pytest.approx(3 / 4, abs=0.02)


def test_a_biased_estimator_has_its_known_cosine_and_variance():
    """Crediting turn 0 alone, by 1 for the second action and -1 for the first, has no variance and 1/4 of the turns."""
    result = testing.measure(lambda steps: (steps.turn == 0) * (2.0 * steps.action - 1), mdps.noisy(4))
    assert result.cosine == pytest.approx((0.5, 0.5, 0.5))
    assert result.variance.value == pytest.approx(0)


def test_the_intervals_cover_the_truth():
    """With the reward of one turn as its credit, `|g|^2` has mean `(1 + 0.125) / 2` and `|E[g]|^2` is 1/32."""
    results = [
        testing.measure(lambda steps: steps.reward, mdps.noisy(1), group_size=1, groups=4000, seed=s)
        for s in range(100)
    ]
    assert 88 <= sum(result.scale.low <= 1 <= result.scale.high for result in results) < 100
    assert 88 <= sum(result.variance.low <= 17 <= result.variance.high for result in results) < 100


def test_one_call_covers_group_sizes_and_horizons():
    rows = testing.yardstick(rloo, problems=[mdps.corridor], horizons=(4, 16), group_sizes=(2, 8), groups=1000)
    variance = {(row.horizon, row.group_size): row.variance for row in rows}
    assert variance[4, 8].high < variance[4, 2].low < variance[4, 2].high < variance[16, 2].low
