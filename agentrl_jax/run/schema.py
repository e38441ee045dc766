"""The whole config. Its defaults are the papers'; a preset overrides them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from agentrl_jax.algorithms.settings import AlgorithmSettings
from agentrl_jax.learner.settings import LearnerSettings, OptimizerSettings
from agentrl_jax.sampler.settings import EnvSettings, PromptSettings, RewardSettings, RolloutSettings, SamplerSettings
from agentrl_jax.settings import Settings

FORMAT = 1


class ModelSettings(Settings):
    name: Annotated[str, Field(min_length=1)] = "Qwen/Qwen2.5-1.5B-Instruct"
    """A hub name or a folder."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of the products and the KV cache. Weights and optimizer state are always float32."""
    remat: bool = False
    """Recompute each layer in the backward pass, for less memory and a third more work."""


class EvalSettings(Settings):
    every: NonNegativeInt = 5
    """Evaluate before training, at this interval and at the end; 0 turns all three off."""
    episodes: PositiveInt = 128
    """The same ones each time, spread evenly over the split's tasks."""
    temperature: NonNegativeFloat = 0.4
    """0 is greedy."""
    split: str = "test"
    """The held-out split. Training uses `train`."""
    other_splits: list[str] = Field(default_factory=list)
    """Evaluated too, under `eval_SPLIT/`."""


class CheckpointSettings(Settings):
    every: NonNegativeInt = 10
    """Save at this interval and at the end; 0 turns both off."""
    keep: PositiveInt = 2
    """The newest this many are kept."""


class Config(Settings):
    format: int = FORMAT
    """The version of this schema."""
    run_dir: Annotated[str, Field(min_length=1)] | None = None
    """By default a folder under `runs/` that is named after the config, so that the same command resumes."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of tasks, their seeds, sampling and mini-batches."""
    iterations: PositiveInt = 150
    """Rounds of sampling and updating."""
    model: ModelSettings = ModelSettings()
    env: EnvSettings = EnvSettings()
    prompt: PromptSettings = PromptSettings()
    rewards: RewardSettings = RewardSettings()
    rollout: RolloutSettings = RolloutSettings()
    algorithm: AlgorithmSettings = AlgorithmSettings()
    learner: LearnerSettings = LearnerSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    sampler: SamplerSettings = SamplerSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
