"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import jax
from agentrl_models import Decoder
from agentrl_models.huggingface import locate, read_architecture, read_metadata

from agentrl_jax import heap, hosts, runtime
from agentrl_jax.algorithms.recipe import Batch, assign_credit, copy_of, initial_state, reweigher
from agentrl_jax.algorithms.signals import RESTORING
from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError, Stopped
from agentrl_jax.learner import optimizer
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.passes import Passes
from agentrl_jax.run import checkpoints, policy, sizing, tasks
from agentrl_jax.run.display import Display
from agentrl_jax.run.folder import Metrics, RunFolder
from agentrl_jax.run.metrics import Alarms, health, outcomes, speeds
from agentrl_jax.run.playing import Playing
from agentrl_jax.run.starting import Checked
from agentrl_jax.run.tracking import Log, tracking
from agentrl_jax.run.trainer import RunTrainer, check_models
from agentrl_jax.terms import Terms

_OF_SAMPLES = "sampler/", "learner/logp_drift"  # these mean nothing for episodes that the policy did not play


class Result(NamedTuple):
    folder: RunFolder
    metrics: list[Metrics]
    examples: list[Episode]  # the last evaluation's, or else the last iteration's


def train(checked: Checked, display: Display) -> Result:
    """Train into the config's folder, from its newest checkpoint if any. The first host keeps the records."""
    config, layout, folder = checked.config, checked.layout, RunFolder(str(checked.config.run_dir))
    recipe, loss = checked.method.recipe, f" and the {checked.method.surrogate} loss" * bool(checked.method.surrogate)
    display.say(f"Training {config.model.name} on {config.env.name} with {config.algorithm.name}{loss}.")
    display.status(f"loading {config.model.name}")
    base = folder.local_model() if hosts.first(folder.check, config) else locate(config.model.name, weights=False)
    policy.learner_mesh(config, architecture := read_architecture(base))
    check_models(config, recipe)
    with ExitStack() as stack:
        hosts.first(stack.enter_context, folder.claimed(display.say))
        done = hosts.first(folder.check, config)  # again, now that no other run can change the folder
        hosts.first(folder.begin, config, {} if done else read_metadata(base))
        if not all(hosts.gather(folder.config_file.exists())):
            raise RunError(f"not every host can see {folder.path}; put run_dir on gs:// or a shared file system")
        if done == config.iterations and (not checked.held_out or "eval/success" in folder.metrics()[done - 1]):
            display.say(f"{folder.path} holds this run, finished. If you have edited its code, give another run_dir.")
            return Result(folder, folder.metrics(), folder.episodes(done))
        config = sizing.for_these_devices(config, architecture, layout, rows=not recipe.models)
        playing = Playing(config, layout, folder.local_model(), display, branches=RESTORING in recipe.needs)
        with closing(playing):
            examples = Run(checked._replace(config=config), folder, playing, display, resume=done > 0).finish()
        return Result(folder, folder.metrics(), examples)


class Run:
    """A run as it stands after `done` iterations."""

    def __init__(self, checked: Checked, folder: RunFolder, playing: Playing, display: Display, resume: bool) -> None:
        config, method, architecture = checked.config, checked.method, playing.architecture
        self.config, self.recipe, self.held_out = config, method.recipe, checked.held_out
        self.folder, self.playing, self.display = folder, playing, display
        self.logs: list[Log] = []
        mesh = policy.learner_mesh(config, architecture)
        model = Decoder(architecture, {}, dtype=config.model.dtype, remat=config.model.remat)
        rows, frozen = config.learner.rows(config.rollout.context(architecture)), policy.frozen_weights(config, mesh)
        passes = Passes(model, method.losses, mesh, temperature=config.rollout.temperature, **rows)
        ratio = {"exact_ratio": method.needs_exact_ratio, "stale": config.rollout.staleness > 0}

        def load(done: int) -> None:
            if done:
                state = checkpoints.load_state(folder, done, architecture, mesh)
            else:
                state = optimizer.initial_state(policy.initial_weights(config, architecture, mesh))
            learner = Learner(passes, state, config.learner, config.optimizer, frozen=frozen, **ratio)
            trainer = RunTrainer(config, checked.facts, playing, learner, display)
            initial = initial_state(self.recipe, trainer)
            self.state = checkpoints.load_recipe_state(folder, done, initial) if done else initial
            self.learner, self.trainer, self.done, self.saved = learner, trainer, done, done

        if resume:
            checkpoints.newest_whole(folder, load, display.say)
        else:
            load(0)
        hosts.first(folder.rewind, self.done)

    def finish(self) -> list[Episode]:
        """Train to the end. If it is stopped, it saves the last finished iteration first."""
        with ExitStack() as stack:
            if jax.process_index() == 0:
                self.logs = stack.enter_context(tracking(self.config, self.folder, self.done))
            stack.enter_context(self.playing.stop.deferred())
            stack.enter_context(heap.kept())
            try:
                return self.remaining_iterations()
            except Stopped:
                if self.config.checkpoint.every and self.done:
                    self.save()
                    self.display.say(f"Stopped, with iteration {self.done} saved. The same command resumes the run.")
                raise

    def remaining_iterations(self) -> list[Episode]:
        config, alarms, examples = self.config, Alarms(), []
        self.playing.set_weights(self.learner.state.weights, self.done)
        self.display.begin(self.done, config.iterations)
        before = self.playing.evaluate(self.held_out, "eval_before")[1] if self.held_out and not self.done else {}
        for last in hosts.first(self.folder.metrics)[-1:]:
            if "eval/success" not in last:  # it may have been stopped just there
                examples = self.evaluate(last)
        for iteration in range(self.done + 1, config.iterations + 1):
            metrics: Metrics = {"iteration": iteration} | (before if iteration == 1 else {})
            with _timed(metrics, "iteration"), runtime.profiled(self.folder.path, iteration in config.profile):
                episodes = self.iterate(iteration, metrics)
            hosts.first(self.folder.record, metrics, episodes)
            self.done = iteration
            examples = self.evaluate(metrics) or episodes
            self.display.iteration(metrics)
            for log in self.logs:
                log(metrics)
            if self.due(config.checkpoint.every):
                with _timed(metrics, "checkpoint"):
                    self.save()
                hosts.first(self.folder.record, metrics)
            alarms.check(metrics, self.trainer.lost, self.trainer.asked)
            if iteration < config.iterations:
                hosts.together(self.playing.stop.check)
        return examples

    def due(self, every: int) -> bool:
        return every > 0 and (self.done % every == 0 or self.done == self.config.iterations)

    def evaluate(self, metrics: Metrics) -> list[Episode]:
        """If an evaluation is due, add it to the iteration's line."""
        if not self.due(self.config.eval.every):
            return []
        with _timed(metrics, "eval"):
            episodes, found = self.playing.evaluate(self.held_out)
        metrics |= found
        hosts.first(self.folder.record, metrics)
        return episodes

    def save(self) -> None:
        if self.saved != self.done:
            self.display.status("saving a checkpoint")
            self.learner.free_gradient()
            with heap.returned():
                keep = self.config.checkpoint.keep
                checkpoints.save(self.folder, self.done, self.learner.state, self.state, keep=keep)
            self.saved = self.done

    def iterate(self, iteration: int, metrics: Metrics) -> list[Episode]:
        """Play, assign credit and update. Returns the episodes that were played, or else those trained on."""
        config, trainer, rng = self.config, self.trainer, tasks.recipe_rng(self.config.seed, iteration)
        trainer.begin(iteration)
        batch = Batch(iteration=iteration, state=copy_of(self.state), trainer=trainer, rng=rng)
        with _timed(metrics, "credit"):
            planned = self.recipe.plan(batch)
            terms = assign_credit(self.recipe, batch, planned) if any(e.turns for e in planned) else None
            trainer.play_ahead()
            if terms:  # accelerators may round sums differently, and the hosts must deal the same mini-batches
                terms = replace(terms, coefficient=hosts.first(getattr, terms, "coefficient"))
            if terms and config.algorithm.kl:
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
                seed=config.seed,
                reweigh=reweigher(self.recipe, batch),
                train=terms is not None,
            )
            jax.block_until_ready(self.learner.state)
        with _timed(metrics, "weights"):
            self.playing.set_weights(self.learner.state.weights, iteration)
        if jax.tree.structure(self.state) != jax.tree.structure(batch.state):  # type: ignore[operator]
            raise RunError("the recipe changed its state's structure; give `Recipe.state` every entry from the start")
        self.state = batch.state

        found = health(episodes, iteration, trainer.counts["sampler/computed_tokens"]) | learned | trainer.counts
        metrics |= outcomes(episodes, "train") | {f"method/{name}": fmean(x) for name, x in batch.logged.items()}
        metrics |= {key: x for key, x in found.items() if trainer.sampled or not key.startswith(_OF_SAMPLES)}
        metrics |= speeds(metrics, episodes, trainer.costs + runtime.take_compilations())
        return terms.credited(episodes) if terms else episodes


@contextmanager
def _timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    with jax.profiler.TraceAnnotation(phase):
        yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
