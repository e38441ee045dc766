"""The step table, segment statistics, and calling kernels from the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentrl_jax import Steps, advantages, losses, segments
from agentrl_jax.testing import seeded, strategies

ROWS = {"task": "ttt", "episode": ["a", "b", "b"], "turn": [0, 1, 0], "state": "xyx", "reward": [1, 2, 3]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"turn": [0, 0, 0]}, "row 2: episode 'b' has a duplicate of turn 0, which is also in row 1"),
        ({"turn": [0, 2, 0]}, "row 1: episode 'b' has turn 2, but its turn 1 is missing"),
        ({"turn": [1, 1, 0]}, "row 0: episode 'a' has turn 1, but its turn 0 is missing"),
        ({"turn": [0, 0.5, 0]}, "row 1: turn is 0.5"),
        ({"turn": [0, -1, 0]}, "row 1: turn is -1"),
        ({"reward": [0, 0, np.nan]}, "row 2: reward is nan"),
        ({"reward": [0, -np.inf, 0]}, "row 1: reward is -inf"),
        ({"reward": [0, None, 0]}, "row 1: reward is nan"),
        ({"reward": [0, 0, 1e39]}, "row 2: reward is 1e"),
        ({"reward": [0, "much", 0]}, "reward must hold numbers"),
        ({"state": "xy"}, "state has 2 rows, but task has 3"),
        ({"state": [[1], [2], [3]]}, "state must hold hashable ids"),
        ({"similarity": 1.0}, "strictly between 0 and 1"),
    ],
)
def test_a_bad_row_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Steps.from_rows(**ROWS | change)


def test_optional_and_own_columns():
    steps = Steps.from_rows(**ROWS, success=[0, 1, 0], action="llr", tool=["a", "b", "a"], cost=[0.5, 1, 2]).pad(4)
    assert steps.success.tolist() == [False, True, True, False]
    assert (steps.columns["tool"].tolist(), steps.columns["cost"].tolist()) == ([0, 1, 0, 0], [0.5, 1, 2, 0])


def test_episode_ids_may_repeat_across_tasks():
    steps = Steps.from_rows(task=[(1, "a"), None], episode=[0, 0], turn=[0, 0], state="xx", reward=[1, 2])
    assert steps.totals().tolist() == [1, 2]


def test_an_empty_table():
    steps = Steps.from_rows(task=[], episode=[], turn=[], state=[], reward=[])
    assert advantages.gigpo(steps).shape == advantages.grpo([], []).shape == (0,)


@pytest.mark.parametrize(
    "ids",
    [[1, 2**32 + 1], np.array([1, 2**32 + 1]), [2**70, 2**71], np.array(["a", "b"], object), jnp.array([-5, 10**9])],
)
def test_any_ids_make_two_groups(ids):
    ids = ids * 2 if isinstance(ids, list) else ids[np.array([0, 1, 0, 1])]
    assert advantages.dr_grpo([1, 4, 0, 8], ids).tolist() == [0.5, -2, -0.5, 2]
    steps = Steps.from_rows(task=ids, episode=range(4), turn=[0] * 4, state=ids, reward=[1, 4, 0, 8])
    assert advantages.per_step(steps, advantages.dr_grpo).tolist() == [0.5, -2, -0.5, 2]


def test_64_bit_ids_under_jit(float64):
    assert jax.jit(advantages.dr_grpo)(np.arange(3.0), np.array([1, 2**32 + 1, 1])).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(("reward", "count"), [(9.9, 7), (0.35, 8), (10 * 0.95**2, 8)])
def test_a_tied_group_gets_exactly_0(reward, count):
    assert not advantages.grpo(np.full(count, reward, np.float32), np.zeros(count, int)).any()


def test_the_same_rewards_in_another_order_are_a_tie():
    rewards = np.float32([9.9, 0.35, 10.1, 0.7])
    orders = [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1], [1, 3, 0, 2]]
    rows = {"episode": np.repeat(range(4), 4), "turn": np.tile(range(4), 4), "reward": rewards[np.ravel(orders)]}
    steps = Steps.from_rows(task=[0] * 16, state=range(16), **rows)
    assert len(set(steps.totals().tolist())) > 1
    for estimate in (advantages.gigpo(steps), advantages.per_step(steps, advantages.grpo)):
        assert not estimate.any()
    assert not advantages.factor_outcome(steps, baseline="standardize").any()


def test_filler_rows_stay_out_of_statistics():
    assert advantages.dr_grpo([1, 0, np.nan], [0, 0, 0], [1, 1, 0]).tolist() == [0.5, -0.5, 0]


def test_bfloat16_is_accumulated_in_float32():
    ones = jnp.ones((1, 1000), jnp.bfloat16)
    assert losses.reduce(ones, ones, "seq-mean-token-sum") == 1000
    assert segments.group(jnp.zeros(1000, int)).sum(ones[0])[0] == 1000


def test_a_changing_row_count_does_not_compile(caplog):
    def run(rows):
        ids = np.arange(rows)
        steps = Steps.from_rows(task=ids // 8, episode=ids, turn=0 * ids, state=ids % 3, reward=ids % 2)
        advantages.gigpo(steps, gamma=1 / rows)
        advantages.grpo(jax.device_put(np.float32(ids)), ids // 8)
        losses.reduce(losses.ppo(*[np.zeros((rows, 3))] * 3, np.ones((rows, 3))), np.ones((rows, 3)))

    with jax.log_compiles():
        run(300)
        assert "Compiling" in caplog.text
        caplog.clear()
        for rows in (257, 333, 512):
            run(rows)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: advantages.gigpo(Steps.from_rows(**ROWS), mode="std"), "mode must be one of"),
        (lambda: advantages.gigpo(Steps.from_rows(**ROWS), gamma=1.5), "gamma must be at most 1"),
        (lambda: advantages.gigpo(Steps.from_rows(**ROWS), gama=1), "gama"),
        (lambda: advantages.gigpo(ROWS), "steps must be Steps"),
        (lambda: advantages.bipace(Steps.from_rows(**ROWS), np.eye(3)), r"needs steps\.action"),
        (lambda: advantages.grpo([[1.0]], [0]), r"rewards must have shape \[rows\]"),
        (lambda: losses.reduce([[1.0]], [[1]], "mean"), "reduction must be one of"),
        (lambda: losses.reduce([[1.0]], [[1]], "fixed-length"), "needs max_length"),
        (lambda: losses.ppo([0.0], [0.0], [0.0], [1], eps_low=-1), "eps_low must be at least 0"),
        (lambda: losses.ppo([0.0], [0.0], [0.0], [1], dual_clip=1), "dual_clip must be above 1"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_grouping_is_exact_on_many_rows():
    keys = np.random.default_rng(0).integers(-150, 150, (2, 50_000)).astype(np.int32) << 20
    _, first, inverse = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(jax.jit(segments.group)(*keys).ids, first[inverse.ravel()])


@jax.jit
def statistics(x, ids, mask):
    groups = segments.group(ids, mask=mask)
    names = "sum", "mean", "max", "min", "center", "std", "softmax", "rank"
    return {name: getattr(groups, name)(x) for name in names}, jax.grad(
        lambda x: groups.normalize(x) @ jnp.arange(12.0)
    )(x)


@seeded(100)
@given(
    st.lists(
        st.tuples(st.sampled_from(strategies.REWARDS), st.integers(-2, 2), st.booleans()), min_size=12, max_size=12
    )
)
def test_group_statistics_are_numpy_s(rows):
    x, ids, mask = map(np.array, zip(*rows, strict=True))
    results, gradient = jax.device_get(statistics(np.where(mask, x, np.nan), ids, mask))
    assert np.isfinite(gradient).all()
    assert not any(result[~mask].any() for result in (*results.values(), gradient))
    for members in (mask & (ids == key) for key in set(ids[mask])):
        own = x[members]
        expected = {
            "sum": own.sum(),
            "mean": own.mean(),
            "max": own.max(),
            "min": own.min(),
            "center": own - own.mean(),
        }
        expected |= {"std": own.std(ddof=len(own) > 1), "softmax": np.exp(own) / np.exp(own).sum()}
        for name, value in (expected | {"rank": own.argsort(kind="stable").argsort()}).items():
            np.testing.assert_allclose(results[name][members], value, atol=1e-5, err_msg=name)


@seeded()
@given(strategies.steps(max_turns=9, max_episodes=2), st.sampled_from([0.0, 0.5, 1.0]))
def test_discounted_returns_follow_their_recursion(steps, gamma):
    returns = np.asarray(advantages.discounted_returns(steps, gamma=gamma))
    following = np.append(returns[1:] * (steps.turn[1:] > 0), [0])
    np.testing.assert_allclose(returns, steps.reward + gamma * following, atol=1e-4)
