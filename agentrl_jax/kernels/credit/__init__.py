"""Where a step's credit goes among its tokens. No gradient flows through these either."""

from agentrl_jax.kernels.credit.dynamic import dynamo, dynamo_allocation, dynamo_entropy_change, dynamo_priority
from agentrl_jax.kernels.credit.rewarding import adrs, adrs_gate, adrs_signal
from agentrl_jax.kernels.credit.teachers import (
    factor,
    factor_eta,
    factor_weights,
    grsd,
    ocsd,
    ocsd_select,
    scope,
    stepopsd,
)

__all__ = [
    "adrs",
    "adrs_gate",
    "adrs_signal",
    "dynamo",
    "dynamo_allocation",
    "dynamo_entropy_change",
    "dynamo_priority",
    "factor",
    "factor_eta",
    "factor_weights",
    "grsd",
    "ocsd",
    "ocsd_select",
    "scope",
    "stepopsd",
]
