"""The program that a `ProcessSampler` starts."""

import contextlib
import sys
import time
import traceback
from multiprocessing.connection import Connection

from agentrl_envs.workers import run_child

from agentrl_jax.errors import RunError


def _answer(pipe: Connection, weights_descriptor: int) -> None:
    from agentrl_jax import runtime
    from agentrl_jax.sampler.process import shared_weights
    from agentrl_jax.sampler.runner import InlineSampler

    setup = pipe.recv()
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


def _serve(pipe: Connection) -> None:
    try:
        _answer(pipe, int(sys.argv[2]))
    except RunError as error:
        pipe.send(("error", str(error)))
    except Exception:  # if the parent has closed the pipe, this send fails quietly
        pipe.send(("error", f"the sampler process failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    run_child(_serve)
