"""A run's side of sampling. Each host's sampler plays some of the groups, and every host gets all the episodes."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
from agentrl_models import Weights
from agentrl_models.sharding import check_fit, host_copy

from agentrl_jax import hosts
from agentrl_jax.episodes import Episode, Job
from agentrl_jax.errors import RunError
from agentrl_jax.requests import Request
from agentrl_jax.run.display import Display
from agentrl_jax.run.layout import Layout
from agentrl_jax.run.metrics import by_type, certainty, outcomes
from agentrl_jax.run.schema import Config
from agentrl_jax.run.stopping import Stop
from agentrl_jax.sampler.ahead import Ahead
from agentrl_jax.sampler.interface import Rollouts, Sampler, check_losses, combine, deal
from agentrl_jax.sampler.process import ProcessSampler
from agentrl_jax.sampler.rewards import Rewarded
from agentrl_jax.sampler.runner import InlineSampler
from agentrl_jax.sampler.settings import Setup
from agentrl_jax.sampler.transfer import to_host


def setup(config: Config, model_folder: Path, *, branches: bool = False) -> Setup:
    sections = {name: getattr(config, name) for name in ("env", "prompt", "rollout", "sampler", "lora")}
    model: dict = {"model_folder": str(model_folder), "base": config.model.name, "dtype": config.model.dtype}
    return Setup(**model, **sections, branches=branches, stride=config.hosts.count)


def _start(setup: Setup, layout: Layout) -> Sampler:
    if layout.placement != "ray":
        inline = layout.placement == "inline"
        return InlineSampler(setup) if inline else ProcessSampler(setup, layout.sampler.environment)
    if not find_spec("ray"):
        raise RunError("sampler.placement=ray needs the ray extra; from a clone, run: pip install '.[ray]'")
    from agentrl_jax.sampler.remote import RaySamplers

    return RaySamplers(setup)


class Playing:
    def __init__(
        self, config: Config, layout: Layout, model_folder: Path, display: Display, *, branches: bool = False
    ) -> None:
        self._config, self._display, self._inline = config, display, layout.placement == "inline"
        self.stop, given = Stop(), setup(config, model_folder, branches=branches)
        self.architecture, self.model_folder = given.architecture(), model_folder
        check_fit(self.architecture, fsdp=config.sampler.fsdp, tensor=config.sampler.tensor)
        self._sampler = _start(given, layout)
        if config.rewards.functions:
            self._sampler = Rewarded(self._sampler, config.rewards, stride=config.hosts.count)
        if config.rollout.staleness:
            self._sampler = Ahead(self._sampler)

    def set_weights(self, weights: Weights, version: int) -> None:
        settings, dtype = self._config.sampler, self._config.model.dtype
        if jax.process_count() > 1:
            shape = {"fsdp": settings.fsdp, "tensor": settings.tensor}
            if not self._inline:  # they only pass through these devices
                shape = {"fsdp": math.gcd(jax.local_device_count(), self.architecture.hidden), "tensor": 1}
            weights = host_copy(self.architecture, weights, dtype, **shape)
        if isinstance(self._sampler, Ahead):  # the next update overwrites the learner's
            weights = to_host(weights, self.architecture, dtype)
        self._sampler.set_weights(weights, version)

    def begin(self, iteration: int, jobs: Sequence[Job]) -> None:
        """Start on a later iteration's episodes, with the weights as they are now."""
        assert isinstance(self._sampler, Ahead)
        own = [jobs[index] for index in deal(jobs, jax.process_count())[jax.process_index()]]
        self._sampler.begin(iteration, own, self._config.rollout.temperature)

    def play(self, requests: Sequence[Request], temperature: float, activity: str) -> Rollouts:
        display, hands = self._display, deal(requests, jax.process_count())
        own = [requests[index] for index in hands[jax.process_index()]]

        def play_own() -> Rollouts:
            with self.stop.allowed():
                return self._sampler.play(own, temperature, lambda n: display.status(f"{activity}, {n}/{len(own)}"))

        hosts.check_agreement("what to play; see `Trainer.once`", np.array(list(map(len, hands))))
        rollouts = combine(hands, hosts.together(play_own))
        for cause in rollouts.restarts:
            display.say(f"  A sampler was restarted and its episodes played again, because {cause}")
        check_losses(rollouts.lost, len(requests))
        if lost := rollouts.lost:
            display.say(f"  {len(lost)} of {len(requests)} episodes were lost, the last because {lost[-1]}")
        if rollouts.episodes and not any(episode.turns for episode in rollouts.episodes):
            raise RunError(
                "no episode could take a turn: its first prompt and the longest reply do not fit in the context. "
                "Raise rollout.max_context, up to the model's own limit, or lower rollout.max_new_tokens"
            )
        return rollouts

    def evaluate(
        self, held_out: Mapping[str, Sequence[Job]], prefix: str = "eval"
    ) -> tuple[list[Episode], dict[str, float]]:
        """The main split's episodes, and the metrics of all splits."""
        played = {name: self.play(jobs, self._config.eval.temperature, "evaluating") for name, jobs in held_out.items()}
        metrics: dict[str, float] = {}
        for suffix, rollouts in played.items():
            name, episodes = prefix + suffix, rollouts.episodes
            metrics |= outcomes(episodes, name) | by_type(episodes, name) | certainty(episodes, name)
            metrics |= {f"{name}/lost": len(rollouts.lost)}
        return played[""].episodes, metrics

    def close(self) -> None:
        self._sampler.close()
