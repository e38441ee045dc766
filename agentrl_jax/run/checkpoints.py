"""Orbax checkpoints of the weights, the optimizer and the recipe's state."""

import shutil
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from agentrl_models import Architecture, Weights
from agentrl_models.sharding import sharding, weight_shardings
from jax.sharding import Mesh

from agentrl_jax.algorithms.recipe import State
from agentrl_jax.errors import RunError
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.run.folder import RunFolder

FORMAT = 1


def save(folder: RunFolder, iteration: int, state: TrainState, recipe_state: State, *, keep: int) -> None:
    """Write a checkpoint and wait for it. Only then are all but the newest `keep` removed."""
    path = folder.checkpoint(iteration)
    leaves = {str(index): np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(recipe_state))}
    items = {
        "weights": state.weights,
        "optimizer": {"mu": state.mu, "nu": state.nu, "updates": state.updates},
        # Orbax stores neither empty trees nor empty arrays, so those are described in the metadata.
        "recipe": {"iteration": np.asarray(iteration)} | {key: x for key, x in leaves.items() if x.size},
    }
    layout = [{"shape": list(x.shape), "dtype": x.dtype.name} for x in leaves.values()]
    try:
        ocp.save_checkpointables(path, items, custom_metadata={"format": FORMAT, "recipe": layout})
    except Exception as error:
        raise RunError(f"could not save the checkpoint {path}: {error}") from error
    for old in folder.checkpoints()[:-keep]:
        # Renamed first, so that a kill never leaves half a checkpoint under a valid name.
        folder.checkpoint(old).rename(folder.checkpoint(old).with_suffix(".removed"))
    for leftover in [*path.parent.glob("*.removed"), *path.parent.glob("*.orbax-checkpoint-tmp*")]:
        shutil.rmtree(leftover)


def _load(folder: RunFolder, iteration: int, wanted: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    path = folder.checkpoint(iteration)
    try:
        metadata = ocp.checkpointables_metadata(path).custom_metadata
        if metadata["format"] != FORMAT:
            raise RunError(f"{path} has checkpoint format {metadata['format']}, and this release reads format {FORMAT}")
        return ocp.load_checkpointables(path, wanted), metadata
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"cannot load the checkpoint {path}; move it away to use the one before: {error}") from error


def _abstract(architecture: Architecture, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    places = weight_shardings(architecture, mesh)
    return {
        name: jax.ShapeDtypeStruct(architecture.shape(tensor), np.float32, sharding=places[name])
        for name, tensor in architecture.tensors().items()
    }


def load_weights(folder: RunFolder, iteration: int, architecture: Architecture, mesh: Mesh) -> Weights:
    return _load(folder, iteration, {"weights": _abstract(architecture, mesh)})[0]["weights"]


def load_state(folder: RunFolder, iteration: int, architecture: Architecture, mesh: Mesh) -> TrainState:
    """Restore onto `mesh`, whatever devices saved it."""
    weights = _abstract(architecture, mesh)
    optimizer = {"mu": weights, "nu": weights, "updates": jax.ShapeDtypeStruct((), np.int32, sharding=sharding(mesh))}
    items, _ = _load(folder, iteration, {"weights": weights, "optimizer": optimizer})
    return TrainState(items["weights"], **items["optimizer"])


def load_recipe_state(folder: RunFolder, iteration: int, initial: State) -> State:
    """The stored leaves, with the structure, types and placement of `initial`."""
    items, metadata = _load(folder, iteration, {"recipe": None})
    examples, structure = jax.tree.flatten(initial)
    if len(examples) != len(metadata["recipe"]):
        raise RunError(f"the recipe's state has {len(examples)} leaves, but the checkpoint {len(metadata['recipe'])}")
    leaves = [items["recipe"].get(str(index), np.zeros(**leaf)) for index, leaf in enumerate(metadata["recipe"])]
    leaves = [_like(example, np.asarray(x)) for x, example in zip(leaves, examples, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def _like(example: Any, stored: np.ndarray) -> Any:
    if isinstance(example, jax.Array):
        return jax.device_put(stored, example.sharding if example.committed else None)
    return stored if hasattr(example, "shape") else stored.item()
