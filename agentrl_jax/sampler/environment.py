"""The boundary to a user's environment: every call is checked, and every fault is named."""

import dataclasses
import inspect
import json
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from agentrl_envs import BUILT_IN
from agentrl_envs.common import SetupError
from agentrl_envs.concurrency import wait

from agentrl_jax import plugins
from agentrl_jax.episodes import Job
from agentrl_jax.errors import RunError
from agentrl_jax.sampler.settings import EnvSettings
from agentrl_jax.settings import options

_MOST_REWARD = 1e12  # sums of their squares must fit in float32


class EpisodeLost(RunError):
    """An environment raised, hung or crashed. That costs an episode, where a breach of the protocol stops the run."""


class Outcome(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    state: str
    actions: tuple[str, ...]
    goal: str | None
    success: bool | None
    valid: bool
    expert_action: str | None
    tool_results: tuple[str, ...]
    task_type: str
    details: dict[str, Any]


class CheckedEnvironment:
    def __init__(self, settings: EnvSettings, factory: Any = None) -> None:
        self.name, self._settings, self._playing = settings.name, settings, ""
        self.factory = factory = factory or plugins.resolve(settings.name, BUILT_IN, "env.name")
        if not callable(factory):
            raise RunError(f"env.name={settings.name!r} must name a class, not a {type(factory).__name__}")
        arguments = options(factory, plugins.with_functions(factory, settings.args, "env.args."), "env.args.")
        try:
            self._env = factory(**arguments)
        except Exception as error:
            raise self._failure("could not be created:", error, RunError) from error
        for method in ("reset", "step"):
            if not hasattr(self._env, method):
                raise self._fault(f"has no {method} method")
        self.has_snapshots = hasattr(self._env, "snapshot") and hasattr(self._env, "restore")
        self.side_effects = bool(getattr(self._env, "side_effects", False))
        self.worker_mb = float(getattr(self._env, "worker_mb", 0))
        self.is_async = any(map(inspect.iscoroutinefunction, (self._env.reset, self._env.step)))

    @property
    def prompt_defaults(self) -> Mapping[str, Any]:
        prompt = getattr(self._env, "prompt", None)
        return prompt if isinstance(prompt, Mapping) else {}

    def num_tasks(self, split: str) -> int | None:
        if not hasattr(self._env, "num_tasks"):
            return None
        count = self._call("num_tasks", split)
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise self._fault(f"returned {count!r} from num_tasks({split!r}); it must be a positive integer")
        return int(count)

    def start(self) -> None:
        if hasattr(self._env, "start"):
            self._call("start")

    def reset(self, job: Job) -> Outcome:
        return self._start("reset", seed=job.seed, options=self._choose(job))

    def snapshot(self) -> Any:
        return self._call("snapshot")

    def restore(self, job: Job, snapshot: Any) -> Outcome:
        self._choose(job)
        return self._start("restore", snapshot)

    def step(self, action: str) -> Outcome:
        names = "text", "reward", "terminated", "truncated", "info"
        return self._outcome(*self._unpack("step", self._call("step", action), *names))

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._call("close")

    def _choose(self, job: Job) -> dict[str, Any]:
        chosen = {"split": job.split} | ({} if job.task is None else {"task": job.task})
        self._playing = f" (seed {job.seed}, options {chosen})"
        return chosen

    def _start(self, method: str, *args: Any, **kwargs: Any) -> Outcome:
        text, info = self._unpack(method, self._call(method, *args, **kwargs), "text", "info")
        return self._outcome(text, 0.0, False, False, info)

    def _fault(self, problem: str) -> RunError:
        return RunError(f"environment {self.name}{self._playing} {problem}")

    def _failure(self, doing: str, error: BaseException, kind: type[RunError]) -> RunError:
        if isinstance(error, SetupError):
            return RunError(f"environment {self.name}: {error}")
        return kind(f"environment {self.name}{self._playing} {doing} {plugins.describe(error)}")

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        in_episode = method in ("reset", "step", "snapshot", "restore")
        try:
            result = getattr(self._env, method)(*args, **kwargs)
            # The caller keeps the deadline. This later one only cancels what is left running.
            return (
                wait(result, self._settings.timeout + 1 if in_episode else None)
                if inspect.isawaitable(result)
                else result
            )
        except (Exception, SystemExit) as error:
            raise self._failure(f"failed in {method} with", error, EpisodeLost if in_episode else RunError) from error

    def _unpack(self, method: str, result: Any, *names: str) -> tuple:
        if not isinstance(result, tuple | list) or len(result) != len(names):
            raise self._fault(f"returned {result!r:.200} from {method}; it must return ({', '.join(names)})")
        return tuple(result)

    def _outcome(self, text: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Outcome:
        if not isinstance(text, str):
            raise self._fault(f"gave the observation {text!r:.200}, which is not text")
        if not hasattr(reward, "__float__") or np.ndim(reward) or not abs(float(reward)) <= _MOST_REWARD:
            raise self._fault(
                f"paid the reward {reward!r}, which is not a finite number of size up to {_MOST_REWARD:g}"
            )
        if not isinstance(info, Mapping):
            raise self._fault(f"gave the info {info!r:.200}, which is not a dict")
        actions, state, goal, success = (info.get(key) for key in ("actions", "state", "goal", "success"))
        actions = () if actions is None else actions
        if (
            isinstance(actions, str)
            or not isinstance(actions, Collection)
            or not all(isinstance(action, str) for action in actions)
        ):
            raise self._fault(f"gave the actions {actions!r:.200}, which are not a list of strings")
        try:
            key = text if state is None else state if isinstance(state, str) else _canonical(state)
        except TypeError as error:
            raise self._fault(f"gave a state that cannot be stored as a grouping key: {error}") from error
        try:
            details = dict(json.loads(json.dumps(info["details"]))) if info.get("details") else {}
        except (TypeError, ValueError) as error:
            raise self._fault(f"gave details that are not a dict of JSON values: {error}") from error
        return Outcome(
            observation=text,
            reward=float(reward) * self._settings.reward_scale,
            terminated=bool(terminated),
            truncated=bool(truncated),
            state=key,
            actions=tuple(sorted(actions) if isinstance(actions, set | frozenset) else actions),
            goal=None if goal is None else str(goal),
            success=None if success is None else bool(success),
            valid=bool(info.get("valid", True)),
            expert_action=None if info.get("expert_action") is None else str(info["expert_action"]),
            tool_results=tuple(map(str, info.get("tool_results") or ())),
            task_type="" if info.get("task_type") is None else str(info["task_type"]),
            details=details,
        )


def _canonical(state: Any) -> str:
    """Text that is equal for equal states, in any process."""
    if hasattr(state, "tolist"):
        state = state.tolist()
    elif dataclasses.is_dataclass(state):
        state = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    if isinstance(state, Mapping):
        state = {f"{_canonical(key)}: {_canonical(value)}" for key, value in state.items()}
        return "{" + ", ".join(sorted(state)) + "}"
    if isinstance(state, set | frozenset):
        return "{" + ", ".join(sorted(map(_canonical, state))) + "}"
    if isinstance(state, list | tuple):
        return "[" + ", ".join(map(_canonical, state)) + "]"
    if type(state).__repr__ is object.__repr__:
        raise TypeError(f"{type(state).__name__} has no __repr__; use text, numbers or containers of them")
    return repr(state)
