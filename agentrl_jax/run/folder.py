"""A run's folder: its config, metrics and episodes, and the rules for training into it again."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentrl_jax.episodes import Episode, write_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.run.config import contradictions, read_config, to_yaml
from agentrl_jax.run.schema import Config

Metrics = dict[str, float]
_MARKER = "agentrl-run"  # tells a run's files from another program's, and is the lock


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self.config_file, self.metrics_file = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.model = self.path / "model"  # the base model's config and tokenizer

    def checkpoint(self, iteration: int) -> Path:
        return self.path / "checkpoints" / f"{iteration:06d}"

    def checkpoints(self) -> list[int]:
        """The iterations that have a finished checkpoint, oldest first. Orbax renames a folder when it is whole."""
        return sorted(int(path.name) for path in self.path.glob("checkpoints/*") if re.fullmatch(r"\d+", path.name))

    def episodes_file(self, iteration: int) -> Path:
        return self.path / "episodes" / f"{iteration:06d}.jsonl.gz"

    def metrics(self) -> list[Metrics]:
        """The finished lines; a kill may have cut the last one short."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise RunError(f"{self.metrics_file} is damaged: {error}") from error

    def check(self, config: Config) -> int:
        """The iteration that the run would continue after, unless the folder holds another run or other files."""
        done = max(self.checkpoints(), default=0)
        if self.path.is_file():
            raise RunError(f"run_dir {self.path} is a file")
        if not (self.path / _MARKER).exists():
            names = "config.yaml", "metrics.jsonl", "model", "checkpoints", "episodes"
            if taken := [name for name in names if (self.path / name).exists()]:
                raise RunError(f"{self.path} is not a run's folder, but has its own {taken[0]}; choose another run_dir")
        elif done or self.metrics():
            if changes := contradictions(read_config(str(self.config_file)), config):
                raise RunError(f"{self.path} holds a different run: {'; '.join(changes)}. Choose another run_dir")
            reached = done or len(self.metrics())
            if config.iterations == reached and not config.checkpoint.every:
                return reached  # it is complete, and playing it again would only overwrite it
            if config.iterations < reached:
                raise RunError(f"{self.path} is at iteration {reached}, past iterations={config.iterations}")
        return done

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep a second run out for as long as this process lives."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _MARKER).open("a") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunError(f"another run is training into {self.path}") from None
            yield

    def begin(self, config: Config, done: int) -> None:
        """Store the config, and drop the records of iterations after `done`, which are about to be played again."""
        for name in ("checkpoints", "episodes"):
            (self.path / name).mkdir(exist_ok=True)
        _replace(self.config_file, to_yaml(config))
        lines = self.metrics()
        _replace(self.metrics_file, "".join(json.dumps(line) + "\n" for line in lines if line["iteration"] <= done))
        for iteration in range(done + 1, len(lines) + 2):
            self.episodes_file(iteration).unlink(missing_ok=True)

    def record(self, iteration: int, episodes: Sequence[Episode], metrics: Mapping[str, float]) -> None:
        write_episodes(self.episodes_file(iteration), episodes)
        with self.metrics_file.open("a") as file:
            file.write(json.dumps(metrics) + "\n")


def _replace(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    os.replace(partial, path)
