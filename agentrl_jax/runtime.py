"""Process-wide settings for a learner or a sampler, made before JAX starts a device."""

import ctypes
import os
import platform
from pathlib import Path

import jax


def configure() -> None:
    # The learner and the sampler may share a GPU, so neither can claim most of its memory up front.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "agentrl-jax"))
    if platform.libc_ver()[0] == "glibc" and os.environ.get("AGENTRL_KEEP_MEMORY"):
        # On a CPU, XLA frees its buffers after every call. Keep them in the process, or each page faults again.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in [(trim_threshold, -1), (mmap_max, 0), (arena_max, 1)]:
            ctypes.CDLL(None).mallopt(option, value)
