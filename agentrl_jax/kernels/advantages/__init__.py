"""How much credit each episode or step gets. No gradient flows through an advantage."""

from agentrl_jax.kernels.advantages.episode import dapo_filter, dapo_length_penalty, dr_grpo, grpo, per_step, rloo
from agentrl_jax.kernels.advantages.grouped import discounted_returns, episode_advantage, gigpo, hgpo, step_advantage
from agentrl_jax.kernels.advantages.similarity import bipace, bipace_clusters, proxmo
from agentrl_jax.kernels.advantages.temporal import factor, factor_outcome, gae, reinforce_pp, steppo, whiten
from agentrl_jax.kernels.text import tfidf

__all__ = [
    "bipace",
    "bipace_clusters",
    "dapo_filter",
    "dapo_length_penalty",
    "discounted_returns",
    "dr_grpo",
    "episode_advantage",
    "factor",
    "factor_outcome",
    "gae",
    "gigpo",
    "grpo",
    "hgpo",
    "per_step",
    "proxmo",
    "reinforce_pp",
    "rloo",
    "step_advantage",
    "steppo",
    "tfidf",
    "whiten",
]
