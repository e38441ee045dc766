"""Running a function with its rows spread over all devices, in each of the ways that JAX offers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

MODES: tuple[str, ...] = ("auto", "explicit", "shard_map", "pmap")
_AXIS = "rows"


def mesh(mode: str) -> Mesh:
    return Mesh(jax.devices(), (_AXIS,), axis_types=(AxisType.Explicit if mode == "explicit" else AxisType.Auto,))


def place(tree: Any, mode: str) -> Any:
    return jax.device_put(tree, NamedSharding(mesh(mode), PartitionSpec(_AXIS)))


def runner(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """`function` on whole arrays, computed in shards. The last two modes pass it `axis_name`."""

    def in_shards(*args: Any) -> Any:
        specs = jax.tree.map(lambda x: PartitionSpec(*[_AXIS][: x.ndim]), jax.eval_shape(function, *args))
        on_shard = partial(function, axis_name=_AXIS)
        return jax.shard_map(on_shard, mesh=mesh(mode), in_specs=PartitionSpec(_AXIS), out_specs=specs)(*args)

    if mode != "pmap":
        compiled = jax.jit(in_shards if mode == "shard_map" else function)
        return lambda *args: compiled(*place(args, mode))
    compiled = jax.pmap(partial(function, axis_name=_AXIS), axis_name=_AXIS)

    def run(*args: Any) -> Any:
        stacked = jax.tree.map(lambda x: np.reshape(x, (jax.device_count(), -1, *np.shape(x)[1:])), args)
        return jax.tree.map(lambda x: np.concatenate(x) if x.ndim > 1 else x[0], jax.device_get(compiled(*stacked)))

    return run
