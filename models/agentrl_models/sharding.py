"""The device mesh, and the one table from logical axes to its axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agentrl_models.config import Architecture

RULES: dict[str, str | tuple[str, ...]] = {
    "rows": ("data", "fsdp"),
    "hidden": "fsdp",
    "vocabulary": "tensor",
    "queries": "tensor",
    "keys": "tensor",
    "mlp": "tensor",
}


def make_mesh(devices: Sequence[jax.Device] | None = None, *, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh whose data axis takes the devices that the other two leave."""
    grid = np.array(devices or jax.devices())
    if grid.size % (fsdp * tensor):
        raise ValueError(f"fsdp={fsdp} times tensor={tensor} does not divide the {grid.size} devices")
    return Mesh(grid.reshape(-1, fsdp, tensor), ("data", "fsdp", "tensor"))


def sharding(mesh: Mesh, *axes: str) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(RULES.get(axis) for axis in axes)))


def row_shards(mesh: Mesh) -> int:
    return int(np.prod([mesh.shape[axis] for axis in RULES["rows"]]))


def weight_shardings(architecture: Architecture, mesh: Mesh) -> dict[str, NamedSharding]:
    return {name: sharding(mesh, *tensor.axes) for name, tensor in architecture.tensors().items()}
