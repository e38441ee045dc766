"""From the `algorithm` settings to a recipe and the parts of its loss."""

import inspect
from typing import NamedTuple

import numpy as np
from jax import Array

from agentrl_jax import plugins
from agentrl_jax.algorithms.recipe import Recipe
from agentrl_jax.algorithms.settings import LOSSES, RECIPES, AlgorithmSettings
from agentrl_jax.errors import RunError
from agentrl_jax.kernels.losses import kl, reduction_weights
from agentrl_jax.settings import options
from agentrl_jax.terms import Loss, Scored, Terms

_OWN_REDUCTION = {"gspo": "seq-mean-token-mean", "sapo": "seq-mean-token-mean"}


class Method(NamedTuple):
    recipe: Recipe
    losses: list[Loss]
    needs_exact_ratio: bool  # the surrogate's clip is narrower than the gap between sampler and learner


def build_method(settings: AlgorithmSettings, *, max_length: int) -> Method:
    factory = plugins.resolve(settings.name, RECIPES, "algorithm.name")
    recipe = factory(**options(factory, settings.args, "algorithm.args."))
    if not isinstance(recipe, Recipe):
        raise RunError(f"algorithm.name={settings.name!r} must return a Recipe, not a {type(recipe).__name__}")
    name = settings.loss or recipe.loss
    surrogate = plugins.resolve(name, LOSSES, "algorithm.loss")
    given = {**(recipe.loss_args if name == recipe.loss else {}), **settings.loss_args}
    arguments = options(surrogate, given, "algorithm.loss_args.", skip=4)
    by_turn = "segments" in inspect.signature(surrogate).parameters
    reduction = settings.reduction or _OWN_REDUCTION.get(name, recipe.reduction)

    def policy(x: Scored) -> Array:
        segments = {"segments": x.step} if by_turn else {}
        return surrogate(x.logp, x.old_logp, x.coefficient, x.mask, **segments, **arguments)

    def weights(terms: Terms) -> np.ndarray:
        if reduction == "action-mean":  # reasoning tokens form a token mean of their own
            parts = reduction_weights(terms.is_action, reduction), reduction_weights(terms.mask & ~terms.is_action)
            return np.add(*map(np.asarray, parts))
        return np.asarray(reduction_weights(terms.mask, reduction, max_length=max_length))

    def policy_weights(terms: Terms) -> np.ndarray:
        return weights(terms) * (terms.coefficient != 0) * terms.signals.get("importance", 1)

    def divergence(x: Scored) -> Array:
        return kl(x.logp, x.signals["ref_logp"], x.mask, kind=settings.kl_estimator)

    losses = [Loss("policy", policy, policy_weights), *recipe.extra_losses]
    if settings.kl:
        losses.append(Loss("kl", divergence, lambda terms: settings.kl * weights(terms)))
    if settings.entropy:
        losses.append(Loss("entropy", lambda x: -x.entropy, lambda terms: settings.entropy * weights(terms)))
    return Method(recipe, losses, needs_exact_ratio=name == "gspo")
