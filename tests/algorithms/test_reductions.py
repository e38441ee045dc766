"""Where a setting reduces a method to a simpler one, the gradients agree. The rest are compared with autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models import Decoder

from agentrl_jax import losses
from agentrl_jax.algorithms import value
from agentrl_jax.run.trained import load_model
from tests import recipes, tiny

BY_ROWS, UNSCALED, BY_TURN = "grpo episode_stats=rows", "grpo mode=mean_norm", "algorithm.reduction=seq-mean-token-mean"
OWN_STATES = "env.args.menu=true prompt.context=chat"  # a prompt then stands for exactly one state


def gradient(train, method, overrides=""):
    return train(method, f"iterations=1 {overrides}").updates[0][1]


def assert_close(actual, expected, scale=1.0):
    assert max(np.abs(x).max() for x in expected.values()) > 1e-4
    for name, x in expected.items():
        np.testing.assert_allclose(actual[name], scale * x, atol=1e-7 + 2e-4 * np.abs(x).max(), err_msg=name)


@pytest.mark.parametrize(
    ("method", "simpler", "overrides", "scale"),
    [
        ("gigpo omega=0", BY_ROWS, "", 1),
        ("hgpo history_length=0 mode=mean_norm", "agentrl_jax.kernels.advantages:step_advantage mode=mean_norm", "", 1),
        ("proxmo target_range=0 step_weight=0", f"{BY_ROWS} mode=mean_norm", "", 1),
        ("bipace variant=bigpo radius=0 depth=1", "gigpo", OWN_STATES, 1),
        ("dr_grpo", UNSCALED, "algorithm.reduction=fixed-length", 1),
        ("rloo", UNSCALED, "", 6 / 5),
        (f"{recipes.__file__}:centred scale=2", UNSCALED, "", 2),
        ("dapo overlong_factor=0", "grpo", "", 1),
        ("dynamo lambda_min=1 mu_max=1", "grpo", "", 1),
        ("ocsd beta=0", "grpo", "", 1),
        ("grsd g_max=0 reflection_tokens=2", "grpo", "", 1),
        ("stepopsd alpha_clip=0", "grpo", "", 1),
        ("adrs skills=SKILLS first=1 eta=0", BY_ROWS, "", 1),
        ("factor distill=0", "rloo", BY_TURN, 1 / 2),  # in the warm-up, two turns share the outcome
    ],
    ids=lambda x: x.split()[0].rpartition(":")[2] if isinstance(x, str) and x else "",
)
def test_a_method_reduces_to_a_simpler_one(train, skills_file, method, simpler, overrides, scale):
    method = method.replace("SKILLS", str(skills_file))
    assert_close(gradient(train, method, overrides), gradient(train, simpler, overrides), scale)


@pytest.mark.parametrize("method", ["ppo", "steppo"])
def test_without_values_a_critic_method_is_reinforce_pp(train, monkeypatch, method):
    monkeypatch.setattr(value, "predict", lambda head, hidden: np.zeros(len(hidden), np.float32))
    one_token = "env.args.menu=true"
    assert_close(gradient(train, method, one_token), gradient(train, "reinforce_pp", one_token))


def test_scope_as_its_own_teacher_with_equal_weights_is_imitation_of_its_successes(train, tiny_model):
    scope = train(f"scope teacher={tiny_model} tau=1e9", "iterations=1")
    assert_close(scope.updates[0][1], gradient(train, f"sft episodes={scope.folder.path}", "rollout.tasks=99"))


def distributions(weights, turns):
    """Each turn as a causal row of its own: [turns, 4, vocabulary] of logits."""
    tokens, where = np.zeros((len(turns), 128), int), np.zeros((len(turns), 4), int)
    for row, turn in enumerate(turns):
        tokens[row, : len(turn.prompt) + len(turn.reply)] = [*turn.prompt, *turn.reply]
        where[row] = len(turn.prompt) - 1 + np.arange(4)
    return Decoder(tiny.ARCHITECTURE, weights, dtype="float32")(tokens)[np.arange(len(turns))[:, None], where]


def logp(weights, turns):
    replies = np.array([np.pad(turn.reply, (0, 4 - len(turn.reply))) for turn in turns])
    return jnp.take_along_axis(jax.nn.log_softmax(distributions(weights, turns)), replies[..., None], axis=2)[..., 0]


def test_selskill_has_the_gradient_of_the_length_averaged_preference_loss(train):
    run = train("selskill branch_episodes=0 beta=5", "iterations=1 learner.epochs=2 checkpoint.every=1")
    first = train("selskill branch_episodes=0 beta=5", "iterations=1 checkpoint.every=1")
    terms, actual = run.updates[1]  # the second, at which the policy has left its reference
    assert np.bincount(terms.episode).tolist() == [2] * (len(terms) // 2)
    reference, mask = logp(tiny.weights(), terms.turns).reshape(-1, 2, 8), terms.mask[:, :4].reshape(-1, 2, 8)

    def loss(weights):
        return losses.preference(
            logp(weights, terms.turns).reshape(-1, 2, 8), reference, mask, beta=5, average=True
        ).mean()

    assert_close(actual, jax.grad(loss)(load_model(first.folder).weights))


def test_factor_distils_the_whole_distribution_of_a_teacher_that_saw_the_feedback(train):
    run = train("factor", "iterations=1")
    (terms, both), (taught, _) = run.updates[0], run.scored[-1]
    teacher, mask = distributions(tiny.weights(), taught.turns), terms.mask[:, :4]

    def loss(weights):
        return 0.98 * losses.reduce(losses.distill(distributions(weights, terms.turns), teacher, mask), mask)

    without = gradient(train, "factor distill=0")
    assert_close({name: both[name] - x for name, x in without.items()}, jax.grad(loss)(tiny.weights()))
