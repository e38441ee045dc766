"""Process-wide settings for a learner or a sampler, made before JAX starts a device."""

import os
from pathlib import Path

import jax


def configure() -> None:
    # The learner and the sampler may share a GPU, so neither can claim most of its memory up front.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "agentrl-jax"))
