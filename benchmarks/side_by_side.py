"""Whole iterations of agentrl-jax, TRL and Tunix, one after another: `python -m benchmarks.side_by_side --help`."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from agentrl_models import Architecture
from agentrl_models.forest import merge

from agentrl_jax.run.folder import Metrics, RunFolder
from benchmarks import products, random_model
from benchmarks.measuring import AGENTRL, gpu_gigabytes, measure, row
from benchmarks.peers import workloads
from benchmarks.peers.workloads import WORKLOADS, Workload
from benchmarks.products import Products

PEERS = Path(__file__).parent / "peers"
# Each peer is 1.1 to 1.8 times as fast on a CPU once glibc keeps its memory and uses huge pages.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=100000000000"
}
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or JAX would take most of a GPU at once
# In bfloat16 weights, updates of 1e-6 round to nothing. Those settings are timed all the same, since they are faster.
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "trl": ("trl", {"weights": "float32", "bf16": True, "gradient_checkpointing": False}),
    "trl-f32": ("trl", {"weights": "float32", "bf16": False, "gradient_checkpointing": False}),
    "trl-bf16": ("trl", {"weights": "bfloat16", "bf16": False, "gradient_checkpointing": False}),
    "trl-compiled": (
        "trl",
        {"weights": "bfloat16", "bf16": False, "gradient_checkpointing": False, "torch_compile": True},
    ),
    "tunix": ("tunix", {"weights": "float32", "products": "bfloat16"}),
    "tunix-bf16": ("tunix", {"weights": "bfloat16", "products": "bfloat16"}),
}


class Result(NamedTuple):
    lines: list[Metrics]
    gigabytes: float
    gpu: list[float]

    @property
    def memory(self) -> str:
        return f"{self.gigabytes:.1f} GB" + (f", GPU {max(self.gpu):.1f} GB" if self.gpu else "")

    def steady(self, key: str = "time/iteration") -> float:
        return median(line[key] for line in self.lines[1:])


def command(model: Path, name: str, folder: Path, *more: str) -> list[str]:
    work = workloads.workload(name)
    words = (
        f"algorithm.name=grpo model.dtype=bfloat16 eval.every=0 checkpoint.every=0 prompt.window=0 rollout.reply=free "
        f"rollout.tasks={work.tasks} rollout.group_size={work.group} rollout.max_new_tokens={work.reply} "
        f"rollout.ignore_eos=true rollout.max_context={work.prompt + work.completion}"
    )
    (folder / "defaults.yaml").touch()
    places = f"model.name={model}", f"env.name={workloads.__file__}:Environment", f"run_dir={folder / 'run'}"
    return [*AGENTRL, "train", str(folder / "defaults.yaml"), *places, f"env.args.name='{name}'", *words.split(), *more]


def ours(model: Path, name: str, iterations: int, more: list[str]) -> Result:
    """With the schema's defaults, and nothing compiled."""
    with tempfile.TemporaryDirectory() as scratch, gpu_gigabytes() as gpu:
        words = command(model, name, Path(scratch), f"iterations={iterations}", *more)
        measured = measure(words, ON_DEMAND | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"})
        lines = RunFolder(f"{scratch}/run").metrics()
    assert not any(line["train/tied_groups"] for line in lines)
    return Result(lines, measured.gigabytes, gpu)


def peer(python: str, script: str, model: Path, name: str, iterations: int, settings: dict[str, Any]) -> Result:
    words = python, PEERS / f"with_{script}.py", model, name, iterations, json.dumps(settings)
    offline = {"HF_HUB_OFFLINE": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    with gpu_gigabytes() as gpu:
        measured = measure(words, ALLOCATOR | ON_DEMAND | offline)
    return Result(json.loads(measured.output.splitlines()[-1]), measured.gigabytes, gpu)


def against_the_limit(a: Architecture, work: Workload, result: Result, best: Products) -> tuple[list[float], float]:
    """Prefill's, decode's and the update's shares of the rate, and the seconds of an iteration's products alone.

    Padding and repeated prefixes never count. Attention's products count for the seconds, but not for the shares.
    """
    layers = 2 * a.layers * a.hidden * (2 * (a.heads + a.kv_heads) * a.head_dim + 3 * a.mlp)
    head, tokens = 2 * a.hidden * a.vocabulary, result.steady("sampler/computed_tokens")
    replies, passes = work.tasks * work.group, work.turns * (work.reply - 1)
    update = 3 * (layers * tokens + head * replies * work.turns * work.reply)
    rates = [
        layers * result.steady("speed/prefill_tokens_per_s"),
        (layers + head) * result.steady("speed/decode_tokens_per_s"),
        update / result.steady("time/update"),
    ]
    attention = (1 + 3) * 4 * a.layers * a.heads * a.head_dim * visible_pairs(work)  # the sampler's and the update's
    alone = (layers * (tokens - replies * passes) + update + attention) / best.rate + passes * best.decode_seconds
    return [rate / best.rate for rate in rates], alone


def visible_pairs(work: Workload) -> int:
    """Of a distinct token and one that it attends to."""
    rows = workloads.play(work, lambda prompts: [[index] * work.reply for index in range(len(prompts))])
    return int((merge([np.array(row.prompt + row.completion[:-1]) for row in rows]).depth + 1).sum())


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads, by name or as numbers; by default all.")] = None,
    model: Annotated[str, typer.Option(help="Its shape, with random weights.")] = "HuggingFaceTB/SmolLM2-135M",
    trl: Annotated[str, typer.Option(help="A Python that has trl.")] = "",
    tunix: Annotated[str, typer.Option(help="A Python that has google-tunix.")] = "",
    iterations: Annotated[int, typer.Option(min=2, help="For each peer; ours gets two more. The first is apart.")] = 3,
    peers: Annotated[str, typer.Option(help="The settings to time.")] = ",".join(SETTINGS),
    peer_tokens: Annotated[int, typer.Option(help="Most tokens that a peer trains on at once.")] = 2048,
    dtype: Annotated[str, typer.Option(help="Of our products.")] = "bfloat16",
    key: Annotated[list[str] | None, typer.Option(help="key=value for our runs.")] = None,
) -> None:
    pythons = {"trl": trl, "tunix": tunix}
    row(
        "Workload",
        "Trainer",
        "Iteration",
        "Sampling",
        "First iteration",
        "Memory",
        "Our speed-up, or shares of that rate",
    )
    with tempfile.TemporaryDirectory() as scratch:
        architecture = random_model.write(model, folder := Path(scratch, "model"))
        for name in names or WORKLOADS:

            def show(trainer: str, result: Result, last: str, name: str = name) -> None:
                times = result.steady(), result.steady("time/rollout"), result.lines[0]["time/iteration"]
                row(name, trainer, *(f"{x:.3g} s" for x in times), result.memory, last)

            work = workloads.workload(name)
            rows = min(max(1 << (peer_tokens // (work.prompt + work.completion)).bit_length() >> 1, 2), work.rows)
            timed = partial(products.timed, folder, work.tasks * work.group, dtype)
            before = timed()
            own = ours(folder, name, iterations + 2, [f"model.dtype={dtype}", *(key or [])])
            best = before.best(timed())  # a shared machine has slow spells
            shares, alone = against_the_limit(architecture, work, own, best)
            speeds = f"{best.rate / 1e9:.0f} GFLOP/s; {best.decode_seconds * 1e3:.3g} ms for a decode pass"
            row(name, "products alone", f"{alone:.3g} s", "", "", "", speeds)
            compiling = f"; compiling {sum(line['time/compile'] for line in own.lines):.0f} s"
            show("agentrl-jax", own, "prefill {:.0%}, decode {:.0%}, update {:.0%}".format(*shares) + compiling)
            for trainer, (script, settings) in SETTINGS.items():
                if pythons[script] and trainer in peers.split(","):
                    try:
                        theirs = peer(
                            pythons[script], script, folder, name, iterations, settings | {"micro_batch": rows}
                        )
                        show(trainer, theirs, f"{theirs.steady() / own.steady():.1f}x")
                    except subprocess.CalledProcessError as error:
                        row(name, trainer, f"failed with status {error.returncode}")


if __name__ == "__main__":
    typer.run(main)
