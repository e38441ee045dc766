"""The search, expert and reasoning recipes train, each with the manual's functions, and do what only they do."""

import json
import re

import numpy as np
import pytest
from agentrl_models import Decoder

from agentrl_jax import advantages
from agentrl_jax.algorithms.probing import reflection_cuts
from agentrl_jax.algorithms.reasoning import Reasoning
from agentrl_jax.episodes import Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Branch, Completion
from agentrl_jax.sampler.codec import Codec
from tests import recipes, tiny
from tests.test_docs import ROOT, code_of

pytestmark = pytest.mark.slow
MENU = "env.args.menu=true"


@pytest.fixture
def trained(train, tmp_path):
    """Two iterations that both update. In the method's words, DOC: names a function of the manual."""
    (tmp_path / "doc.py").write_text(code_of(ROOT / "docs/family.md"))

    def trained(method, *words, updates=True, **options):
        run = train(
            method.replace("DOC:", f"{tmp_path}/doc.py:"), "iterations=2 rollout.temperature=1", *words, **options
        )
        assert not updates or (
            sum(run.column("learner/updates")) and all(filter(None, run.column("learner/grad_norm")))
        )
        assert max(run.column("learner/non_finite_updates")) == 0
        assert all(gap is None or gap < 1e-4 for gap in run.column("sampler/logp_gap"))
        run.first = run.terms[0]
        run.episodes = [
            answer for request, answer in run.played if isinstance(request, Job) and request.key[1:3] < (1, 99)
        ]
        run.branches = [(request, answer) for request, answer in run.played if isinstance(request, Branch)]
        run.rewards, run.groups = np.float32([e.reward for e in run.episodes]), [e.job.group for e in run.episodes]
        return run

    return trained


@pytest.fixture
def quiz(tmp_path):
    hops, evidence = [{"question": "owl", "answer": "oak"}], ["The owl is in the oak."]
    rows = [
        {
            "question": f"door {n}",
            "answer": "oak",
            "question_decomposition": hops,
            "evidence": evidence,
        }
        for n in range(5)
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"env.args.file={tmp_path}/q.jsonl"


@pytest.fixture
def answering(trained, quiz):
    words = (
        quiz,
        f"env.args.check={recipes.__file__}:odd",
        "rollout.reply=free",
        "rollout.max_new_tokens=12",
        "rollout.temperature=1",
    )
    return lambda method, *more, **options: trained(method, *words, *more, env="questions", **options)


@pytest.fixture
def searching(trained, quiz):
    own = f"env.args.retriever={recipes.__file__}:retriever", f"prompt.parser={recipes.__file__}:searching"
    return lambda method: trained(
        method, quiz, *own, "prompt.turn={{ observation }}", "rollout.max_turns=3", env="search-qa"
    )


def z(run, **options):
    return np.asarray(advantages.grpo(run.rewards, run.groups, **options))


def actions(terms):
    return np.array([turn.action for turn in terms.turns])


@pytest.mark.parametrize(("option", "paid"), [("", "owl"), ("verifier=DOC:verifier", "search")])
def test_stamp_adds_credit_where_evidence_was_first_found(searching, option, paid):
    plain, terms = searching("stamp cap=0").first, searching(f"stamp {option}").first
    raised = (terms.coefficient > plain.coefficient)[:, 0]
    assert raised.any() and all(paid in action for action in actions(terms)[raised])
    assert (terms.coefficient >= plain.coefficient).all()


@pytest.mark.parametrize("option", ["", "key=DOC:key match=soft"])
def test_matchtir_rewards_calls_and_the_answer(searching, monkeypatch, option):
    seen, kernel = [], advantages.matchtir
    monkeypatch.setattr(
        "agentrl_jax.algorithms.searching.advantages.matchtir", lambda steps: seen.append(steps.reward) or kernel(steps)
    )
    said = actions(searching(f"matchtir {option}").first)
    assert set(seen[0][said == "<answer>oak</answer>"]) == {1} and set(seen[0][said == "<answer>elm</answer>"]) == {0}
    assert seen[0][said == "<search>owl</search>"].max() == pytest.approx(2 / 3 if option else 1)


def test_stepsearch_pays_for_gains_and_charges_for_repeats(searching):
    run, total = searching("stepsearch"), []
    for episode in run.episodes:
        said = [turn.action for turn in episode.turns]
        owl, fox = (said.count(f"<search>{query}</search>") for query in ("owl", "fox den"))
        gain = 1 if owl else 0.706 * bool(fox)  # the cosine of the two passages
        repeats = max(owl - 1, 0) + max(fox - 1, 0)
        total.append(gain - repeats + episode.success + 0.618 * bool(owl) if "answer" in said[-1] else -1)
    assert run.metrics[0]["method/reward"] == pytest.approx(np.mean(total), abs=0.01)
    assert run.metrics[0]["method/value_loss"] > 0


def test_pav_measures_each_state_once_or_asks_the_prover(trained):
    run = trained("pav continuations=3", MENU)
    states = {(e.job.group, turn.state) for e in run.episodes for turn in e.turns}
    assert run.metrics[0]["branch/played"] == 3 * len(states)
    asked = trained("pav prover=DOC:prover alpha=1", MENU)
    outcome = np.asarray(advantages.dr_grpo(asked.rewards, asked.groups))
    np.testing.assert_allclose(
        asked.first.coefficient.sum(axis=1)[1::2] / asked.first.mask.sum(axis=1)[1::2],
        outcome + asked.rewards - 0.5,
        atol=1e-6,
    )
    assert not asked.branches


def test_prorl_freezes_its_statistics(trained):
    run = trained("prorl warmup=1")
    rewards = [turn.reward for turn in run.first.turns]
    assert run.column("method/mean") == pytest.approx([np.mean(rewards)] * 2)
    assert run.column("method/std") == pytest.approx([np.std(rewards, ddof=1)] * 2)


def test_hi_agent_tries_each_subgoal_and_credits_it_apart(trained):
    run = trained("hi_agent tries=3 judge=DOC:judge", "rollout.reply=free", "prompt.parser=re:^.(.+)")
    assert len(run.first) == 2 * 6 * 3
    again = [(x.begun, e.turns[x.turn].reply) for x, e in run.branches if x.begun]
    assert again and all(tuple(reply[: len(begun)]) == begun for begun, reply in again)
    split = np.array([turn.action_span[0] > 0 for turn in run.first.turns[::3]])
    subgoals = run.first.coefficient[:, 0].reshape(-1, 3)[split]
    assert subgoals.any() and (subgoals == subgoals[:, :1]).all()


def test_habc_imitates_successes_and_demonstrations(trained):
    run = trained("habc warmup=1 demonstrations=true critic_rate=0.01")
    weights = run.first.coefficient[:, 0].reshape(-1, 2)
    np.testing.assert_allclose(weights[:, 0], [*(run.rewards / run.rewards.mean()), 1, 1], rtol=1e-5)
    assert len(np.unique(run.terms[1].coefficient)) > 3


@pytest.mark.parametrize("option", ["", "prm=DOC:action_prm"])
def test_cso_keeps_the_expert_s_step_only_if_the_policy_then_succeeds(trained, option):
    run = trained(f"cso {option}", MENU)
    assert actions(run.first).tolist() == ["right", "left"] * (len(run.first) // 2)
    verified = [e.success for x, e in run.branches if x.max_turns is None and x.key[1] == 1]
    assert 0 < run.metrics[0]["method/pairs"] == sum(verified) < len(verified)
    assert run.metrics[0]["method/preference_loss"] == pytest.approx(np.log(2), abs=1e-4)


def test_stepagent_prefers_the_expert_or_is_rewarded_for_resembling_it(trained):
    implicit = trained("stepagent", MENU).first
    assert actions(implicit).tolist() == ["right", "left"] * (len(implicit) // 2)
    inverse = trained(
        "stepagent variant=inverse critic_rate=0.003 critic_steps=40", MENU, "rollout.temperature=4"
    ).first
    assert (inverse.coefficient.sum(axis=1) * np.where(actions(inverse) == "right", 1, -1)).min() >= 0


def test_mapo_mixes_by_the_success_rate(answering):
    run = answering("mapo")
    np.testing.assert_allclose(run.first.coefficient[:, 0], advantages.mapo(run.rewards, run.groups, run.rewards > 0))
    with pytest.raises(RunError, match="none below 0"):
        answering("mapo", "env.reward_scale=-1")


def test_capo_admits_negative_advantages_after_the_switch(answering):
    assert [terms.coefficient.min() < 0 for terms in answering("capo total=4").terms] == [False, True]


def test_aapo_plays_the_same_tasks_with_the_initial_weights(answering):
    run = answering("aapo", "optimizer.learning_rate=0.02")
    again = [answer for request, answer in run.played if request.key[2] > 99]
    assert [e.job.task for e in again[:12]] == [e.job.task for e in run.episodes]
    margin = np.clip(run.rewards - [e.reward for e in again[:12]], -0.2, 0.28)
    np.testing.assert_allclose(run.first.coefficient[:, 0], z(run, eps=1e-4) + margin, atol=1e-6)
    turn = again[-1].turns[0]
    assert turn.logp[0] == pytest.approx(initial_logp(turn.prompt, turn.reply[:1])[0], abs=1e-4)


def initial_logp(prompt, reply):
    logits = np.asarray(Decoder(tiny.ARCHITECTURE, tiny.weights(), dtype="float32")([[*prompt, *reply]]))[
        0, len(prompt) - 1 : -1
    ]
    return logits[np.arange(len(reply)), reply] - np.log(np.exp(logits).sum(axis=1))


def test_egspo_keeps_full_credit_where_entropy_is_highest(answering):
    run = answering("egspo q=0.01")
    for turn, row, advantage in zip(run.first.turns, run.first.coefficient, z(run), strict=True):
        assert not advantage or np.flatnonzero(np.abs(row) > 0.26 * abs(advantage)).tolist() == [turn.entropy.argmax()]


def test_sas_drops_whole_steps(answering):
    run = answering("sas split=3")
    full = np.array([len(turn.reply) == 12 and "</think>" not in turn.text for turn in run.first.turns])
    dropped = (run.first.coefficient[:, :12] == 0).reshape(-1, 4, 3).all(axis=2).sum(axis=1)
    assert dropped[full].tolist() == np.where(run.rewards, 2, 1)[full].tolist()


def test_mig_probes_the_known_answer_and_trains_three_losses(answering, monkeypatch, tiny_model):
    seen, probe = [], Reasoning.answer_probe
    monkeypatch.setattr(Reasoning, "answer_probe", lambda *args: seen.append(probe(*args)) or seen[-1])
    run, encode = answering("mig split=4", "algorithm.args.cue='so it is '"), Codec(tiny_model).encode
    (levels, start), turn = seen[0], run.first.turns[0]
    expected = [
        initial_logp([*turn.prompt, *turn.reply[:cut], *encode("so it is")], encode(" oak")).mean() for cut in (0, 4, 8)
    ]
    np.testing.assert_allclose([start[0], *levels[0, :2]], expected, atol=1e-4)
    assert {"loss/policy", "loss/process", "loss/imitation"} <= set(run.metrics[0])
    assert (run.first.signals["imitate"].any(axis=1) == (run.rewards > 0)).all() and run.first.signals["process"].any()


def test_swap_shapes_and_probes_correct_replies_alone(answering):
    run = answering("swap split=4")
    shaped = np.abs(run.first.coefficient - z(run)[:, None] * run.first.mask).max(axis=1) > 1e-5
    assert shaped.any() and not shaped[run.rewards == 0].any()
    assert len(run.scored[0][0]) <= 4 * run.rewards.sum()


def test_spae_uses_both_probes_and_whitens(answering):
    run = answering("spae split=6 samples=2 probe_tokens=2")
    written = [request for request, _ in run.played if isinstance(request, Completion) and request.key[1] == 1]
    assert len(written) == 2 * 12 * run.metrics[0]["method/reasoning_steps"]
    values = run.first.coefficient[run.first.mask]
    assert (values.mean(), values.std(ddof=1)) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize(("place", "where"), [("first", {0, 6}), ("last", {5})])
def test_vsrm_has_the_environment_mark_forced_answers(answering, monkeypatch, place, where):
    monkeypatch.setattr(
        "agentrl_jax.algorithms.probing.reflection_cuts",
        lambda pieces, *_: [0, 6] * (len(pieces) == 12 and "</think>" not in pieces),
    )
    run = answering(f"vsrm samples=2 cue=x place={place}")
    assert set(np.nonzero(run.first.signals["reward"])[1]) == where
    assert all(tuple(e.turns[0].reply[: len(x.begun)]) == x.begun[:12] for x, e in run.branches)


def test_vsrm_s_cuts_are_spaced_sentences_with_a_reflecting_word():
    pieces = ["Wait", ".", " So", ".", " But", " no", ".", " Wait", ".", " Or", " wait", ".", "</think>", " Wait"]
    assert reflection_cuts(pieces, re.compile("(?i)wait|but"), 3, 10) == [4, 9]


def test_r1_vl_rewards_structure_beside_the_answer(answering):
    run = answering("r1_vl key_steps=DOC:key_steps")
    np.testing.assert_allclose(run.first.coefficient[:, 0], z(run, eps=1e-4), atol=1e-6)
    assert run.metrics[0]["method/structured"] == 0


def test_step_grpo_cuts_a_reply_where_the_policy_is_sure(answering, tiny_model):
    sure, never = (answering(f"step_grpo split=4 cue=x probe_tokens=3 budget=1 threshold={x}") for x in (0, 1))
    assert never.column("method/early_exits") == [0, 0] and sure.metrics[0]["method/early_exits"] > 0.8
    (cue,), source, turn = Codec(tiny_model).encode("x"), sure.episodes[0].turns[0], sure.first.turns[0]
    assert turn.reply[:5].tolist() == [*source.reply[:4], cue]
    np.testing.assert_allclose(turn.logp, initial_logp(turn.prompt, turn.reply), atol=1e-4)


def test_step_pruner_gives_no_credit_for_an_overlong_step(answering):
    assert answering("step_pruner split=3").first.coefficient.max() > 0
    assert answering("step_pruner split=turn longest_step=1").first.coefficient.max() == 0


def test_full_step_dpo_pairs_every_win_with_every_loss(answering):
    run = answering("full_step_dpo prm=DOC:step_prm split=4")
    wins = run.rewards.reshape(2, 6).sum(axis=1)
    assert run.metrics[0]["method/pairs"] == wins @ (6 - wins)
    np.testing.assert_allclose(
        run.updates[0][0].coefficient.sum(axis=1) * (wins @ (6 - wins)),
        [0.25, -0.25] * int(wins @ (6 - wins)),
        atol=1e-4,
    )
    with pytest.raises(RunError, match=r"algorithm\.args\.prm gave"):
        answering("full_step_dpo prm=DOC:judge")


def test_step_apo_pairs_siblings_with_their_value_gap(answering):
    run = answering("step_apo split=4 continuations=3")
    chosen, rejected = run.first.turns[::2], run.first.turns[1::2]
    assert all(
        a.prompt.tolist() == b.prompt.tolist() and a.credit[0] > 0 > b.credit[0]
        for a, b in zip(chosen, rejected, strict=True)
    )
    gaps = [a.credit[0] - b.credit[0] for a, b in zip(chosen, rejected, strict=True)]
    assert run.metrics[0]["method/preference_loss"] == pytest.approx(np.logaddexp(0, gaps).mean(), abs=1e-4)


@pytest.mark.parametrize(("option", "loss"), [("", "distill"), ("sampled=true", "policy")])
def test_critique_reaches_the_teacher_alone(answering, tiny_model, option, loss):
    run, decode = answering(f"critique critic=DOC:critic {option}"), Codec(tiny_model).decode
    assert (run.updates[0][0].signals["taught"].any(axis=1) == (run.rewards == 0)).all() and run.metrics[0][
        f"loss/{loss}"
    ]
    assert any("So the answer is oak" in decode(turn.prompt) for turn in run.scored[0][0].turns)
    assert not any("So the answer" in decode(turn.prompt) for turn in run.first.turns)
