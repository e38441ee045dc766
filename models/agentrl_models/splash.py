"""Attention over one row of the forest on a TPU, by JAX's splash kernel, which skips the blocks that a mask empties."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention
from jaxtyping import Int

from agentrl_models.attention import Heads
from agentrl_models.numerics import KEPT

MULTIPLE = 128  # of a row's length


def plan(end: Int[Array, "tokens"], *, interpret: bool = False) -> Any:
    """The kernel for a row, as a pytree. All heads share its mask, and a padding node sees itself."""
    query, key = jnp.arange(len(end))[:, None], jnp.arange(len(end))
    mask = (key == query) | ((key < query) & (query < end))
    size = math.gcd(len(end), 512)
    names = "block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"
    blocks = splash_attention.BlockSizes(**dict.fromkeys(names, size))  # type: ignore[arg-type]
    options = {"block_sizes": blocks, "residual_checkpoint_name": KEPT, "interpret": interpret}
    return splash_attention.make_splash_mha_single_device(mask[None], **options)


def attend(q: Heads, k: Heads, v: Heads, kernel: Any, dtype: str) -> Heads:
    # Tracing has made this flag an array, but the kernel branches on it in Python.
    masks = (
        info._replace(is_dynamic_mask=True)
        for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    )
    out = type(kernel)(*masks, **kernel.kwargs)(*(x.swapaxes(0, 1).astype(dtype) for x in (q, k, v)))
    return out.swapaxes(0, 1).astype(jnp.float32)
