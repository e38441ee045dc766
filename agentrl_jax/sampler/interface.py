"""What every placement of the sampler offers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request

Weights = dict[str, Any]
Progress = Callable[[int], None]  # called often, with the number of finished episodes


class Rollouts(NamedTuple):
    answers: list[Episode | None]  # in the requests' order; None if lost, or for a branch that could not be restored
    lost: list[str]  # the causes
    computed_tokens: int
    replayed_steps: int

    @property
    def episodes(self) -> list[Episode]:
        return [episode for episode in self.answers if episode]


def check_losses(causes: Sequence[str], requests: int) -> None:
    if 2 * len(causes) > requests:
        raise RunError(f"{len(causes)} of {requests} episodes were lost, the last because {causes[-1]}")


class Sampler(Protocol):
    def set_weights(self, weights: Weights, version: int) -> None: ...

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = ...) -> Rollouts: ...

    def close(self) -> None: ...
