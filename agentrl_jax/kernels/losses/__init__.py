"""Losses for each token, and their reductions."""

from agentrl_jax.kernels.losses.auxiliary import critic, distill, kl, preference, scope
from agentrl_jax.kernels.losses.policy import (
    aspo,
    ce_gppo,
    cispo,
    dgpo,
    gppo,
    gspo,
    importance_weights,
    maspo,
    ppo,
    sapo,
)
from agentrl_jax.kernels.losses.reductions import reduce, reduction_weights

__all__ = [
    "aspo",
    "ce_gppo",
    "cispo",
    "critic",
    "dgpo",
    "distill",
    "gppo",
    "gspo",
    "importance_weights",
    "kl",
    "maspo",
    "ppo",
    "preference",
    "reduce",
    "reduction_weights",
    "sapo",
    "scope",
]
