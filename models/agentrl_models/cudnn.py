"""Attention over one row of the forest on an NVIDIA GPU, by cuDNN's fused kernel with the mask as a dense bias."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from agentrl_models.sharding import AnyMesh

MULTIPLE = 64  # of a row's length
_LONGEST = 8192  # whose bias takes 128 MB


def suits(mesh: AnyMesh | None, length: int, head_dim: int, dtype: str) -> bool:
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else None
    ampere = device is not None and device.device_kind.startswith("NVIDIA") and float(device.compute_capability) >= 8
    return ampere and dtype == "bfloat16" and length <= _LONGEST and head_dim % 8 == 0 and head_dim <= 128


def attend(q: Array, k: Array, v: Array, mask: Array, dtype: str) -> Array:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=1.0, implementation="cudnn").astype(jnp.float32)
