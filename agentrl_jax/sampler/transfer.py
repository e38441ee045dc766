"""Weights on their way from the learner's devices to a sampler, through the host's memory."""

import ctypes
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, pairwise
from typing import Any

import jax
import numpy as np
from agentrl_envs.concurrency import in_thread
from agentrl_models import Architecture

_THREADS, _LEAST_BYTES = 8, 1 << 22  # for each: one thread cannot use all of the memory's bandwidth
_FOR_ALL_DEVICES = 1  # CU_MEMHOSTREGISTER_PORTABLE


def to_host(weights: Mapping[str, Any], architecture: Architecture, dtype: str) -> dict[str, Any]:
    """A copy, as a sampler holds it."""
    tensors = architecture.tensors()
    copies = {name: np.empty(x.shape, tensors[name].held_as(dtype)) for name, x in weights.items()}
    write(weights, copies)
    return copies


def write(weights: Mapping[str, Any], out: Mapping[str, np.ndarray]) -> None:
    """Fill each array of `out`. One weight leaves the devices while the one before is copied."""
    leaving = (_leaving(weights[name], view) for name, view in out.items())
    for parts, _ in pairwise(chain(leaving, [[]])):
        for view, x in parts:
            pinned = isinstance(x, jax.Array) and x.sharding.memory_kind == "pinned_host"
            _copy(view, np.from_dlpack(x.block_until_ready()) if pinned else np.asarray(x))


def _leaving(x: Any, out: np.ndarray) -> list[tuple[np.ndarray, Any]]:
    x = x if x.dtype == out.dtype else x.astype(out.dtype)
    if not isinstance(x, jax.Array):
        return [(out, x)]
    return [(out[shard.index], _pinned(shard.data)) for shard in x.addressable_shards if shard.replica_id == 0]


def _pinned(x: jax.Array) -> jax.Array:
    """From a GPU, `np.asarray` would copy into new pages, several times as slowly. NumPy's DLPack knows no bfloat16."""
    if jax.default_backend() != "gpu":
        return x
    return jax.device_put(x.view(f"uint{8 * x.itemsize}"), x.sharding.with_memory_kind("pinned_host"))


def _copy(out: np.ndarray, x: np.ndarray) -> None:
    split = partial(np.array_split, indices_or_sections=min(x.nbytes // _LEAST_BYTES + 1, _THREADS))
    bits = f"uint{8 * x.itemsize}"  # NumPy copies its own types without the interpreter's lock
    pairs = zip(split(out.view(bits)), split(x.view(bits)), strict=True)
    for copied in [in_thread(np.copyto, *pair) for pair in pairs]:
        copied.result()


def lock_pages(arrays: Iterable[np.ndarray]) -> None:
    """Let an NVIDIA GPU read them in place, until this process ends. If its driver refuses, JAX copies them."""
    if "cuda" not in jax.local_devices()[0].client.platform_version:
        return
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    for x in arrays:
        driver.cuMemHostRegister_v2(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes), _FOR_ALL_DEVICES)
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
