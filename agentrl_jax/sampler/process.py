"""A sampler in a process of its own. Weights reach it through shared memory; all else goes over a pipe."""

import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
from agentrl_envs.workers import Child, WorkerError
from agentrl_models import Weights
from agentrl_models.huggingface import read_architecture

from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.interface import Progress, Rollouts
from agentrl_jax.sampler.settings import Setup

_ALIGNMENT = 4096  # aligned arrays reach a CPU device without a copy
_START_SECONDS = 120


def shared_weights(descriptor: int, setup: Setup) -> dict[str, np.ndarray]:
    """The sampler's weights as views of a file in memory, which the first caller sizes."""
    architecture = read_architecture(Path(setup.model_folder))
    layout, size = {}, 0
    for name, tensor in architecture.tensors().items():
        shape, dtype = architecture.shape(tensor), jnp.dtype(setup.dtype if tensor.is_matrix else "float32")
        layout[name] = shape, dtype, size
        size += -(-int(np.prod(shape)) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    if os.fstat(descriptor).st_size != size:
        os.ftruncate(descriptor, size)
    memory = mmap.mmap(descriptor, size)
    return {name: np.ndarray(shape, dtype, memory, offset) for name, (shape, dtype, offset) in layout.items()}


def _nameless_file() -> BinaryIO:
    """A file that disappears with the last process that has it open, however that ends."""
    return open(os.memfd_create("agentrl-weights"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()


class ProcessSampler:
    """The child starts at once and loads while the caller goes on. It exits when the caller does, even if killed."""

    def __init__(self, setup: Setup) -> None:
        self._timeout, self._started, self._busy = setup.sampler.timeout, False, False
        with _nameless_file() as file:
            self._weights = shared_weights(file.fileno(), setup)
            self._child = Child("agentrl_jax.sampler.worker", file.fileno())
        self._child.send(setup)

    def set_weights(self, weights: Weights, version: int) -> None:
        for name, view in self._weights.items():
            view[...] = weights[name].astype(view.dtype)
        self._request(("set_weights", version))

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        return self._request(("play", requests, temperature), progress)

    def close(self) -> None:
        self._child.close(grace=10 if self._started and not self._busy else 0)  # to close its environments

    def _request(self, message: tuple, progress: Progress = lambda done: None) -> Any:
        self._busy = True
        self._child.send(message)
        while True:
            kind, value = self._receive()
            if kind == "progress":
                progress(value)
                continue
            self._started, self._busy = True, False
            if kind == "error":
                raise RunError(value)
            return value

    def _receive(self) -> tuple[str, Any]:
        try:
            return self._child.receive(self._timeout if self._started else max(self._timeout, _START_SECONDS))
        except WorkerError as error:
            hint = ". If an environment can take that long, raise sampler.timeout" * str(error).startswith("stalled")
            raise RunError(f"the sampler process {error}{hint}") from None
