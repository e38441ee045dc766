"""Products with narrow inputs and float32 results."""

import math
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

KEPT = "kept"
_CPU_INFO = Path("/proc/cpuinfo")
_MANY_ROWS = 64  # with fewer, widening the other operand costs more than it saves


def kept(x: Array, dtype: str) -> Array:
    """An activation that the backward pass keeps, rounded to `dtype`. The rest are cheap to compute again."""
    return checkpoint_name(x.astype(dtype), KEPT).astype(jnp.float32)


@cache
def _emulates_bfloat16() -> bool:
    """Whether this is an x86 CPU without bfloat16 instructions, on which float32 products are faster."""
    flags = _CPU_INFO.read_text() if jax.default_backend() == "cpu" and _CPU_INFO.exists() else ""
    return "avx2" in flags and "bf16" not in flags


def einsum(spec: str, a: Array, b: Array, dtype: str) -> Array:
    def product(a: Array, b: Array, dtype: str = dtype) -> Array:
        # Without HIGHEST, accelerators round float32 inputs too.
        precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None
        return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type="float32")

    def widened(*operands: Array) -> Array:
        """The same rounded inputs. XLA may leave out a cast to bfloat16 and back."""
        a, b = (jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7) for x in operands)
        return product(a, b, "float32")

    if dtype == "bfloat16" and math.prod(a.shape[:-1]) >= _MANY_ROWS and _emulates_bfloat16():
        return jax.lax.platform_dependent(a, b, cpu=widened, default=product)
    return product(a, b)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def linear(x: Array, weight: Array, dtype: str, layout: str = "io") -> Array:
    """`x @ weight` for a weight of layout "io" or "oi".

    Autodiff would multiply float32 cotangents and round the gradients to `dtype`; this rule does the reverse.
    """
    return einsum(f"...i,{layout}->...o", x, weight, dtype)


def _forward(x: Array, weight: Array, dtype: str, layout: str) -> tuple[Array, tuple[Array, Array]]:
    return linear(x, weight, dtype, layout), (x, weight)


def _backward(dtype: str, layout: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    dx = einsum(f"...o,{layout}->...i", dy, weight, dtype)
    left, right = (x, dy) if layout == "io" else (dy, x)
    dw = einsum("na,nb->ab", left.reshape(-1, left.shape[-1]), right.reshape(-1, right.shape[-1]), dtype)
    return dx.astype(x.dtype), dw.astype(weight.dtype)


linear.defvjp(_forward, _backward)
