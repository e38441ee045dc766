"""Using a model outside the loop: evaluating it, or exporting it."""

from contextlib import closing
from pathlib import Path

import agentrl_models
import jax
from agentrl_models import Decoder
from agentrl_models.huggingface import check_empty, locate, read_architecture
from agentrl_models.sharding import make_mesh

from agentrl_jax import runtime
from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError
from agentrl_jax.run import checkpoints, playing, tasks
from agentrl_jax.run.config import resolve
from agentrl_jax.run.display import Display
from agentrl_jax.run.folder import RunFolder
from agentrl_jax.run.schema import Config


def load_model(folder: RunFolder, iteration: int | None = None, *, dtype: str = "bfloat16") -> Decoder:
    """The policy at a checkpoint, by default the newest."""
    saved = folder.checkpoints()
    if not saved:
        raise RunError(f"{folder.path} has no checkpoint")
    if iteration is not None and iteration not in saved:
        raise RunError(f"{folder.path} has no checkpoint of iteration {iteration}; it has {saved}")
    architecture, mesh = read_architecture(folder.model), make_mesh(jax.local_devices()[:1])
    weights = checkpoints.load_weights(folder, iteration or saved[-1], architecture, mesh)
    return Decoder(architecture, weights, dtype=dtype)


def evaluate(
    config: Config, folder: RunFolder | None = None, iteration: int | None = None, display: Display | None = None
) -> tuple[list[Episode], dict[str, float]]:
    """The held-out episodes and their metrics, with a run's checkpoint or else the config's own model."""
    config, display = resolve(config), display or Display(quiet=True)
    runtime.configure()
    jobs = tasks.held_out_jobs(config)
    display.status("loading the model")
    files = folder.model if folder else locate(config.model.name, weights=False)
    with closing(playing.start_sampler(config, files)) as sampler:
        model = load_model(folder, iteration) if folder else agentrl_models.load(config.model.name)
        sampler.set_weights(model.weights, iteration or max(folder.checkpoints() if folder else [0]))
        return playing.evaluate(sampler, jobs, config, display)


def export(folder: RunFolder, destination: Path, iteration: int | None = None) -> None:
    check_empty(destination)
    agentrl_models.export(load_model(folder, iteration), destination, base=folder.model)
