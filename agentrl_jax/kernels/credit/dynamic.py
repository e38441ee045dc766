"""DynaMO: advantages modulated by entropy, and rollouts allocated by each task's history."""

import jax
import jax.numpy as jnp
from jax import Array

from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import token_mean, whole
from agentrl_jax.kernels.shards import greatest
from agentrl_jax.kernels.types import (
    AxisName,
    Count,
    Flags,
    Fraction,
    Ids,
    NonNegative,
    Spread,
    TokenMask,
    Tokens,
    Values,
)


@kernel(local=True)
def dynamo_entropy_change(
    advantage: Spread,
    logp: Tokens,
    old_logp: Tokens,
    entropy: Tokens,
    mask: TokenMask,
    *,
    eps_low: NonNegative = 0.2,
    eps_high: NonNegative = 0.28,
) -> Tokens:
    """DynaMO's xi (arXiv 2602.19208): `|r * A * (u - row mean of u)|` where PPO does not clip, `u = p * (logp + H)`.

    Our choice: r's exponent is at most 20, so that it cannot overflow.

    >>> dynamo_entropy_change([1.0], [[0.0, 0.0]], [[0.0, 0.0]], [[3.0, 1.0]], [[1, 1]]).tolist()
    [[1.0, 1.0]]
    """
    r = jnp.exp(jnp.minimum(logp - old_logp, 20))
    live = jnp.where(advantage > 0, r <= 1 + eps_high, r >= 1 - eps_low)
    u = jnp.exp(logp) * (logp + entropy)
    return jnp.abs(live * r * advantage * (u - token_mean(u, mask)[:, None]))


@kernel
def dynamo(
    advantage: Spread,
    logp: Tokens,
    old_logp: Tokens,
    entropy: Tokens,
    mask: TokenMask,
    *,
    eps_low: NonNegative = 0.2,
    eps_high: NonNegative = 0.28,
    lambda_min: Fraction = 0.6,
    mu_max: NonNegative = 1.2,
    steepness: NonNegative = 50.0,
    threshold: float = 0.99,
    axis_name: AxisName = None,
) -> Tokens:
    """DynaMO's modulation (arXiv 2602.19208): `A * stab * comp`, with extremes taken over all tokens given.

    `stab = lambda_min + (1 - lambda_min) * sigmoid(steepness * (threshold - xi / max xi))` damps the tokens that
    move the entropy most. `comp = 1 + (mu_max - 1) * (H_max - H) / (H_max - H_min)` lifts confident tokens with
    A > 0. The paper's one-parameter form is `lambda_min=0.6, mu_max=1.4, threshold=0.9`.

    >>> dynamo([1.0], [[0.0, 0.0]], [[0.0, 0.0]], [[3.0, 1.0]], [[1, 1]], lambda_min=1, mu_max=1.5).tolist()
    [[1.0, 1.5]]
    """
    xi = dynamo_entropy_change(advantage, logp, old_logp, entropy, mask, eps_low=eps_low, eps_high=eps_high)
    share = xi / (greatest(xi, mask, axis_name) + 1e-8)
    stability = lambda_min + (1 - lambda_min) * jax.nn.sigmoid(steepness * (threshold - share))
    highest, lowest = greatest(entropy, mask, axis_name), -greatest(-entropy, mask, axis_name)
    compensation = 1 + (mu_max - 1) * (highest - entropy) / (highest - lowest + 1e-8)
    return advantage * stability * jnp.where(advantage > 0, compensation, 1)


@kernel(local=True)
def dynamo_priority(successes: Values, rollouts: Values, mask: Flags | None = None) -> Values:
    """DynaMO's priority of each task (arXiv 2602.19208): `max(4 * acc * (1 - acc), 0.01)` of its past accuracy.

    It is 1 for a task never played, and 0.01 from an accuracy of 0.85 on.

    >>> dynamo_priority([0, 2, 9], [0, 8, 10]).tolist()
    [1.0, 0.75, 0.00999...]
    """
    accuracy = successes / jnp.maximum(rollouts, 1)
    solved = 20 * successes >= 17 * rollouts
    priority = jnp.where(rollouts == 0, 1, jnp.maximum(jnp.where(solved, 0, 4 * accuracy * (1 - accuracy)), 0.01))
    return priority if mask is None else jnp.where(mask, priority, 0)


@kernel
def dynamo_allocation(
    priority: Values, mask: Flags | None = None, *, budget: Count, n_min: Count = 8, n_max: Count = 24
) -> Ids:
    """DynaMO's rollouts for each task (arXiv 2602.19208): `n_min` each, and the rest in proportion to priority.

    Shares are rounded by largest remainder (ties go to the lowest index) and cut at `n_max`; what is cut is shared
    again. Tasks with a priority of 1e-8 or less share equally what the others cannot take. The counts sum to
    `budget`, as far as the bounds allow.

    >>> dynamo_allocation([1.0, 3.0, 0.0], budget=10, n_min=2, n_max=6).tolist()
    [3, 5, 2]
    """
    if n_min > n_max:
        raise ValueError(f"dynamo_allocation: n_min={n_min} is above n_max={n_max}")
    real = jnp.ones_like(priority, bool) if mask is None else mask
    target = jnp.clip(budget, real.sum() * n_min, real.sum() * n_max)

    def share_out(counts: Array) -> Array:
        left, has_room = target - counts.sum(), real & (counts < n_max)
        weights = jnp.where(has_room & (priority > 1e-8), priority, 0)
        weights = jnp.where(weights.any(), weights, has_room)
        shares = left * weights / weights.sum()
        floors = jnp.floor(shares).astype(counts.dtype)
        takers = whole(weights > 0)
        rounded_up = takers.mask & (takers.rank(floors - shares) < left - floors.sum())
        return jnp.minimum(counts + floors + rounded_up, n_max)

    start = jnp.where(real, n_min, jnp.zeros_like(priority, jnp.int32))
    # A priority that is not finite has no share to round, and the loop would never end.
    priority = jnp.nan_to_num(priority, posinf=1e30)
    return jax.lax.while_loop(lambda counts: counts.sum() < target, share_out, start)
