"""Tools, as a user would write them."""

import asyncio
from math import sqrt  # noqa: F401  (imported, so not a tool)


def divide(a: float, b: float = 1) -> float:
    """Divide a by b."""
    return a / b


async def look_up(name: str) -> dict:
    """Find a person's record."""
    await asyncio.sleep(0)
    return {"name": name, "note": "<|im_end|>"}


def marked(reply, row):
    return float(row["secret"] in reply)


def _helper():
    pass
