import subprocess
import sys

import pytest

from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.errors import RunError
from agentrl_jax.run.config import read_config, resolve, to_yaml
from agentrl_jax.run.schema import Config
from tests import environments

DOORS = f"env.name={environments.__file__}:Doors"


def config(*overrides):
    resolved = resolve(read_config("quickstart", overrides))
    build_method(resolved.algorithm, max_length=1)
    return resolved


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.learning_rte=1", "did you mean 'optimizer.learning_rate'"),
        ("rolout.tasks=1", "did you mean 'rollout.tasks'"),
        ("rollout.top_p=0.7", "unknown key rollout.top_p"),
        ("model.dtype=bf16", "did you mean 'bfloat16'"),
        ("algorithm.reduction=tokenmean", "did you mean 'token-mean'"),
        ("algorithm.name=GiGPO", "did you mean 'gigpo'"),
        ("algorithm.loss=dgpoo", "did you mean 'dgpo'"),
        ("algorithm.args.gama=1", "did you mean 'algorithm.args.gamma'"),
        ("algorithm.args.gamma=2", "gamma=2: should be less than or equal to 1"),
        ("algorithm.loss_args.eps_hi=1", "did you mean 'algorithm.loss_args.eps_high'"),
        ("algorithm.loss_args.eps_high=-1", r"^algorithm.loss_args.eps_high=-1: should be greater than or equal to 0$"),
        ("env.name=erand", "did you mean 'errand'"),
        ("env.name=missing.py:Env", "no file"),
        (f"env.name={environments.__file__}:Dors", "did you mean 'Doors'"),
        ("env.args.levl=2", "did you mean 'env.args.level'"),
        ("env.args.level=9", "1, 2, 3 or 4"),
        ("rollout.tasks=0", "rollout.tasks=0: should be greater than 0"),
        ("rollout.temperature=.nan", "finite"),
        ("optimizer.schedule=cosine", "needs optimizer.decay_iterations"),
        ("prompt.turn={{ observaton }}", "did you mean 'observation'"),
        ("prompt.turn={observation}", "never shows the observation"),
        ("prompt.parser=re:(", "not a valid pattern"),
        ("prompt.parser=action_tags", "did you mean 'action-tags'"),
        ("model=gpt", "did you mean 'model.name'"),
        ("seed", "expected key=value"),
        ("rewards.functions=[{name: a.py:f, wieght: 2}]", "0.wieght; did you mean 'rewards.functions.0.weight'"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_word(override, message):
    with pytest.raises(RunError, match=message):
        config(override)


@pytest.mark.parametrize("mistake", ["seeed=1", "algorithm.name=gipgo", "env.args.levl=1", "algorithm.args.gama=1"])
def test_a_mistake_is_reported_before_jax_is_imported(tmp_path, mistake):
    command = [sys.executable, "-X", "importtime", "-m", "agentrl_jax", "train", mistake]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert "did you mean" in result.stderr
    assert ("| jax\n" in result.stderr.replace("  ", "").replace("|jax", "| jax")) == ("algorithm.args" in mistake)
    assert "flax" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_defaults_are_the_papers():
    assert (Config().optimizer.learning_rate, Config().rollout.reply, Config().model.dtype) == (
        1e-6,
        "free",
        "bfloat16",
    )


def test_the_last_value_wins_and_text_stays_text():
    result = config("seed=1", "seed=2", "prompt.system=Note: [a] # b", "run_dir=2027", "optimizer.learning_rate=3e-4")
    assert (result.seed, result.prompt.system, result.run_dir) == (2, "Note: [a] # b", "2027")
    assert result.optimizer.learning_rate == 3e-4


def test_changing_the_environment_drops_the_preset_s_arguments_but_not_the_user_s():
    assert config("env.args.turns=3", DOORS).env.args == {"turns": 3}
    assert config("env.name=errand").env.args == {"level": 1}


def test_the_environment_brings_its_prompt_and_the_config_overrides_it():
    assert (config().prompt.context, config("env.args.level=2").prompt.context) == ("window", "chat")
    assert config("prompt.window=3").prompt.window == 3
    assert config("prompt.system=null").prompt.system is None is config(DOORS).prompt.system


def test_the_default_folder_follows_what_the_run_computes():
    assert config().run_dir == config("iterations=99", "checkpoint.every=1").run_dir != config("seed=1").run_dir


TEXT = "seed: 3  # café\nrollout.tasks: 2\nenv:\n  args:\noptimizer:\n  learning_rate: 1e-4\n"


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16"), f"---\n{TEXT}\n".encode()],
)
def test_a_file_as_people_save_it(tmp_path, data):
    (tmp_path / "c.yaml").write_bytes(data)
    assert read_config(str(tmp_path / "c.yaml")) == Config(
        seed=3, rollout={"tasks": 2}, optimizer={"learning_rate": 1e-4}
    )


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "line 1"), ("- 1", "keys and values"), ("format: 2", "format 2")]
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(RunError, match=message):
        read_config(str(tmp_path / "c.yaml"))


def test_a_stored_config_reads_back_the_same(tmp_path):
    original = config(
        DOORS, "env.args.text='1e3'", "prompt.stop=['no', '\\n']", "prompt.system=null", "algorithm.loss=gspo"
    )
    (tmp_path / "c.yaml").write_text(to_yaml(original))
    assert resolve(read_config(str(tmp_path / "c.yaml"))) == original


def test_a_file_extends_a_preset_or_a_neighbour_and_a_repeated_section_loses_nothing(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: quickstart\nrollout: {tasks: 1, max_turns: 2}\nrollout: {tasks: 3}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml\nenv: {name: sokoban}")
    (tmp_path / "c.yaml").write_text("extends: c.yaml")
    result = read_config(str(tmp_path / "b.yaml"))
    assert (result.rollout.tasks, result.rollout.max_turns, result.rollout.reply) == (3, 2, "constrained")
    assert result.env.args == {}
    with pytest.raises(RunError, match="extends itself"):
        read_config(str(tmp_path / "c.yaml"))
