import subprocess
import sys

import pytest

from agentrl_jax.run.folder import RunFolder


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_smollm2_learns_errands_that_it_never_trained_on(tmp_path, seed):
    subprocess.run([sys.executable, "-m", "agentrl_jax", "train", f"seed={seed}", f"run_dir={tmp_path}"], check=True)
    lines = RunFolder(tmp_path).metrics()
    assert len(lines) <= 40
    assert lines[0]["eval_before/success"] <= 0.35
    assert lines[-1]["eval/success"] >= 0.9
    assert lines[0]["learner/updates"] == 2
    assert max(line["sampler/logp_gap"] for line in lines) < 1e-4
