"""Methods that need nothing but the step table."""

from agentrl_jax.algorithms.recipe import Recipe
from agentrl_jax.kernels import advantages
from agentrl_jax.kernels.advantages.grouped import EpisodeStats, Mode
from agentrl_jax.kernels.types import Fraction, NonNegative

_DUAL_CLIP = {"dual_clip": 3.0}  # as in GiGPO's training, and in its GRPO baseline


def grpo(
    *, mode: Mode = "mean_std_norm", invalid_penalty: NonNegative = 0.1, episode_stats: EpisodeStats = "trajectories"
) -> Recipe:
    """GRPO (arXiv 2402.03300). Each episode counts once in its group's baseline."""
    options = locals().copy()
    return Recipe(advantage=lambda batch: advantages.episode_advantage(batch.steps, **options), loss_args=_DUAL_CLIP)


def gigpo(
    *,
    gamma: Fraction = 0.95,
    omega: NonNegative = 1.0,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
    episode_stats: EpisodeStats = "rows",
) -> Recipe:
    """GiGPO (arXiv 2505.10978). Each turn counts once in its group's baseline, as in the authors' code."""
    options = locals().copy()
    return Recipe(advantage=lambda batch: advantages.gigpo(batch.steps, **options), loss_args=_DUAL_CLIP)
