"""Many episodes at once over one engine: the inline sampler, which the other placements wrap."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import jax
from agentrl_models import Weights
from agentrl_models.decoder import inference_weights
from agentrl_models.huggingface import read_architecture

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.engine import Engine
from agentrl_jax.sampler.environment import CheckedEnvironment, EpisodeLost
from agentrl_jax.sampler.hosting import Host, pool_size
from agentrl_jax.sampler.interface import Progress, Rollouts, check_losses
from agentrl_jax.sampler.player import Player
from agentrl_jax.sampler.reply import Reply
from agentrl_jax.sampler.settings import Setup

Lane = Generator[Reply | Future, None, None]  # plays one episode after another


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
        self._model = CheckedEnvironment(setup.env)
        lanes = min(setup.sampler.max_episodes, pool_size(setup.env, self._model) or setup.sampler.max_episodes)
        self._hosts = [Host(setup.env, self._model) for _ in range(lanes)]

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
        queue, hosts = deque(enumerate(requests)), self._hosts[: len(requests)]
        answers: dict[int, Episode | None] = {}
        lost: list[str] = []
        blocked = sum(host.blocked_seconds for host in hosts)

        def lane(host: Host) -> Lane:
            while queue:
                index, request = queue.popleft()
                try:
                    answers[index] = yield from self._player.play(request, host)
                except EpisodeLost as error:
                    answers[index] = None
                    lost.append(str(error))
                    check_losses(lost, len(requests))
                    if sum(each.blocked_seconds for each in hosts) - blocked > self._setup.sampler.timeout:
                        raise RunError(f"{error}, and such calls keep blocking the sampler; set env.workers") from None
                progress(len(answers))

        self._drive(list(map(lane, hosts)), temperature, lambda: progress(len(answers)))
        counts = self._engine.computed_tokens - computed, self._player.restorer.replayed_steps - replayed
        return Rollouts([answers[index] for index in range(len(requests))], lost, *counts)

    def _drive(self, runnable: list[Lane], temperature: float, progress: Callable[[], None]) -> None:
        """Run every lane to its end. The engine works on the replies while other lanes wait for their environments."""
        replies: dict[Reply, Lane] = {}
        steps: dict[Future, Lane] = {}
        stepped: SimpleQueue[Future] = SimpleQueue()
        while True:
            for lane in runnable:
                if isinstance(awaited := next(lane, None), Reply):
                    replies[awaited] = lane
                    self._engine.submit(awaited)
                elif awaited:
                    steps[awaited] = lane
                    awaited.add_done_callback(stepped.put)
                progress()
            if not (replies or steps):
                return
            runnable = [replies.pop(reply) for reply in self._engine.step(temperature)] if replies else []
            while not (stepped.empty() and (replies or runnable)):  # waits only if there is nothing else to do
                runnable.append(steps.pop(stepped.get()))
            progress()

    def close(self) -> None:
        with ExitStack() as stack:  # every one is closed, whichever fails
            stack.callback(self._model.close)
            for host in self._hosts:
                stack.callback(host.close)
