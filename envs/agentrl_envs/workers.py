"""An object in a process of its own, which is ended, with all that it started, if a call to it hangs."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from agentrl_envs.concurrency import in_thread


class WorkerError(Exception):
    """The process died, or did not answer in time. The message completes "it ..."."""


class Child:
    """`python -m module`, and a pipe to it. It ends when this process does, even if that is killed."""

    def __init__(self, module: str, *descriptors: int, environment: Mapping[str, str] = {}) -> None:
        self.pipe, far_end = Pipe()
        with far_end:
            passed = far_end.fileno(), *descriptors
            # Not multiprocessing's spawn, which would run the caller's script again. In a session of its own, the
            # child is spared Ctrl-C, and whatever it starts can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, passed)],
                pass_fds=passed,
                stdin=subprocess.PIPE,
                start_new_session=True,
                env={**os.environ, **environment},
            )
        self.send(sys.path)

    def send(self, message: Any, timeout: float | None = None) -> None:
        """A long message waits for the child to read it."""
        try:
            in_thread(self.pipe.send, message).result(timeout) if timeout else self.pipe.send(message)
        except TimeoutError:
            raise WorkerError(f"stalled: it read nothing in {timeout:g} s") from None
        except ConnectionError:
            pass  # `receive` finds out why

    def receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        with contextlib.suppress(EOFError, ConnectionError):
            while not self.pipe.poll(min(timeout, 0.5)):
                if self._process.poll() is not None:  # the pipe stays open while any fork of a dead child lives
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise WorkerError(f"stalled: no answer in {timeout:g} s")
            return self.pipe.recv()
        code = self._process.wait()
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        raise WorkerError(f"died: it {cause}" + "; the machine may have run out of memory" * (code == -signal.SIGKILL))

    def close(self, grace: float = 0) -> None:
        """The child sees its pipe close, and has `grace` seconds to finish."""
        if self.pipe.closed:
            return
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


def run_child(serve: Callable[[Connection], None]) -> None:
    """The whole life of a `Child`."""
    from tqdm import tqdm  # a tenth of a second, which the parent need not spend

    def end_with_parent(lifeline: int) -> None:
        os.read(lifeline, 1)  # the parent never writes, so this returns when it is gone
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # code that reads standard input must not hang
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which would outlive a process that is killed
    pipe = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:] = pipe.recv()
        serve(pipe)
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)  # also ends what it started, and skips a slow teardown


class Worker(Child):
    """Holds `factory(*args)`. Its exceptions are raised here; after a `WorkerError`, close it."""

    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        super().__init__(__name__, environment={"JAX_PLATFORMS": "cpu"})  # a library must not open the accelerator
        self.send((factory, args))

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        self.send((method, args))
        result, error = self.receive(timeout)
        if error:
            raise error
        return result


def _serve(pipe: Connection) -> None:
    (factory, arguments), held = pipe.recv(), None
    while True:
        method, args = pipe.recv()
        try:
            held = factory(*arguments) if held is None else held
            pipe.send((getattr(held, method)(*args), None))
        except Exception as error:
            portable = type(error).__module__.startswith(("builtins", "agentrl_"))
            pipe.send((None, error if portable else RuntimeError(repr(error))))


if __name__ == "__main__":
    run_child(_serve)
