"""The invariants of episode-level and step-level estimators."""

from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import agentrl_jax
from agentrl_jax import Steps, testing
from agentrl_jax.testing import strategies
from tests.kernels.properties import between, close, for_all, members, on_host

kernels, advantages = agentrl_jax.advantages, on_host(agentrl_jax.advantages)
TABLES, SPARSE = strategies.steps(), strategies.steps(dense=False, invalid=False)
GROUPS, TOKENS = strategies.ragged_groups(), strategies.token_batches(extreme=False)
MODES = st.sampled_from(["mean_norm", "mean_std_norm"])

ESTIMATORS = {
    **{name: partial(kernels.per_step, estimator=getattr(kernels, name)) for name in ("grpo", "dr_grpo", "rloo")},
    "gigpo": kernels.gigpo,
    "gigpo-trajectories": partial(kernels.gigpo, episode_stats="trajectories"),
    "hgpo": kernels.hgpo,
    "proxmo": lambda steps: kernels.proxmo(steps, steps.columns["features"]),
    "bipace": lambda steps: kernels.bipace(steps, steps.columns["features"]),
    "factor": lambda steps: kernels.factor(steps, steps.columns["value"]),
    "steppo": lambda steps: kernels.steppo(steps, steps.columns["value"]).advantage,
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_what_holds_for_every_group_method(name):
    for check in (testing.check_padding, testing.check_permutation, testing.check_relabelling):
        check(ESTIMATORS[name], examples=20)
    if name != "steppo":  # it whitens over the batch
        testing.check_task_independence(ESTIMATORS[name], examples=20)
    if name not in ("steppo", "factor", "proxmo"):  # these compare a step with values, or with other turns
        testing.check_ties(ESTIMATORS[name], examples=20)


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
@for_all(GROUPS)
def test_episode_baselines_sum_to_0_keep_order_and_ignore_a_shift(name, batch):
    estimator = getattr(advantages, name)
    result = estimator(*batch)
    close(estimator(batch.rewards + 8, batch.group_ids), result)
    for rows in members(batch.group_ids):
        close(result[rows].sum(), 0)
        rewards = batch.rewards[rows]
        assert (np.sign(result[rows, None] - result[rows]) == np.sign(rewards[:, None] - rewards)).all()
        assert result[rows].any() == (np.ptp(rewards) > 0)


@for_all(GROUPS)
def test_grpo_is_bounded_and_ignores_scale(batch):
    result = advantages.grpo(*batch)
    close(advantages.grpo(64 * batch.rewards, batch.group_ids), result)
    for rows in members(batch.group_ids):
        between(0, np.abs(result[rows]), (len(rows) - 1) / np.sqrt(len(rows)))


@for_all(GROUPS)
def test_dapo_keeps_groups_that_vary_and_lone_episodes(batch):
    kept = advantages.dapo_filter(*batch)
    for rows in members(batch.group_ids):
        assert (kept[rows] == (len(rows) == 1 or np.ptp(batch.rewards[rows]) > 0)).all()


@for_all(st.integers(0, 16384), st.floats(0, 4))
def test_dapo_s_penalty_runs_from_0_at_the_buffer_to_the_factor_at_the_limit(short, factor):
    close(advantages.dapo_length_penalty([short, 18432, 20480], factor=factor), [0, -factor / 2, -factor])


@for_all(TOKENS)
def test_whitening(batch):
    result = advantages.whiten(batch.entropy, batch.mask)[batch.mask]
    close(result.sum(), 0)
    close((result**2).sum(), max(len(result) - 1, 0), 1e-2)
    assert not advantages.whiten(np.full(batch.mask.shape, 9.9), batch.mask).any()


@for_all(TOKENS, st.sampled_from([0.5, 1.0]))
def test_gae_s_limits_and_masked_tokens(batch, gamma):
    rewards, values, mask = batch.entropy, batch.teacher_logp, batch.mask
    returns = advantages.gae(rewards, values, mask, gamma=gamma, lam=1.0, whitened=False).value_target
    residuals = advantages.gae(rewards, values, mask, gamma=gamma, lam=0.0, whitened=False).advantage
    for r, v, real, to_go, residual in zip(rewards, values, mask, returns, residuals, strict=True):
        r, v = r[real], v[real]
        close(to_go[real], [r[t:] @ gamma ** np.arange(len(r) - t) for t in range(len(r))])
        close(residual[real], r + gamma * np.append(v[1:], [0])[: len(v)] - v)
    close(advantages.reinforce_pp(rewards, mask, gamma=gamma), advantages.whiten(returns, mask))
    holed = (np.insert(x, 2, 0 if x is mask else 7, axis=1) for x in (rewards, values, mask))
    result = advantages.gae(*holed, gamma=gamma, lam=0.5).advantage
    close(np.delete(result, 2, axis=1), advantages.gae(rewards, values, mask, gamma=gamma, lam=0.5).advantage)


@pytest.mark.parametrize("mode", ["mean_norm", "mean_std_norm"])
def test_gigpo_s_terms_sum_to_0(mode):
    testing.check_zero_sum(partial(kernels.step_advantage, mode=mode), over="state", examples=30)
    testing.check_zero_sum(partial(kernels.episode_advantage, mode=mode), over="task", examples=30)


@for_all(TABLES, MODES)
def test_gigpo_without_step_groups_is_its_episode_term(steps, mode):
    episode = advantages.episode_advantage(steps, mode=mode)
    close(advantages.gigpo(steps, mode=mode, omega=0.0), episode)
    close(advantages.gigpo(steps.replace(state=np.arange(len(steps), dtype=np.int32)), mode=mode), episode)


@for_all(TABLES, MODES)
def test_gigpo_under_a_change_of_scale(steps, mode):
    scaled = advantages.gigpo(steps.replace(reward=4 * steps.reward), mode=mode, invalid_penalty=0.4)
    close(scaled, advantages.gigpo(steps, mode=mode) * (4 if mode == "mean_norm" else 1), 2e-3)


@for_all(TABLES)
def test_gigpo_s_normalised_terms_are_bounded(steps):
    for term, keys in [
        (advantages.episode_advantage, [steps.task]),
        (advantages.step_advantage, [steps.task, steps.state]),
    ]:
        for rows in members(*keys):
            between(0, np.abs(term(steps)[rows]), (len(rows) - 1) / np.sqrt(len(rows)))


@for_all(SPARSE, MODES)
def test_gigpo_prefers_the_success_with_fewer_turns_left(steps, mode):
    steps = steps.replace(reward=np.float32(steps.reward > 0.5))
    result, left = advantages.step_advantage(steps, mode=mode), np.bincount(steps.episode)[steps.episode] - steps.turn
    for rows in members(steps.task, steps.state):
        rows = rows[steps.success[rows]]
        assert (np.sign(result[rows, None] - result[rows]) == np.sign(left[rows] - left[rows, None])).all()


def test_an_invalid_action_in_a_tied_group_costs_its_penalty_and_no_more():
    steps = Steps.from_rows(task="tt", episode="ab", turn=[0, 0], state="xy", reward=[1, 1], valid=[1, 0])
    close(advantages.gigpo(steps, episode_stats="trajectories"), [0, -0.1])


def hgpo_levels(steps, history):
    """Each row's a_k at the levels that count, from tuples of states. The rows are in (episode, turn) order."""
    q = advantages.discounted_returns(steps).astype(float) - 0.1 * ~steps.valid
    levels = [{} for _ in q]
    for k in range(history + 1):
        keys = {i: (steps.task[i], *steps.state[i - k : i + 1]) for i in range(len(q)) if steps.turn[i] >= k}
        for i, key in keys.items():
            peers = q[[j for j in keys if keys[j] == key]]
            if abs(q[i] - peers.mean()) > 1e-6 * np.abs(peers).max():
                levels[i][k] = q[i] - peers.mean()
    return levels


@for_all(strategies.steps(states=2))
def test_hgpo_is_a_weighted_mean_over_nested_groups(steps):
    for result, levels in zip(advantages.hgpo(steps, mode="mean_norm"), hgpo_levels(steps, 2), strict=True):
        between(min(levels.values(), default=0), result, max(levels.values(), default=0))
        close(result, np.average(list(levels.values()), weights=np.array(list(levels)) + 2) if levels else 0)


@for_all(strategies.steps(max_turns=3))
def test_hgpo_s_limits(steps):
    result = advantages.hgpo(steps, mode="mean_norm")
    assert not any(result[rows].any() for rows in members(steps.task, steps.state) if len(rows) == 1)
    close(advantages.hgpo(steps, mode="mean_norm", history_length=4), result)
    close(
        advantages.hgpo(steps, mode="mean_norm", history_length=0), advantages.step_advantage(steps, mode="mean_norm")
    )


def random_features(steps, seed, width=3):
    return np.random.default_rng(seed).normal(size=(len(steps), width)).astype(np.float32)


def proxmo_step(steps, features):
    return advantages.proxmo(steps, features) - advantages.proxmo(steps, features, step_weight=0.0)


@for_all(TABLES)
def test_proxmo_s_episode_weights(steps):
    centred = advantages.episode_advantage(steps, mode="mean_norm", invalid_penalty=0.0)
    rows = np.abs(centred) > 1e-2
    weight = advantages.proxmo(steps, steps.columns["features"], step_weight=0.0)[rows] / centred[rows]
    between(np.where(steps.success[rows], 1, 0.95), weight, np.where(steps.success[rows], 1.05, 1), 1e-3)


def test_proxmo_takes_the_success_rate_from_flags_whatever_the_reward():
    rows = {"task": "tttt", "episode": "abcd", "turn": [0] * 4, "state": "xxxx", "reward": [10, 0, 0, 0]}
    flagged, plain = (Steps.from_rows(**rows, success=flags) for flags in ([1, 0, 0, 0], None))
    close(advantages.proxmo(flagged, np.zeros((4, 0)))[:2], [7.5 * 1.016976, -2.5 * 0.999789])
    close(advantages.proxmo(plain, np.zeros((4, 0)))[:2], [7.5, -2.5 * 0.95])


@for_all(TABLES, strategies.seeds)
def test_proxmo_s_step_term(steps, seed):
    features, returns = random_features(steps, seed), advantages.discounted_returns(steps)
    result, alike = proxmo_step(steps, features), proxmo_step(steps, np.ones_like(features))
    last = np.append(steps.turn[1:] == 0, True)  # these rewards raise every return by 5, so W's rows sum to 1
    close(proxmo_step(steps.replace(reward=steps.reward + np.float32(np.where(last, 5, 0.25))), features), result)
    for rows in members(steps.task):
        between(0, np.abs(result[rows]), np.ptp(returns[rows]))
        close(alike[rows], returns[rows] - returns[rows].mean())


def many_rows():
    """Interleaved tasks that span several tiles."""
    rng, ids = np.random.default_rng(0), np.arange(400)
    task = rng.choice(3, 400, p=[0.6, 0.39, 0.01])
    return Steps.from_rows(task=task, episode=ids, turn=0 * ids, state=ids, reward=rng.random(400).astype("f"))


def test_proxmo_s_tiles_equal_the_dense_formula():
    steps = many_rows()
    z = random_features(steps, 0)
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    weights = np.exp(z @ z.T / 0.1) * (steps.task[:, None] == steps.task)
    close(proxmo_step(steps, z), steps.reward - weights @ steps.reward / weights.sum(axis=1))


def test_bipace_s_clusters_equal_a_plain_greedy_pass():
    steps, sums, expected = many_rows(), {}, []
    features = random_features(steps, 0, width=4)
    for task, point in zip(steps.task, features / np.linalg.norm(features, axis=1, keepdims=True), strict=True):
        own = sums.setdefault(task, [])
        distances = [1 - point @ total / np.linalg.norm(total) for total in own]
        expected.append(np.argmin(distances) if min(distances, default=1) <= 0.1 else len(own))
        own += [0] * int(expected[-1] == len(own))
        own[expected[-1]] = own[expected[-1]] + point
    assert max(expected) > 32
    assert advantages.bipace_clusters(steps, features).tolist() == expected


@for_all(TABLES, strategies.seeds)
def test_bipace_s_clusters(steps, seed):
    close(advantages.bipace(steps, steps.columns["features"], radius=0.0, variant="bigpo"), advantages.gigpo(steps))
    features, scales = random_features(steps, seed), 2.0 ** (np.arange(len(steps))[:, None] % 7 - 3)
    close(advantages.bipace_clusters(steps, np.float32(features * scales)), advantages.bipace_clusters(steps, features))


@for_all(TABLES)
def test_bipace_s_action_terms(steps):
    def step_term(steps, variant="q"):
        return advantages.bipace(steps, steps.columns["features"], variant=variant) - advantages.episode_advantage(
            steps
        )

    q_style, peer, q = (
        step_term(steps),
        step_term(steps, "diff_peer"),
        advantages.discounted_returns(steps) - 0.1 * ~steps.valid,
    )
    for rows in members(steps.task, steps.state):
        close(q_style[rows].sum(), 0)
        for row in rows:
            same, others = rows[steps.action[rows] == steps.action[row]], rows[steps.action[rows] != steps.action[row]]
            close(q_style[same], q_style[row])
            close(peer[row], q[row] - q[others].mean() if len(others) else 0)
    distinct = steps.replace(action=np.arange(len(steps), dtype=np.int32))
    close(step_term(distinct), advantages.step_advantage(steps, mode="mean_norm"))


@for_all(TABLES)
def test_steppo_s_limits(steps):
    """It takes no token arrays, so the lengths of replies cannot affect it."""
    values = steps.columns["value"]
    close(advantages.steppo(steps, values, gamma=0.95, lam=1.0).value_target, advantages.discounted_returns(steps))
    estimate = advantages.steppo(steps, values, gamma=0.95, lam=0.0)
    error = steps.reward + 0.95 * np.append(values[1:] * (steps.turn[1:] > 0), [0]) - values
    close(estimate.value_target - values, error)
    close(estimate.advantage, (error - error.mean()) / error.std(ddof=1) if len(steps) > 1 else 0, 1e-3)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("baseline", ["leave_one_out", "standardize", "none"])
def test_factor_conserves_an_episode_s_credit(baseline, warmup):
    total = partial(kernels.factor_outcome, baseline=baseline)
    testing.check_telescoping(partial(kernels.factor, baseline=baseline, warmup=warmup), total=total, examples=20)


@for_all(TABLES, st.data())
def test_in_factor_one_value_moves_credit_between_two_neighbours(steps, data):
    row, values = data.draw(st.integers(0, len(steps) - 1)), steps.columns["value"]
    bump = np.float32(np.arange(len(steps)) == row)
    change = advantages.factor(steps, values + bump) - advantages.factor(steps, values)
    close(change, (np.roll(bump, -1) - bump) * (steps.turn[row] > 0))
