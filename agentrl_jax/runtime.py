"""What holds for a whole learner or sampler process: its chips, JAX's settings, its compilations and its profiler."""

import glob
import os
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import jax

from agentrl_jax import storage

COMPILED = "/jax/core/compile/backend_compile_duration"
USABLE = 0.9  # of a chip's memory; the rest is left to the driver
_XLA_FLAGS = {
    "cpu": {"xla_cpu_prefer_vector_width": "512"},  # where the CPU has such vectors
    # cuBLAS is as fast as Triton here, and compiles sooner. Merging products would copy their weights.
    "gpu": {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_dot_merger_threshold_mb": "0"},
}
_compiled: Counter[str] = Counter()


class Machine(NamedTuple):
    platform: Literal["cpu", "gpu", "tpu"]
    chips: tuple[str, ...] = ()
    opened: bool = False  # JAX already holds them, as in a notebook


@cache  # applying a layout hides chips from a later look
def _hardware() -> Machine:
    wanted = os.environ.get("JAX_PLATFORMS", "").split(",")[0]
    tpus = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    if tpus and wanted in ("", "tpu") and find_spec("libtpu"):
        return Machine("tpu", _visible("TPU_VISIBLE_CHIPS", len(tpus)))
    has_cuda = any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))
    gpus = _visible("CUDA_VISIBLE_DEVICES", len(glob.glob("/dev/nvidia[0-9]*")))
    return Machine("gpu", gpus) if gpus and wanted in ("", "cuda", "gpu") and has_cuda else Machine("cpu")


def _visible(variable: str, count: int) -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get(variable, ",".join(map(str, range(count)))).split(",")))


def this_machine() -> Machine:
    from jax._src.xla_bridge import backends_are_initialized  # every public way to ask would start them

    return _hardware()._replace(opened=backends_are_initialized())


@cache
def configure() -> None:
    """Call it before JAX starts a device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{USABLE:.2f}")
    tune(_hardware().platform)
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(storage.cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.monitoring.register_event_duration_secs_listener(_note)


def tune(platform: str) -> None:
    """It has no effect once JAX has started. The user's own XLA_FLAGS win."""
    if platform == "cpu":
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # `heap` keeps only the main thread's large blocks
    for flag, value in _XLA_FLAGS.get(platform, {}).items():
        if flag not in (given := os.environ.get("XLA_FLAGS", "")):
            os.environ["XLA_FLAGS"] = f"--{flag}={value} {given}".strip()


def _note(event: str, duration_secs: float, **details: Any) -> None:
    if event == COMPILED:
        _compiled.update({"compilations": 1, "compile_seconds": duration_secs})


def take_compilations() -> Counter[str]:
    """How many programs were compiled, or read from the cache, since the last call, and how long that took."""
    taken = _compiled.copy()
    _compiled.clear()
    return taken


def profiled(folder: storage.Location, wanted: bool) -> AbstractContextManager:
    return jax.profiler.trace(f"{folder}/profile") if wanted else nullcontext()
