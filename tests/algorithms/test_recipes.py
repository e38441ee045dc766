import numpy as np
import pytest

from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.recipe import Recipe, assign_credit
from agentrl_jax.algorithms.settings import LOSSES, AlgorithmSettings
from agentrl_jax.errors import RunError
from agentrl_jax.terms import Scored
from tests import tiny


def credit(episodes, name, **args):
    recipe = build_method(AlgorithmSettings(name=name, args=args), max_length=8).recipe
    return assign_credit(recipe, recipe.state, episodes, 1)[0]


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
        rewards=lambda batch: batch.steps.reward + batch.state,
        advantage=lambda batch: 2 * batch.steps.reward,
        token_credit=lambda batch, advantage: advantage[:, None] * batch.terms.is_action * batch.iteration,
        next_state=lambda batch: batch.state + 1,
    )
    episode = tiny.episode([tiny.turn([1], [2, 3], action_span=(1, 2), reward=1.0)])
    terms, state = assign_credit(recipe, 10, [episode], 3)
    assert (terms.coefficient[0, :2].tolist(), state) == ([0, 66], 11)


@pytest.mark.parametrize(("result", "problem"), [([1.0], r"shape \[1\]"), ([0, np.nan, 0, 0], "nan at step 1")])
def test_a_bad_advantage_is_named(result, problem):
    with pytest.raises(RunError, match=problem):
        assign_credit(Recipe(advantage=lambda batch: result), (), one_win_and_a_longer_loss(), 1)


@pytest.mark.parametrize("loss", LOSSES)
def test_any_surrogate_goes_with_any_method(loss):
    policy = build_method(AlgorithmSettings(name="grpo", loss=loss), max_length=8).losses[0]
    logp, ones = np.array([[-1.0, -2.0]]), np.ones((1, 2), int)
    values = policy.per_term(Scored(logp, logp, logp, np.array([[1.0, 0.0]]), ones, ones, ones, ones, {}))
    assert (np.asarray(values) != 0).tolist() == [[True, False]]
