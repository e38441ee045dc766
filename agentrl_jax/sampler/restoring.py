"""Bringing an environment back to a turn of a recorded episode."""

import math
from typing import Any

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.sampler.environment import Outcome
from agentrl_jax.sampler.hosting import Call, Host


class Restorer:
    """Uses the environment's own snapshots where it has them, and otherwise replays the actions."""

    def __init__(self, *, snapshots: bool) -> None:
        self._snapshots = snapshots
        self._saved: dict[Job, list[tuple[Outcome, Any]]] = {}
        self.replayed_steps = 0

    def remember(self, job: Job, now: Outcome, environment: Host) -> Call:
        """Call it before each turn."""
        if self._snapshots and environment.model.has_snapshots and job.split == "train":
            snapshot = yield from environment.call("snapshot")
            self._saved.setdefault(job, []).append((now, snapshot))

    def forget(self) -> None:
        self._saved.clear()

    def restore(self, source: Episode, turn: int, environment: Host) -> Call:
        """What the agent was told before each turn up to `turn`, or None if the states or rewards are not as recorded.

        Observations are the recorded ones, since they may differ where the state does not.
        """
        recorded = source.turns[: turn + 1]
        if source.job in self._saved:
            outcomes, snapshots = zip(*self._saved[source.job][: turn + 1], strict=True)
            restored = yield from environment.call("restore", source.job, snapshots[-1])
            return list(outcomes) if restored.state == recorded[-1].state else None
        if environment.model.side_effects:
            raise RunError(f"environment {environment.model.name} has side effects, so its actions cannot be replayed")
        replayed = [(yield from environment.call("reset", source.job))]
        for past in recorded[:-1]:
            if replayed[-1].state != past.state:
                return None
            replayed.append(now := (yield from environment.call("step", past.action)))
            self.replayed_steps += 1
            if now.terminated or now.truncated or not math.isclose(now.reward, past.reward):
                return None
        if replayed[-1].state != recorded[-1].state:
            return None
        return [now._replace(observation=past.observation) for now, past in zip(replayed, recorded, strict=True)]
