import random

import pytest

from agentrl_jax import check_env
from agentrl_jax.errors import RunError
from agentrl_jax.sampler.codec import Codec
from tests import environments
from tests.run.test_training import invoke
from tests.test_docs import ROOT, code_of


class Unseeded(environments.Guided):
    def step(self, action):
        text, _, *rest = super().step(action)
        return text, random.random(), *rest


class Hashed(environments.Doors):
    def look(self):
        return " ".join(set("abcdefghijklmnop")), {}


class SharesItsSnapshot(environments.Guided):
    def snapshot(self):
        return self.task, self.taken

    def restore(self, snapshot):
        self.task, self.taken = snapshot
        return self.look()


class Fragile(environments.Doors):
    def step(self, action):
        return super().step(["left", "right"][int(action)])


class SendsOnce(environments.Mailer):
    sent = 0

    def step(self, action):
        SendsOnce.sent += 1
        return super().step(action)


@pytest.mark.parametrize(
    ("environment", "args", "message"),
    [
        (environments.Drifting, {}, "same instance, is not repeatable: after the actions .'right'., the state"),
        (Unseeded, {}, "the reward is"),
        (f"{__name__}:Hashed", {}, "another instance, is not repeatable: after reset"),
        (SharesItsSnapshot, {}, "not restored by its snapshot of turn 1"),
        (Fragile, {"menu": False}, "failed in step with ValueError"),
    ],
)
def test_each_kind_of_fault_is_found(environment, args, message):
    with pytest.raises(RunError, match=message):
        check_env(environment, args)


def test_an_action_with_side_effects_is_never_repeated():
    assert "resets repeat" in check_env(SendsOnce, episodes=1)
    assert SendsOnce.sent == 4


def test_sound_environments_pass(tmp_path):
    (tmp_path / "guess.py").write_text(code_of(ROOT / "docs/environments.md"))
    assert "episodes repeat" in invoke("check", f"env.name={tmp_path}/guess.py:Guess").stdout
    assert "snapshots restore their turns" in check_env(environments.SavingMailer)
    assert check_env("errand", {"level": 4})


def test_a_person_sees_the_prompts_that_the_policy_would(tiny_model, train):
    words = "play", f"model.name={tiny_model}", f"env.name={environments.__file__}:Guided"
    output = invoke(*words, "--task", 2, input="?\nup\nright\nright\n").stdout
    run = train("sft", "env.args.menu=true rollout.tasks=5 iterations=1")
    (turns,) = [episode.turns for _, episode in run.played if episode.job.task == 2]
    assert all(f"-\n{Codec(tiny_model).decode(turn.prompt)}\n-" in output for turn in turns)
    assert output.count("Actions: left, right. The expert's: right") == 2
    assert "Success, with reward 1" in output
    assert "Failure" in invoke(*words, "rollout.reply=free", input="a long reply of my own\nright\n").stdout
    assert "no task 9" in invoke(*words, "--task", 9).stderr
