"""ADRS: a teacher's log-probs as a token reward, added to a group advantage."""

from typing import Literal

import jax
import jax.numpy as jnp

from agentrl_jax.kernels.advantages.grouped import Mode, deviation, penalized, step_advantage
from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import token_mean, whole
from agentrl_jax.kernels.shards import moments, total
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import AxisName, Fraction, NonNegative, Positive, TokenMask, Tokens, Values

Level = Literal["L1", "L2", "L3", "none"]
Normalize = Literal["per_seq", "global"]
_EPS = 1e-8


@kernel
def adrs_signal(
    teacher_logp: Tokens, mask: TokenMask, *, normalize: Normalize = "per_seq", axis_name: AxisName = None
) -> Tokens:
    """ADRS's q (arXiv 2608.03223): the teacher's log-probs less their row's mean, over a std.

    The std is the row's (ddof 0) for "per_seq", and the batch's (ddof 1) for "global".

    >>> adrs_signal([[-1.0, -3.0]], [[1, 1]]).tolist()
    [[1.0, -1.0]]
    """
    q = jax.vmap(lambda x, real: whole(real).center(x))(teacher_logp, mask)
    variance = token_mean(q**2, mask)[:, None] if normalize == "per_seq" else moments(q, mask, axis_name)[1]
    return q / (jnp.sqrt(variance) + _EPS)


@kernel
def _contrast(steps: Steps, confidence: Values, level: Level, gate_norm: bool, gamma: float, penalty: float) -> Values:
    """How much better a group's confident steps did than its others."""
    groups = steps.group() if level == "L2" else steps.group(steps.state)
    raw = penalized(steps, steps.totals() if level == "L2" else steps.returns(gamma), penalty)
    x, _ = deviation(groups, raw, "mean_norm", 1, 0)  # centred, so that a tied group has no contrast at all
    sure, unsure = (groups.sum(c * x) / (groups.sum(c) + _EPS) for c in (confidence, 1 - confidence))
    spread = whole(steps.mask).std(sure - unsure)
    return (sure - unsure) / jnp.where(gate_norm & (spread > _EPS), spread + _EPS, 1)


@kernel
def adrs_gate(
    steps: Steps,
    teacher_logp: Tokens,
    mask: TokenMask,
    ref_logp: Tokens | None = None,
    *,
    level: Level = "L2",
    tau: NonNegative = 2.0,
    temperature: Positive = 1.0,
    gate_norm: bool = False,
    gamma: Fraction = 0.95,
    invalid_penalty: NonNegative = 0.1,
    axis_name: AxisName = None,
) -> Tokens:
    """ADRS's gate (arXiv 2608.03223): `m = sigmoid(tau * d)`, or 1 at level "none".

    At "L1", d is `teacher_logp - ref_logp` over its std. At "L2" it is the mean score of a task's steps weighted by
    `c = sigmoid((mean teacher_logp - batch mean) / temperature)`, less that weighted by `1 - c`. "L3" is the same
    with returns, within (task, state). `gate_norm` divides d by its std over the batch.

    >>> steps = Steps.from_rows(task="tt", episode="ab", turn=[0, 0], state="xx", reward=[1, 1])
    >>> adrs_gate(steps, [[-1.0], [-5.0]], [[1], [1]]).tolist()
    [[0.5], [0.5]]
    """
    if level == "none":
        return mask.astype(teacher_logp.dtype)
    if level == "L1":
        if ref_logp is None:
            raise ValueError("adrs: level 'L1' needs ref_logp")
        gap = teacher_logp - ref_logp
        return jax.nn.sigmoid(tau * gap / (jnp.sqrt(moments(gap, mask, axis_name)[1]) + _EPS)) * mask
    row_mean = token_mean(teacher_logp, mask)
    values, counted = (row_mean, steps.mask) if level == "L2" else (teacher_logp, mask)
    centre = total(values, axis_name) / jnp.maximum(total(counted, axis_name), 1)
    confidence = jax.nn.sigmoid((row_mean - centre) / (temperature + _EPS))
    d = _contrast(steps, confidence, level, gate_norm, gamma, invalid_penalty, axis_name=axis_name)
    return jax.nn.sigmoid(tau * d)[:, None] * mask


@kernel
def _task_sum(steps: Steps, x: Values) -> Values:
    return steps.group().sum(x)


@kernel
def _backbone(
    steps: Steps, bonus: Values, backbone: str, mode: Mode, gamma: float, penalty: float
) -> tuple[Values, Values]:
    """The base advantage, and its task's strength as a share of the median task's (0 if it has none)."""
    tasks, scores = steps.group(), penalized(steps, steps.totals(), penalty) + bonus
    centred, scale = deviation(tasks, scores, mode if backbone == "gigpo" else "mean_std_norm", 1, 1e-6)
    base, strength = centred / scale, tasks.std(centred)
    if backbone == "gigpo":
        base += step_advantage(steps, gamma=gamma, mode=mode, invalid_penalty=penalty)
        strength = tasks.max(jnp.abs(base))
    active = (strength >= 1e-6) & (tasks.size() > 1)
    leaders = whole(steps.mask).counting(active & (tasks.ids == jnp.arange(len(steps))))
    median = leaders.counting(leaders.rank(strength) == (leaders.size() - 1) // 2).sum(strength)
    return base, jnp.where(active, strength / (median + 1e-6), 0)


@kernel
def adrs(
    steps: Steps,
    teacher_logp: Tokens,
    mask: TokenMask,
    ref_logp: Tokens | None = None,
    *,
    level: Level = "L2",
    backbone: Literal["grpo", "gigpo"] = "grpo",
    mode: Mode = "mean_std_norm",
    eta: NonNegative = 0.02,
    tau: NonNegative = 2.0,
    temperature: Positive = 1.0,
    normalize: Normalize = "per_seq",
    gate_norm: bool = False,
    clip: NonNegative = 0.2,
    adaptive_clip: bool = True,
    gate_last: bool = False,
    gamma: Fraction = 0.95,
    invalid_penalty: NonNegative = 0.1,
    axis_name: AxisName = None,
) -> Tokens:
    """ADRS (arXiv 2608.03223): `A = B + clip(eta * whiten(eta * m * q), -C, C)`, whitened within each task.

    q is `adrs_signal` and m `adrs_gate`. B is GiGPO's episode term ("grpo") or its whole advantage ("gigpo"); at
    "L1" each step's score first gains its sum of `eta * m * q`. C is `clip` (0 for none), which `adaptive_clip`
    lowers for tasks whose rewards vary less than the median task's. A task whose rewards do not vary keeps B.

    Whitening divides the "L2" gate out again. `gate_last`, our own variant, uses `eta * m * whiten(q)` instead.

    >>> steps = Steps.from_rows(task="tt", episode="ab", turn=[0, 0], state="xx", reward=[1, 0])
    >>> print(adrs(steps, [[-1.0, -3.0], [-2.0, -2.0]], [[1, 1], [1, 1]]))
    [[ 0.731...  0.682...]
     [-0.707... -0.707...]]
    """
    q = adrs_signal(teacher_logp, mask, normalize=normalize, axis_name=axis_name)
    shared = {"gamma": gamma, "invalid_penalty": invalid_penalty, "axis_name": axis_name}
    gate = adrs_gate(
        steps,
        teacher_logp,
        mask,
        ref_logp,
        level=level,
        tau=tau,
        temperature=temperature,
        gate_norm=gate_norm,
        **shared,
    )
    reward = eta * gate * q
    # At the other levels this sum is 0 but for rounding, which a tied task would blow up.
    bonus = reward.sum(axis=1) * (level == "L1")
    base, strength = _backbone(steps, bonus, backbone, mode, gamma, invalid_penalty, axis_name=axis_name)

    def over_task(x: Tokens) -> Tokens:
        return _task_sum(steps, (x * mask).sum(axis=1), axis_name=axis_name)[:, None]

    x, count = q if gate_last else reward, over_task(jnp.ones_like(q))
    x -= over_task(x) / jnp.maximum(count, 1)
    added = eta * (gate if gate_last else 1) * x / jnp.sqrt(over_task(x**2) / jnp.maximum(count - 1, 1) + _EPS)
    bound = jnp.where(clip > 0, clip * (jnp.minimum(strength, 1) if adaptive_clip else 1), jnp.inf)
    bound = jnp.where(strength > 0, bound, 0)[:, None]
    return (base[:, None] + jnp.clip(added, -bound, bound)) * mask
