"""A recipe as a user would write it. Runs load it by file name."""

import numpy as np

from agentrl_jax.algorithms.recipe import Recipe


def running_baseline(*, rate: float = 0.5):
    """Its baseline and its group sizes both depend on its state."""
    return Recipe(
        state={"baseline": 0.0, "seen": np.zeros(0, int)},
        plan=lambda state, tasks, size: [size + (task in state["seen"]) for task in tasks],
        advantage=lambda batch: batch.steps.totals() - batch.state["baseline"] - 0.1,
        next_state=lambda batch: {
            "baseline": float(rate * batch.state["baseline"] + batch.steps.reward.mean()),
            "seen": np.union1d(batch.state["seen"], [episode.job.task for episode in batch.episodes]),
        },
    )
