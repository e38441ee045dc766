"""Where an environment runs: in the sampler's own thread, in another if it is async, or in a worker process."""

import contextlib
import os
import signal
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any

from agentrl_envs.concurrency import in_thread
from agentrl_envs.workers import Worker, WorkerError

from agentrl_jax.errors import RunError
from agentrl_jax.sampler.environment import CheckedEnvironment, EpisodeLost
from agentrl_jax.sampler.settings import EnvSettings

Call = Generator[Future, None, Any]  # yields what it waits for
_START_SECONDS = 3600  # the sampler's own timeout comes first
# Engines load for seconds on a full core. Started all at once, they would all miss their deadlines.
_LOADING = threading.Semaphore(2 * (os.cpu_count() or 1))


class _Overdue(BaseException):
    """Not an Exception, so that the environment's own handlers let it pass."""


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Interrupt Python code, or a system call, that runs too long. Only the main thread can be."""

    def ring(*_: object) -> None:
        raise _Overdue

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def pool_size(settings: EnvSettings, model: CheckedEnvironment) -> int:
    """How many worker processes there may be; 0 if the environment runs in the sampler's."""
    if settings.workers is not None or not model.worker_mb:
        return settings.workers or 0
    return max(int(settings.memory_gb * 1000 // model.worker_mb), 1)


class Host:
    """One instance, for one episode at a time. It starts on first use, and again after it has lost an episode.

    `model` is an instance that was never started, and tells what the environment can do.
    """

    def __init__(self, settings: EnvSettings, model: CheckedEnvironment) -> None:
        self.model, self._settings, self._in_worker = model, settings, pool_size(settings, model) > 0
        self._instance: CheckedEnvironment | Worker | None = None
        self._busy = False
        self.blocked_seconds = 0.0  # for which a hung call held up the sampler

    def call(self, method: str, *args: Any) -> Call:
        if not (self._in_worker or self.model.is_async):
            return self._run(method, args)
        self._busy = True
        yield (future := in_thread(self._run, method, args))
        self._busy = False
        return future.result()

    def close(self) -> None:
        """A worker that is in the middle of a call is killed without being asked to close."""
        instance, self._instance = self._instance, None
        if isinstance(instance, Worker):
            with contextlib.suppress(WorkerError), contextlib.closing(instance):
                if not self._busy:
                    instance.call("close", timeout=5)
        elif instance:
            instance.close()

    def _run(self, method: str, args: tuple) -> Any:
        loads = self._in_worker and self.model.worker_mb and method == "reset"
        with _LOADING if loads else contextlib.nullcontext():
            if self._instance is None:
                self._start()
            try:
                return self._timed(method, args)
            except EpisodeLost:
                with contextlib.suppress(RunError, _Overdue), _alarm(self._settings.timeout):
                    self.close()  # it may have been left in any state
                raise

    def _start(self) -> None:
        if not self._in_worker:
            self._instance = CheckedEnvironment(self._settings, self.model.factory)
            return self._instance.start()
        self._instance = Worker(CheckedEnvironment, self._settings)
        try:
            self._instance.call("start", timeout=_START_SECONDS)
        except WorkerError as error:
            raise RunError(f"environment {self.model.name} could not be started: its worker {error}") from None

    def _timed(self, method: str, args: tuple) -> Any:
        instance, seconds = self._instance, self._settings.timeout
        try:
            if isinstance(instance, Worker):
                return instance.call(method, *args, timeout=seconds)
            if self.model.is_async:
                return in_thread(getattr(instance, method), *args).result(seconds)
            with _alarm(seconds):
                return getattr(instance, method)(*args)
        except WorkerError as error:
            raise EpisodeLost(f"the worker of environment {self.model.name}, in {method}, {error}") from None
        except (TimeoutError, _Overdue) as error:
            self.blocked_seconds += seconds * isinstance(error, _Overdue)
            raise EpisodeLost(f"environment {self.model.name} did not finish {method} in {seconds:g} s") from None
