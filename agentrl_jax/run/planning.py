"""`agentrl-jax plan`: where a config's parts would run, and whether they would fit."""

import os
from typing import Any, Literal, NamedTuple

from agentrl_models import Architecture, ModelError
from agentrl_models.huggingface import locate, read_architecture
from agentrl_models.published import CONFIGS
from agentrl_models.sharding import AnyMesh, abstract_mesh, check_fit

from agentrl_jax.algorithms.objective import load_recipe
from agentrl_jax.errors import RunError, nearest
from agentrl_jax.run import memory, sizing
from agentrl_jax.run.display import Display
from agentrl_jax.run.layout import Layout, lay_out
from agentrl_jax.run.schema import Config
from agentrl_jax.runtime import Machine

_GIB = 2**30


class Chip(NamedTuple):
    platform: Literal["gpu", "tpu"]
    gib: float


CHIPS = {
    "l4": Chip("gpu", 22.4),
    "a100-40": Chip("gpu", 40),
    "a100": Chip("gpu", 80),
    "h100": Chip("gpu", 79.6),
    "h200": Chip("gpu", 140),
    "v4": Chip("tpu", 32),
    "v5e": Chip("tpu", 16),
    "v5p": Chip("tpu", 95),
    "v6e": Chip("tpu", 32),
}


class Use(NamedTuple):
    """What shares the memory of one device."""

    parts: dict[str, memory.Bytes]
    room: float | None  # None if no chip is named, or Ray chooses it

    @property
    def total(self) -> int:
        return sum(sum(part.values()) for part in self.parts.values())


class Plan(NamedTuple):
    layout: list[str]
    uses: list[Use]


def _architecture(name: str) -> Architecture:
    known = not os.path.exists(name) and CONFIGS.get(name.removesuffix("-Instruct").removesuffix("-Base"))
    return Architecture.from_huggingface(known) if known else read_architecture(locate(name, weights=False))


def _placement(config: Config, layout: Layout) -> str:
    if layout.placement == "ray":
        return f"{config.sampler.actors * config.hosts.count} Ray actors, whose chips are not checked here"
    chips = f" on chips {', '.join(layout.sampler.chips)} of each host" * bool(layout.sampler.chips)
    return ("inline" if layout.placement == "inline" else "a process") + chips


def plan(config: Config) -> Plan:
    name, hosts, settings = config.hosts.chip, config.hosts, config.sampler
    if name is not None and name not in CHIPS:
        raise RunError(f"the chip {name!r} is not one of {', '.join(CHIPS)}; {nearest(name, CHIPS)}")
    chip, architecture = CHIPS.get(name or ""), config.lora.adapt(_architecture(config.model.name))
    layout = lay_out(config, Machine(chip.platform, tuple(map(str, range(hosts.chips)))) if chip else Machine("cpu"))
    size, kind = settings.fsdp * settings.tensor, f"{chip.platform.upper()} {name}" if chip else None
    devices = settings.device_count(None if layout.placement == "ray" else len(layout.sampler.chips))
    if chip and layout.placement != "ray" and devices > len(layout.sampler.chips):
        raise RunError(f"sampler.devices={devices}, but the sampler has {len(layout.sampler.chips)} chips")
    learners = hosts.count * (len(layout.learner.chips) or hosts.chips)
    meshes: dict[str, AnyMesh] = {}
    axes: Any
    for part, count, axes in [("learner", learners, config.mesh), ("sampler", devices, settings)]:
        try:
            check_fit(architecture, fsdp=axes.fsdp, tensor=axes.tensor)
            meshes[part] = abstract_mesh(count, fsdp=axes.fsdp, tensor=axes.tensor, kind=kind)
        except ModelError as error:
            raise RunError(f"the {part}'s mesh does not fit: {error}") from None
    rooms = sizing.rooms_on(chip.gib * _GIB, layout) if chip else {}
    recipe = load_recipe(config.algorithm.name, config.algorithm.args)
    config = sizing.fitted(config, architecture, layout, meshes, rooms, rows=not recipe.models)
    parts = {part: memory.ESTIMATES[part](config, architecture, mesh) for part, mesh in meshes.items()}
    data = learners // (config.mesh.fsdp * config.mesh.tensor)
    lines = [
        f"{config.model.name} on {hosts.count} x {hosts.chips} {name or 'devices'}",
        f"Learner: a mesh of data={data}, fsdp={config.mesh.fsdp}, tensor={config.mesh.tensor}",
        f"Sampler: {_placement(config, layout)}",
        f"Each sampler: engines={devices // size}, fsdp={settings.fsdp}, tensor={settings.tensor}",
        sizing.described(config, architecture),
    ]
    if layout.placement == "inline":
        return Plan(lines, [Use(parts, rooms.get("learner"))])
    return Plan(lines, [Use({part: parts[part]}, rooms.get(part)) for part in parts])


def show(plan: Plan, display: Display) -> None:
    display.say("\n".join(plan.layout) + "\n")
    rows = [
        (part, what, f"{size / _GIB:7.2f}")
        for use in plan.uses
        for part, sizes in use.parts.items()
        for what, size in sizes.items()
        if size
    ]
    display.table([("Part", "Holds", "GiB on each device"), *rows])
    display.say("")
    for use in plan.uses:
        limit = f" of the {use.room / _GIB:.1f} that it may use" if use.room else ""
        display.say(f"The {' with the '.join(use.parts)} needs {use.total / _GIB:.1f} GiB{limit}.")
    if any(use.room and use.total > use.room for use in plan.uses):
        raise RunError(
            "it does not fit.\n"
            "For the learner, raise mesh.fsdp, set model.remat or lora.rank, or lower learner.row_tokens.\n"
            "For the sampler, lower sampler.cache_tokens, or raise sampler.tensor or sampler.memory_share"
        )
    display.say("It fits." if plan.uses[0].room else "Name a chip with --chip to see whether that fits.")
