from collections import Counter
from contextlib import closing
from functools import cache

import jax
import numpy as np
import pytest
from agentrl_models import Decoder
from agentrl_models.forest import merge
from agentrl_models.sharding import make_mesh

from agentrl_jax.learner.passes import Passes
from agentrl_jax.requests import Branch
from agentrl_jax.sampler import attending, compute, engine
from agentrl_jax.sampler.process import ProcessSampler
from agentrl_jax.sampler.reply import Reply
from agentrl_jax.sampler.runner import InlineSampler
from agentrl_jax.sampler.settings import Setup
from agentrl_jax.terms import Terms
from tests import tiny

JOBS = [tiny.job(group, rollout, task=group) for group in range(2) for rollout in range(4)]


@pytest.fixture
def start(tiny_model):
    def start(env="Doors", args=None, prompt=None, sampler=None, dtype="float32", kind=InlineSampler, **rollout):
        setup = Setup(
            model_folder=str(tiny_model),
            dtype=dtype,
            env={"name": f"tests.environments:{env}", "args": args or {}},
            prompt={"thinking": True} | (prompt or {}),
            rollout={"max_new_tokens": 6, "max_context": 256} | rollout,
            sampler={"cache_tokens": 1024, "batch_tokens": 32} | (sampler or {}),
        )
        sampler = kind(setup)
        sampler.set_weights(tiny.weights(), 0)
        return sampler

    return start


def turns_of(rollouts):
    return [turn for episode in rollouts.episodes for turn in episode.turns]


def computed(rollouts):
    return rollouts.counts["prefill_tokens"] + rollouts.counts["decode_tokens"]


@cache
def scorer(temperature, dtype):
    model = Decoder(tiny.ARCHITECTURE, tiny.weights(), dtype=dtype)
    return Passes(model, [], make_mesh(jax.devices()[:1]), temperature=temperature, row_tokens=128)


def largest_gap(rollouts, temperature=1.0, seed=0, dtype="float32"):
    terms = Terms.from_episodes(rollouts.episodes)
    return np.abs(scorer(temperature, dtype).scores(tiny.weights(seed), terms).logp - terms.old_logp).max()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
@pytest.mark.parametrize("reply", ["free", "constrained"])
@pytest.mark.parametrize("context", ["chat", "window"])
def test_log_probs_match_the_learner_s(start, context, reply, temperature):
    rollouts = start(args={"turns": 3}, prompt={"context": context}, reply=reply).play(JOBS, temperature)
    assert {turn.allowed is not None for turn in turns_of(rollouts)} == {reply == "constrained"}
    assert largest_gap(rollouts, temperature) < 1e-4


def test_log_probs_match_roughly_in_bfloat16(start):
    assert largest_gap(start(dtype="bfloat16").play(JOBS, 1.0), dtype="bfloat16") < 0.05


def test_each_distinct_prefix_is_computed_once_across_groups_and_turns(start):
    rollouts = start(args={"turns": 3}, reply="constrained").play(JOBS, 1.0)
    needed = [np.r_[turn.prompt, turn.reply[: np.flatnonzero(turn.chosen)[-1]]] for turn in turns_of(rollouts)]
    assert computed(rollouts) == len(merge(needed).tokens)


def test_a_small_cache_and_few_lanes_give_the_same_episodes(start):
    roomy = start(args={"turns": 3}).play(JOBS, 1.0)
    tight = start(args={"turns": 3}, sampler={"cache_tokens": 1, "max_episodes": 5}, max_context=192).play(JOBS, 1.0)
    assert computed(tight) > computed(roomy)
    assert [turn.reply.tolist() for turn in turns_of(tight)] == [turn.reply.tolist() for turn in turns_of(roomy)]
    assert largest_gap(tight) < 1e-4


@pytest.mark.parametrize("temperature", [0.1, 1.0])
@pytest.mark.parametrize("cache_tokens", [1, 1024])
def test_an_accelerator_s_strides_give_the_episodes_of_single_steps(start, monkeypatch, cache_tokens, temperature):
    options = {"args": {"turns": 3}, "prompt": {"stop": ["a", "o"]}, "max_new_tokens": 24, "max_context": 256}
    monkeypatch.setattr(engine, "is_cpu", lambda mesh: True)
    single = start(**options).play(JOBS, temperature)
    monkeypatch.setattr(engine, "is_cpu", lambda mesh: False)
    strides = start(**options, sampler={"cache_tokens": cache_tokens}).play(JOBS, temperature)
    assert computed(strides) > computed(single) and len({len(turn.reply) for turn in turns_of(single)}) > 2
    assert [turn.reply.tolist() for turn in turns_of(strides)] == [turn.reply.tolist() for turn in turns_of(single)]
    assert largest_gap(strides, temperature) < 1e-4


def test_each_token_is_drawn_for_its_share_of_the_unit_interval():
    rng, count = np.random.default_rng(0), 4096
    head, allowed = rng.normal(0, 2, (384, 1)).astype(np.float32), np.arange(384) % 200 > 140  # whole blocks are out
    uniform, hidden = np.float32([0, *np.arange(1, count - 1) / count, 1 - 2**-24]), np.ones((1, 1), np.float32)
    menus = np.arange(384), np.tile(allowed, (count, 1)), None
    tokens, *_ = compute.draw(head, hidden, np.zeros(count, int), uniform, *menus, 1.0, dtype="float32", greedy=False)
    p = np.exp(head[:, 0]) * allowed
    assert allowed[tokens].all() and (np.diff(tokens) >= 0).all()
    np.testing.assert_allclose(np.bincount(tokens, minlength=384), count * p / p.sum(), atol=1.5)


def test_a_long_prompt_s_larger_tiles_give_the_same_log_probs(start):
    sampler = start(args={"turns": 1, "text": "door " * 2500}, sampler={"batch_tokens": 256}, max_context=4096)
    rollouts = sampler.play(JOBS[:1], 1.0)
    assert len(turns_of(rollouts)[0].prompt) > 2500 and largest_gap(rollouts) < 1e-4


@pytest.mark.parametrize(("most", "once"), [(1 << 17, {True}), (256, {True, False})])
def test_an_accelerator_attends_in_one_round_where_that_fits(start, monkeypatch, most, once):
    chosen, choose = [], attending.choose
    monkeypatch.setattr(engine, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(attending, "ROUND_KEYS", most)
    monkeypatch.setattr(attending, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    sampler = start(args={"turns": 1, "text": "door " * 300}, sampler={"batch_tokens": 128}, max_context=512)
    assert largest_gap(sampler.play(JOBS[:2], 1.0)) < 1e-4
    assert {x.once for x in chosen} == once and {x.queries for x in chosen} == {4, 64}


def test_the_cache_does_not_outlive_the_weights(start):
    sampler = start()
    sampler.play(JOBS, 1.0)
    sampler.set_weights(tiny.weights(1), 7)
    rollouts = sampler.play(JOBS, 1.0)
    assert largest_gap(rollouts, seed=1) < 1e-4
    assert {turn.version for turn in turns_of(rollouts)} == {7}


def test_a_separate_process_plays_the_same_episodes_bit_for_bit(start):
    with closing(start(kind=ProcessSampler)) as separate:
        for seed in (0, 1):
            inline = start()
            for sampler in (separate, inline):
                sampler.set_weights(tiny.weights(seed), seed)
            theirs, ours = (list(map(vars, turns_of(sampler.play(JOBS, 1.0)))) for sampler in (separate, inline))
            np.testing.assert_equal(theirs, ours)


def test_actions_are_drawn_with_the_probabilities_that_are_recorded(start):
    jobs = [tiny.job(rollout=rollout) for rollout in range(1500)]
    turns = turns_of(start("Shelves", reply="constrained", max_turns=1).play(jobs, 1.0))
    counts, chances = Counter(turn.action for turn in turns), {turn.action: np.exp(turn.logp.sum()) for turn in turns}
    assert set(counts) == {"shelf 1", "shelf 10", "shelf 100"}
    assert sum(chances.values()) == pytest.approx(1, abs=1e-5)
    for action, chance in chances.items():
        assert counts[action] / len(jobs) == pytest.approx(chance, abs=0.04)


def test_temperature_0_is_greedy(start):
    turns = turns_of(start(max_turns=1).play(JOBS[:4], 0.0))
    assert len({tuple(turn.reply) for turn in turns}) == 1
    logits = Decoder(tiny.ARCHITECTURE, tiny.weights(), dtype="float32")(turns[0].prompt[None])
    assert turns[0].reply[0] == logits[0, -1].argmax()


def test_forced_tokens_cost_nothing_and_are_not_trained(start):
    one, two = (start("Shelves", reply="constrained", max_turns=n).play(JOBS[:1], 1.0) for n in (1, 2))
    forced = two.episodes[0].turns[1]
    assert (forced.action, forced.reply[-1], forced.chosen.any()) == ("go to bed", tiny.END, False)
    assert (computed(two), two.episodes[0].end) == (computed(one), "max_turns")


def test_constrained_mode_writes_free_text_where_there_are_no_actions(start):
    rollouts = start(args={"menu": False}, reply="constrained").play(JOBS, 1.0)
    assert all(turn.allowed is None and turn.action == turn.text for turn in turns_of(rollouts))


def scripted(sampler, *replies):
    """The first turns of episodes whose replies begin with the given tokens."""
    script, add = iter(replies), Reply.add

    def submit(reply):
        for token in next(script):
            if not reply.finish:
                add(reply, token, -1.0, 0.0)
        original(reply)

    original, sampler._engines[0].submit = sampler._engines[0].submit, submit
    return sampler.play(JOBS[: len(replies)], 1.0)


def test_every_stop_id_ends_a_reply_and_is_trained(start):
    rollouts = scripted(start(max_turns=1, max_new_tokens=3), [50, tiny.END], [50, 51, tiny.END_OF_TEXT], [50, 51, 52])
    assert [(turn.finish, len(turn.text)) for turn in turns_of(rollouts)] == [("stop", 1), ("stop", 2), ("length", 3)]
    assert Terms.from_episodes(rollouts.episodes).mask.sum(axis=1).tolist() == [2, 3, 3]


def test_ignore_eos_gives_replies_of_full_length(start):
    (turn,) = turns_of(scripted(start(max_turns=1, ignore_eos=True), [tiny.END, tiny.END]))
    assert (len(turn.reply), turn.finish) == (6, "length")


def test_stop_strings_and_the_parser(start):
    sampler = start(prompt={"stop": ["</action>", " de"], "parser": "action-tags"}, max_turns=1, max_new_tokens=40)
    replies = (sampler._player._codec.encode(text).tolist() for text in ("hm<action>left</action> more", "a desk"))
    good, bad = turns_of(scripted(sampler, *replies))
    assert (good.text, good.action, good.valid, good.finish) == ("hm<action>left</action>", "left", True, "stop")
    assert sampler._player._codec.decode(good.reply[slice(*good.action_span)]) == "left"
    assert (bad.text, bad.action, bad.valid, bad.action_span) == ("a de", "a de", False, (0, len(bad.reply)))


@pytest.mark.parametrize(("overflow", "end"), [("drop", "terminated"), ("end", "context")])
def test_no_turn_exceeds_the_context_limit(start, overflow, end):
    rollouts = start(args={"turns": 6}, max_context=128, overflow=overflow, reply="constrained").play(JOBS, 1.0)
    assert max(len(turn.prompt) + len(turn.reply) for turn in turns_of(rollouts)) <= 128
    assert {episode.end for episode in rollouts.episodes} == {end}
    assert any(turn.dropped for turn in turns_of(rollouts)) == (overflow == "drop")
    assert largest_gap(rollouts) < 1e-4


@pytest.mark.parametrize("context", ["chat", "window"])
@pytest.mark.parametrize("reply", ["free", "constrained"])
def test_a_branch_with_its_source_s_key_repeats_it_and_with_another_goes_its_own_way(start, context, reply):
    sampler = start(args={"turns": 5}, prompt={"context": context}, reply=reply)
    (source,) = sampler.play(JOBS[:1], 1.0).episodes
    same, *others = sampler.play(
        [Branch(source=source, turn=2, key=source.job.key)]
        + [Branch(source=source, turn=2, max_turns=2, key=(9, n)) for n in range(16)],
        1.0,
    ).episodes
    assert [(t.prompt.tolist(), t.reply.tolist()) for t in same.turns] == [
        (t.prompt.tolist(), t.reply.tolist()) for t in source.turns
    ]
    assert {(len(e.turns), e.end, e.turns[:2]) for e in others} == {(4, "max_turns", source.turns[:2])}
    assert len({tuple(turn.text for turn in e.turns) for e in others}) > 1


def test_a_branch_can_be_held_to_an_action_and_keeps_the_policy_s_log_probs(start):
    sampler = start("Shelves", reply="constrained", max_turns=1)
    (source,) = sampler.play(JOBS[:1], 1.0).episodes
    firsts = [("100", True), ("0", False), ("cellar", True)]
    rollouts = sampler.play([Branch(source=source, turn=0, first=first, key=(1,)) for first in firsts], 1.0)
    assert [turn.action for turn in turns_of(rollouts)][:2] == ["shelf 100", "shelf 1"]
    assert all(turn.chosen.any() for turn in turns_of(rollouts))
    assert largest_gap(rollouts) < 1e-4


@pytest.mark.parametrize("shape", [{"devices": 2}, {"devices": 8, "fsdp": 2, "tensor": 2}], ids=str)
def test_several_engines_and_a_mesh_play_the_episodes_of_one_device(start, monkeypatch, shape):
    alone = start().play(JOBS, 1.0)
    monkeypatch.setattr(engine, "is_cpu", lambda mesh: False)  # as accelerators would, in strides
    spread = (sampler := start(sampler=shape)).play(JOBS, 1.0)
    assert [turn.reply.tolist() for turn in turns_of(spread)] == [turn.reply.tolist() for turn in turns_of(alone)]
    assert largest_gap(spread) < 1e-4
    assert [each.counts["decode_tokens"] > 0 for each in sampler._engines] == [True, True]
    kv, gate = sampler._engines[1]._memory.kv[0], sampler._engines[1]._weights["gate"]
    shares = [x.size // x.addressable_shards[0].data.size for x in (kv, gate)]
    assert shares == [shape.get("tensor", 1), shape["devices"] // 2]
