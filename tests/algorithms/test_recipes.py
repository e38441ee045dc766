from types import SimpleNamespace

import numpy as np
import pytest

from agentrl_jax.algorithms.budgets import dapo
from agentrl_jax.algorithms.factor import checkpoints, value_targets
from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.parts import EpisodeRows
from agentrl_jax.algorithms.preferring import step_pairs
from agentrl_jax.algorithms.recipe import Batch, Recipe, assign_credit
from agentrl_jax.algorithms.settings import LOSSES, AlgorithmSettings
from agentrl_jax.errors import RunError
from agentrl_jax.terms import Scored, Terms
from tests import tiny


def batch(iteration=1, **state):
    return Batch(iteration=iteration, state=state, trainer=None, rng=None)


def credit(episodes, name, **args):
    recipe = build_method(AlgorithmSettings(name=name, args=args), max_length=8).recipe
    return assign_credit(recipe, batch(), episodes)


def one_win_and_a_longer_loss():
    win = tiny.episode([tiny.turn([1], [2], state="start", reward=1.0)])
    return [win, tiny.episode([tiny.turn([1], [3], state=state) for state in ("start", "a", "b")])]


def test_grpo_counts_each_episode_once_and_gigpo_each_turn():
    episodes = one_win_and_a_longer_loss()
    assert credit(episodes, "grpo", mode="mean_norm").coefficient[:, 0].tolist() == [0.5, -0.5, -0.5, -0.5]
    assert credit(episodes, "gigpo", mode="mean_norm").coefficient[:, 0].tolist() == [1.25, -0.75, -0.25, -0.25]


def test_a_lone_episode_gets_no_credit():
    episodes = [*one_win_and_a_longer_loss(), tiny.episode([tiny.turn([1], [2], reward=5.0)], group=1)]
    assert not credit(episodes, "grpo").coefficient[-1].any()


def test_every_reply_token_gets_its_turn_s_credit_and_no_other_token_does():
    turns = [tiny.turn([1], [2, 3]), tiny.turn([1, 2, 3, 4, 4, 4, 4], [5, 6, 7], reward=1.0)]
    forced = tiny.turn([1], [8, 9, 2], allowed=((8,), (9, 10), (2,)))
    terms = credit([tiny.episode(turns), tiny.episode([forced])], "grpo", mode="mean_norm")
    assert terms.coefficient[:, :4].tolist() == [[0.5, 0.5, 0, 0], [0.5, 0.5, 0.5, 0], [0, -0.5, 0, 0]]
    assert terms.mask.sum() == 6


def test_the_slots_run_in_order():
    recipe = Recipe(
        rewards=lambda batch: batch.steps.reward + batch.state["bonus"],
        advantage=lambda batch: 2 * batch.steps.reward,
        token_credit=lambda batch, advantage: advantage[:, None] * batch.terms.is_action * batch.iteration,
    )
    episode = tiny.episode([tiny.turn([1], [2, 3], action_span=(1, 2), reward=1.0)])
    assert assign_credit(recipe, batch(3, bonus=10), [episode]).coefficient[0, :2].tolist() == [0, 66]


@pytest.mark.parametrize(("result", "problem"), [([1.0], r"shape \[1\]"), ([0, np.nan, 0, 0], "nan at step 1")])
def test_a_bad_advantage_is_named(result, problem):
    with pytest.raises(RunError, match=problem):
        assign_credit(Recipe(advantage=lambda batch: result), batch(), one_win_and_a_longer_loss())


@pytest.mark.parametrize("loss", LOSSES)
def test_any_surrogate_goes_with_any_method(loss):
    policy = build_method(AlgorithmSettings(name="grpo", loss=loss), max_length=8).losses[0]
    logp, ones = np.array([[-1.0, -2.0]]), np.ones((1, 2), int)
    values = policy.per_term(Scored(logp, logp, logp, np.array([[1.0, 0.0]]), ones, ones, ones, ones, {}, logp))
    assert (np.asarray(values) != 0).tolist() == [[True, False]]


def test_dapo_penalises_an_episode_s_longest_reply_once():
    seen = batch()
    seen.trainer = SimpleNamespace(facts=SimpleNamespace(max_new_tokens=10))
    assign_credit(dapo(), seen, [tiny.episode([tiny.turn([1], [2] * n)] * 2) for n in (8, 9, 10)])
    assert np.reshape(seen.steps.reward, (3, 2)).sum(axis=1).tolist() == [0, -0.5, -1]


def test_the_reward_of_a_forced_turn_goes_to_the_last_token_that_was_chosen():
    forced = tiny.turn([1], [8], allowed=((8,),), reward=2.0)
    episodes = [tiny.episode([tiny.turn([1], [2, 3], reward=1.0), forced, tiny.turn([1], [4])])] * 2
    assert EpisodeRows(Terms.from_episodes(episodes)).rewards([1, 2, 4] * 2)[:, :4].tolist() == [[0, 3, 4, 0]] * 2


@pytest.mark.parametrize(
    ("baseline", "expected"), [("leave_one_out", [2.5, 1.0]), ("standardize", [(3.5 - 2) / 1, (1 - 2) / 1])]
)
def test_factor_s_value_targets_are_on_the_scale_of_its_credits(baseline, expected):
    def episode(*rewards):
        return tiny.episode([tiny.turn([1], [2], reward=reward) for reward in rewards])

    seen = batch()
    # The first episode is continued twice. No replay of the second comes back, so its own outcome stands in.
    seen.trainer = SimpleNamespace(branch=lambda branches: [episode(1, 1), episode(1, 2, 2), None, None])
    assign_credit(Recipe(), seen, [episode(1, 2), episode(0, 1)])
    assert value_targets(seen, baseline, 2, 15) == ([1, 3], pytest.approx(expected))


def test_factor_s_checkpoints_lie_one_in_each_half():
    rng = np.random.default_rng(0)
    assert [checkpoints(turns, rng) for turns in range(4)] == [[], [], [1], [1]]
    assert {tuple(checkpoints(5, rng)) for _ in range(100)} == {(a, b) for a in (0, 1) for b in (2, 3, 4)}


def test_selskill_s_step_pairs():
    def continuation(*actions, won=1.0, valid=True):
        return tiny.episode([tiny.turn([1], [2], action=action, reward=won, valid=valid) for action in actions])

    def pairs(*episodes):
        return [["".join(t.action for t in side.turns) for side in pair] for pair in step_pairs(episodes, 1, "S", 2)]

    assert pairs(continuation(*"xSab"), continuation(*"xa", won=0.0)) == [["Sa", "a"]]
    assert pairs(continuation(*"xSab"), continuation(*"xab")) == [["ab", "Sa"]]
    assert not pairs(continuation(*"xSa"), continuation(*"xab"))  # equally short
    assert not pairs(continuation(*"xa"), continuation(*"xb", won=0.0))  # both skip
    assert not pairs(continuation(*"xS", won=0.0), continuation(*"xab", won=0.0))
    assert not pairs(continuation(*"xS", valid=False), continuation(*"xa", won=0.0))
