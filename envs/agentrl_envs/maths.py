"""Comparing answers with math-verify. SymPy can hang, so it runs in a few worker processes."""

import logging
import os
import queue
from collections.abc import Sequence

from agentrl_envs.workers import Worker, WorkerError

_SECONDS, _START_SECONDS = 10, 120
_IDLE: queue.LifoQueue[Worker | None] = queue.LifoQueue()
for _ in range(min(os.cpu_count() or 1, 8)):
    _IDLE.put(None)  # a place for a worker


class _Verifier:
    def __init__(self) -> None:
        import math_verify

        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off
        self._library = math_verify

    def equal(self, given: str, answers: Sequence[str]) -> bool:
        library = self._library
        parsed, *golds = (
            library.parse(f"$\\boxed{{{x.strip('$ ')}}}$", parsing_timeout=None) for x in (given, *answers)
        )
        return any(library.verify(gold, parsed, timeout_seconds=None) for gold in golds)


def equal(given: str, answers: Sequence[str]) -> bool:
    """Whether `given` is mathematically one of the answers. Raises if that takes more than ten seconds to tell."""
    if given in answers:
        return True
    worker = _IDLE.get()
    try:
        if worker is None:
            (worker := Worker(_Verifier)).call("equal", "1", ["1"], timeout=_START_SECONDS)
        return worker.call("equal", given, answers, timeout=_SECONDS)
    except WorkerError as error:
        worker = worker and worker.close()  # type: ignore[func-returns-value]
        raise RuntimeError(f"math-verify {error}, on the answer {given!r:.80}") from None
    finally:
        _IDLE.put(worker)
