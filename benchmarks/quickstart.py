"""The quickstart's result, time and memory: `python benchmarks/quickstart.py [key=value ...]`. Needs Linux."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from agentrl_jax.run.folder import Metrics, RunFolder


def run(folder: Path, overrides: Sequence[str]) -> list[Metrics]:
    """Train with an empty compilation cache, and print the wall time and the peak memory of all processes."""
    command = [sys.executable, "-m", "agentrl_jax", "train", *overrides, f"run_dir={folder / 'run'}"]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}) as learner:
        while learner.poll() is None:
            with contextlib.suppress(psutil.Error):  # a process may end while it is being read
                family = [learner, *learner.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))  # shared pages count once
            time.sleep(1)
    if learner.returncode:
        raise subprocess.CalledProcessError(learner.returncode, command)
    print(f"{' '.join(overrides)}: {time.perf_counter() - start:.0f} s, peak {peak / 1e9:.1f} GB")
    return RunFolder(folder / "run").metrics()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for line in run(Path(scratch), sys.argv[1:]):
            print({key: round(value, 2) for key, value in line.items() if key.startswith("time/")})
