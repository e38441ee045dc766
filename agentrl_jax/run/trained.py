"""Using a model outside the loop: evaluating it, or exporting it."""

from contextlib import closing
from pathlib import Path

import agentrl_models
import jax
from agentrl_models import Architecture, Decoder, Weights
from agentrl_models.huggingface import check_empty, export_adapters, locate, read_architecture
from agentrl_models.sharding import make_mesh
from jax.sharding import Mesh

from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError
from agentrl_jax.run import checkpoints, policy, sizing, tasks
from agentrl_jax.run.display import Display
from agentrl_jax.run.folder import RunFolder
from agentrl_jax.run.playing import Playing
from agentrl_jax.run.schema import Config
from agentrl_jax.run.starting import take_devices
from agentrl_jax.sampler.environment import CheckedEnvironment


def _chosen(folder: RunFolder, iteration: int | None) -> int:
    saved = folder.checkpoints()
    if not saved:
        raise RunError(f"{folder.path} has no checkpoint")
    if iteration is not None and iteration not in saved:
        raise RunError(f"{folder.path} has no checkpoint of iteration {iteration}; it has {saved}")
    return iteration or saved[-1]


def _weights(folder: RunFolder, iteration: int, architecture: Architecture, mesh: Mesh) -> Weights:
    try:
        return checkpoints.load_weights(folder, iteration, architecture, mesh)
    except checkpoints.Unreadable as error:
        raise RunError(
            f"{error}\nThe run has the checkpoints {folder.checkpoints()}; choose with --iteration"
        ) from None


def _stored(folder: RunFolder, iteration: int | None) -> tuple[Config, Architecture, Weights]:
    config = folder.config()
    architecture, mesh = config.lora.adapt(read_architecture(folder.local_model())), make_mesh(jax.local_devices()[:1])
    return config, architecture, _weights(folder, _chosen(folder, iteration), architecture, mesh)


def load_model(folder: RunFolder, iteration: int | None = None, *, dtype: str = "bfloat16") -> Decoder:
    """The policy at a checkpoint, by default the newest, on one device."""
    config, architecture, weights = _stored(folder, iteration)
    base = agentrl_models.load(config.model.name).weights if architecture.lora else {}
    return Decoder(architecture, base | weights, dtype=dtype)


def evaluate(
    config: Config, folder: RunFolder | None, iteration: int | None, display: Display
) -> tuple[list[Episode], dict[str, float]]:
    """The held-out episodes and their metrics, with a run's checkpoint or else the resolved config's own model."""
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"staleness": 0})})
    version, layout = _chosen(folder, iteration) if folder else 0, take_devices(config)
    with closing(CheckedEnvironment(config.env)) as environment:
        jobs = tasks.held_out_jobs(config, environment)
    display.status("loading the model")
    files = folder.local_model() if folder else locate(config.model.name, weights=False)
    config = sizing.for_these_devices(config, read_architecture(files), layout)
    with closing(Playing(config, layout, files, display)) as playing:
        where = playing.architecture, policy.learner_mesh(config, playing.architecture)
        playing.set_weights(
            _weights(folder, version, *where) if folder else policy.initial_weights(config, *where), version
        )
        return playing.evaluate(jobs)


def export(folder: RunFolder, destination: Path, iteration: int | None = None, *, adapter: bool = False) -> None:
    check_empty(destination)
    if not adapter:
        return agentrl_models.export(load_model(folder, iteration), destination, base=folder.local_model())
    config, architecture, weights = _stored(folder, iteration)
    if not architecture.lora:
        raise RunError(f"{folder.path} trained all weights, so it has no adapter to export")
    export_adapters(architecture, weights, destination, base=config.model.name)
