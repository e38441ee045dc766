"""A run's side of the sampler: starting it, and asking it for training or evaluation episodes."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import jax

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.run.display import Display
from agentrl_jax.run.schema import Config
from agentrl_jax.run.tasks import evaluation_jobs
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.process import ProcessSampler
from agentrl_jax.sampler.runner import InlineSampler, Rollouts, Sampler
from agentrl_jax.sampler.settings import Setup


def held_out_jobs(config: Config) -> list[Job]:
    split = config.eval.split
    with closing(CheckedEnvironment(config.env)) as environment:
        return evaluation_jobs(config.seed, split, config.eval.episodes, environment.num_tasks(split))


def start_sampler(config: Config, model_folder: Path, *, branches: bool = False) -> Sampler:
    sections = {name: getattr(config, name) for name in ("env", "prompt", "rollout", "sampler")}
    setup = Setup(model_folder=str(model_folder), dtype=config.model.dtype, branches=branches, **sections)
    if config.sampler.placement == "inline":
        return InlineSampler(setup)
    if jax.default_backend() == "tpu":
        raise RunError("a second process cannot open this host's TPU; set sampler.placement=inline")
    return ProcessSampler(setup)


def play(sampler: Sampler, jobs: Sequence[Request], temperature: float, display: Display, activity: str) -> Rollouts:
    rollouts = sampler.play(jobs, temperature, lambda done: display.status(f"{activity}, {done}/{len(jobs)} episodes"))
    if rollouts.episodes and not any(episode.turns for episode in rollouts.episodes):
        raise RunError(
            "no episode could take a turn: its first prompt and the longest reply do not fit in the context. "
            "Raise rollout.max_context, up to the model's own limit, or lower rollout.max_new_tokens"
        )
    return rollouts


def play_held_out(sampler: Sampler, jobs: Sequence[Job], config: Config, display: Display) -> list[Episode]:
    return play(sampler, jobs, config.eval.temperature, display, "evaluating").episodes
