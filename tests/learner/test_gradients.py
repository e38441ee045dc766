"""The forest against the plainest possible training: one causal row for each turn."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models import Decoder
from agentrl_models.sharding import make_mesh
from hypothesis import given
from hypothesis import strategies as st

from agentrl_jax import losses
from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.settings import LOSSES, AlgorithmSettings
from agentrl_jax.learner import optimizer, scoring
from agentrl_jax.learner.packing import pack, row_length
from agentrl_jax.learner.passes import Passes
from agentrl_jax.learner.settings import LearnerSettings, OptimizerSettings
from agentrl_jax.terms import Scored, Terms
from agentrl_jax.testing import seeded, strategies
from tests import tiny

TEMPERATURE, ROWS, WIDTH = 0.7, 24, 96
FULL = {"loss": "dgpo", "kl": 0.3, "entropy": 0.1}


def random_terms(seed):
    """Chats that share a start and often a reply, with free and constrained turns and credit of both signs."""
    rng, episodes = np.random.default_rng(seed), []
    for group in range(rng.integers(1, 3)):
        start = [5, 6, 7, *rng.integers(0, 300, rng.integers(1, 50))]
        for _ in range(rng.integers(1, 5)):
            context, turns = list(start), []
            for _ in range(rng.integers(1, 4)):
                reply, allowed = rng.integers(0, 2, rng.integers(1, 7)).tolist(), None
                if rng.random() < 0.4:
                    allowed = tuple(
                        (token, *rng.choice(range(10, 30), rng.integers(3), replace=False)) for token in reply
                    )
                logp = np.float32(rng.normal(-6 if allowed is None else -1, 0.3, len(reply)))
                turns.append(tiny.turn(context, reply, allowed=allowed, logp=logp, action_span=(len(reply) // 2, 9)))
                context = [*(context if rng.random() < 0.8 else start), *reply, *rng.integers(0, 2, rng.integers(1, 7))]
            episodes.append(tiny.episode(turns, group))
    terms = Terms.from_episodes(episodes)
    credit = rng.choice([-1.0, 0.0, 2.0], (len(terms), 1)) * rng.choice([1.0, 0.5], terms.mask.shape)
    return replace(terms, coefficient=np.float32(credit * terms.mask)).with_signals(ref_logp=terms.old_logp - 0.2)


@cache
def row_by_row_program(loss, reduction, kl, entropy):
    def objective(weights, tokens, where, allowed, target, old_logp, coefficient, mask, is_action):
        logits = Decoder(tiny.ARCHITECTURE, weights, dtype="float32")(tokens) / TEMPERATURE
        every = jax.nn.log_softmax(jnp.where(allowed, logits[np.arange(ROWS)[:, None], where], -1e30))
        logp = jnp.take_along_axis(every, target[..., None], axis=2)[..., 0]
        per_token = getattr(losses, loss)(logp, old_logp, coefficient, mask)
        per_token += kl * losses.kl(logp, old_logp - 0.2, mask) + entropy * (jnp.exp(every) * every).sum(axis=2)
        if reduction == "action-mean":
            return losses.reduce(per_token, is_action, reduction) + losses.reduce(per_token, mask & ~is_action)
        return losses.reduce(per_token, mask, reduction, max_length=6)

    return jax.jit(jax.value_and_grad(objective))


def row_by_row(terms, loss, reduction="token-mean", kl=0.0, entropy=0.0):
    tokens, (where, target) = np.zeros((ROWS, WIDTH), int), np.zeros((2, ROWS, 16), int)
    allowed = np.ones((ROWS, 16, tiny.VOCABULARY), bool)
    for row, turn in enumerate(terms.turns):
        tokens[row, : len(turn.prompt) + len(turn.reply)] = [*turn.prompt, *turn.reply]
        for index, token in enumerate(turn.reply):
            where[row, index], target[row, index] = len(turn.prompt) + index - 1, token
            if turn.allowed:
                allowed[row, index] = np.isin(range(tiny.VOCABULARY), turn.allowed[index])
    columns = terms.old_logp, terms.coefficient, terms.mask, terms.is_action
    padded = (np.pad(x, [(0, ROWS - len(x)), (0, 0)]) for x in columns)
    return row_by_row_program(loss, reduction, kl, entropy)(tiny.weights(), tokens, where, allowed, target, *padded)


@cache
def passes(row_tokens, mesh=None, **settings):
    model = Decoder(tiny.ARCHITECTURE, tiny.weights(), dtype="float32")
    parts = build_method(AlgorithmSettings(**settings), max_length=6).losses
    return Passes(model, parts, mesh or make_mesh(jax.devices()[:1]), temperature=TEMPERATURE, row_tokens=row_tokens)


def assert_equals_row_by_row(passes, terms, **settings):
    loss, expected = row_by_row(terms, **settings)
    result = passes.gradient(jax.device_put(tiny.weights(), passes.shardings), terms)
    assert sum(result.losses.values()) == pytest.approx(float(loss), rel=1e-4, abs=1e-5)
    for name, gradient in expected.items():
        actual = result.gradient[name] if result.gradient else 0
        np.testing.assert_allclose(actual, gradient, atol=1e-6 + 1e-4 * np.abs(gradient).max(), err_msg=name)
    return result


@seeded(25)
@given(strategies.seeds, st.sampled_from([16, 40, 64, 128]))
def test_any_forest_under_any_split_gives_the_row_by_row_gradient(seed, row_tokens):
    shared = passes(128, **FULL)
    shared.sizes["row_tokens"] = row_tokens  # one object, so that the splits share their compiled programs
    assert_equals_row_by_row(shared, random_terms(seed), **FULL)


def free_terms(seed):
    terms = random_terms(seed)
    return terms.select(np.array([row for row, turn in enumerate(terms.turns) if turn.allowed is None]))


@pytest.mark.parametrize(("loss", "reduction"), [("gspo", "seq-mean-token-mean"), ("ppo", "action-mean")])
def test_turns_without_credit_are_dropped_but_stay_in_the_denominator(loss, reduction):
    terms = free_terms(7)
    result = assert_equals_row_by_row(passes(64, loss=loss, reduction=reduction), terms, loss=loss, reduction=reduction)
    assert result.mask.any(axis=1).tolist() == terms.coefficient.any(axis=1).tolist() != [True] * len(terms)


@pytest.mark.parametrize("settings", [FULL, {"loss": "gspo", "reduction": "token-mean", "entropy": 0.1}])
def test_a_turn_may_straddle_the_output_layer_s_chunks(settings, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    terms = free_terms(7)
    assert terms.mask.sum(axis=1).max() > scoring.chunk_size(128, tiny.VOCABULARY)
    assert_equals_row_by_row(passes.__wrapped__(64, **settings), terms, **settings)


@pytest.mark.parametrize("name", LOSSES)
def test_a_surrogate_counts_as_tokenwise_exactly_if_no_term_moves_another(name):
    (loss,) = build_method(AlgorithmSettings(loss=name), max_length=6).losses
    logp, zeros = jnp.linspace(-1, -1.0001, 6)[None], jnp.zeros((1, 6))
    scored = Scored(logp, zeros, zeros - 1, zeros + 1, zeros == 0, zeros == 0, *[zeros.astype(int)] * 2, {}, zeros)
    moved = loss.per_term(scored._replace(logp=logp.at[0, 0].add(0.001))) != loss.per_term(scored)
    assert loss.tokenwise == (not moved[0, 1:].any())


def test_a_user_s_surrogate_is_not_taken_for_tokenwise():
    (loss,) = build_method(AlgorithmSettings(loss="agentrl_jax.kernels.losses:ppo"), max_length=6).losses
    assert not loss.tokenwise


def test_a_spent_gradient_gives_up_its_memory_and_none_of_its_values():
    each, terms = passes(128, **FULL), free_terms(7)
    weights = jax.device_put(tiny.weights(), each.shardings)
    spent, fresh = (each.gradient(weights, terms).gradient for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, each.gradient(weights, terms, spent=spent).gradient, fresh)
    assert all(x.is_deleted() for x in spent.values())


@pytest.mark.parametrize(
    ("fsdp", "tensor"),
    [(1, 1), (2, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(2, 1), (4, 1), (8, 1), (1, 2), (4, 2)])],
)
def test_each_mesh_gives_the_single_device_update_from_its_share_of_the_memory(fsdp, tensor):
    def updated(mesh):
        each = passes(64, mesh, **FULL)
        gradient = assert_equals_row_by_row(each, free_terms(7), **FULL).gradient
        state = optimizer.initial_state(jax.device_put(tiny.weights(), each.shardings))
        return optimizer.apply(OptimizerSettings(eps=1e-3), state, gradient, optimizer.global_norm(gradient), 0.01)

    alone, spread = updated(None), updated(make_mesh(fsdp=fsdp, tensor=tensor))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), alone, spread)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(spread))
    assert held * fsdp * tensor == pytest.approx(sum(x.nbytes for x in jax.tree.leaves(alone)), rel=0.03)


@pytest.mark.parametrize(("count", "lengths"), [(8, [128]), (48, [768]), (200, [1024, 1024, 1024, 128])])
def test_rows_are_balanced_across_devices(count, lengths):
    turns = [tiny.turn([index] * 100, [1] * 20) for index in range(count)]
    batches = list(pack(turns, np.ones((count, 20), bool), row_tokens=1024, rows=8))
    assert sum(rows.mask.sum() for rows in batches) == 20 * count
    assert [(rows.tokens.shape[1], np.ptp(rows.mask.sum(axis=1))) for rows in batches] == [(x, 0) for x in lengths]


def test_a_shared_prefix_is_computed_once_and_its_terms_stay_apart():
    turns = [tiny.turn(range(40), [1, 2, last]) for last in (3, 3, 4)]
    (rows,) = pack(turns, np.ones((3, 3), bool), row_tokens=64, rows=1)
    assert np.count_nonzero(rows.end) == 42
    assert rows.parent[rows.mask].tolist() == [39, 40, 41] * 3
    assert rows.target[rows.mask].tolist() == [1, 2, 3, 1, 2, 3, 1, 2, 4]


def test_a_row_closes_when_its_terms_are_full_and_a_long_turn_gets_a_long_row():
    turns = [tiny.turn([1], [2] * 10)] * 40 + [tiny.turn([3] * 200, [2] * 10)]
    batches = list(pack(turns, np.ones((41, 10), bool), row_tokens=64, rows=1))
    assert [rows.tokens.shape[1] for rows in batches] == [64, 64, 64, 64, 256]
    assert sum(rows.mask.sum() for rows in batches) == 410


def test_by_default_a_long_prompt_is_computed_once_for_its_group():
    turns = [tiny.turn([1] * 3000, [index] * 300) for index in range(8)]
    sizes = [LearnerSettings(row_tokens=x).rows(context) for x, context in ((None, 8192), (None, 4096), (2048, 8192))]
    batches = [list(pack(turns, np.ones((8, 300), bool), rows=1, **each)) for each in sizes]
    assert [[rows.tokens.shape[1] for rows in each] for each in batches] == [[6144], [4096] * 3, [3584] * 8]


@pytest.mark.parametrize(("groups", "reply", "lengths"), [(4, 32, [1024, 1024]), (1, 216, [2048])])
def test_a_cpu_takes_short_rows_unless_they_repeat_prompts(groups, reply, lengths):
    turns = [tiny.turn([group] * 256, [index] * reply) for group in range(groups) for index in range(8)]
    for cpu, expected in (True, lengths), (False, [2048]):
        batches = pack(turns, np.ones((len(turns), reply), bool), row_tokens=2048, rows=1, cpu=cpu)
        assert [rows.tokens.shape[1] for rows in batches] == expected


def test_there_are_few_row_lengths():
    assert sorted({row_length(n) for n in range(1, 1025)}) == [64, 128, 192, 256, 384, 512, 768, 1024]
