"""Text environments. They follow Gymnasium's protocol, need no base class and import no JAX."""

from collections.abc import Mapping
from typing import Any, Protocol

BUILT_IN = {"errand": "agentrl_envs.errand:Errand"}

Info = Mapping[str, Any]


class Environment(Protocol):
    """Optional extras: `num_tasks(split)`; `close()`; `prompt`, a dict of defaults for the prompt settings;
    `snapshot()` with `restore(snapshot) -> (text, info)`; and `side_effects = True`, which forbids replaying actions.

    Every info key is optional: `goal`, `actions`, `success`, `valid`, `state` and `expert_action`.
    """

    def reset(self, *, seed: int, options: Mapping[str, Any]) -> tuple[str, Info]: ...

    def step(self, action: str, /) -> tuple[str, float, bool, bool, Info]: ...
