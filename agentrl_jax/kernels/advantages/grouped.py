"""Step advantages from groups of steps that share a state: GiGPO and HGPO."""

from typing import Literal

import jax.numpy as jnp

from agentrl_jax.kernels.advantages.episode import Singleton
from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import Groups, group
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import Count, Fraction, NonNegative, Positive, Values

Mode = Literal["mean_std_norm", "mean_norm"]
EpisodeStats = Literal["rows", "trajectories"]


def penalized(steps: Steps, scores: Values, invalid_penalty: float) -> Values:
    """The penalty comes after any discounting, so it never reaches other turns."""
    return jnp.where(steps.mask & ~steps.valid.astype(bool), scores - invalid_penalty, scores)


def deviation(groups: Groups, x: Values, mode: Mode, ddof: int, eps: float) -> tuple[Values, Values]:
    """`x - mean`, and what the mode divides it by: 0 and 1 in a group that does not vary."""
    varies = groups.varies(x)
    scale = jnp.where(varies & (mode == "mean_std_norm"), groups.std(x, ddof=ddof) + eps, 1)
    return jnp.where(varies, groups.center(x), 0), scale


@kernel
def discounted_returns(steps: Steps, *, gamma: Fraction = 0.95) -> Values:
    """`G_t = r_t + gamma * G_{t+1}`, with 0 after an episode's last turn, as in GiGPO (arXiv 2505.10978).

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> discounted_returns(steps, gamma=0.5).tolist()
    [0.5, 1.0, 0.0]
    """
    return steps.returns(gamma)


@kernel
def episode_advantage(
    steps: Steps,
    *,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
    episode_stats: EpisodeStats = "rows",
    eps: NonNegative = 1e-6,
    singleton: Singleton = "zero",
) -> Values:
    """GiGPO's episode term (arXiv 2505.10978): `A_E = norm(R - invalid_penalty * (1 - valid))` within the task.

    "rows" takes the mean and std over the task's steps, as the authors' code does, so long episodes weigh more.
    "trajectories" takes them over one R for each episode, as the paper does; if those are tied, the penalty is
    left unscaled.

    >>> steps = Steps.from_rows(task="tttt", episode="abbb", turn=[0, 0, 1, 2], state="xxyz", reward=[1, 0, 0, 0])
    >>> episode_advantage(steps, mode="mean_norm").tolist()
    [0.75, -0.25, -0.25, -0.25]
    >>> episode_advantage(steps, mode="mean_norm", episode_stats="trajectories").tolist()
    [0.5, -0.5, -0.5, -0.5]
    """
    tasks, totals = steps.group(), steps.totals()
    scores = penalized(steps, totals, invalid_penalty)
    if episode_stats == "rows":
        centred, scale = deviation(tasks, scores, mode, 1, eps)
    else:
        tasks = tasks.counting(steps.turn == 0)
        centred, scale = deviation(tasks, totals, mode, 1, eps)
        centred = penalized(steps, centred, invalid_penalty)
    if singleton == "raw":
        return jnp.where(tasks.size() == 1, scores / (1 + eps * (mode == "mean_std_norm")), centred / scale)
    return centred / scale


@kernel
def step_advantage(
    steps: Steps,
    *,
    gamma: Fraction = 0.95,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
    eps: NonNegative = 1e-6,
) -> Values:
    """GiGPO's step term (arXiv 2505.10978): `A_S = norm(G - invalid_penalty * (1 - valid))` within (task, state).

    >>> steps = Steps.from_rows(task="ttt", episode="aab", turn=[0, 1, 0], state="xyx", reward=[0, 1, 0])
    >>> step_advantage(steps, gamma=0.5, mode="mean_norm").tolist()
    [0.25, 0.0, -0.25]
    """
    returns = penalized(steps, steps.returns(gamma), invalid_penalty)
    centred, scale = deviation(steps.group(steps.state), returns, mode, 1, eps)
    return centred / scale


@kernel
def gigpo(
    steps: Steps,
    *,
    gamma: Fraction = 0.95,
    omega: NonNegative = 1.0,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
    episode_stats: EpisodeStats = "rows",
    eps: NonNegative = 1e-6,
    singleton: Singleton = "zero",
) -> Values:
    """GiGPO (arXiv 2505.10978): `A = A_E + omega * A_S`, from `episode_advantage` and `step_advantage`.

    `norm(x)` is `x - mean` in "mean_norm" mode and `(x - mean) / (std + eps)` in "mean_std_norm". For similarity
    keys in place of exact states, pass `similarity` to `Steps.from_rows`.

    >>> steps = Steps.from_rows(task="tttt", episode="aabb", turn=[0, 1, 0, 1], state="xyxz", reward=[0, 1, 0, 0])
    >>> gigpo(steps, gamma=0.5, mode="mean_norm").tolist()
    [0.75, 0.5, -0.75, -0.5]
    """
    shared = {"mode": mode, "invalid_penalty": invalid_penalty, "eps": eps}
    episode = episode_advantage(steps, episode_stats=episode_stats, singleton=singleton, **shared)
    return episode + omega * step_advantage(steps, gamma=gamma, **shared)


@kernel
def hgpo(
    steps: Steps,
    *,
    history_length: Count = 2,
    alpha: float = 1.0,
    gamma: Fraction = 0.95,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
    base_group: bool = False,
    skip_zero: bool = True,
    weight_offset: Positive = 2.0,
    eps: Positive = 1e-6,
) -> Values:
    """HGPO (arXiv 2602.22817): `A = sum_k w_k a_k / (sum_k w_k + eps)` with `w_k = (k + weight_offset) ** alpha`.

    `a_k` is the return normalised (ddof 0) among the steps whose last k + 1 states agree, for k up to
    `history_length`. A level counts if its group has two rows or more and, with `skip_zero`, `a_k` is not 0.
    `base_group` adds GiGPO's episode term as a level of weight 1. The paper's weights have `weight_offset=1`.

    >>> steps = Steps.from_rows(task="tttt", episode="aabb", turn=[0, 1, 0, 1], state="xyxz", reward=[0, 1, 0, 0])
    >>> hgpo(steps).round(3).tolist()
    [1.0, 0.0, -1.0, 0.0]
    """
    returns = penalized(steps, steps.returns(gamma), invalid_penalty)

    def level(groups: Groups, x: Values, ddof: int, weight: float) -> tuple[Values, Values]:
        centred, scale = deviation(groups, x, mode, ddof, eps)
        counts = groups.size() > 1
        if skip_zero:
            counts &= jnp.abs(centred) > 1e-6 * groups.max(jnp.abs(x))
        return jnp.where(counts, weight * centred / scale, 0), counts.astype(x.dtype) * weight

    previous, _ = steps.neighbour(-1)
    groups = steps.group(steps.state)
    levels = [level(groups, returns, 0, weight_offset**alpha)]
    for k in range(1, history_length + 1):
        # Two windows of k states, one turn apart, fix a window of k + 1.
        groups = group(groups.ids, groups.ids[previous], mask=steps.mask & (steps.turn >= k))
        levels.append(level(groups, returns, 0, (k + weight_offset) ** alpha))
    if base_group:
        levels.append(level(steps.group(), penalized(steps, steps.totals(), invalid_penalty), 1, 1.0))
    weighted, weights = (jnp.stack(parts).sum(axis=0) for parts in zip(*levels, strict=True))
    return weighted / (weights + eps)
