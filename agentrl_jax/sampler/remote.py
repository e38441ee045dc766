"""Samplers as Ray actors. Each actor watches over a sampler process of its own, on whatever chips Ray gives it."""

from collections.abc import Sequence
from concurrent.futures import as_completed
from typing import Any

import ray
from agentrl_envs.concurrency import in_thread

from agentrl_jax import storage
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.interface import Progress, Rollouts, combine, deal
from agentrl_jax.sampler.process import START_SECONDS, ProcessSampler
from agentrl_jax.sampler.restarting import Restarting, SamplerLost
from agentrl_jax.sampler.settings import Setup
from agentrl_jax.sampler.transfer import to_host
from agentrl_jax.terms import Weights


class _Actor:
    def __init__(self, setup: Setup, model_files: dict[str, bytes]) -> None:
        self._done = 0
        self._sampler = ProcessSampler(setup.model_copy(update={"model_folder": str(storage.local_copy(model_files))}))

    def play(self, weights: Weights, version: int | None, requests: Sequence[Request], temperature: float) -> Any:
        self._done = 0
        if version is not None:
            self._sampler.set_weights(weights, version)
        try:
            return self._sampler.play(requests, temperature, lambda done: setattr(self, "_done", done))
        except RunError as error:
            return error  # raised, it would arrive wrapped in Ray's traceback

    def done(self) -> int:
        return self._done

    def close(self) -> None:
        self._sampler.close()


class _ActorSampler(Restarting):
    def __init__(self, setup: Setup, model_files: Any) -> None:
        self._settings, self._files = setup.sampler, model_files
        self._setup = setup.model_copy(update={"sampler": setup.sampler.model_copy(update={"restarts": 0})})
        super().__init__(setup.sampler.restarts)

    def _start(self) -> None:
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **self._settings.actor_options}
        try:  # the second thread answers `done`
            self._actor = ray.remote(_Actor).options(**options, max_concurrency=2).remote(self._setup, self._files)
        except (TypeError, ValueError) as error:
            raise RunError(f"sampler.actor_options: {error}") from error
        self._started = self._idle = False

    def _stop(self) -> None:
        if self._idle:
            ray.wait([self._actor.close.remote()], timeout=15)
        ray.kill(self._actor)

    def _keep(self, weights: Any) -> None:
        self._weights = weights

    def _play(
        self, version: int | None, requests: Sequence[Request], temperature: float, progress: Progress
    ) -> Rollouts:
        self._idle, timeout = False, self._settings.timeout
        answer = self._actor.play.remote(None if version is None else self._weights, version, requests, temperature)
        try:
            while not ray.wait([answer], timeout=0.5)[0]:
                progress(ray.get(self._actor.done.remote(), timeout=timeout + START_SECONDS * (not self._started)))
                self._started = True
            result = ray.get(answer)
        except ray.exceptions.GetTimeoutError:
            state = "stalled" if self._started else "did not start; does the cluster have free resources for it?"
            raise SamplerLost(f"a sampler actor {state}") from None
        except ray.exceptions.RayError as error:
            raise SamplerLost(f"a sampler actor died: {error}") from None
        if isinstance(result, RunError):
            raise result
        self._idle = True
        return result


class RaySamplers:
    """It joins a running cluster, and never starts one. Ray ends the actors when this process ends."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._joined = setup, not ray.is_initialized()
        if self._joined:
            try:
                ray.init(setup.sampler.address, logging_level="error")
            except ConnectionError as error:
                raise RunError(f"no Ray cluster answers at sampler.address={setup.sampler.address}: {error}") from error
        count, files = setup.sampler.actors, ray.put(storage.read_files(setup.model_folder))
        each = setup.model_copy(update={"stride": setup.stride * count})
        self._actors = [_ActorSampler(each, files) for _ in range(count)]

    def set_weights(self, weights: Weights, version: int) -> None:
        stored = ray.put(to_host(weights, self._setup.architecture(), self._setup.dtype))
        for actor in self._actors:
            actor.set_weights(stored, version)

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        hands, done = deal(requests, len(self._actors), self._setup.stride), [0] * len(self._actors)

        def share(index: int) -> Rollouts:
            def note(count: int) -> None:
                done[index] = count
                progress(sum(done))

            return self._actors[index].play([requests[place] for place in hands[index]], temperature, note)

        parts = [in_thread(share, index) for index in range(len(hands))]
        for part in as_completed(parts):
            part.result()  # the first failure stops the wait
        return combine(hands, [part.result() for part in parts])

    def close(self) -> None:
        for actor in self._actors:
            actor.close()
        if self._joined:
            ray.shutdown()
