"""A sampler in a process of its own. Weights reach it through shared memory; all else goes over a pipe."""

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
from agentrl_envs.workers import Child, WorkerError

from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.interface import Progress, Rollouts
from agentrl_jax.sampler.restarting import Restarting, SamplerLost
from agentrl_jax.sampler.settings import Setup
from agentrl_jax.sampler.transfer import write
from agentrl_jax.terms import Weights

_ALIGNMENT = 4096  # aligned arrays reach a CPU device without a copy
_CLOSE_ON_EXEC = 1  # of memfd_create(2)
START_SECONDS = 120


def shared_weights(descriptor: int, setup: Setup) -> dict[str, np.ndarray]:
    """The trained weights as views of a file in memory, which the first caller sizes."""
    architecture, layout, size = setup.architecture(), {}, 0
    for name, tensor in architecture.trained().items():
        shape, dtype = architecture.shape(tensor), jnp.dtype(tensor.held_as(setup.dtype))
        layout[name] = shape, dtype, size
        size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    if os.fstat(descriptor).st_size != size:
        os.ftruncate(descriptor, size)
    memory = mmap.mmap(descriptor, size)
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in layout.items()}


def _nameless_file() -> BinaryIO:
    """A file that disappears with the last process that has it open, however that ends."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # The standalone builds of Python, which uv installs, have no `os.memfd_create`.
    return open(ctypes.CDLL(None).memfd_create(b"agentrl-weights", _CLOSE_ON_EXEC), "r+b")


class ProcessSampler(Restarting):
    """The child starts at once and loads while the caller goes on. It exits when the caller does, even if killed.

    `environment` tells it which chips to open.
    """

    def __init__(self, setup: Setup, environment: Mapping[str, str] = {}) -> None:
        self._setup, self._file = setup, _nameless_file()
        self._environment = {"JAX_NUM_CPU_DEVICES": str(setup.sampler.device_count(None)), **environment}
        self._weights = shared_weights(self._file.fileno(), setup)
        super().__init__(setup.sampler.restarts)

    def close(self) -> None:
        with self._file:
            super().close()

    def _start(self) -> None:
        self._child = Child("agentrl_jax.sampler.worker", self._file.fileno(), environment=self._environment)
        self._child.send(self._setup)
        self._started = self._idle = False

    def _stop(self) -> None:
        self._child.close(grace=10 * self._idle)  # to close its environments

    def _keep(self, weights: Weights) -> None:
        write(weights, self._weights)

    def _play(
        self, version: int | None, requests: Sequence[Request], temperature: float, progress: Progress
    ) -> Rollouts:
        self._idle, timeout = False, self._setup.sampler.timeout
        try:
            if not self._started:
                self._started = self._answer(max(timeout, START_SECONDS), progress)
            self._child.send((version, requests, temperature), timeout)
            rollouts = self._answer(timeout, progress)
        except WorkerError as error:
            hint = " (if an environment can take that long, raise sampler.timeout)" * str(error).startswith("stalled")
            raise SamplerLost(f"the sampler process {error}{hint}") from None
        self._idle = True
        return rollouts

    def _answer(self, timeout: float, progress: Progress) -> Any:
        while (message := self._child.receive(timeout))[0] == "progress":
            progress(message[1])
        if message[0] == "error":
            raise RunError(message[1])
        return message[1]
