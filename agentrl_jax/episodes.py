"""The episode record, which is all that the sampler and the learner share, and its stored form."""

import gzip
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import orjson

from agentrl_jax import storage
from agentrl_jax.errors import RunError

FORMAT = 1
_to_json = json.JSONEncoder(default=np.ndarray.tolist, separators=(",", ":")).encode
Allowed = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Turn:
    """One reply, as the ids that the policy saw and sampled. Training never encodes the text again."""

    observation: str
    state: str  # the grouping key
    prompt: np.ndarray
    reply: np.ndarray
    logp: np.ndarray  # of each reply token, under the distribution that it was drawn from
    entropy: np.ndarray  # of that distribution
    allowed: Allowed | None  # if the reply was constrained, the ids that each token was drawn from
    finish: Literal["stop", "length"]
    version: int  # how many iterations the weights had been trained for
    text: str
    action: str  # what the environment was given
    action_span: tuple[int, int]  # the reply tokens that are the action
    valid: bool
    reward: float
    dropped: int  # earlier turns left out of the prompt to fit the context limit
    credit: np.ndarray | None = None  # in a stored turn that was trained on, each reply token's coefficient

    @property
    def chosen(self) -> np.ndarray:
        """For each reply token, whether the policy had a choice. Forced tokens are not trained."""
        if self.allowed is None:
            return np.ones(len(self.reply), bool)
        return np.array([len(ids) > 1 for ids in self.allowed], bool)


@dataclass(frozen=True, kw_only=True)
class Job:
    """An episode to play."""

    split: str
    task: int | None  # None if the environment does not count its tasks
    seed: int  # for the environment; a group shares it
    group: int
    key: tuple[int, ...]  # for sampling: the run's seed, the iteration, the group and the rollout


@dataclass(frozen=True, kw_only=True, eq=False)
class Episode:
    job: Job
    goal: str
    turns: tuple[Turn, ...]
    last_observation: str
    success: bool
    end: Literal["terminated", "truncated", "max_turns", "context"]
    task_type: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # from the environment, for reward functions
    scores: dict[str, float] = field(default_factory=dict)  # of each reward function, before its weight

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)


def write_episodes(path: storage.Location, episodes: Iterable[Episode]) -> None:
    """Gzipped JSON lines, one episode to a line. The file appears whole or not at all."""
    records = (
        _exact({"format": FORMAT, **vars(e), "job": vars(e.job), "turns": None}) | {"turns": _stored(e.turns)}
        for e in episodes
    )
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    lines = (orjson.dumps(record, default=np.ndarray.tolist, option=options) for record in records)
    storage.write_whole(storage.as_path(path), gzip.compress(b"".join(lines), compresslevel=1))


def _exact(record: dict[str, Any]) -> dict[str, Any]:
    """orjson writes arrays ten times as fast as json does, but refuses lone surrogates and loses infinities."""
    return {name: x if isinstance(x, np.ndarray) else orjson.Fragment(_to_json(x)) for name, x in record.items()}


def _stored(turns: Iterable[Turn]) -> list[dict[str, Any]]:
    """A prompt that extends the turn before is stored as its new ids, or a chat's size would be quadratic."""
    records, before = [], np.zeros(0, np.int32)
    for turn in turns:
        kept = len(before) if np.array_equal(turn.prompt[: len(before)], before) else 0
        records.append(_exact({**vars(turn), "prompt": turn.prompt[kept:], "prompt_kept": kept}))
        before = np.concatenate([turn.prompt, turn.reply])
    return records


def read_episodes(path: storage.Location) -> list[Episode]:
    try:
        return [_episode(json.loads(line)) for line in gzip.decompress(storage.as_path(path).read_bytes()).splitlines()]
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise RunError(f"cannot read episodes from {path}: {error}") from error


def _episode(record: dict[str, Any]) -> Episode:
    if (version := record.pop("format")) != FORMAT:
        raise ValueError(f"they have format {version}, and this release reads format {FORMAT}")
    turns, before = [], np.zeros(0, np.int32)
    for turn in record["turns"]:
        turn["prompt"] = np.concatenate([before[: turn.pop("prompt_kept")], np.array(turn["prompt"], np.int32)])
        turn["reply"], turn["action_span"] = np.array(turn["reply"], np.int32), tuple(turn["action_span"])
        turn["logp"], turn["entropy"] = np.array([turn["logp"], turn["entropy"]], np.float32)
        turn["credit"] = np.array(turn["credit"], np.float32) if turn.get("credit") else None
        turn["allowed"] = turn["allowed"] and tuple(map(tuple, turn["allowed"]))
        turns.append(Turn(**turn))
        before = np.concatenate([turn["prompt"], turn["reply"]])
    record["job"], record["turns"] = Job(**record["job"] | {"key": tuple(record["job"]["key"])}), tuple(turns)
    return Episode(**record)
