"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from statistics import fmean
from typing import NamedTuple

import agentrl_models
import jax
from agentrl_models import Decoder
from agentrl_models.huggingface import copy_metadata, locate, read_architecture
from agentrl_models.sharding import make_mesh

from agentrl_jax import runtime
from agentrl_jax.algorithms.objective import Method
from agentrl_jax.algorithms.recipe import Batch, assign_credit, initial_state, reweigher
from agentrl_jax.algorithms.signals import RESTORING, Facts
from agentrl_jax.episodes import Episode, read_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.learner import optimizer
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.passes import Passes
from agentrl_jax.run import checkpoints, playing, tasks
from agentrl_jax.run.checks import checked_method
from agentrl_jax.run.config import resolve
from agentrl_jax.run.display import Display
from agentrl_jax.run.folder import Metrics, RunFolder
from agentrl_jax.run.metrics import health, outcomes
from agentrl_jax.run.schema import Config
from agentrl_jax.run.trainer import RunTrainer, check_models
from agentrl_jax.sampler.interface import Sampler
from agentrl_jax.terms import Terms

_PATIENCE = 3  # bad iterations in a row that stop a run
_MOST_LOST = 0.2
_OF_SAMPLES = "sampler/", "learner/logp_drift"  # these mean nothing for episodes that the policy did not play


class Result(NamedTuple):
    folder: RunFolder
    metrics: list[Metrics]
    examples: list[Episode]  # the last evaluation's, or else the last iteration's


def train(config: Config, display: Display | None = None) -> Result:
    """Train into the config's folder, from its newest checkpoint if it has one."""
    config, display = resolve(config), display or Display(quiet=True)
    method, facts = checked_method(config)
    folder = RunFolder(str(config.run_dir))
    done = folder.check(config)
    runtime.configure()
    display.status(f"loading {config.model.name}")
    base = folder.model if done else locate(config.model.name, weights=False)
    read_architecture(base)
    check_models(config, method.recipe)
    with folder.claimed():
        done = folder.check(config)  # again, now that no other run can change the folder
        if not done:
            copy_metadata(base, folder.model)
        folder.begin(config, done)
        if done == config.iterations:
            return Result(folder, folder.metrics(), read_episodes(folder.episodes_file(done)))
        with closing(playing.start_sampler(config, folder.model, branches=RESTORING in method.recipe.needs)) as sampler:
            examples = Run(config, method, facts, folder, done, sampler, display).finish()
        return Result(folder, folder.metrics(), examples)


class Run:
    """A run as it stands after `done` iterations."""

    def __init__(
        self,
        config: Config,
        method: Method,
        facts: Facts,
        folder: RunFolder,
        done: int,
        sampler: Sampler,
        display: Display,
    ) -> None:
        self.config, self.recipe, self.folder, self.done = config, method.recipe, folder, done
        self.sampler, self.display = sampler, display
        self.held_out = tasks.held_out_jobs(config) if config.eval.every else {}
        mesh, architecture, settings = make_mesh(), read_architecture(folder.model), config.learner
        if done:
            state = checkpoints.load_state(folder, done, architecture, mesh)
        else:
            state = optimizer.initial_state(agentrl_models.load(config.model.name, mesh=mesh).weights)
        model = Decoder(architecture, {}, dtype=config.model.dtype, remat=config.model.remat)
        passes = Passes(
            model, method.losses, mesh, temperature=config.rollout.temperature, row_tokens=settings.row_tokens
        )
        self.learner = Learner(passes, state, settings, config.optimizer, exact_ratio=method.needs_exact_ratio)
        self.trainer = RunTrainer(config, facts, folder, sampler, self.learner, display)
        self.state = initial_state(self.recipe, self.trainer)
        if done:
            self.state = checkpoints.load_recipe_state(folder, done, self.state)

    def finish(self) -> list[Episode]:
        config, folder, display = self.config, self.folder, self.display
        self.sampler.set_weights(self.learner.state.weights, self.done)
        display.begin(self.done, config.iterations)
        before = self.evaluate("eval_before")[1] if self.held_out and not self.done else {}
        diverged = losing = 0

        def due(iteration: int, every: int) -> bool:
            return every > 0 and (iteration % every == 0 or iteration == config.iterations)

        for iteration in range(self.done + 1, config.iterations + 1):
            metrics: Metrics = {"iteration": iteration} | (before if iteration == 1 else {})
            with _timed(metrics, "iteration"):
                examples = episodes = self.iterate(iteration, metrics)
            if due(iteration, config.eval.every):
                with _timed(metrics, "eval"):
                    examples, held_out = self.evaluate("eval")
                metrics |= held_out
            folder.record(iteration, episodes, metrics)
            display.iteration(metrics)
            if due(iteration, config.checkpoint.every):
                display.status("saving a checkpoint")
                checkpoints.save(folder, iteration, self.learner.state, self.state, keep=config.checkpoint.keep)
            diverged = diverged + 1 if metrics["learner/non_finite_updates"] and not metrics["learner/updates"] else 0
            if diverged == _PATIENCE:
                raise RunError(f"no gradient has been finite for {diverged} iterations; check the rewards and the loss")
            losing = losing + 1 if len(self.trainer.lost) > _MOST_LOST * self.trainer.asked else 0
            if losing == _PATIENCE:
                share, cause = f"over {_MOST_LOST:.0%} of their episodes", self.trainer.lost[-1]
                raise RunError(f"{losing} iterations in a row lost {share}, the last because {cause}")
        return examples

    def evaluate(self, prefix: str) -> tuple[list[Episode], Metrics]:
        return playing.evaluate(self.sampler, self.held_out, self.config, self.display, prefix)

    def iterate(self, iteration: int, metrics: Metrics) -> list[Episode]:
        """Play, assign credit and update. Returns the episodes that were played, or else those trained on."""
        trainer, seed = self.trainer, self.config.seed
        structure: object = jax.tree.structure(self.state)
        trainer.begin(iteration)
        batch = Batch(iteration=iteration, state=self.state, trainer=trainer, rng=tasks.recipe_rng(seed, iteration))
        with _timed(metrics, "credit"):
            planned = self.recipe.plan(batch)
            terms = assign_credit(self.recipe, batch, planned) if any(e.turns for e in planned) else None
            if terms and self.config.algorithm.kl:
                terms = terms.with_signals(ref_logp=trainer.score(terms, terms.acted, model=trainer.facts.model).logp)
        metrics["time/rollout"] = trainer.sampling_seconds
        metrics["time/credit"] -= trainer.sampling_seconds
        episodes = trainer.played or list(planned)
        if not episodes:
            raise RunError("the recipe's plan gave no episode, and played none")

        with _timed(metrics, "update"):
            # With nothing to train on, the learner still measures its gap to the sampler.
            learned = self.learner.update(
                terms or Terms.from_episodes(episodes),
                iteration=iteration,
                seed=seed,
                reweigh=reweigher(self.recipe, batch),
                train=terms is not None,
            )
            jax.block_until_ready(self.learner.state)
        with _timed(metrics, "weights"):
            self.sampler.set_weights(self.learner.state.weights, iteration)
        if structure != jax.tree.structure(batch.state):
            raise RunError("the recipe changed its state's structure; give `Recipe.state` every entry from the start")
        self.state = batch.state

        found = health(episodes, trainer.counts["sampler/computed_tokens"]) | learned | trainer.counts
        metrics |= outcomes(episodes, "train") | {f"method/{name}": fmean(x) for name, x in batch.logged.items()}
        metrics |= {key: x for key, x in found.items() if trainer.sampled or not key.startswith(_OF_SAMPLES)}
        return episodes


@contextmanager
def _timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
