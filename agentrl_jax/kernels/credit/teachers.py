"""Reweighting credit by how a teacher scores the same tokens: FACTOR, OCSD, GRSD, StepOPSD and SCOPE."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.losses.reductions import row_groups
from agentrl_jax.kernels.segments import Groups, group, token_mean
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import (
    AxisName,
    Flags,
    Fraction,
    Ids,
    NonNegative,
    Positive,
    Scalar,
    TokenIds,
    TokenMask,
    Tokens,
    Values,
)


@kernel(local=True)
def factor_eta(iteration: Scalar) -> Scalar:
    """FACTOR's schedule (arXiv 2608.07118): `0.7 * (1 - k / 50)` for iterations k from 11 to 49, and otherwise 0.

    >>> [round(factor_eta(k).item(), 3) for k in (10, 11, 50)]
    [0.0, 0.546, 0.0]
    """
    return jnp.where((iteration > 10) & (iteration < 50), 0.7 * (1 - iteration / 50), 0)


@kernel(local=True)
def factor_weights(
    credit: Values,
    teacher_logp: Tokens,
    old_logp: Tokens,
    mask: TokenMask,
    *,
    eta: Fraction = 0.546,
    tau: Positive = 1.0,
    gap_clip: NonNegative = 3.0,
) -> Tokens:
    """FACTOR's hindsight allocation (arXiv 2608.07118): `omega = 1 - eta + eta * L * softmax(s / tau)`, of mean 1.

    A row is one action, `mask` marks its L tokens, and `s = sign(credit) * clip(teacher_logp - old_logp, gap_clip)`.
    The default eta is the peak of `factor_eta`.

    >>> [round(x, 3) for x in factor_weights([1.0], [[jnp.log(3.0), 0.0]], [[0.0, 0.0]], [[1, 1]], eta=1)[0].tolist()]
    [1.5, 0.5]
    """
    s = jnp.sign(credit)[:, None] * jnp.clip(teacher_logp - old_logp, -gap_clip, gap_clip) / tau
    lifted = jnp.exp(jnp.where(mask, s - jnp.max(s, axis=1, keepdims=True, where=mask, initial=-jnp.inf), 0))
    return jnp.where(mask, 1 + eta * (lifted / token_mean(lifted, mask)[:, None] - 1), 0)


@kernel(local=True)
def factor(
    credit: Values,
    teacher_logp: Tokens,
    old_logp: Tokens,
    mask: TokenMask,
    *,
    eta: Fraction = 0.546,
    tau: Positive = 1.0,
    gap_clip: NonNegative = 3.0,
) -> Tokens:
    """FACTOR's coefficients (arXiv 2608.07118): `credit * factor_weights(...)`, whose mean is the action's credit.

    >>> [round(x, 3) for x in factor([2.0], [[jnp.log(3.0), 0.0]], [[0.0, 0.0]], [[1, 1]], eta=1)[0].tolist()]
    [3.0, 1.0]
    """
    return credit[:, None] * factor_weights(credit, teacher_logp, old_logp, mask, eta=eta, tau=tau, gap_clip=gap_clip)


@kernel
def _most_surprising(steps: Steps, surprise: Values, eligible: Flags, ratio: float) -> Flags:
    episodes = steps.group(steps.episode).counting(eligible)
    quota = jnp.maximum(jnp.ceil(ratio * episodes.size() - 1e-4), 1)  # a product such as 0.2 * 15 may round up
    return episodes.counted & (episodes.rank(-surprise, -steps.turn) < quota)


@kernel
def ocsd_select(
    steps: Steps,
    advantage: Values,
    future_len: Values,
    old_logp: Tokens,
    mask: TokenMask,
    *,
    ratio: Fraction = 0.2,
    axis_name: AxisName = None,
) -> Flags:
    """The steps that OCSD re-scores (arXiv 2608.04788).

    Of an episode's n steps with `future_len > 0` later observations and `|A| > 1e-6`, they are the
    `max(1, ceil(ratio * n))` with the highest mean of `-old_logp`. A tie goes to the later step.

    >>> steps = Steps.from_rows(task="ttt", episode="aaa", turn=[0, 1, 2], state="xyz", reward=[0, 0, 1])
    >>> ocsd_select(steps, [1, 1, 1], [2, 1, 0], [[-1], [-2], [-3]], [[1], [1], [1]]).tolist()
    [False, True, False]
    """
    eligible = (future_len > 0) & (jnp.abs(advantage) > 1e-6)
    return _most_surprising(steps, token_mean(-old_logp, mask), eligible, ratio, axis_name=axis_name)


@kernel(local=True)
def ocsd(
    advantage: Values,
    full_logp: Tokens,
    ablated_logp: Tokens,
    mask: TokenMask,
    selected: Flags | None = None,
    *,
    beta: NonNegative = 0.5,
    aligned_only: bool = False,
) -> Tokens:
    """OCSD (arXiv 2608.04788): `A * (1 + beta * sign(A) * tanh((full_logp - ablated_logp) / 2))` on selected steps.

    The two scores are with and without the later observations, and are not read on other steps. `aligned_only`
    keeps only the changes that enlarge A.

    >>> ocsd([2.0], [[0.0, -50.0]], [[-50.0, 0.0]], [[1, 1]]).tolist()
    [[3.0, 1.0]]
    """
    change = jnp.sign(advantage)[:, None] * jnp.tanh((full_logp - ablated_logp) / 2)
    change = jnp.maximum(change, 0) if aligned_only else change
    change = change if selected is None else jnp.where(selected[:, None], change, 0)
    return advantage[:, None] * (1 + beta * change) * mask


@kernel
def _group_mean(x: Values, group_ids: Ids, mask: Flags) -> Values:
    return group(group_ids, mask=mask).mean(x)


@kernel
def grsd(
    advantage: Values,
    teacher_logp: Tokens,
    student_logp: Tokens,
    mask: TokenMask,
    group_ids: Ids,
    valid: Flags,
    *,
    lam: NonNegative = 0.5,
    dead_zone: NonNegative = 0.0,
    g_max: NonNegative = 0.2,
    eps: Positive = 1e-6,
    axis_name: AxisName = None,
) -> Values:
    """GRSD (arXiv 2607.28076): `A * max(1 + lam * clip(g, -g_max, g_max), 0.1)` for each turn.

    `q = expm1(sign(A) * mean(teacher_logp - student_logp))`, and `g = q / (mean of |q| over the group + eps)`, or
    0 within the dead zone. `valid` marks the rows of groups that have both a success and a failure.

    >>> grsd([1.0, 1.0], [[-1.0], [-3.0]], [[-2.0], [-2.0]], [[1], [1]], [0, 0], [1, 1], g_max=0.25).tolist()
    [1.125, 0.875]
    """
    q = jnp.expm1(jnp.clip(jnp.sign(advantage) * token_mean(teacher_logp - student_logp, mask), -20, 20))
    g = q / (_group_mean(jnp.abs(q), group_ids, valid & mask.any(axis=1), axis_name=axis_name) + eps)
    g = jnp.where(valid & (jnp.abs(g) > dead_zone), jnp.clip(g, -g_max, g_max), 0)
    return advantage * jnp.maximum(1 + lam * g, 0.1)


@kernel(local=True)
def stepopsd(
    advantage: Values,
    teacher_logp: Tokens,
    student_logp: Tokens,
    mask: TokenMask,
    step_ids: TokenIds,
    *,
    lambda_mix: Fraction = 0.2,
    alpha_clip: Fraction = 0.2,
    weight_fn: Literal["sigmoid", "exp"] = "sigmoid",
    step_norm: bool = True,
) -> Tokens:
    """StepOPSD (arXiv 2605.27140): `A * (1 + lambda_mix * (clip(w, 1 - alpha_clip, 1 + alpha_clip) - 1))`.

    A row is an episode, and `step_ids` is negative outside the steps' spans, where tokens keep A.
    `w = 2 * sigmoid(x)` or `exp(x)`, with `x = sign(A) * (teacher_logp - student_logp)`. `step_norm` then scales
    each step, by 1/2 to 2, so that its mean size is that of the episode's steps.

    >>> stepopsd([1.0], [[0.0, 0.0]], [[-9.0, -9.0]], [[1, 1]], [[0, -1]], lambda_mix=1, alpha_clip=0.25).tolist()
    [[1.25, 1.0]]
    """
    spans = mask & (step_ids >= 0)
    x = jnp.where(spans, jnp.sign(advantage)[:, None] * (teacher_logp - student_logp), 0)
    w = jnp.clip(2 * jax.nn.sigmoid(x) if weight_fn == "sigmoid" else jnp.exp(x), 1 - alpha_clip, 1 + alpha_clip)
    shaped = advantage[:, None] * (1 + lambda_mix * (w - 1)) * mask
    if not step_norm:
        return shaped
    groups = row_groups(step_ids, spans)
    size = jax.vmap(Groups.mean)(groups, jnp.abs(shaped))
    firsts = spans & (groups.ids == jnp.arange(mask.shape[1]))
    scale = jnp.clip(token_mean(size, firsts)[:, None] / (size + 1e-6), 0.5, 2)
    return jnp.where(spans & (firsts.sum(axis=1, keepdims=True) > 1), shaped * scale, shaped)


class PathWeights(NamedTuple):
    student: Array  # on correct rollouts
    teacher: Array  # on wrong ones


@kernel
def _path_weights(logits: Values, group_ids: Ids, correct: Flags, mask: Flags) -> Values:
    paths = group(group_ids, correct, mask=mask)
    return paths.size() * paths.softmax(logits)


@kernel
def scope(
    student_logp: Tokens,
    teacher_logp: Tokens,
    mask: TokenMask,
    group_ids: Ids,
    correct: Flags,
    *,
    tau: Positive = 1.0,
    student_sign: Literal[-1, 1] = -1,
    teacher_sign: Literal[-1, 1] = 1,
    axis_name: AxisName = None,
) -> PathWeights:
    """SCOPE's weights (arXiv 2604.10688): `n * softmax(sign * mean(logp) / tau)`, for `losses.scope`.

    They are taken among a group's n correct rollouts with the student's log-probs, and among its n wrong ones with
    the teacher's. The signs are the published ones; the released script has `student_sign=1`.

    >>> logp = [[0.0], [-jnp.log(3.0)], [0.0]]
    >>> [[round(x, 3) for x in path.tolist()] for path in scope(logp, logp, [[1], [1], [1]], [0, 0, 0], [1, 1, 0])]
    [[0.5, 1.5, 0.0], [0.0, 0.0, 1.0]]
    """
    logp = jnp.where(correct[:, None], student_sign * student_logp, teacher_sign * teacher_logp)
    weights = _path_weights(token_mean(logp, mask) / tau, group_ids, correct, mask.any(axis=1), axis_name=axis_name)
    return PathWeights(weights * correct, weights * ~correct)
