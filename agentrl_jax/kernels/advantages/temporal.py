"""Advantages from returns and values over time: REINFORCE++, GAE, StepPO and FACTOR's TD credit."""

from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from agentrl_jax.kernels.advantages.episode import Singleton, dr_grpo, per_step, rloo
from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import whole
from agentrl_jax.kernels.shards import moments
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import AxisName, CellMask, Cells, Fraction, Ids, TokenMask, Tokens, Values

Baseline = Literal["leave_one_out", "standardize", "none"]


class Estimate(NamedTuple):
    advantage: Array
    value_target: Array


@kernel
def whiten(x: Cells, mask: CellMask, *, axis_name: AxisName = None) -> Cells:
    """`(x - mean) / sqrt(variance + 1e-8)` over all unmasked cells (ddof 1), as in REINFORCE++ (arXiv 2501.03262).

    >>> whiten([1.0, 2.0, 3.0, 99.0], [1, 1, 1, 0]).tolist()
    [-1.0, 0.0, 1.0, 0.0]
    """
    centred, variance = moments(x, mask, axis_name)
    return centred / jnp.sqrt(variance + 1e-8)


@kernel
def gae(
    token_rewards: Tokens,
    values: Tokens,
    mask: TokenMask,
    *,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whitened: bool = True,
    axis_name: AxisName = None,
) -> Estimate:
    """GAE (arXiv 1506.02438): `A_t = r_t + gamma * V_next - V_t + gamma * lam * A_next`, and the target `A_t + V_t`.

    "Next" is the row's next unmasked token, and both are 0 after the last. A reward on a masked token is lost.

    >>> gae([[0, 0, 1]], [[0.5, 9, 0.25]], [[1, 0, 1]], lam=0, whitened=False).advantage.tolist()
    [[-0.25, 0.0, 0.75]]
    """

    def back(later: tuple[Array, Array], token: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (next_value, next_advantage), (reward, value, real) = later, token
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        return (jnp.where(real, value, next_value), jnp.where(real, advantage, next_advantage)), advantage * real

    zeros = jnp.zeros_like((token_rewards + values).sum(axis=1))
    advantage = jax.lax.scan(back, (zeros, zeros), (token_rewards.T, values.T, mask.T), reverse=True)[1].T
    return Estimate(whiten(advantage, mask, axis_name=axis_name) if whitened else advantage, advantage + values)


@kernel
def reinforce_pp(
    token_rewards: Tokens,
    mask: TokenMask,
    group_ids: Ids | None = None,
    *,
    gamma: Fraction = 1.0,
    singleton: Singleton = "zero",
    axis_name: AxisName = None,
) -> Tokens:
    """REINFORCE++ (arXiv 2501.03262): `whiten(G)`, with `G_t = r_t + gamma * G_next` over the unmasked tokens.

    With `group_ids` it is the baseline variant, `whiten(R - group mean)` repeated over each row's tokens.

    >>> reinforce_pp([[0, 1], [-1, 0]], [[0, 1], [1, 1]]).tolist()
    [[0.0, 1.0], [-1.0, 0.0]]
    """
    if group_ids is None:
        return gae(token_rewards, 0 * token_rewards, mask, gamma=gamma, axis_name=axis_name).advantage
    centred = dr_grpo(token_rewards.sum(axis=1), group_ids, mask.any(axis=1), singleton=singleton, axis_name=axis_name)
    return whiten(centred[:, None] * mask, mask, axis_name=axis_name)


def _next_values(steps: Steps, values: Values) -> Values:
    following, exists = steps.neighbour(1)
    return jnp.where(exists, values[following], 0)


@kernel
def steppo(steps: Steps, values: Values, *, gamma: Fraction = 1.0, lam: Fraction = 1.0) -> Estimate:
    """StepPO (arXiv 2604.18401): GAE over turns, `g_t = r_t + gamma * V_{t+1} - V_t + gamma * lam * g_{t+1}`.

    The advantage is `(g - mean) / (std + 1e-8)` over all steps of the batch, and the target `g + V`.

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> [x.tolist() for x in steppo(steps, [0.0, 1.0, 1.0])]
    [[1.0, 0.0, -1.0], [1.0, 1.0, 0.0]]
    """
    estimate = steps.returns(gamma * lam, steps.reward + gamma * _next_values(steps, values) - values)
    return Estimate(whole(steps.mask).normalize(estimate, eps=1e-8), estimate + values)


@kernel
def factor_outcome(steps: Steps, *, baseline: Baseline = "leave_one_out", singleton: Singleton = "zero") -> Values:
    """FACTOR's advantage of each step's episode (arXiv 2608.07118), from its total reward G.

    "leave_one_out" is G less the mean of the group's others, "standardize" is `(G - mean) / (std + 1e-8)` with
    ddof 0 (and 0 if the std is below 1e-6), and "none" is G.

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> factor_outcome(steps).tolist()
    [1.0, 1.0, -1.0]
    """
    if baseline == "leave_one_out":
        return per_step(steps, _LEAVE_ONE_OUT[singleton])
    totals, episodes = steps.totals(), steps.group().counting(steps.turn == 0)
    if baseline == "none":
        return totals
    return jnp.where(episodes.std(totals, ddof=0) < 1e-6, 0, episodes.normalize(totals, ddof=0, eps=1e-8))


_LEAVE_ONE_OUT = {"zero": rloo, "raw": partial(rloo, singleton="raw")}


@kernel
def factor(
    steps: Steps,
    values: Values,
    *,
    baseline: Baseline = "leave_one_out",
    warmup: bool = False,
    singleton: Singleton = "zero",
) -> Values:
    """FACTOR's telescoping TD credit (arXiv 2608.07118): `credit_t = r_t + U_{t+1} - U_t`.

    U is the baseline before the first action, `values` before the others, and 0 after the last. So an episode's
    credits sum to its `factor_outcome` for any values. With "standardize", that outcome stands in for the rewards,
    on the last step, and the values must be on its scale. In the `warmup`, the steps share it equally.

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> factor(steps, [0.0, 0.75, 0.0]).tolist()
    [0.75, 0.25, -1.0]
    """
    outcome = factor_outcome(steps, baseline=baseline, singleton=singleton)
    if warmup:
        return outcome / jnp.maximum(steps.group(steps.episode).size(), 1)
    if baseline == "standardize":
        rewards = jnp.where(steps.neighbour(1)[1], 0, outcome)
        own = jnp.where(steps.turn == 0, rewards, rewards - values)
    else:  # r_0 - b, in the order that leaves a one-turn episode with exactly its outcome
        own = jnp.where(steps.turn == 0, outcome + (steps.reward - steps.totals()), steps.reward - values)
    return own + _next_values(steps, values)
