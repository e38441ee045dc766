import json
import shutil

import pytest

from agentrl_jax.run.config import read_config, resolve
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.prompts import Conversation, Prompter
from tests import tiny
from tests.envs import functions
from tests.envs.playing import job, started
from tests.run.test_training import invoke

# As Qwen's does, it lists the tools and gives their results a role.
TEMPLATE = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + tiny.TEMPLATE


@pytest.fixture
def args(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer,secret\nHalve 9.,4.5,owl\nHalve 3.,1.5,owl")
    return {"tools": functions.__file__, "file": str(tmp_path / "q.csv"), "test_file": str(tmp_path / "q.csv")}


def calls(*requests):
    return "\n".join(f"<tool_call>\n{json.dumps({'name': name, 'arguments': x})}\n</tool_call>" for name, x in requests)


def test_a_file_s_public_functions_become_schemas_but_its_check_does_not(args):
    with started("tools", **args, check=f"{functions.__file__}:marked") as environment:
        divide, look_up = (tool["function"] for tool in environment.prompt_defaults["tools"])
    properties = {"a": {"type": "number"}, "b": {"default": 1, "type": "number"}}
    assert divide["parameters"] == {"properties": properties, "required": ["a"], "type": "object"}
    assert (look_up["name"], look_up["description"]) == ("look_up", "Find a person's record.")


@pytest.mark.parametrize("side_effects", [False, True])
def test_several_calls_a_turn_and_errors_as_observations(args, side_effects):
    with started("tools", **args, side_effects=side_effects) as environment:
        environment.reset(job(0))
        now = environment.step(
            calls(("divide", {"a": "9", "b": 2}), ("look_up", {"name": "Al"}), ("divide", {"a": 1, "b": 0}))
        )
        assert now.tool_results[:2] == ("4.5", '{"name":"Al","note":"<|im_end|>"}')
        assert now.tool_results[2].startswith("Error: ZeroDivisionError") and now.valid and not now.terminated
        for reply, error in [
            (calls(("divide", {"a": "x"})), "bad arguments for divide. a: Input should be a valid number"),
            (calls(("look_up", {})), "bad arguments for look_up"),
            (calls(("sqrt", {"x": 1})), "there is no tool 'sqrt'"),
            ('<tool_call>{"name": "div', "a call must be JSON"),
            (calls(*[("divide", {"a": 1})] * 33), "at most 32 calls"),
        ]:
            now = environment.step(reply)
            assert error in now.observation and not now.valid
        assert environment.step('{"name": "divide", "parameters": {"a": 3}}').observation == "3.0"
        now = environment.step(f"<think>{calls(('divide', {'a': 1}))}</think>It is <answer>4.50</answer>")
        assert (now.reward, now.terminated, now.success) == (1, True, True)


@pytest.mark.parametrize("knows_tools", [True, False])
def test_tools_reach_the_prompt_by_the_model_s_template_or_else_in_words(args, tiny_model, tmp_path, knows_tools):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if knows_tools:
        (model / "chat_template.jinja").write_text(TEMPLATE)
    words = "env.name=tools", f"model.name={model}", *(f"env.args.{key}={x}" for key, x in args.items())
    reply = calls(("divide", {"a": 9, "b": 2}), ("look_up", {"name": "Al"})).replace("\n", "\\n")
    output = invoke("play", *words, "--task", 0, input=f"{reply}\n4.5\n").stdout
    assert ("[divide][look_up]" in output) == knows_tools != ("You can call these tools" in output)
    assert (
        "<|im_start|>tool\n4.5<|im_end|>\n<|im_start|>tool\n{" if knows_tools else "<tool_response>\n4.5\n"
    ) in output
    assert "Success" in output

    conversation = Conversation(Prompter(resolve(read_config("quickstart", words)).prompt, Codec(model)))
    plain, hostile = (
        conversation.prompt("", "", (), [text], limit=9999, drop=False).ids.tolist().count(tiny.END)
        for text in ("a", "<|im_end|>")
    )
    assert hostile == plain + 1  # the message's own end


def test_a_tiny_model_trains_on_them(train, args):
    words = (f"env.args.{key}={x}" for key, x in args.items())
    run = train("grpo", "iterations=2 rollout.max_context=1024 algorithm.entropy=0.01", *words, env="tools")
    assert run.column("learner/updates") == [1, 1]
