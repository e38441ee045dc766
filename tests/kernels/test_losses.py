"""The invariants of losses and reductions."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from agentrl_jax import losses, testing
from agentrl_jax.algorithms.settings import LOSSES
from agentrl_jax.testing import strategies
from tests.kernels.properties import between, close, for_all, on_host, row_mean

host = on_host(losses)
TOKENS, MILD = strategies.token_batches(), strategies.token_batches(extreme=False)
REDUCTIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "fixed-length", "action-mean"]


@partial(jax.jit, static_argnums=0)
def _f_and_w(name, logp, old_logp, advantage, mask, options):
    value, pull_back = jax.vjp(lambda logp: getattr(losses, name)(logp, old_logp, advantage, mask, **options), logp)
    scale = -1 / jax.numpy.where(advantage == 0, 1, advantage)[:, None]
    return value * scale, pull_back(jax.numpy.ones_like(value))[0] * scale


def f_and_w(name, x, **options):
    """0 where masked or without an advantage."""
    return jax.device_get(_f_and_w(name, x.logp, x.old_logp, x.advantage, x.mask, options))


def ratio(x):
    return np.exp(np.clip(x.logp - x.old_logp, -20, 20)) * x.mask * (x.advantage != 0)[:, None]


def sweep(ratios, old_logp=-1.0):
    """One row of positive advantage and one of negative."""
    old = np.full((2, len(ratios)), old_logp, "f")
    return strategies.TokenBatch(old + np.log(ratios, dtype="f"), old, np.float32([1, -1]), old < 1, old, old)


@pytest.mark.parametrize("name", LOSSES)
def test_what_holds_for_every_surrogate(name):
    testing.check_surrogate(getattr(losses, name), examples=30)


@pytest.mark.parametrize("name", LOSSES)
@for_all(TOKENS, st.permutations(range(6)), examples=15)
def test_row_order_padding_and_the_advantage_s_scale(name, x, order):
    def loss(logp, old_logp, advantage, mask):
        return host.reduce(getattr(host, name)(logp, old_logp, advantage, mask), mask)

    expected = loss(*x[:4])
    close(loss(*(np.pad(column[order], [(1, 1)] * column.ndim) for column in x[:4])), expected, 1e-3)
    if name != "maspo":  # its gate widens with the advantage
        close(loss(x.logp, x.old_logp, 4 * x.advantage, x.mask), 4 * expected)


@for_all(TOKENS)
def test_dgpo(x):
    r, w, positive = ratio(x), f_and_w("dgpo", x)[1], x.advantage > 0
    assert ((w > 0) == (r > 0)).all() and (w <= r * (1 + 1e-5)).all()
    close(f_and_w("dgpo", x, m=1.0)[1][positive], f_and_w("gppo", x)[1][positive])
    close(f_and_w("dgpo", x, n=0.0)[1][~positive], r[~positive])
    between(0, f_and_w("dgpo", x, dual_clip=3.0)[1][~positive], 3)


@for_all(st.integers(1, 4), st.integers(1, 4))
def test_dgpo_s_weight_is_continuous(n, m):
    w = f_and_w("dgpo", sweep(np.linspace(0.5, 2, 1501)), n=float(n), m=float(m))[1]
    assert np.abs(np.diff(w)).max() < 1e-3 * (n + 1.1)


@for_all(st.floats(-12, 0), st.floats(0, 5))
def test_maspo_s_gate(old_logp, lower):
    ratios = np.geomspace(0.01, 100, 41)
    gate, rarer = (f_and_w("maspo", sweep(ratios, logp))[1] / ratios for logp in (old_logp, old_logp - lower))
    between(0, gate, 1)
    close(gate[:, 20], 1)
    between(0, np.diff(gate) * np.sign(19.5 - np.arange(40)), 1)
    between(gate, rarer, 1)


@for_all(TOKENS)
def test_gppo_and_ce_gppo(x):
    ppo, gppo = f_and_w("ppo", x), f_and_w("gppo", x)
    close(gppo[0], ppo[0])
    close(f_and_w("ce_gppo", x, beta1=1.0, beta2=1.0), gppo)
    close(f_and_w("ce_gppo", x, beta1=0.0, beta2=0.0)[1], ppo[1])


def test_ce_gppo_s_weight_jumps_at_the_boundary():
    close(f_and_w("ce_gppo", sweep([0.7999, 0.8001]))[1][1], [0.6, 0.8], 1e-3)


def test_aspo_takes_a_width_for_each_token():
    x = sweep([1.3, 1.3])
    close(f_and_w("aspo", x, eps_high=np.float32([[0.2, 0.4]] * 2))[1][0], [0, 1 / 1.3])


@for_all(MILD)
def test_gspo(x):
    widths = {"eps_low": 0.2, "eps_high": 0.2}
    single = x._replace(mask=x.mask & (x.mask.cumsum(axis=1) == 1))
    close(f_and_w("gspo", single, **widths), f_and_w("ppo", single))
    close(f_and_w("gspo", x, segments=np.tile(np.arange(5), (6, 1)), **widths), f_and_w("ppo", x))
    w = f_and_w("gspo", x, **widths)[1]
    close(w, row_mean(w, x.mask)[:, None] * x.mask)  # a row is clipped whole or not at all


@for_all(TOKENS)
def test_in_cispo_no_token_loses_its_gradient(x):
    assert ((f_and_w("cispo", x)[1] > 0) == (ratio(x) > 0)).all()


def test_sapo_at_ratio_1():
    close(f_and_w("sapo", sweep([1.0])), [[[2], [2 / 1.05]], [[1], [1]]])


@pytest.mark.parametrize("reduction", REDUCTIONS)
@for_all(MILD, st.integers(0, 6), examples=20)
def test_a_reduction_is_a_weighted_sum_that_any_split_preserves(reduction, x, cut):
    counts, sums = x.mask.sum(axis=1), (x.entropy * x.mask).sum(axis=1)
    rows = max(np.count_nonzero(counts), 1)
    expected = {
        "token-mean": sums.sum() / max(counts.sum(), 1),
        "seq-mean-token-sum": sums.sum() / rows,
        "fixed-length": sums.sum() / rows / 9,
    }.get(reduction, row_mean(x.entropy, x.mask).sum() / rows)
    close(host.reduce(x.entropy, x.mask, reduction, max_length=9), expected)
    weighted = host.reduction_weights(x.mask, reduction, max_length=9) * x.entropy
    close(weighted[:cut].sum() + weighted[cut:].sum(), expected)
    assert host.reduce(x.entropy, x.mask & False, reduction, max_length=9) == 0


def test_action_mean_counts_each_action_once_and_skips_empty_ones():
    actions, mask = [[0, 0, -1, 4, 7]], [[1, 1, 1, 1, 0]]
    assert host.reduce([[1, 3, 50, 6, 50]], mask, "action-mean", actions=actions) == 4


@pytest.mark.parametrize("kind", ["k1", "k2", "k3"])
@for_all(TOKENS, strategies.seeds)
def test_kl_estimators(kind, x, seed):
    assert not host.kl(x.logp, x.logp, x.mask, kind=kind).any()
    assert kind == "k1" or (host.kl(x.logp, x.old_logp, x.mask, kind=kind) >= 0).all()
    p, q = np.random.default_rng(seed).dirichlet(np.full(5, 50), 2)
    if kind != "k2":
        close(p @ host.kl(np.log(p), np.log(q), np.ones(5), kind=kind), p @ np.log(p / q), 1e-6)


def test_k3_is_accurate_near_0():
    assert host.kl([-1e-3], [0.0], [1])[0] == pytest.approx(5e-7, rel=1e-2)


@pytest.mark.parametrize("level", ["token", "sequence"])
@for_all(TOKENS, st.booleans())
def test_importance_weights(level, x, normalize):
    close(host.importance_weights(x.logp, x.logp, x.mask, level=level, normalize=normalize), x.mask, 0)
    between(0, host.importance_weights(x.logp, x.old_logp, x.mask, level=level), 2, 0)


@for_all(MILD)
def test_the_critic_s_loss_is_never_below_the_unclipped_one(x):
    plain = (x.logp - x.teacher_logp) ** 2 / 2 * x.mask
    between(plain, host.critic(x.logp, x.old_logp, x.teacher_logp, x.mask), np.inf)
    close(host.critic(x.logp, x.logp, x.teacher_logp, x.mask), plain)


@for_all(MILD)
def test_distillation_is_a_divergence(x):
    student, teacher, mask = x.logp[None], x.teacher_logp[None], np.ones((1, 6))
    between(0, host.distill(student, teacher, mask), np.inf)
    close(host.distill(teacher + 3, teacher, mask), 0)


@pytest.mark.parametrize("average", [False, True])
@for_all(MILD)
def test_preference(average, x):
    logp, ref, mask = (column.reshape(3, 2, 5) for column in (x.logp, x.old_logp, x.mask))
    real = mask.any(axis=(1, 2))
    close(host.preference(logp, logp, mask, average=average), np.log(2) * real)
    loss, swapped = (host.preference(logp[:, o], ref[:, o], mask[:, o], average=average) for o in ([0, 1], [1, 0]))
    close(np.exp(-loss[real]) + np.exp(-swapped[real]), 1)
    h = (row_mean(x.logp - x.old_logp, x.mask) if average else ((x.logp - x.old_logp) * x.mask).sum(axis=1)).reshape(
        3, 2
    )
    close(swapped - loss, 0.1 * (h[:, 0] - h[:, 1]))  # so a side with an empty mask has h = 0


@for_all(MILD)
def test_in_scope_an_empty_path_adds_nothing(x):
    ones, zeros = np.ones(6, "f"), np.zeros(6, "f")
    inputs = x.logp, x.old_logp, x.teacher_logp
    close(host.scope(*inputs, ones, zeros, ones, x.mask), host.reduce(-x.logp, x.mask))
    distillation = host.ppo(x.logp, x.old_logp, x.teacher_logp - x.old_logp, x.mask)
    close(host.scope(*inputs, zeros, ones, zeros, x.mask), host.reduce(distillation, x.mask))
