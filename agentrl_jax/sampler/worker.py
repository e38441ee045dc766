"""The program that a `ProcessSampler` starts."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from agentrl_jax.errors import RunError


def _exit_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # the parent never writes, so this returns when it is gone
    os.killpg(0, signal.SIGKILL)


def serve(pipe: Connection, weights_descriptor: int) -> None:
    from agentrl_jax import runtime
    from agentrl_jax.sampler.process import shared_weights
    from agentrl_jax.sampler.runner import InlineSampler

    sys.path[:], setup = pipe.recv()
    runtime.configure()
    weights = shared_weights(weights_descriptor, setup)
    reported = 0.0

    def progress(done: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.1:
            reported = time.monotonic()
            pipe.send(("progress", done))

    with contextlib.closing(InlineSampler(setup)) as sampler:
        while True:
            match pipe.recv():
                case "set_weights", version:
                    sampler.set_weights(weights, version)  # type: ignore[arg-type]
                    pipe.send(("done", None))
                case "play", requests, temperature:
                    pipe.send(("done", sampler.play(requests, temperature, progress)))


def main() -> None:
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # an environment that reads standard input must not hang
    pipe = Connection(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            serve(pipe, int(sys.argv[2]))
        except RunError as error:
            pipe.send(("error", str(error)))
        except Exception:  # if the parent has closed the pipe, this send fails quietly
            pipe.send(("error", f"the sampler process failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)  # also ends what the environments started, and skips a slow teardown


if __name__ == "__main__":
    main()
