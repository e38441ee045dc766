"""What users call, at a usual size and at ten times that: `python -m benchmarks.wide [PART ...]`."""

import sys
import tempfile
from pathlib import Path

from agentrl_jax.run.folder import RunFolder
from benchmarks import random_model, side_by_side
from benchmarks.measuring import measure, row, timed

SMOL, QWEN = "HuggingFaceTB/SmolLM2-135M", "Qwen/Qwen2.5-0.5B"


def commands(scratch: Path) -> None:
    timed("`--help`", "--help")
    timed("`train --dry-run`", "train", "--dry-run")
    timed("`plan v5e-16`", "plan", "v5e-16")
    for name in (SMOL, QWEN):
        random_model.write(name, model := scratch / name)
        words = side_by_side.command(
            model, "2,4,128,16", model, "iterations=2", "checkpoint.every=2", "learner.row_tokens=512"
        )
        measured, folder = measure(words), RunFolder(model / "run")
        last = folder.metrics()[-1]
        row(
            f"{name}: `train`, 2 iterations of 2 x 4, 128 + 16",
            f"{measured.seconds:.1f} s",
            f"{measured.gigabytes:.1f} GB",
            *(f"{x} {last[f'time/{x}']:.1f} s" for x in ("iteration", "weights", "checkpoint")),
        )
        for count in (4, 40):
            timed(f"`eval`, {count} episodes", "eval", folder.path, f"eval.episodes={count}")
        timed("`export`", "export", folder.path)


def context(scratch: Path) -> None:
    """SmolLM2's shape with 4 layers."""
    random_model.write(SMOL, scratch / "short", num_hidden_layers=4, max_position_embeddings=32_768)
    for prompt in (1600, 16_000):
        result = side_by_side.ours(scratch / "short", f"1,8,{prompt},16", 2, [])
        row(
            f"A prompt of {prompt:,} tokens, 8 replies",
            *(f"{x} {result.steady(f'time/{x}'):.1f} s" for x in ("rollout", "update")),
            f"{result.gigabytes:.1f} GB",
        )


PARTS = {part.__name__: part for part in (commands, context)}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[chosen](Path(temporary))
