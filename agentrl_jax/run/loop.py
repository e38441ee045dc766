"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import agentrl_models
import jax
from agentrl_models import Decoder, Weights
from agentrl_models.huggingface import copy_metadata, locate, read_architecture
from agentrl_models.sharding import make_mesh

from agentrl_jax import runtime
from agentrl_jax.algorithms.objective import Method, build_method
from agentrl_jax.algorithms.recipe import State, assign_credit
from agentrl_jax.episodes import Episode, read_episodes
from agentrl_jax.errors import RunError
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.optimizer import initial_state
from agentrl_jax.learner.passes import Passes
from agentrl_jax.run import checkpoints, playing, tasks
from agentrl_jax.run.config import resolve
from agentrl_jax.run.display import Display
from agentrl_jax.run.folder import Metrics, RunFolder
from agentrl_jax.run.metrics import health, outcomes
from agentrl_jax.run.schema import Config
from agentrl_jax.sampler.runner import Sampler

_MOST_DIVERGED = 3  # iterations in a row


class Result(NamedTuple):
    folder: RunFolder
    metrics: list[Metrics]
    examples: list[Episode]  # the last evaluation's, or else the last iteration's


def train(config: Config, display: Display | None = None) -> Result:
    """Train into the config's folder, from its newest checkpoint if it has one."""
    config, display = resolve(config), display or Display(quiet=True)
    method = build_method(config.algorithm, max_length=config.rollout.max_new_tokens)
    folder = RunFolder(str(config.run_dir))
    done = folder.check(config)
    runtime.configure()
    display.status(f"loading {config.model.name}")
    base = folder.model if done else locate(config.model.name, weights=False)
    read_architecture(base)
    with folder.claimed():
        done = folder.check(config)  # again, now that no other run can change the folder
        if not done:
            copy_metadata(base, folder.model)
        folder.begin(config, done)
        if done == config.iterations:
            return Result(folder, folder.metrics(), read_episodes(folder.episodes_file(done)))
        with closing(playing.start_sampler(config, folder.model)) as sampler:
            examples = _iterate(config, method, folder, done, sampler, display)
        return Result(folder, folder.metrics(), examples)


def _restore(config: Config, method: Method, folder: RunFolder, done: int) -> tuple[Learner, State, Weights | None]:
    """The learner and the recipe's state after `done` iterations, and the reference weights if a loss needs them."""
    mesh, architecture = make_mesh(), read_architecture(folder.model)
    reference = agentrl_models.load(config.model.name, mesh=mesh).weights if config.algorithm.kl else None
    if done:
        state, recipe_state = checkpoints.load(folder, done, architecture, mesh, method.recipe.state)
    else:
        state = initial_state(agentrl_models.load(config.model.name, mesh=mesh).weights)
        recipe_state = method.recipe.state
    settings = config.learner
    if method.needs_exact_ratio and settings.old_logp == "auto" and settings.minibatches * settings.epochs > 1:
        settings = settings.model_copy(update={"old_logp": "recompute"})
    model = Decoder(architecture, state.weights, dtype=config.model.dtype, remat=config.model.remat)
    passes = Passes(model, method.losses, mesh, temperature=config.rollout.temperature, row_tokens=settings.row_tokens)
    return Learner(passes, state, settings, config.optimizer), recipe_state, reference


def _iterate(
    config: Config, method: Method, folder: RunFolder, done: int, sampler: Sampler, display: Display
) -> list[Episode]:
    available = playing.count_tasks(config, "train")
    held_out = playing.held_out_jobs(config) if config.eval.every else []
    learner, recipe_state, reference = _restore(config, method, folder, done)
    sampler.set_weights(learner.state.weights, done)
    display.begin(done, config.iterations)
    before: Metrics = {}
    if held_out and not done:
        before = outcomes(playing.play_held_out(sampler, held_out, config, display), "eval_before")
    diverged = 0

    def due(iteration: int, every: int) -> bool:
        return every > 0 and (iteration % every == 0 or iteration == config.iterations)

    for iteration in range(done + 1, config.iterations + 1):
        metrics: Metrics = {"iteration": iteration} | (before if iteration == 1 else {})
        with _timed(metrics, "iteration"):
            with _timed(metrics, "rollout"):
                chosen = tasks.training_tasks(config.seed, iteration, config.rollout.tasks, available)
                sizes = method.recipe.plan(recipe_state, chosen, config.rollout.group_size)
                jobs = tasks.training_jobs(config.seed, iteration, chosen, sizes)
                episodes, computed = playing.play(sampler, jobs, config.rollout.temperature, display, "sampling")
                metrics |= outcomes(episodes, "train") | health(episodes, computed)
            with _timed(metrics, "credit"):
                display.status("learning")
                terms, recipe_state = assign_credit(method.recipe, recipe_state, episodes, iteration)
                if reference:
                    terms = terms.with_signals(ref_logp=learner.passes.scores(reference, terms).logp)
            with _timed(metrics, "update"):
                metrics |= learner.update(terms, iteration=iteration, seed=config.seed)
                jax.block_until_ready(learner.state)
            with _timed(metrics, "weights"):
                sampler.set_weights(learner.state.weights, iteration)

        examples = episodes
        if due(iteration, config.eval.every):
            with _timed(metrics, "eval"):
                examples = playing.play_held_out(sampler, held_out, config, display)
                metrics |= outcomes(examples, "eval")
        folder.record(iteration, episodes, metrics)
        display.iteration(metrics)
        if due(iteration, config.checkpoint.every):
            display.status("saving a checkpoint")
            checkpoints.save(folder, iteration, learner.state, recipe_state, keep=config.checkpoint.keep)
        diverged = diverged + 1 if metrics["learner/non_finite_updates"] and not metrics["learner/updates"] else 0
        if diverged == _MOST_DIVERGED:
            raise RunError(f"no gradient has been finite for {diverged} iterations; check the rewards and the loss")
    return examples


@contextmanager
def _timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
