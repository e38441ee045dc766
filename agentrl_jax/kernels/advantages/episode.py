"""Advantages of whole episodes, and the reward shaping and filtering that come before them."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp

from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import group
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import Count, Flags, Ids, NonNegative, Positive, Values

Singleton = Literal["zero", "raw"]


@kernel
def grpo(
    rewards: Values,
    group_ids: Ids,
    mask: Flags | None = None,
    *,
    normalize_std: bool = True,
    ddof: Count = 1,
    eps: NonNegative = 1e-6,
    singleton: Singleton = "zero",
) -> Values:
    """GRPO (arXiv 2402.03300): `(R - mean) / (std + eps)` within each group.

    With `singleton="raw"` a group of one has mean 0 and std 1, as in verl.

    >>> grpo([0, 1, 2, 5], [7, 7, 7, 2]).round(3).tolist()
    [-1.0, 0.0, 1.0, 0.0]
    """
    groups = group(group_ids, mask=mask)
    advantage = groups.normalize(rewards, ddof=ddof, eps=eps) if normalize_std else groups.center(rewards)
    if singleton == "raw":
        return jnp.where(groups.size() == 1, rewards / (1 + eps * normalize_std), advantage)
    return advantage


@kernel
def dr_grpo(rewards: Values, group_ids: Ids, mask: Flags | None = None, *, singleton: Singleton = "zero") -> Values:
    """Dr.GRPO (arXiv 2503.20783): `R - mean`. It goes with the "fixed-length" reduction.

    >>> dr_grpo([1, 0], [7, 7]).tolist()
    [0.5, -0.5]
    """
    return grpo(rewards, group_ids, mask, normalize_std=False, singleton=singleton)


@kernel
def rloo(rewards: Values, group_ids: Ids, mask: Flags | None = None, *, singleton: Singleton = "zero") -> Values:
    """RLOO (arXiv 2402.14740): R less the mean of the group's other K - 1 members, `(R - mean) * K / (K - 1)`.

    >>> rloo([1, 0], [7, 7]).tolist()
    [1.0, -1.0]
    """
    size = group(group_ids, mask=mask).size()
    return dr_grpo(rewards, group_ids, mask, singleton=singleton) * size / jnp.maximum(size - 1, 1)


@kernel
def per_step(steps: Steps, estimator: Callable[[Values, Ids, Flags], Values]) -> Values:
    """Apply `estimator(rewards, group_ids, mask)` to the episodes' total rewards, and give each step its episode's.

    Every episode counts once, whatever its length: `A_t = A(sum_t r_t)`, as in GRPO (arXiv 2402.03300).

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> per_step(steps, rloo).tolist()
    [1.0, 1.0, -1.0]
    """
    first = steps.mask & (steps.turn == 0)
    return steps.group(steps.episode).counting(first).sum(estimator(steps.totals(), steps.task, first))


@kernel
def dapo_filter(scores: Values, group_ids: Ids, mask: Flags | None = None) -> Flags:
    """DAPO's dynamic sampling (arXiv 2503.14476): keep the episodes of groups with `max > min`, and lone ones.

    >>> dapo_filter([1, 0, 1, 1], [0, 0, 1, 1]).tolist()
    [True, True, False, False]
    """
    groups = group(group_ids, mask=mask)
    return (groups.max(scores) > groups.min(scores)) | (groups.size() == 1)


@kernel(local=True)
def dapo_length_penalty(
    lengths: Values,
    mask: Flags | None = None,
    *,
    max_length: Positive = 20480,
    buffer: Positive = 4096,
    factor: NonNegative = 1.0,
) -> Values:
    """DAPO's overlong shaping (arXiv 2503.14476): add `min(0, -factor * (length - max_length + buffer) / buffer)`.

    >>> dapo_length_penalty([10, 90, 100], max_length=100, buffer=20).tolist()
    [0.0, -0.5, -1.0]
    """
    penalty = jnp.minimum(0, factor * (max_length - buffer - lengths) / buffer)
    return penalty if mask is None else jnp.where(mask, penalty, 0)
