"""The error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable


class RunError(Exception):
    """A fault in a config, a stored file, an environment or a sampler. The message names the cause."""


def nearest(word: object, choices: Iterable[str]) -> str:
    """A hint for a mistyped word."""
    return f"did you mean {difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)[0]!r}?"
