"""A run's side of the sampler: starting it, and asking it for training or evaluation episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.run.display import Display
from agentrl_jax.run.metrics import by_type, outcomes
from agentrl_jax.run.schema import Config
from agentrl_jax.sampler.interface import Rollouts, Sampler
from agentrl_jax.sampler.process import ProcessSampler
from agentrl_jax.sampler.rewards import Rewarded
from agentrl_jax.sampler.runner import InlineSampler
from agentrl_jax.sampler.settings import Setup


def setup(config: Config, model_folder: Path, *, branches: bool = False) -> Setup:
    sections = {name: getattr(config, name) for name in ("env", "prompt", "rollout", "sampler")}
    return Setup(model_folder=str(model_folder), dtype=config.model.dtype, branches=branches, **sections)


def start_sampler(config: Config, model_folder: Path, *, branches: bool = False) -> Sampler:
    inline = config.sampler.placement == "inline"
    if not inline and jax.default_backend() == "tpu":
        raise RunError("a second process cannot open this host's TPU; set sampler.placement=inline")
    placement = InlineSampler if inline else ProcessSampler
    sampler = placement(setup(config, model_folder, branches=branches))
    return Rewarded(sampler, config.rewards) if config.rewards.functions else sampler


def play(sampler: Sampler, jobs: Sequence[Request], temperature: float, display: Display, activity: str) -> Rollouts:
    rollouts = sampler.play(jobs, temperature, lambda done: display.status(f"{activity}, {done}/{len(jobs)} episodes"))
    if rollouts.lost:
        display.say(f"  {len(rollouts.lost)} of {len(jobs)} episodes were lost, the last because {rollouts.lost[-1]}")
    if rollouts.episodes and not any(episode.turns for episode in rollouts.episodes):
        raise RunError(
            "no episode could take a turn: its first prompt and the longest reply do not fit in the context. "
            "Raise rollout.max_context, up to the model's own limit, or lower rollout.max_new_tokens"
        )
    return rollouts


def evaluate(
    sampler: Sampler, held_out: Mapping[str, Sequence[Job]], config: Config, display: Display, prefix: str = "eval"
) -> tuple[list[Episode], dict[str, float]]:
    """The main split's episodes, and the metrics of all splits."""
    played = {
        suffix: play(sampler, jobs, config.eval.temperature, display, "evaluating") for suffix, jobs in held_out.items()
    }
    metrics: dict[str, float] = {}
    for suffix, rollouts in played.items():
        name = prefix + suffix
        metrics |= (
            outcomes(rollouts.episodes, name) | by_type(rollouts.episodes, name) | {f"{name}/lost": len(rollouts.lost)}
        )
    return played[""].episodes, metrics
