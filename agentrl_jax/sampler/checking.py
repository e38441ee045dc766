"""`check_env`: whether an environment keeps to the protocol, repeats itself and can be restored."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from typing import Any

from agentrl_jax.episodes import Job
from agentrl_jax.errors import RunError
from agentrl_jax.sampler.environment import CheckedEnvironment, Outcome
from agentrl_jax.sampler.hosting import Host
from agentrl_jax.sampler.settings import EnvSettings, PromptSettings
from agentrl_jax.settings import validate

_NONSENSE = "", "dance <|im_end|> \u00e9"  # what a model may well say


def _call(host: Host, method: str, *args: Any) -> Any:
    call = host.call(method, *args)
    try:
        while True:
            wait([next(call)])
    except StopIteration as end:
        return end.value


def _compare(recorded: Outcome, again: Outcome, situation: str, names: Sequence[str]) -> None:
    for name in (name for name in names if getattr(recorded, name) != getattr(again, name)):
        values = f"{getattr(again, name)!r:.200}, but was {getattr(recorded, name)!r:.200}"
        raise RunError(f"{situation}, the {name} is {values}")


def check_env(
    environment: str | Callable[..., Any],
    args: dict[str, Any] | None = None,
    *,
    episodes: int = 3,
    turns: int = 12,
    splits: Sequence[str] = ("train", "test"),
    actions: Sequence[str] = (),
) -> list[str]:
    """Play an environment, a class or a name as in `env.name`, and raise `RunError` at its first fault.

    The first episode of each split follows the expert, if there is one. The others take admissible actions, or else
    `actions` and nonsense. Each is played again on the same instance and on another, which for a name is in another
    process, and restored from its snapshots. With side effects, no action is repeated. Returns what was checked.
    """
    name = environment if isinstance(environment, str) else getattr(environment, "__name__", repr(environment))
    settings = EnvSettings(name=name, args=args or {}, workers=0)
    other = settings.model_copy(update={"workers": int(isinstance(environment, str))})
    with ExitStack() as stack:
        model = stack.enter_context(closing(CheckedEnvironment(settings, None if other.workers else environment)))
        validate(PromptSettings, model.prompt_defaults, f"{name}.prompt.")
        hosts = [stack.enter_context(closing(Host(where, model))) for where in (settings, other)]
        for split, number in ((split, number) for split in splits for number in range(episodes)):
            rng, count = random.Random(number), model.num_tasks(split)
            job = Job(split=split, task=count and rng.randrange(count), seed=number, group=0, key=())
            taken: list[str] = []
            outcomes, snapshots = [now := _call(hosts[0], "reset", job)], []
            while not (now.terminated or now.truncated) and len(taken) < turns:
                snapshots += [_call(hosts[0], "snapshot")] if model.has_snapshots else []
                expert = [now.expert_action] if now.expert_action and number == 0 else []
                taken.append(rng.choice(expert or now.actions or [*actions, *_NONSENSE]))
                outcomes.append(now := _call(hosts[0], "step", taken[-1]))
            for host, place in zip(hosts, ("the same instance", "another instance"), strict=True):
                where = f"environment {name} (seed {job.seed}, task {job.task} of {split}), on {place}"
                _repeat(host, where, job, [] if model.side_effects else taken, outcomes, snapshots)
    repeated = "resets repeat" if model.side_effects else "episodes repeat, so turns can be restored by replay"
    return ["the protocol is kept", repeated] + ["snapshots restore their turns"] * model.has_snapshots


def _repeat(host: Host, where: str, job: Job, taken: list[str], outcomes: list[Outcome], snapshots: list[Any]) -> None:
    def follow(start: int, how: str) -> None:
        for turn, action in enumerate(taken[start:], start + 1):
            situation = f"{where}, is not {how}: after the actions {taken[:turn]}"
            _compare(outcomes[turn], _call(host, "step", action), situation, ("state", "reward", "terminated"))

    _compare(outcomes[0], _call(host, "reset", job), f"{where}, is not repeatable: after reset", ("state", "goal"))
    follow(0, "repeatable")
    for turn, snapshot in list(enumerate(snapshots))[:: max(len(snapshots) // 2, 1)]:
        situation = f"{where}, is not restored by its snapshot of turn {turn + 1}"
        _compare(outcomes[turn], _call(host, "restore", job, snapshot), situation, ["state"])
        follow(turn, "restored by its snapshot")
