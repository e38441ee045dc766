"""Each check passes a sound estimator, and fails one that is broken in the way it looks for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import advantages, kernel, losses, testing


def centred(steps, keys=None, mask=None):
    """A plain NumPy estimator: the reward less its mean over the task's steps at the same turn."""
    task, turn, reward = np.asarray(steps.task), np.asarray(steps.turn), np.asarray(steps.reward, float)
    same = (task[:, None] == task) if keys is None else (keys[:, None] == keys)
    same = same & (turn[:, None] == turn) & np.asarray(steps.mask if mask is None else mask)
    return np.where(same, reward[:, None] - reward, 0).sum(axis=1) / np.maximum(same.sum(axis=1), 1)


def two_pass(steps):
    rewards = np.asarray(steps.reward).reshape(-1, max(steps.turn) + 1)
    return ((rewards - rewards.mean(axis=0)) / (rewards.std(axis=0) + 1e-6)).ravel()


def td(steps, values, gamma=1.0):
    following = np.append(values[1:] * (steps.turn[1:] > 0), [0])
    return steps.reward + gamma * following - values * (steps.turn > 0)


def undecorated(steps):
    return steps.group().center(steps.reward)


def forgets_other_shards(steps, axis_name=None):
    return kernel(undecorated)(steps)


def masked_too_late(logp, old_logp, advantage, mask):
    return jnp.where(mask, -advantage * jnp.exp(jnp.clip(logp - old_logp, -20, 20)), 0)


CASES = {
    "padding": (testing.check_padding, centred, lambda steps: centred(steps, mask=True), "padding changed|not finite"),
    "permutation": (testing.check_permutation, centred, lambda steps: np.cumsum(steps.reward), "order"),
    "relabelling": (
        testing.check_relabelling,
        centred,
        lambda steps: centred(steps, steps.task % 64 * (steps.task > 0)),
        "ids changed",
    ),
    "tasks": (testing.check_task_independence, centred, lambda steps: centred(steps, 0 * steps.task), "other tasks"),
    "zero sum": (testing.check_zero_sum, centred, advantages.hgpo, "is not 0"),
    "ties": (testing.check_ties, centred, two_pass, "tied group"),
    "telescoping": (testing.check_telescoping, td, lambda steps, values: td(steps, values, 0.9), "not conserved"),
    "sign": (
        testing.check_sign_preservation,
        lambda advantage, teacher, logp, mask: advantage[:, None] * (1 + np.tanh(teacher - logp)),
        lambda advantage, teacher, logp, mask: advantage[:, None] + 0.1 * (teacher - logp),
        "sign changed",
    ),
    "surrogate": (testing.check_surrogate, losses.ppo, masked_too_late, "masked cells"),
    "surrogate's sign": (testing.check_surrogate, losses.ppo, lambda *inputs: -losses.ppo(*inputs), "opposes"),
    "explicit mesh": (testing.check_sharding, centred, undecorated, r"fails when sharded \(explicit\)"),
    "shard_map": (testing.check_sharding, kernel(undecorated), forgets_other_shards, r"sharding \(shard_map\) changed"),
}


@pytest.mark.parametrize(
    "case", [*list(CASES)[:-2], *(pytest.param(case, marks=pytest.mark.slow) for case in list(CASES)[-2:])]
)
def test_a_check_tells_sound_from_broken(case):
    check, sound, broken, message = CASES[case]
    check(sound, examples=20)
    with pytest.raises(AssertionError, match=message):
        check(jax.jit(broken) if broken is undecorated else broken, examples=100)


def test_a_result_of_the_wrong_shape_is_named():
    with pytest.raises(AssertionError, match="shape"):
        testing.check_permutation(lambda steps: 0.0)
