"""The invariants of token-level credit."""

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import agentrl_jax
from agentrl_jax import Steps, losses, testing
from agentrl_jax.testing import strategies
from tests.kernels.properties import between, close, for_all, members, on_host, row_mean

advantages, credit = on_host(agentrl_jax.advantages), on_host(agentrl_jax.credit)
TOKENS, SHARE = strategies.token_batches(), st.sampled_from([0.0, 0.3, 1.0])
GROUPS, SPANS = np.array([0, 1, 0, 1, 0, 0]), np.tile([0, 0, -1, 1, 1], (6, 1))
ALL = np.ones(6, bool)


@st.composite
def scored_steps(draw, **options):
    """A step table with a teacher's log-probs for at least one token of each step."""
    steps, rng = draw(strategies.steps(**options)), np.random.default_rng(draw(strategies.seeds))
    return steps, -rng.exponential(size=(len(steps), 4)).astype("f"), np.arange(4) < rng.integers(1, 5, (len(steps), 1))


@pytest.mark.parametrize(
    "modulate",
    [
        lambda *inputs: credit.factor(*inputs, eta=1.0),
        lambda *inputs: credit.ocsd(*inputs, beta=1.0),
        lambda *inputs: credit.grsd(*inputs, GROUPS, ALL, lam=5.0, g_max=3.0),
        lambda *inputs: credit.stepopsd(*inputs, SPANS, lambda_mix=1.0, alpha_clip=0.99, weight_fn="exp"),
        lambda advantage, teacher, logp, mask: credit.dynamo(advantage, logp, teacher, -teacher, mask),
    ],
    ids=["factor", "ocsd", "grsd", "stepopsd", "dynamo"],
)
def test_the_sign_is_kept(modulate):
    testing.check_sign_preservation(modulate, examples=30)


@for_all(TOKENS, SHARE)
def test_factor_s_weights_average_1_within_bounds_and_follow_the_gap(x, eta):
    inputs, length = (x.advantage, x.teacher_logp, x.old_logp, x.mask), x.mask.sum(axis=1)
    omega = credit.factor_weights(*inputs, eta=eta)
    close(row_mean(credit.factor(*inputs, eta=eta), x.mask), x.advantage * (length > 0))
    close(row_mean(omega, x.mask), length > 0)
    between((1 - eta) * x.mask, omega, 1 - eta + eta * length[:, None])
    uniform = (eta == 0) | (length == 1) | (x.advantage == 0)
    close(omega[uniform], x.mask[uniform])
    close(credit.factor_weights(x.advantage, x.old_logp + 3 + x.entropy, x.old_logp, x.mask, eta=eta), x.mask)
    for weights, gaps, real in zip(omega, (x.teacher_logp - x.old_logp) * x.advantage[:, None], x.mask, strict=True):
        between(0, np.diff(weights[real][np.argsort(gaps[real])]), np.inf)


@jax.jit
def action_loss(logp, coefficient, mask):
    def loss(new):
        return losses.reduce(losses.ppo(new, logp, coefficient, mask), mask, "action-mean")

    return jax.value_and_grad(loss)(logp)


@for_all(scored_steps())
def test_factor_s_loss_at_ratio_1_is_the_mean_outcome_whatever_the_lengths_teacher_and_values(scored):
    steps, logp, mask = scored
    coefficient = credit.factor(advantages.factor(steps, steps.columns["value"]), logp[::-1], logp, mask)
    padded = [np.pad(x, [(0, 48 - len(x)), (0, 0)]) for x in (logp, coefficient, mask)]
    loss, gradient = jax.device_get(action_loss(*padded))
    close(loss, -advantages.factor_outcome(steps)[steps.turn == 0].sum() / len(steps))
    close(gradient[: len(steps)], -coefficient / mask.sum(axis=1, keepdims=True) / len(steps))
    close(action_loss(*(np.repeat(x, 3, axis=1) for x in padded))[0], loss)


@for_all(TOKENS, SHARE)
def test_ocsd(x, beta):
    selected, base = GROUPS == 0, x.advantage[:, None] * x.mask

    def ocsd(full, ablated):
        return credit.ocsd(x.advantage, full, ablated, x.mask, selected, beta=beta)

    result = ocsd(np.where(selected[:, None], x.teacher_logp, np.nan), x.logp)
    between((1 - beta) * np.abs(base), np.abs(result), (1 + beta) * np.abs(base))
    close(result[~selected], base[~selected], 0)
    close(ocsd(x.teacher_logp - 2, x.logp - 2), result)
    between(result, ocsd(x.teacher_logp + x.entropy, x.logp), np.inf)


def test_ocsd_selects_a_fifth_rounded_up_and_breaks_ties_towards_the_later_step():
    turn = np.r_[np.arange(15), np.arange(6)][::-1]
    episode = [0] * 6 + [1] * 15
    steps, ones = Steps.from_rows(task=episode, episode=episode, turn=turn, state=turn, reward=turn), np.ones((21, 1))
    assert turn[credit.ocsd_select(steps, ones[:, 0], ones[:, 0], -ones, ones)].tolist() == [5, 4, 14, 13, 12]


@for_all(TOKENS)
def test_grsd(x):
    def grsd(teacher=x.teacher_logp, valid=ALL, lam=0.5):
        return credit.grsd(x.advantage, teacher, x.logp, x.mask, GROUPS, valid, lam=lam, g_max=3.0)

    for unchanged in (grsd(lam=0.0), grsd(teacher=x.logp), grsd(valid=~ALL)):
        close(unchanged, x.advantage * x.mask.any(axis=1), 0)
    close(grsd(teacher=x.teacher_logp - np.float32(GROUPS[:, None]))[GROUPS == 0], grsd()[GROUPS == 0])


@for_all(TOKENS, SHARE)
def test_stepopsd(x, mix):
    def stepopsd(teacher, **options):
        return credit.stepopsd(x.advantage, teacher, x.logp, x.mask, SPANS, lambda_mix=mix, **options)

    base, plain, normed = (
        x.advantage[:, None] * x.mask,
        stepopsd(x.teacher_logp, step_norm=False),
        stepopsd(x.teacher_logp),
    )
    between(0, np.abs(plain - base), mix * 0.2 * np.abs(base))
    close(stepopsd(x.logp), base)
    close(normed[:, 2] if mix else normed, base[:, 2] if mix else base)
    both = x.mask[:, :2].any(axis=1) & x.mask[:, 3:].any(axis=1)
    close(*(row_mean(np.abs(normed), x.mask & (step == SPANS))[both] for step in (0, 1)))


@pytest.mark.parametrize("level", ["L2", "L3", "none"])
@for_all(scored_steps())
def test_adrs(level, scored):
    steps, teacher, mask = scored
    base = advantages.episode_advantage(steps)[:, None] * mask
    close(credit.adrs(*scored, level=level, eta=0.0), base)
    between(-0.2, credit.adrs(*scored, level=level, eta=0.5) - base, 0.2)
    added = credit.adrs(*scored, level=level, eta=0.5, clip=0.0) - base
    close([added[rows].sum() for rows in members(steps.task)], 0, 1e-3)
    reward = credit.adrs_gate(*scored, level=level) * credit.adrs_signal(teacher, mask)
    close(reward.sum(axis=1), 0)
    assert not reward[mask.sum(axis=1) == 1].any()
    constant = steps.replace(reward=0 * steps.reward, valid=np.zeros_like(steps.valid))
    close(credit.adrs_gate(constant, teacher, mask, level=level)[mask], 1 if level == "none" else 0.5, 0)


def test_adrs_adds_no_rounding_noise_to_a_tied_task():
    ids, teacher = np.arange(7), -np.random.default_rng(0).exponential(size=(7, 5)).astype("f")
    steps = Steps.from_rows(task=0 * ids, episode=ids, turn=0 * ids, state=0 * ids, reward=np.full(7, 9.9, "f"))
    assert not credit.adrs(steps, teacher, np.ones((7, 5))).any()
    assert not credit.adrs_signal(np.full((7, 7), -9.9, "f"), np.ones((7, 7))).any()


@for_all(scored_steps())
def test_adrs_s_gate_scales_the_added_term_when_it_comes_last(scored):
    base = advantages.episode_advantage(scored[0])[:, None] * scored[2]
    gated, ungated = (credit.adrs(*scored, level=level, gate_last=True, clip=0.0) - base for level in ("L2", "none"))
    close(gated, credit.adrs_gate(*scored) * ungated)


@for_all(scored_steps(), st.data())
def test_adrs_and_ocsd_ignore_padding_order_and_labels(scored, data):
    steps = scored[0].replace(columns={"teacher": scored[1], "tokens": scored[2]})

    def both(steps):
        teacher, mask, ones = steps.columns["teacher"], steps.columns["tokens"], np.ones(len(steps), "f")
        return np.c_[
            credit.adrs(steps, teacher, mask, level="L3"), credit.ocsd_select(steps, ones, ones, teacher, mask)
        ]

    order = np.array(data.draw(st.permutations(range(len(steps)))))
    changed = jax.tree.map(lambda x: x[order], steps.replace(task=-7 * steps.task, state=steps.state + 99))
    padded = data.draw(strategies.poisoned_padding(changed))
    close(both(padded)[padded.mask], both(steps)[order], 1e-3)


@for_all(TOKENS)
def test_dynamo_s_multiplier_is_bounded(x):
    inputs, base = (x.advantage, x.logp, x.old_logp, x.entropy, x.mask), x.advantage[:, None] * x.mask
    between(0.6 * np.abs(base), np.abs(credit.dynamo(*inputs)), 1.2 * np.abs(base))
    close(credit.dynamo(*inputs, lambda_min=1.0, mu_max=1.0), base)


@for_all(
    st.lists(st.sampled_from([0.0, 1e-9, 0.01, 0.1, 0.75, 1.0]), min_size=1, max_size=20),
    st.sampled_from([1, 37, 128, 1000]),
    examples=100,
)
def test_dynamo_s_counts_spend_the_budget_within_bounds(priority, budget):
    counts = credit.dynamo_allocation(priority, budget=budget, n_min=2, n_max=12)
    assert counts.sum() == np.clip(budget, 2 * len(priority), 12 * len(priority))
    between(2, counts, 12, 0)


def test_dynamo_s_ties_go_to_the_lowest_index_and_no_priority_goes_last():
    assert credit.dynamo_allocation([0, 1, 0, 0], budget=12, n_min=1, n_max=5).tolist() == [3, 5, 2, 2]


@for_all(TOKENS, st.lists(st.booleans(), min_size=6, max_size=6))
def test_scope_s_weights(x, correct):
    correct, real = np.array(correct), x.mask.any(axis=1)

    def scope(shift=0, tau=1.0):
        return credit.scope(x.logp + shift, x.teacher_logp + shift, x.mask, GROUPS, correct, tau=tau)

    student, teacher = scope()
    assert not student[~correct].any() and not teacher[correct].any()
    for rows in members(GROUPS, correct, real):
        close((student + teacher)[rows].mean(), real[rows[0]])
    close(scope(shift=-3), (student, teacher))
    close(sum(scope(tau=1e8)), real)
