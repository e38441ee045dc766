"""Many episodes at once over one engine: the inline sampler, which the other placements wrap."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
from agentrl_models import Weights
from agentrl_models.decoder import inference_weights
from agentrl_models.huggingface import read_architecture

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.requests import Request
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.engine import Engine
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.player import Player
from agentrl_jax.sampler.reply import Reply
from agentrl_jax.sampler.settings import Setup

Progress = Callable[[int], None]  # called often, with the number of finished episodes


class Rollouts(NamedTuple):
    answers: list[Episode | None]  # in the requests' order; None for a branch that could not be restored
    computed_tokens: int
    replayed_steps: int

    @property
    def episodes(self) -> list[Episode]:
        return [episode for episode in self.answers if episode]


class Sampler(Protocol):
    def set_weights(self, weights: Weights, version: int) -> None: ...

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = ...) -> Rollouts: ...

    def close(self) -> None: ...


class InlineSampler:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._architecture = setup, read_architecture(Path(setup.model_folder))
        limit = min(setup.rollout.max_context, self._architecture.max_positions)
        self._player = Player(setup, Codec(Path(setup.model_folder)), limit)
        self._engine = Engine(
            self._architecture,
            setup.dtype,
            cache_tokens=max(setup.sampler.cache_tokens, limit),
            batch_tokens=setup.sampler.batch_tokens,
        )
        self._environments: list[CheckedEnvironment] = []

    def set_weights(self, weights: Weights, version: int) -> None:
        local = jax.device_put(weights, jax.local_devices()[0], may_alias=True)
        self._engine.set_weights(inference_weights(self._architecture, local, self._setup.dtype))
        self._player.version = version
        self._player.restorer.forget()

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        """An episode takes its next turn as soon as its reply is done. Temperature 0 is greedy."""
        # Batch shape moves float results, so a run must not depend on what an evaluation left in the cache.
        # Branches keep what their sources left.
        if any(isinstance(request, Job) for request in requests):
            self._engine.clear()
        computed, replayed = self._engine.computed_tokens, self._player.restorer.replayed_steps
        while len(self._environments) < min(len(requests), self._setup.sampler.max_episodes):
            self._environments.append(CheckedEnvironment(self._setup.env))
            progress(0)
        queue = deque(enumerate(requests))
        answers: dict[int, Episode | None] = {}
        waiting: dict[Reply, Generator[Reply, None, None]] = {}

        def lane(environment: CheckedEnvironment) -> Generator[Reply, None, None]:
            while queue:
                index, request = queue.popleft()
                answers[index] = yield from self._player.play(request, environment)
                progress(len(answers))

        runnable = [lane(environment) for environment in self._environments]
        while True:
            for player in runnable:
                if reply := next(player, None):
                    waiting[reply] = player
                    self._engine.submit(reply)
                progress(len(answers))
            if not waiting:
                counts = self._engine.computed_tokens - computed, self._player.restorer.replayed_steps - replayed
                return Rollouts([answers[index] for index in range(len(requests))], *counts)
            runnable = [waiting.pop(reply) for reply in self._engine.step(temperature)]
            progress(len(answers))

    def close(self) -> None:
        while self._environments:
            self._environments.pop().close()
