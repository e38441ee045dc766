"""What the weights' matrix products cost with nothing else around them, in the layouts that the decoder uses."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from agentrl_models import Architecture
from agentrl_models.numerics import linear

from agentrl_jax import runtime
from benchmarks.measuring import measure


class Products(NamedTuple):
    rate: float  # FLOP/s of a large product with inputs of the given dtype
    decode_seconds: float  # for those of one token of each reply

    def best(self, other: Products) -> Products:
        return Products(max(self.rate, other.rate), min(self.decode_seconds, other.decode_seconds))


def timed(model: Path, replies: int, dtype: str) -> Products:
    """In a process of its own, so that this one opens no device."""
    return Products(*json.loads(measure([sys.executable, "-m", __name__, model, replies, dtype]).output))


def _fastest(function: Callable[..., Any], *args: Any) -> float:
    program = jax.jit(function)

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready(program(*args))
        return time.perf_counter() - start

    return min(seconds() for _ in range(30))


def _rate(dtype: str) -> float:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return 2 * size**3 / _fastest(lambda x: linear(x, x, dtype), x)


def _decode_seconds(a: Architecture, replies: int, dtype: str) -> float:
    """The faster of scanned and unrolled layers. No product waits for another."""
    tensors = {name: a.shape(tensor) for name, tensor in a.tensors().items()}
    stacked = [jnp.ones(shape, dtype) for shape in tensors.values() if len(shape) == 3]
    inputs = [jnp.ones((replies, weight.shape[1]), dtype) for weight in stacked]

    def layer(inputs: list, weights: list) -> tuple[list, list]:
        return inputs, [linear(x, weight, dtype) for x, weight in zip(inputs, weights, strict=True)]

    apart = [[weight[index] for weight in stacked] for index in range(a.layers)]
    scanned = _fastest(lambda *args: jax.lax.scan(layer, *args)[1], inputs, stacked)
    unrolled = _fastest(lambda inputs, layers: [layer(inputs, weights)[1] for weights in layers], inputs, apart)
    hidden, head = jnp.ones((replies, a.hidden), dtype), jnp.ones(tensors[a.head], dtype)
    return min(scanned, unrolled) + _fastest(lambda *args: linear(*args, dtype, "oi"), hidden, head)


if __name__ == "__main__":
    runtime.tune(runtime.this_machine().platform)
    architecture = Architecture.from_huggingface(json.loads(Path(sys.argv[1], "config.json").read_text()))
    print(json.dumps(Products(_rate(sys.argv[3]), _decode_seconds(architecture, int(sys.argv[2]), sys.argv[3]))))
