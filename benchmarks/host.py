"""What a paper-sized iteration costs outside the devices: `python -m benchmarks.host [GROUPS ...]`.

It needs SmolLM2's tokenizer. The sampler runs as on an accelerator, over a stand-in for one.
"""

import json
import pickle
import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from agentrl_models.huggingface import locate, read_metadata

from agentrl_jax.algorithms.objective import build_method
from agentrl_jax.algorithms.recipe import Batch, assign_credit
from agentrl_jax.episodes import Episode
from agentrl_jax.learner.learner import minibatches
from agentrl_jax.learner.packing import pack
from agentrl_jax.run import playing, tasks
from agentrl_jax.run.config import read_config
from agentrl_jax.run.folder import RunFolder
from agentrl_jax.run.metrics import health
from agentrl_jax.run.schema import Config
from agentrl_jax.sampler import compute, engine
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.runner import InlineSampler
from benchmarks.measuring import Stopwatch, row, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASS_SECONDS = 0.004  # of the stand-in; a slower device would hide more of the host's work
WORDS = "you see a the on in go to take put open shelf desk apple lamp bed chair door room from and with".split()  # noqa: SIM905


class Rooms:
    """31 turns, whose prompts have about 470 tokens."""

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict]:
        self.turn = 0
        return self.step("")[0], {"goal": " ".join(WORDS)}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        self.turn += 1
        seen, done = " ".join(random.choices(WORDS, k=130)), self.turn == 32
        return seen, float(done and random.random() < 0.5), done, False, {"state": random.randrange(60)}


class Device:
    """Stands in for an accelerator, which works through its queue while the host goes on. It draws random words."""

    def __init__(self, codec: Codec, pass_seconds: float) -> None:
        rng, words = np.random.default_rng(0), [codec.encode(f" {word}")[0] for word in WORDS]
        self._tokens = np.where(rng.random(2**20) < 1 / 133, codec.end_of_turn, rng.choice(words, 2**20))
        self._values, self._pass_seconds = rng.random(2**20, np.float32), pass_seconds
        self.busy = self._free_at = 0.0

    def forward(self, weights: Any, memory: Any, *others: Any) -> Any:
        self._free_at, self.busy = (
            max(self._free_at, time.perf_counter()) + self._pass_seconds,
            self.busy + self._pass_seconds,
        )
        return memory._replace(hidden=self)

    def block_until_ready(self) -> None:
        time.sleep(max(self._free_at - time.perf_counter(), 0))

    def draw(self, head: Any, hidden: Any, slots: Any, *others: Any, **options: Any) -> tuple:
        ready_at, start = self._free_at, random.randrange(2**20 - len(slots))
        tokens, values = (x[start : start + len(slots)] for x in (self._tokens, self._values))

        class Later:
            def block_until_ready(self) -> None:
                time.sleep(max(ready_at - time.perf_counter(), 0))

            def __array__(self, *how: Any, **more: Any) -> np.ndarray:
                self.block_until_ready()
                return tokens

        return Later(), -values, values


def play(config: Config, model: Path, pass_seconds: float) -> tuple[list[Episode], float]:
    """The episodes, and the seconds for which the device had nothing to do."""
    device = Device(Codec(model), pass_seconds)
    stand_ins = {
        "draw": device.draw,
        "forward_program": lambda *_: device.forward,
        "nth_pass": lambda stride, *_: (stride.work, None),
        "abstract_memory": lambda *_: compute.Memory((), None),
    }
    with (
        patch.multiple(compute, **stand_ins),
        patch.object(engine, "is_cpu", return_value=False),
        closing(InlineSampler(playing.setup(config, model))) as sampler,
    ):
        sampler.set_weights({"embed": np.zeros((1, 1))}, 0)
        jobs = tasks.training_jobs(0, 1, [None] * config.rollout.tasks, [8] * config.rollout.tasks)
        start, episodes = time.perf_counter(), sampler.play(jobs, 1.0).episodes
        return episodes, time.perf_counter() - start - device.busy


def iteration(groups: int, folder: RunFolder) -> None:
    """With the published protocol's settings and its three passes."""
    keys = f"model.name={MODEL}", f"env.name={__file__}:Rooms", r"prompt.parser=re:(\w+)$", f"rollout.tasks={groups}"
    config, model, watch = read_config("gigpo-protocol", keys), locate(MODEL, weights=False), Stopwatch()
    folder.begin(config, read_metadata(model))
    recipe, whole = build_method(config.algorithm, max_length=512).recipe, play(config, model, 0)[1]
    episodes, watch.seconds["sampling"] = play(config, model, PASS_SECONDS)
    for _ in range(2):  # the first compiles
        with watch("credit"):
            terms = assign_credit(recipe, Batch(iteration=1, state={}, trainer=None, rng=None), episodes)
    with watch("sending"):
        pickle.loads(pickle.dumps(episodes))
    with watch("packing"):
        dealt = minibatches(terms, len(terms) // 256, np.random.default_rng(0))
        for part in (terms, terms, *map(terms.select, dealt)):
            sum(1 for _ in pack(part.turns, part.mask, row_tokens=config.learner.row_tokens, rows=4))
    with watch("records"):
        folder.record({"iteration": 1, "train/success": 0.5, **health(episodes, 1, 1)}, terms.credited(episodes))
    tokens = sum(len(turn.prompt) + len(turn.reply) for turn in terms.turns)
    parts = ", ".join(f"{name} {x:.1f}" for name, x in watch.seconds.items())
    row(
        f"{len(terms):,} turns, {tokens / 1e6:.1f}M tokens",
        f"{sum(watch.seconds.values()):.1f} s",
        parts,
        f"sampling, with what a device hides: {whole:.1f}",
    )


def report(folder: RunFolder) -> None:
    (line,) = folder.metrics()
    folder.metrics_file.write_text("".join(json.dumps(line | {"iteration": n}) + "\n" for n in range(1, 151)))
    for number in range(2, 151):
        Path(folder.episodes_file(number)).hardlink_to(folder.episodes_file(1))
    timed("`report` of 150 such iterations", "report", folder.path)
    row("Its page", f"{Path(folder.path, 'report.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (16, 160)):
        with tempfile.TemporaryDirectory() as scratch:
            iteration(count, RunFolder(scratch))
            if count == 16:
                report(RunFolder(scratch))
