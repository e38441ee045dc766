"""Many episodes at once over the engines: the inline sampler, which the other placements wrap."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import agentrl_models
import jax
from agentrl_envs.concurrency import in_thread
from agentrl_models.sharding import make_mesh
from jax.sharding import Mesh

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.engine import Engine
from agentrl_jax.sampler.environment import CheckedEnvironment, EpisodeLost
from agentrl_jax.sampler.hosting import Host, pool_size
from agentrl_jax.sampler.interface import Progress, Rollouts, check_losses, owner
from agentrl_jax.sampler.player import Play, Player
from agentrl_jax.sampler.reply import Reply
from agentrl_jax.sampler.settings import SamplerSettings, Setup
from agentrl_jax.terms import Weights

Lane = Generator[Reply | Future]  # plays one episode after another


def _meshes(settings: SamplerSettings) -> list[Mesh]:
    devices, size = jax.local_devices(), settings.fsdp * settings.tensor
    count = settings.device_count(None if jax.default_backend() == "cpu" else len(devices))
    if count > len(devices) or count % size:
        raise RunError(
            f"the sampler cannot use {count} of its {len(devices)} devices in engines of {size}; "
            "see sampler.devices, sampler.fsdp and sampler.tensor"
        )
    return [make_mesh(devices[i : i + size], fsdp=settings.fsdp, tensor=settings.tensor) for i in range(0, count, size)]


def _on(engine: Engine, play: Play) -> Play:
    """The same episode, with its replies submitted to `engine`."""
    try:
        while True:
            if isinstance(awaited := next(play), Reply):
                engine.submit(awaited)
            yield awaited
    except StopIteration as end:
        return end.value


class InlineSampler:
    """It runs an engine on every `fsdp` times `tensor` of its devices."""

    def __init__(self, setup: Setup) -> None:
        self._setup, settings, limit = setup, setup.sampler, setup.context_limit()
        self._player = Player(setup, Codec(Path(setup.model_folder)), limit)
        slots = settings.slots(setup.rollout.tasks * setup.rollout.group_size, limit)
        sizes = {"cache_tokens": slots, "batch_tokens": settings.pass_tokens}
        meshes = _meshes(settings)
        self._engines = [Engine(setup.architecture(), setup.dtype, mesh, **sizes) for mesh in meshes]
        if setup.lora.rank:
            base = agentrl_models.load(setup.base, dtype=setup.dtype, mesh=meshes[0], frozen=True).weights
            for engine in self._engines:
                engine.set_weights(base)
        self._model = CheckedEnvironment(setup.env)
        lanes = min(settings.max_episodes, pool_size(setup.env, self._model) or settings.max_episodes)
        self._hosts = [Host(setup.env, self._model) for _ in range(lanes)]

    def set_weights(self, weights: Weights, version: int) -> None:
        for engine in self._engines:
            engine.set_weights(weights)
        self._player.version = version
        self._player.restorer.forget()

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        """An episode takes its next turn as soon as its reply is done. Temperature 0 is greedy."""
        # Batch shape moves float results, so a run must not depend on what an evaluation left in the cache.
        # Branches keep what their sources left.
        for engine in self._engines:
            engine.counts.clear()
            if any(isinstance(request, Job) for request in requests):
                engine.clear()
        replayed, stride = self._player.restorer.replayed_steps, self._setup.stride
        queue, hosts = deque(enumerate(requests)), self._hosts[: len(requests)]
        answers: dict[int, Episode | None] = {}
        lost: list[str] = []
        blocked = sum(host.blocked_seconds for host in hosts)

        def lane(host: Host) -> Lane:
            while queue:
                index, request = queue.popleft()
                engine = self._engines[owner(request, len(self._engines), stride)]
                try:
                    answers[index] = yield from _on(engine, self._player.play(request, host))
                except EpisodeLost as error:
                    answers[index] = None
                    lost.append(str(error))
                    check_losses(lost, len(requests) * stride)
                    if sum(each.blocked_seconds for each in hosts) - blocked > self._setup.sampler.timeout:
                        raise RunError(f"{error}, and such calls keep blocking the sampler; set env.workers") from None
                progress(len(answers))

        self._drive(list(map(lane, hosts)), temperature, lambda: progress(len(answers)))
        counts = Counter(replayed_steps=self._player.restorer.replayed_steps - replayed)
        return Rollouts(
            [answers[i] for i in range(len(requests))], lost, sum((e.counts for e in self._engines), counts)
        )

    def _drive(self, runnable: list[Lane], temperature: float, progress: Callable[[], None]) -> None:
        """Run every lane to its end. The engine works on the replies while other lanes wait for their environments."""
        replies: dict[Reply, Lane] = {}
        steps: dict[Future, Lane] = {}
        stepped: SimpleQueue[Future] = SimpleQueue()
        while True:
            for lane in runnable:
                if isinstance(awaited := next(lane, None), Reply):
                    replies[awaited] = lane
                elif awaited:
                    steps[awaited] = lane
                    awaited.add_done_callback(stepped.put)
                progress()
            if not (replies or steps):
                return
            busy = [engine for engine in self._engines if engine.busy]
            others = [in_thread(engine.step, temperature) for engine in busy[1:]]
            finished = [busy[0].step(temperature), *(other.result() for other in others)] if busy else []
            runnable = [replies.pop(reply) for each in finished for reply in each]
            while not (stepped.empty() and (replies or runnable)):  # waits only if there is nothing else to do
                runnable.append(steps.pop(stepped.get()))
            progress()

    def close(self) -> None:
        with ExitStack() as stack:  # every one is closed, whichever fails
            stack.callback(self._model.close)
            for host in self._hosts:
                stack.callback(host.close)
