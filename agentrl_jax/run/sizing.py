"""The sizes that a config leaves open. An accelerator is much faster with larger ones, so they grow to fit."""

from collections.abc import Callable

import jax
from agentrl_models import Architecture
from agentrl_models.sharding import AnyMesh, abstract_mesh, is_tpu

from agentrl_jax import hosts
from agentrl_jax.run import memory, policy
from agentrl_jax.run.layout import Layout
from agentrl_jax.run.schema import Config
from agentrl_jax.runtime import USABLE

# In the order in which they grow. Each takes at most half of the memory that is still free.
_SIZES: dict[str, dict[str, tuple[int, ...]]] = {
    "learner": {"row_tokens": (16384, 8192, 4096)},
    "sampler": {"batch_tokens": (4096, 2048, 1024), "cache_tokens": (1 << 19, 1 << 18, 1 << 17, 1 << 16)},
}


def rooms_on(chip_bytes: float, layout: Layout) -> dict[str, float]:
    """What each part may use of a chip. Those that Ray chooses are not known."""
    parts = {"learner": layout.learner} | ({} if layout.placement == "ray" else {"sampler": layout.sampler})
    return {name: chip_bytes * min(part.share, USABLE) for name, part in parts.items()}


def fitted(
    config: Config,
    architecture: Architecture,
    layout: Layout,
    meshes: dict[str, AnyMesh],
    rooms: dict[str, float],
    *,
    rows: bool,
) -> Config:
    """`rooms` holds the bytes of one device for each part that may grow. An inline sampler shares the learner's.

    Without `rows`, the learner's free memory is left for other models.
    """
    for part, room in rooms.items():
        if part == "learner" and not rows:
            continue

        def needed(config: Config, part: str = part) -> int:
            sharing = meshes if layout.placement == "inline" else [part]
            return sum(sum(memory.ESTIMATES[each](config, architecture, meshes[each]).values()) for each in sharing)

        for key, sizes in _SIZES[part].items():
            least = config.rollout.context(architecture) * (part == "learner")  # as long as an open row may become
            config = _grown(config, part, key, [max(size, least) for size in sizes], needed, room)
    return config


def _grown(
    config: Config, part: str, key: str, sizes: list[int], needed: Callable[[Config], int], room: float
) -> Config:
    if getattr(section := getattr(config, part), key) is not None:
        return config
    most = (needed(config) + room) / 2
    options = (config.model_copy(update={part: section.model_copy(update={key: size})}) for size in sizes)
    return next((option for option in options if needed(option) <= most), config)


def described(config: Config, architecture: Architecture) -> str:
    context, settings = config.rollout.context(architecture), config.sampler
    row = config.learner.rows(context)["row_tokens"]
    slots = settings.slots(config.rollout.tasks * config.rollout.group_size, context)
    return f"Tokens: {row} in a row, {settings.pass_tokens} in a pass, {slots} in an engine's cache"


def _usable_bytes() -> float | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def for_these_devices(config: Config, base: Architecture, layout: Layout, *, rows: bool = True) -> Config:
    architecture, settings = config.lora.adapt(base), config.sampler
    if not (room := hosts.first(_usable_bytes)):
        return config
    mesh = policy.learner_mesh(config, architecture)
    shape, kind = {"fsdp": settings.fsdp, "tensor": settings.tensor}, "TPU" if is_tpu(mesh) else "GPU"
    meshes: dict = {"learner": mesh, "sampler": abstract_mesh(settings.fsdp * settings.tensor, **shape, kind=kind)}
    rooms = rooms_on(room / min(layout.learner.share, USABLE), layout)
    return fitted(config, architecture, layout, meshes, rooms, rows=rows)
