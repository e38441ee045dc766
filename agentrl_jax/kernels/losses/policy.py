"""Policy surrogates. Each gives `-A * f` for every token, with the derivative `-A * w` with respect to `logp`.

`r = exp(logp - old_logp)`, with the exponent held within 20 of 0; `lo = 1 - eps_low` and `hi = 1 + eps_high`.
Unless a docstring says otherwise `f = w = r`, and the surrogates differ in three regions:

    LN: A < 0 and r < lo        HP: A > 0 and r > hi        HN: A < 0 and r > dual_clip

`advantage` and the two widths may have one value for each token, one for each row, or one for all.
"""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from annotated_types import Ge, Gt
from jax import Array

from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.losses.reductions import segment_mean
from agentrl_jax.kernels.shards import total
from agentrl_jax.kernels.types import (
    AxisName,
    CellMask,
    Cells,
    NonNegative,
    Positive,
    Spread,
    TokenIds,
    TokenMask,
    Tokens,
)

Width = NonNegative | Spread
DualClip = Annotated[float, Gt(1)] | None
Region = tuple[Array, Any, Any]  # where, f, w

surrogate = kernel(local=True, grad="logp")


class _Ratio(NamedTuple):
    logp: Array
    advantage: Array
    r: Array

    def below(self, lo: Any) -> Array:
        return (self.advantage < 0) & (self.r < lo)

    def above(self, hi: Any) -> Array:
        return (self.advantage > 0) & (self.r > hi)

    def dual(self, bound: float | None) -> Region:
        bound = jnp.inf if bound is None else bound
        return (self.advantage < 0) & (self.r > bound), bound, 0

    def loss(self, *regions: Region) -> Array:
        """Realise any value f with any derivative w. Later regions override earlier ones."""
        f = w = self.r
        for where, value, weight in regions:
            f, w = jnp.where(where, value, f), jnp.where(where, weight, w)
        f, w, logp = jax.lax.stop_gradient((f, w, self.logp))
        return -self.advantage * (f + w * (self.logp - logp))


def _ratio(logp: Array, old_logp: Array, advantage: Array) -> _Ratio:
    return _Ratio(logp, advantage, jnp.exp(jnp.clip(logp - old_logp, -20, 20)))


@surrogate
def ppo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    eps_low: Width = 0.2,
    eps_high: Width = 0.2,
    dual_clip: DualClip = None,
) -> Cells:
    """PPO's clip (arXiv 1707.06347): `f = lo` in LN and `hi` in HP, with `w = 0`.

    The dual clip (arXiv 1912.09729) adds `f = dual_clip, w = 0` in HN; verl uses 3. DAPO sets `eps_high=0.28`.

    >>> ppo([0.0, 1.0], [0.0, 0.0], [1.0, 1.0], [1, 1], eps_high=0.25).tolist()
    [-1.0, -1.25]
    """
    x, lo, hi = _ratio(logp, old_logp, advantage), 1 - eps_low, 1 + eps_high
    return x.loss((x.below(lo), lo, 0), (x.above(hi), hi, 0), x.dual(dual_clip))


@surrogate
def dgpo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    eps_low: Width = 0.2,
    eps_high: Width = 0.2,
    n: NonNegative = 1,
    m: Annotated[float, Ge(1)] = 2,
    dual_clip: DualClip = None,
) -> Cells:
    """DGPO's decoupled decay (arXiv 2603.14389): `f = w = r * (r / lo) ** n` in LN and `r * (hi / r) ** (1 / m)` in HP.

    >>> dgpo([0.0, jnp.log(0.25)], [0.0, 0.0], [-1.0, -1.0], [1, 1], eps_low=0.5).round(3).tolist()
    [1.0, 0.125]
    """
    x, lo, hi = _ratio(logp, old_logp, advantage), 1 - eps_low, 1 + eps_high
    low, high = x.r * (x.r / lo) ** n, x.r * (hi / x.r) ** (1 / m)
    return x.loss((x.below(lo), low, low), (x.above(hi), high, high), x.dual(dual_clip))


@surrogate
def maspo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    sigma_base: Positive = 1.0,
    alpha: NonNegative = 0.3,
    sigma_high: Positive = 10.0,
    beta_pos: NonNegative = 0.03,
    beta_neg: NonNegative = 0.03,
    adv_low: Positive = 0.1,
    adv_high: Positive = 10.0,
) -> Cells:
    """MASPO (arXiv 2602.17550): `f = w = r * exp(-(r - 1) ** 2 / (2 * sigma ** 2))` where r has moved the way A points.

    `sigma = clip(sigma_base * exp(-alpha * old_logp), sigma_base, sigma_high) * clip(risk, adv_low, adv_high)`,
    where `risk` is `1 + beta_pos * A` if A > 0 and `1 / (1 - beta_neg * A)` if not.

    >>> maspo([jnp.log(2.0)], [0.0], [1.0], [1], beta_pos=0)
    Array([-1.213...], dtype=float32)
    """
    x = _ratio(logp, old_logp, advantage)
    base = jnp.clip(sigma_base * jnp.exp(-alpha * old_logp), sigma_base, sigma_high)
    risk = jnp.where(advantage > 0, 1 + beta_pos * advantage, 1 / (1 - beta_neg * advantage))
    gated = x.r * jnp.exp(-0.5 * ((x.r - 1) / (base * jnp.clip(risk, adv_low, adv_high))) ** 2)
    return x.loss((x.below(1) | x.above(1), gated, gated))


@surrogate
def ce_gppo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    eps_low: Width = 0.2,
    eps_high: Width = 0.2,
    beta1: NonNegative = 0.75,
    beta2: NonNegative = 1.0,
    dual_clip: DualClip = None,
) -> Cells:
    """CE-GPPO (arXiv 2509.20712): `f = w = beta1 * lo` in LN and `beta2 * hi` in HP.

    >>> ce_gppo([-1.0], [0.0], [-1.0], [1], eps_low=0.5).tolist()
    [0.375]
    """
    x, lo, hi = _ratio(logp, old_logp, advantage), 1 - eps_low, 1 + eps_high
    return x.loss((x.below(lo), beta1 * lo, beta1 * lo), (x.above(hi), beta2 * hi, beta2 * hi), x.dual(dual_clip))


@surrogate
def gppo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    eps_low: Width = 0.2,
    eps_high: Width = 0.2,
    dual_clip: DualClip = None,
) -> Cells:
    """GPPO (arXiv 2508.07629): PPO's value, but clipped tokens keep a gradient: `f = w = lo` in LN and `hi` in HP.

    >>> jax.grad(lambda logp: gppo(logp, 0.0, 1.0, True, eps_high=0.25))(1.0).item()
    -1.25
    """
    return ce_gppo(logp, old_logp, advantage, mask, eps_low=eps_low, eps_high=eps_high, beta1=1, dual_clip=dual_clip)


@surrogate
def aspo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    eps_low: Width = 0.2,
    eps_high: Width = 0.2,
    dual_clip: Annotated[float, Gt(1)] = 3.0,
) -> Cells:
    """ASPO (arXiv 2510.06062): tokens with A > 0 get `f = w = 1 / r`, and the dual clip c keeps its gradient.

    `f, w = lo, 0` in LN; `1 / hi, 0` in HP; `c * logp, c` in HN and where A > 0 and `r < 1 / c`. The value jumps
    at those caps, so it is no measure of progress.

    >>> aspo([jnp.log(0.5)], [0.0], [1.0], [1]).tolist()
    [-2.0]
    """
    x, lo, hi = _ratio(logp, old_logp, advantage), 1 - eps_low, 1 + eps_high
    capped = jnp.where(advantage > 0, x.r < 1 / dual_clip, x.r > dual_clip)
    return x.loss(
        (advantage > 0, 1 / x.r, 1 / x.r),
        (x.below(lo), lo, 0),
        (x.above(hi), 1 / hi, 0),
        (capped, dual_clip * logp, dual_clip),
    )


@surrogate
def gspo(
    logp: Tokens,
    old_logp: Tokens,
    advantage: Spread,
    mask: TokenMask,
    segments: TokenIds | None = None,
    *,
    eps_low: Width = 3e-4,
    eps_high: Width = 4e-4,
) -> Tokens:
    """GSPO (arXiv 2507.18071): PPO with r replaced by `s = exp(min(10, mean(logp - old_logp)))`.

    The mean is over a row, or over the tokens of a row that share an id in `segments`, such as a turn. It goes with
    the "seq-mean-token-mean" reduction.

    >>> gspo([[1.0, -1.0]], [[0.0, 0.0]], [1.0], [[1, 1]]).tolist()
    [[-1.0, -1.0]]
    """
    log_ratio = segment_mean(logp - old_logp, mask, segments)
    x, lo, hi = _Ratio(logp, advantage, jnp.exp(jnp.minimum(log_ratio, 10))), 1 - eps_low, 1 + eps_high
    return x.loss((log_ratio > 10, x.r, 0), (x.below(lo), lo, 0), (x.above(hi), hi, 0))


@surrogate
def cispo(
    logp: Cells, old_logp: Cells, advantage: Spread, mask: CellMask, *, eps_low: Width = 10.0, eps_high: Width = 0.2
) -> Cells:
    """CISPO (arXiv 2506.13585): `w = clip(r, lo, hi)` and `f = w * logp`, so no token loses its gradient.

    >>> cispo([-1.0], [-3.0], [1.0], [1], eps_high=0.25).tolist()
    [1.25]
    """
    x = _ratio(logp, old_logp, advantage)
    clipped = jnp.clip(x.r, 1 - eps_low, 1 + eps_high)
    return x.loss((mask, clipped * logp, clipped))


@surrogate
def sapo(
    logp: Cells,
    old_logp: Cells,
    advantage: Spread,
    mask: CellMask,
    *,
    tau_pos: Positive = 1.0,
    tau_neg: Positive = 1.05,
) -> Cells:
    """SAPO (arXiv 2511.20347): `f = 4 * p / tau` and `w = 4 * p * (1 - p) * r`, with `p = sigmoid(tau * (r - 1))`.

    tau is `tau_pos` if A > 0 and `tau_neg` if not. It goes with the "seq-mean-token-mean" reduction.

    >>> sapo([0.0], [0.0], [1.0], [1]).tolist()
    [-2.0]
    """
    x, tau = _ratio(logp, old_logp, advantage), jnp.where(advantage > 0, tau_pos, tau_neg)
    p = jax.nn.sigmoid(tau * (x.r - 1))
    return x.loss((mask, 4 * p / tau, 4 * p * (1 - p) * x.r))


@kernel
def importance_weights(
    old_logp: Tokens,
    sampler_logp: Tokens,
    mask: TokenMask,
    *,
    level: Literal["token", "sequence"] = "token",
    cap: Positive = 2.0,
    normalize: bool = False,
    axis_name: AxisName = None,
) -> Tokens:
    """Truncated importance sampling, as in verl: `min(cap, exp(old_logp - sampler_logp))`.

    Multiply a surrogate by it to correct for the gap between sampler and learner. At the "sequence" level the
    exponent is summed over the row. `normalize` divides by the mean over tokens, or over non-empty rows.

    >>> importance_weights([[0.0, 0.0]], [[0.0, -5.0]], [[1, 1]]).tolist()
    [[1.0, 2.0]]
    """
    gap, units = old_logp - sampler_logp, mask
    if level == "sequence":
        gap, units = gap.sum(axis=1, keepdims=True), mask.any(axis=1, keepdims=True)
    weights = jnp.minimum(cap, jnp.exp(jnp.clip(gap, -20, 20)))
    if normalize:
        mean = total(weights * units, axis_name) / jnp.maximum(total(units, axis_name), 1)
        weights /= jnp.where(mean > 1e-8, mean, 1)
    return jnp.where(mask, weights, 0)
