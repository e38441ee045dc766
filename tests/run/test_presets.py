"""The published protocol of GiGPO (arXiv 2505.10978), value by value."""

import inspect

import pytest
from agentrl_envs import common

from agentrl_jax import advantages, losses
from agentrl_jax.algorithms.objective import load_recipe
from agentrl_jax.run.config import read_config, resolve
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.parsers import load_parser
from agentrl_jax.sampler.prompts import Conversation, Prompter

MODELS = {"": "Qwen/Qwen2.5-1.5B-Instruct", "-7b": "Qwen/Qwen2.5-7B-Instruct", "-qwen3": "Qwen/Qwen3-1.7B"}
# tasks, rollouts, turns, history, prompt, reply, success, invalid, mini-batch, KL, entropy, iterations, mode
PUBLISHED = {
    "alfworld": (16, 8, 50, 2, 2048, 512, 10, 0.1, 256, 0.01, 0.001, 150, "mean_std_norm"),
    "webshop": (16, 8, 15, 2, 4096, 512, 10, 0.1, 64, 0.01, 0.001, 150, "mean_norm"),
    "search-qa": (256, 5, 4, 4, 4096, 512, 1, 0.01, 512, 0.001, 0, 200, "mean_std_norm"),
}


def defaults(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@pytest.mark.parametrize("size", MODELS)
@pytest.mark.parametrize("benchmark", PUBLISHED)
def test_every_published_value(benchmark, size):
    c = read_config(benchmark + size)
    rollout, method = c.rollout, defaults(advantages.gigpo) | c.algorithm.args
    assert PUBLISHED[benchmark] == (
        *(rollout.tasks, rollout.group_size, rollout.max_turns, c.prompt.window),
        *(rollout.max_context - rollout.max_new_tokens, rollout.max_new_tokens, c.env.reward_scale),
        *(method["invalid_penalty"], c.learner.minibatch_turns, c.algorithm.kl, c.algorithm.entropy),
        *(c.iterations, method["mode"]),
    )
    assert (c.model.name, c.env.name, c.prompt.thinking) == (MODELS[size], benchmark, size == "-qwen3")
    assert (c.optimizer.learning_rate, c.optimizer.weight_decay, c.optimizer.max_grad_norm) == (1e-6, 0.01, 1)
    assert (c.optimizer.schedule, c.learner.epochs, rollout.temperature, rollout.reply) == ("constant", 1, 1, "free")
    assert (c.eval.every, c.eval.episodes, c.eval.temperature) == (5, 128, 0.4)
    assert (c.algorithm.name, method["gamma"], method["omega"], method["episode_stats"]) == ("gigpo", 0.95, 1, "rows")
    assert method.get("similarity") == (0.9 if benchmark == "search-qa" else None)
    recipe = load_recipe(c.algorithm.name, c.algorithm.args)
    clip = defaults(losses.ppo) | recipe.loss_args | c.algorithm.loss_args
    assert (c.algorithm.loss or recipe.loss, clip["eps_low"], clip["eps_high"], clip["dual_clip"]) == (
        "ppo",
        0.2,
        0.2,
        3,
    )
    assert (c.algorithm.reduction or recipe.reduction, c.algorithm.kl_estimator) == ("token-mean", "k3")
    if benchmark == "webshop":
        assert [c.env.args[key] for key in ("split_by", "dev_goals", "partial_credit")] == ["index", 0, False]
    assert c.eval.split == ("valid_seen" if benchmark == "alfworld" else "test")


@pytest.mark.parametrize("benchmark", PUBLISHED)
def test_the_prompt_s_order(benchmark, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "find_spec", lambda module: module)
    for name, text in {"items_ins_v2_1000.json": "{}", "items_shuffle_1000.json": "[]"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "q.jsonl").write_text('{"question": "a", "answer": "b", "paragraphs": [1]}')
    place = f"env.args.file={tmp_path}/q.jsonl" if benchmark == "search-qa" else f"env.args.data={tmp_path}"
    settings, codec = resolve(read_config(benchmark, [place])).prompt, Codec(tiny_model)
    conversation, texts = Conversation(Prompter(settings, codec)), []
    for turn in range(1, 7):
        texts.append(codec.decode(conversation.prompt("GOAL", f"SEEN{turn}", ["MAY"], limit=999, drop=False).ids))
        conversation.record(f"<think>WHY</think>DID{turn}", [], f"DID{turn}")
    history = [f"{word}{turn}" for turn in range(6 - settings.window, 6) for word in ("SEEN", "DID")]
    order = ["You a", "GOAL", "so far: 5", *history, "step 6", "SEEN6", "Admissible", "<think> </think>", "one action"]
    assert sorted(order, key=texts[-1].index) == order
    assert not any(x in texts[-1] for x in ("WHY", f"SEEN{5 - settings.window}")) and "so far" not in texts[0]
    assert texts[-1].count("<|im_start|>user") == 1
    assert ("MAY" in texts[-1], settings.parser) == (
        (False, "search-answer") if benchmark == "search-qa" else (True, "think-action")
    )


@pytest.mark.parametrize(
    ("parser", "reply", "expected"),
    [
        ("think-action", "<think>hm</think><action> look </action>", ("look", True)),
        ("think-action", "<action>look</action>", ("look", False)),
        ("think-action", "<think>想</think><action>look</action>", ("look", False)),
        ("think-action", "<think>hm</think> look", None),
        ("search-answer", "<think>use <search> now</think><search>owls</search>", ("<search>owls</search>", True)),
        ("search-answer", "<search>a</answer>", None),
    ],
)
def test_the_parsers(parser, reply, expected):
    found = load_parser(parser)(reply)
    assert (found and (found.text, found.well_formed)) == expected
