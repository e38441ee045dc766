from dataclasses import replace
from functools import cache

import jax
import numpy as np
import optax
import pytest
from agentrl_models import Decoder
from agentrl_models.sharding import make_mesh

from agentrl_jax import runtime
from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.settings import AlgorithmSettings
from agentrl_jax.learner import optimizer
from agentrl_jax.learner.learner import Learner, minibatches
from agentrl_jax.learner.passes import Passes
from agentrl_jax.learner.settings import LearnerSettings, OptimizerSettings
from agentrl_jax.terms import Terms
from tests import tiny


@cache
def passes():
    model = Decoder(tiny.ARCHITECTURE, tiny.weights(), dtype="float32")
    parts = build_method(AlgorithmSettings(), max_length=8).losses
    return Passes(model, parts, make_mesh(jax.devices()[:1]), temperature=1.0, row_tokens=64)


def fresh_state(weights=None):
    return optimizer.initial_state(jax.device_put(weights or tiny.weights(), passes().shardings))


def learner(**settings):
    return Learner(passes(), fresh_state(), LearnerSettings(**settings), OptimizerSettings(learning_rate=1e-3))


def batch(turns=1, groups=4, credit=1.0, gap=0.0):
    """In each group, reply 10 is good and reply 11 is bad."""
    episodes = [
        tiny.episode([tiny.turn([group, *range(t + 1)], [reply, 2]) for t in range(turns)], group)
        for group in range(groups)
        for reply in (10, 11)
    ]
    terms = Terms.from_episodes(episodes)
    signs = np.array([1 if turn.reply[0] == 10 else -1 for turn in terms.turns])[:, None]
    logp = passes().scores(fresh_state().weights, terms).logp
    return replace(
        terms, coefficient=np.where(terms.mask, np.float32(credit * signs), 0), old_logp=logp - gap * terms.mask
    )


def update(learner, terms):
    return learner.update(terms, iteration=1, seed=0)


def test_an_update_moves_replies_the_way_their_credit_points():
    one, terms = learner(), batch()
    update(one, terms)
    change = (passes().scores(one.state.weights, terms).logp - terms.old_logp).sum(axis=1)
    assert (change[0::2] > change[1::2]).all()


@pytest.mark.parametrize("turns", [1, 7])
def test_the_update_count_does_not_depend_on_the_turns(turns):
    one = learner(minibatches=3, epochs=2)
    metrics = update(one, batch(turns))
    assert metrics["learner/updates"] == one.state.updates == 6
    assert metrics["sampler/logp_gap"] < 1e-5 < metrics["learner/logp_drift"]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 100])
def test_minibatches_lose_no_row_and_keep_groups_whole_while_they_can(count):
    terms = batch(turns=3)
    hands = list(minibatches(terms, count, np.random.default_rng(0)))
    assert len(hands) == min(count, len(terms))
    assert sorted(np.concatenate(hands)) == list(range(len(terms)))
    assert (sum(len(set(terms.group[rows])) for rows in hands) == 4) == (count <= 4)


def test_groups_with_credit_are_dealt_evenly():
    terms = batch(groups=8)
    terms = replace(terms, coefficient=terms.coefficient * (terms.group < 2)[:, None])
    for seed in range(10):
        assert all(terms.coefficient[rows].any() for rows in minibatches(terms, 2, np.random.default_rng(seed)))


@pytest.mark.parametrize(("credit", "non_finite"), [(np.nan, 1), (np.inf, 1), (0.0, 0)])
def test_without_a_finite_gradient_nothing_changes(credit, non_finite):
    one = learner()
    metrics = update(one, batch(credit=credit, gap=0.25))
    assert (metrics["learner/updates"], metrics["learner/non_finite_updates"]) == (0, non_finite)
    assert metrics["sampler/logp_gap"] == pytest.approx(0.25, abs=1e-5)
    np.testing.assert_equal(jax.device_get(one.state), jax.device_get(fresh_state()))


@pytest.mark.parametrize(
    ("old_logp", "gap", "scale"),
    [("auto", 0.1, 1), ("sampler", 0.1, np.exp(0.1)), ("recompute", 0.5, np.exp(0.5)), ("recompute", 3.0, 2)],
)
def test_the_ratio_s_denominator(old_logp, gap, scale):
    exact = update(learner(), batch())["learner/grad_norm"]
    metrics = update(learner(old_logp=old_logp), batch(gap=gap))
    assert metrics["learner/grad_norm"] == pytest.approx(exact * scale, rel=1e-4)
    assert metrics["sampler/logp_gap"] == pytest.approx(gap, rel=1e-4)


def test_lengths_within_a_bucket_compile_once():
    runtime.configure()
    one, batches, compiled = learner(), [batch(turns) for turns in range(1, 6)], []
    for terms in batches:
        runtime.take_compilations()
        update(one, terms)
        compiled.append(runtime.take_compilations()["compilations"])
    jax.jit(lambda: 1)()
    assert (compiled[1:], runtime.take_compilations()["compilations"]) == ([0] * 4, 1)


def test_the_step_is_optax_s_clipped_adamw():
    state, weights, settings = fresh_state(), tiny.weights(), OptimizerSettings(weight_decay=0.1)
    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=0.1))
    reference_state, step = reference.init(weights), jax.jit(reference.update)
    for seed, size in enumerate([1.0, 1e-3, 5.0]):
        gradient = jax.tree.map(lambda x, size=size: x * size, tiny.weights(seed))
        state = optimizer.apply(settings, state, gradient, optimizer.global_norm(gradient), 1e-2)
        change, reference_state = step(gradient, reference_state, weights)
        weights = optax.apply_updates(weights, change)
    for name, expected in weights.items():
        np.testing.assert_allclose(state.weights[name], expected, atol=1e-6)


def test_a_hundred_tiny_updates_add_up():
    state = fresh_state(jax.tree.map(lambda x: np.full_like(x, 0.02), tiny.weights()))
    gradient, settings = jax.tree.map(np.ones_like, tiny.weights()), OptimizerSettings(weight_decay=0)
    for _ in range(100):
        state = optimizer.apply(settings, state, gradient, optimizer.global_norm(gradient), 1e-6)
    np.testing.assert_allclose(0.02 - state.weights["q"], 1e-4, rtol=0.01)


@pytest.mark.parametrize(
    ("schedule", "after"),
    [("constant", [1] * 6), ("linear", [1, 0.75, 0.5, 0.25, 0, 0]), ("cosine", [1, 0.8536, 0.5, 0.1464, 0, 0])],
)
def test_schedules(schedule, after):
    settings = OptimizerSettings(learning_rate=1, schedule=schedule, warmup_iterations=2, decay_iterations=4)
    assert [settings.rate(i) for i in range(1, 9)] == pytest.approx([0.5, 1, *after], abs=1e-4)


@pytest.mark.parametrize(("turns", "updates"), [(1, 1), (2, 2), (7, 6)])
def test_mini_batches_of_a_size_follow_the_turns(turns, updates):
    assert update(learner(minibatch_turns=10), batch(turns))["learner/updates"] == updates
