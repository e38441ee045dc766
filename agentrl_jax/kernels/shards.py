"""Statistics of a whole batch, for kernels whose token arrays stay on their shards."""

from typing import Any

import jax
import jax.numpy as jnp

from agentrl_jax.kernels.types import AxisName


def total(x: jax.Array, axis_name: AxisName) -> Any:
    """The sum of all cells on all shards."""
    return jnp.sum(x) if axis_name is None else jax.lax.psum(jnp.sum(x), axis_name)


def greatest(x: jax.Array, mask: jax.Array, axis_name: AxisName) -> Any:
    """The greatest unmasked cell on any shard, or 0 if there is none."""
    peak = jnp.max(x, where=mask, initial=-jnp.inf)
    peak = peak if axis_name is None else jax.lax.pmax(peak, axis_name)
    return jnp.where(peak == -jnp.inf, 0, peak)


def moments(x: jax.Array, mask: jax.Array, axis_name: AxisName) -> tuple[jax.Array, jax.Array]:
    """`x - mean`, exactly 0 if all are tied, and the variance (ddof 1) of the unmasked cells on all shards."""
    count = total(mask, axis_name)
    x = jnp.where(mask, x - greatest(x, mask, axis_name), 0)
    centred = jnp.where(mask, x - total(x, axis_name) / jnp.maximum(count, 1), 0)
    return centred, total(centred**2, axis_name) / jnp.maximum(count - 1, 1)
