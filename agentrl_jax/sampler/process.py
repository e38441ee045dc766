"""A sampler in a process of its own. Weights reach it through shared memory; all else goes over a pipe."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
from agentrl_models import Weights
from agentrl_models.huggingface import read_architecture

from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.sampler.runner import Progress, Rollouts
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
        self._pipe, far_end = Pipe()
        with far_end, _nameless_file() as file:
            self._weights = shared_weights(file.fileno(), setup)
            descriptors = far_end.fileno(), file.fileno()
            # Not multiprocessing's spawn, which would run the caller's script again. In a session of its own, the
            # child is spared Ctrl-C, and whatever its environments start can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "agentrl_jax.sampler.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        self._pipe.send((sys.path, setup))

    def set_weights(self, weights: Weights, version: int) -> None:
        for name, view in self._weights.items():
            view[...] = weights[name].astype(view.dtype)
        self._request(("set_weights", version))

    def play(self, requests: Sequence[Request], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        return self._request(("play", requests, temperature), progress)

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        if self._started and not self._busy:  # it closes its environments and exits
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _request(self, message: tuple, progress: Progress = lambda done: None) -> Any:
        self._busy = True
        with contextlib.suppress(ConnectionError):  # a child that has failed left its reason in the pipe
            self._pipe.send(message)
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
        limit = self._timeout if self._started else max(self._timeout, _START_SECONDS)
        waited, interval = 0.0, min(limit, 0.5)
        # The pipe stays open while any fork of a dead child lives, so ask after the child too.
        with contextlib.suppress(EOFError, ConnectionError):
            while not self._pipe.poll(interval):
                if self._process.poll() is not None:
                    raise EOFError
                if (waited := waited + interval) >= limit:
                    raise RunError(
                        f"the sampler process stalled: no progress in {limit:g} s. "
                        "If an environment step can take that long, raise sampler.timeout"
                    )
            return self._pipe.recv()
        code = self._process.wait()
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = "; the machine may have run out of memory" if code == -signal.SIGKILL else ""
        raise RunError(f"the sampler process died: it {cause}{hint}")
