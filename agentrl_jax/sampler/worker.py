"""The program that a `ProcessSampler` starts."""

import contextlib
import sys
import time
import traceback
from multiprocessing.connection import Connection

from agentrl_envs.workers import run_child

from agentrl_jax.errors import is_expected


def _answer(pipe: Connection, weights_descriptor: int) -> None:
    from agentrl_jax import runtime
    from agentrl_jax.sampler.process import shared_weights
    from agentrl_jax.sampler.runner import InlineSampler
    from agentrl_jax.sampler.transfer import lock_pages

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
        lock_pages(weights.values())
        pipe.send(("done", True))
        while True:
            version, requests, temperature = pipe.recv()
            if version is not None:
                sampler.set_weights(weights, version)
            rollouts = sampler.play(requests, temperature, progress)
            rollouts.counts.update(runtime.take_compilations())
            pipe.send(("done", rollouts))


def _serve(pipe: Connection) -> None:
    try:
        _answer(pipe, int(sys.argv[2]))
    except Exception as error:  # if the parent has closed the pipe, this send fails quietly
        pipe.send(("error", str(error) if is_expected(error) else f"the sampler failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    run_child(_serve)
