"""Methods that compare the steps of a group, and differ only in their advantage."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from annotated_types import Gt, Le, Lt
from jax.typing import ArrayLike

from agentrl_jax.algorithms.recipe import DUAL_CLIP, Batch, Recipe, takes
from agentrl_jax.algorithms.signals import GROUPS
from agentrl_jax.kernels import advantages, text
from agentrl_jax.kernels.advantages.grouped import EpisodeStats
from agentrl_jax.kernels.types import Count


def _grouped(advantage: Callable[[Batch], ArrayLike], **slots: Any) -> Recipe:
    return Recipe(advantage=advantage, loss_args=DUAL_CLIP, needs=[GROUPS], **slots)


@takes(advantages.episode_advantage)
def grpo(*, episode_stats: EpisodeStats = "trajectories", **options: Any) -> Recipe:
    """Each episode counts once in its group's baseline. An invalid turn is penalised, as in GiGPO's baseline."""
    return _grouped(lambda batch: advantages.episode_advantage(batch.steps, episode_stats=episode_stats, **options))


def dr_grpo() -> Recipe:
    """No division by the group's std, and none by a reply's length."""
    return _grouped(lambda batch: advantages.per_step(batch.steps, advantages.dr_grpo), reduction="fixed-length")


def rloo() -> Recipe:
    """The baseline is the mean of the group's other episodes."""
    return _grouped(lambda batch: advantages.per_step(batch.steps, advantages.rloo))


@takes(advantages.gigpo)
def gigpo(*, similarity: Annotated[float, Gt(0), Lt(1)] | None = None, **options: Any) -> Recipe:
    """Each turn counts once in its group's baseline, as in the authors' code. `similarity` merges alike states."""

    def advantage(batch: Batch) -> ArrayLike:
        steps, states = batch.steps, [turn.state for turn in batch.terms.turns]
        if similarity:
            steps = steps.replace(state=text.similar(states, np.asarray(steps.task), np.arange(len(steps)), similarity))
        return advantages.gigpo(steps, **options)

    return _grouped(advantage)


@takes(advantages.hgpo)
def hgpo(*, history_length: Count | None = None, **options: Any) -> Recipe:
    """`history_length` is by default `prompt.window`."""

    def advantage(batch: Batch) -> ArrayLike:
        length = batch.trainer.facts.window if history_length is None else history_length
        return advantages.hgpo(batch.steps, history_length=length, **options)

    return _grouped(advantage)


@takes(advantages.proxmo)
def proxmo(**options: Any) -> Recipe:
    """The features are TF-IDF of the batch's observations."""

    def advantage(batch: Batch) -> ArrayLike:
        features = text.tfidf([turn.observation for turn in batch.terms.turns])
        # The number of terms changes with each batch, and every new width would be compiled.
        return advantages.proxmo(batch.steps, np.pad(features, [(0, 0), (0, -features.shape[1] % 256)]), **options)

    return _grouped(advantage)


@takes(advantages.bipace)
def bipace(*, depth: Annotated[float, Gt(0), Le(1)] = 0.75, **options: Any) -> Recipe:
    """The features are hidden states after `depth` of the layers: the authors' layer -8 of 28."""

    def advantage(batch: Batch) -> ArrayLike:
        features = batch.trainer.features(batch.terms, depth)
        radius = {name: options[name] for name in options.keys() & {"radius"}}
        clusters = np.asarray(advantages.bipace_clusters(batch.steps, features, **radius))
        batch.log(clusters=len(set(zip(batch.terms.group, clusters, strict=True))) / len(set(batch.terms.group)))
        return advantages.bipace(batch.steps, features, **options)

    return _grouped(advantage)
