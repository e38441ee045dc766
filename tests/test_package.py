import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.strip()


def test_the_kernels_load_no_model_or_storage_library_and_start_no_device():
    code = """
import sys
from agentrl_jax import Steps, advantages, credit, losses, testing
from jax._src import xla_bridge
Steps.from_rows(task=[0], episode=[0], turn=[0], state=[0], reward=[0])
print(sorted({"transformers", "orbax", "flax"} & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    assert python(code) == "[] False"


def test_the_environments_load_no_jax():
    assert python("import sys, agentrl_envs.errand; print('jax' in sys.modules)") == "False"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains(tmp_path, tiny_model, source):
    def run(*words, cwd=tmp_path, **options):
        return subprocess.run(words, check=True, cwd=cwd, stdout=subprocess.PIPE, text=True, **options).stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    if source == "git":
        for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.org commit -qm copy"):
            run("git", *words.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    else:
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", copy)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", "venv", "install", "-q", "--no-deps", requirement)
    shutil.rmtree(copy)

    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    installed = {path.name for path in site.iterdir() if not path.name.endswith("dist-info")}
    assert installed == {"agentrl_jax", "agentrl_models", "agentrl_envs"}
    # The dependencies are borrowed. A path added this way does not bring the checkout's own editable install.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    words = f"model.name={tiny_model} iterations=1 rollout.tasks=2 eval.episodes=2".split()
    output = run(tmp_path / "venv/bin/agentrl-jax", "train", *words, env=os.environ | {"PYTHONPATH": ""})
    assert f"Run folder: {tmp_path}/runs/errand-gigpo-" in output
