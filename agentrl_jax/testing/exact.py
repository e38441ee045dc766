"""How close a step-level estimator's gradient comes to the true one."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.kernels.steps import Steps
from agentrl_jax.testing import mdps
from agentrl_jax.testing.mdps import MDP

_BLOCKS, _T_QUANTILE = 20, 2.093  # Student's t at 97.5%, with 19 degrees of freedom


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Measurement(NamedTuple):
    """Of g, one group's gradient: `sum(A * grad log pi) / group_size` over its steps."""

    cosine: Interval  # between E[g] and the true gradient
    scale: Interval  # the length of E[g] along the true gradient, where 1 is the true length
    variance: Interval  # E[|g - E[g]|^2] / |E[g]|^2, which does not depend on the estimator's scale
    mean: np.ndarray  # the estimate of E[g]
    standard_error: np.ndarray  # of each entry of that


class Row(NamedTuple):
    mdp: str
    horizon: int
    group_size: int
    cosine: Interval
    scale: Interval
    variance: Interval


def _draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An index for each row; one past the last where the probabilities fall short of 1."""
    return (probabilities.cumsum(axis=1) <= rng.random((len(probabilities), 1)) * (1 - 1e-12)).sum(axis=1)


def rollouts(mdp: MDP, groups: int, group_size: int, rng: np.random.Generator) -> Steps:
    """Episodes under the MDP's policy; task i is group i.

    An episode succeeds if its total reward is above the policy's expected one. The columns are "hidden", the real
    state; "value", its exact value; and "features", one-hot in the observation.
    """
    policy, turns = mdp.policy, []
    episode = np.arange(groups * group_size)
    hidden = np.zeros_like(episode)
    for t in range(len(policy)):
        action = _draw(policy[t, hidden], rng)
        turns.append(np.stack([episode, np.full_like(episode, t), hidden, action]))
        hidden = _draw(mdp.transition[t, hidden, action], rng)
        episode, hidden = (x[hidden < policy.shape[1]] for x in (episode, hidden))
    rows = np.concatenate(turns, axis=1).astype(np.int32)
    episode, turn, hidden, action = rows[:, np.argsort(rows[0], kind="stable")]
    reward = mdp.reward[turn, hidden, action] + mdp.noise * rng.standard_normal(len(turn))
    values, key = mdp.values(), mdp.key[turn, hidden].astype(np.int32)
    features = np.eye(mdp.key.max() + 1, dtype=np.float32)[key]
    table: dict[str, Any] = {
        "task": episode // group_size,
        "episode": episode,
        "turn": turn,
        "state": key,
        "reward": reward.astype(np.float32),
        "valid": np.ones(len(turn), bool),
        "mask": np.ones(len(turn), bool),
        "success": (np.bincount(episode, reward) > values[0, 0])[episode],
        "action": action,
        "columns": {"hidden": hidden, "value": values[turn, hidden].astype(np.float32), "features": features},
    }
    return Steps(**table)


def _group_gradients(estimator: Callable[[Steps], Any], mdp: MDP, steps: Steps, groups: int) -> np.ndarray:
    advantage = np.asarray(estimator(steps), np.float64)
    if advantage.shape != (len(steps),) or not np.isfinite(advantage).all():
        raise ValueError(f"the estimator must return {len(steps)} finite numbers, one for each step: {advantage!r}")
    where: Any = steps.task, steps.turn, steps.columns["hidden"], steps.action
    shape = groups, *mdp.logits.shape
    credit = np.bincount(np.ravel_multi_index(where, shape), advantage, int(np.prod(shape))).reshape(shape)
    return (credit - credit.sum(axis=-1, keepdims=True) * mdp.policy).reshape(groups, -1)


def measure(
    estimator: Callable[[Steps], Any], mdp: MDP, *, group_size: int = 8, groups: int = 4000, seed: int = 0
) -> Measurement:
    """Sample about `groups` groups, and compare the estimator's mean gradient with the exact one.

    The estimator is called on 20 batches of groups, and the intervals come from leaving out one batch at a time.
    Sampling noise is taken out of `|E[g]|^2`, where it would lower the cosine.

    >>> from agentrl_jax import advantages
    >>> result = measure(lambda steps: advantages.per_step(steps, advantages.rloo), mdps.corridor(4))
    >>> round(result.cosine.value, 2), round(result.scale.value, 1)
    (1.0, 1.0)
    """
    if groups < 2 * _BLOCKS or group_size < 1:
        raise ValueError(f"measure needs at least {2 * _BLOCKS} groups of at least 1, not {groups} of {group_size}")
    rng, size, true = np.random.default_rng(seed), groups // _BLOCKS, mdp.gradient().ravel()
    batches = (rollouts(mdp, size, group_size, rng) for _ in range(_BLOCKS))
    gradients = (_group_gradients(estimator, mdp, steps, size) / group_size for steps in batches)
    blocks = np.array([[g.mean(axis=0), (g**2).mean(axis=0)] for g in gradients])

    def moments(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        (mean, square), count = blocks.mean(axis=0), len(blocks) * size
        return mean, np.maximum(square - mean**2, 0) * count / (count - 1), count

    def statistics(blocks: np.ndarray) -> np.ndarray:
        mean, variances, count = moments(blocks)
        signal = mean @ mean - variances.sum() / count
        signal = signal if signal > 0 else np.nan  # the mean is lost in the noise, so it has no direction
        return np.array(
            [mean @ true / np.sqrt(signal * (true @ true)), mean @ true / (true @ true), variances.sum() / signal]
        )

    estimate = statistics(blocks)
    left_out = np.array([statistics(np.delete(blocks, block, axis=0)) for block in range(_BLOCKS)])
    margin = _T_QUANTILE * np.sqrt((_BLOCKS - 1) * left_out.var(axis=0))
    table = np.stack([estimate, estimate - margin, estimate + margin], axis=1)
    table[0], table[2] = np.clip(table[0], -1, 1), np.maximum(table[2], 0)
    cosine, scale, variance = (Interval(*row) for row in table.tolist())
    mean, variances, count = moments(blocks)
    return Measurement(
        cosine, scale, variance, *(x.reshape(mdp.logits.shape) for x in (mean, np.sqrt(variances / count)))
    )


def yardstick(
    estimator: Callable[[Steps], Any],
    *,
    problems: Iterable[Callable[[int], MDP]] = mdps.ALL,
    horizons: Iterable[int] = (6, 24),
    group_sizes: Iterable[int] = (4, 16),
    groups: int = 4000,
    seed: int = 0,
) -> list[Row]:
    """`measure` on every problem, horizon and group size. One seed gives every estimator the same episodes."""
    return [
        Row(
            problem.__name__,
            horizon,
            size,
            *measure(estimator, problem(horizon), group_size=size, groups=groups, seed=seed)[:3],
        )
        for problem, horizon, size in itertools.product(problems, horizons, group_sizes)
    ]
