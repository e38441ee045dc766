"""Tools for testing an estimator: Hypothesis strategies, invariant checks, and MDPs with exact gradients."""

from agentrl_jax.testing import mdps, strategies
from agentrl_jax.testing.checks import (
    check_padding,
    check_permutation,
    check_relabelling,
    check_sharding,
    check_sign_preservation,
    check_surrogate,
    check_task_independence,
    check_telescoping,
    check_ties,
    check_zero_sum,
    seeded,
)
from agentrl_jax.testing.exact import measure, yardstick

__all__ = [
    "check_padding",
    "check_permutation",
    "check_relabelling",
    "check_sharding",
    "check_sign_preservation",
    "check_surrogate",
    "check_task_independence",
    "check_telescoping",
    "check_ties",
    "check_zero_sum",
    "mdps",
    "measure",
    "seeded",
    "strategies",
    "yardstick",
]
