"""Orbax checkpoints of the trained weights, the optimizer and the recipe's state. All hosts call these together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from agentrl_models import Architecture, Weights
from agentrl_models.sharding import abstract_trained, sharding
from jax.sharding import Mesh, NamedSharding

from agentrl_jax import hosts
from agentrl_jax.algorithms.recipe import State
from agentrl_jax.errors import RunError
from agentrl_jax.learner.optimizer import TrainState
from agentrl_jax.run.folder import RunFolder

FORMAT = 1


class Unreadable(RunError):
    """A checkpoint's files are missing or damaged."""


def _word_sums(arrays: list[Any]) -> list[Any]:
    return [x[..., None].view(f"uint{8 * min(x.itemsize, 4)}").sum(dtype=np.uint32) for x in arrays]


def _checksum(tree: Any) -> int:
    """The sum of all 32-bit words, or narrower elements. It wraps around exactly, and so is the same on any mesh."""
    leaves = jax.tree.leaves(tree)
    on_devices = jax.jit(_word_sums)([x for x in leaves if isinstance(x, jax.Array)])
    on_host = _word_sums([np.asarray(x) for x in leaves if not isinstance(x, jax.Array)])  # JAX would narrow these
    return sum(map(int, on_devices + on_host)) % 2**32


def _on_mesh(leaf: Any) -> bool:
    return isinstance(getattr(leaf, "sharding", None), NamedSharding)


def save(folder: RunFolder, iteration: int, state: TrainState, recipe_state: State, *, keep: int) -> None:
    """Write a checkpoint and wait for it. Only then are all but the newest `keep` removed."""
    path = folder.checkpoint(iteration)
    leaves = {str(i): x if _on_mesh(x) else np.asarray(x) for i, x in enumerate(jax.tree.leaves(recipe_state))}
    items = {"weights": state.weights, "optimizer": {"mu": state.mu, "nu": state.nu, "updates": state.updates}}
    # Orbax stores neither empty trees nor empty arrays, so those are described in the metadata.
    items["recipe"] = {"iteration": np.asarray(iteration)} | {key: x for key, x in leaves.items() if x.size}
    metadata = {
        "format": FORMAT,
        "checksums": {name: _checksum(item) for name, item in items.items()},
        "recipe": [{"shape": list(x.shape), "dtype": x.dtype.name} for x in leaves.values()],
    }
    context = ocp.Context()
    context.array.saving.use_compression = False  # float32 weights hardly shrink
    try:
        with context:
            ocp.save_checkpointables(path, items, custom_metadata=metadata)
    except Exception as error:
        if jax.process_index() == 0:
            folder.prune(keep=0)  # on a full disk, half a checkpoint is in the way
        raise RunError(f"could not save the checkpoint {path}: {error}") from error
    hosts.first(folder.prune, keep)


def newest_whole(folder: RunFolder, load: Callable[[int], None], say: Callable[[str], None]) -> int:
    """Load the newest checkpoint that can be read. Newer ones are set aside only once that has worked."""
    damaged: dict[int, Unreadable] = {}
    for iteration in reversed(hosts.first(folder.checkpoints)):
        try:
            load(iteration)
        except Unreadable as error:
            damaged[iteration] = error.with_traceback(None)
            continue
        for newer, cause in damaged.items():
            say(f"Warning: {cause}\nIt has been renamed {hosts.first(folder.set_aside, newer)}.")
        return iteration
    raise RunError("\n".join(map(str, damaged.values())))


def _load(folder: RunFolder, iteration: int, wanted: Callable[[dict], dict[str, Any]]) -> tuple[dict[str, Any], dict]:
    path = folder.checkpoint(iteration)
    try:
        metadata = ocp.checkpointables_metadata(path).custom_metadata
        if metadata["format"] != FORMAT:
            raise RunError(f"{path} has checkpoint format {metadata['format']}, and this release reads format {FORMAT}")
        items = ocp.load_checkpointables(path, wanted(metadata))
    except RunError, MemoryError, jax.errors.JaxRuntimeError:
        raise
    except Exception as error:
        raise Unreadable(f"cannot load the checkpoint {path}: {error!s:.500}") from None
    for name, checksum in metadata.get("checksums", {}).items():
        if name in items and checksum != _checksum(items[name]):
            raise Unreadable(f"cannot load the checkpoint {path}: its item {name!r} is not as it was saved")
    return items, metadata


def load_weights(folder: RunFolder, iteration: int, architecture: Architecture, mesh: Mesh) -> Weights:
    return _load(folder, iteration, lambda _: {"weights": abstract_trained(architecture, mesh)})[0]["weights"]


def load_state(folder: RunFolder, iteration: int, architecture: Architecture, mesh: Mesh) -> TrainState:
    """Restore onto `mesh`, whatever devices saved it."""
    weights = abstract_trained(architecture, mesh)
    optimizer = {"mu": weights, "nu": weights, "updates": jax.ShapeDtypeStruct((), np.int32, sharding=sharding(mesh))}
    items, _ = _load(folder, iteration, lambda _: {"weights": weights, "optimizer": optimizer})
    return TrainState(items["weights"], **items["optimizer"])


def load_recipe_state(folder: RunFolder, iteration: int, initial: State) -> State:
    """The stored leaves, with the structure, types and placement of `initial`."""
    examples, structure = jax.tree.flatten(initial)

    def wanted(metadata: dict[str, Any]) -> dict[str, Any]:
        if len(examples) != len(stored := metadata["recipe"]):
            raise RunError(f"the recipe's state has {len(examples)} leaves, but the checkpoint {len(stored)}")
        leaves = {
            str(index): jax.ShapeDtypeStruct(**leaf, sharding=x.sharding) if _on_mesh(x) else np.empty(**leaf)
            for index, (leaf, x) in enumerate(zip(stored, examples, strict=True))
        }
        return {"recipe": {"iteration": np.asarray(0)} | {key: x for key, x in leaves.items() if x.size}}

    items, metadata = _load(folder, iteration, wanted)
    leaves = [items["recipe"].get(str(index), np.zeros(**leaf)) for index, leaf in enumerate(metadata["recipe"])]
    return jax.tree.unflatten(structure, list(map(_like, examples, leaves, strict=True)))


def _like(example: Any, stored: Any) -> Any:
    if isinstance(example, jax.Array):
        return jnp.asarray(stored)
    return np.asarray(stored) if hasattr(example, "shape") else np.asarray(stored).item()
