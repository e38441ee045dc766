from agentrl_jax.kernels.advantages.episode import dapo_filter, dapo_length_penalty, dr_grpo, grpo, per_step, rloo
from agentrl_jax.kernels.advantages.grouped import discounted_returns, episode_advantage, gigpo, hgpo, step_advantage
