"""The config sections that decide how a batch becomes updates."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from agentrl_jax.settings import Settings

Decay = Annotated[float, Field(ge=0, lt=1)]


class LearnerSettings(Settings):
    minibatches: PositiveInt = 1
    """Updates in an epoch, however many turns the batch has."""
    minibatch_turns: PositiveInt | None = None
    """In place of `minibatches`: one update for about this many turns, as in verl."""
    epochs: PositiveInt = 1
    """Passes over each batch."""
    row_tokens: Annotated[int, Field(ge=16)] | None = None
    """Distinct tokens that a device computes at once; see [sizes](training.md#sizes). The gradient is the same."""
    old_logp: Literal["auto", "sampler", "recompute"] = "auto"
    """The ratio's denominator. See [updates](training.md#updates)."""

    def rows(self, context: int) -> dict[str, int]:
        """The usual and the longest row, as `pack` takes them."""
        return {"row_tokens": self.row_tokens or 2048, "longest": 0 if self.row_tokens else context}


class OptimizerSettings(Settings):
    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's peak rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up. It changes once an iteration."""
    warmup_iterations: NonNegativeInt = 0
    """Iterations over which the rate rises to its peak."""
    decay_iterations: PositiveInt | None = None
    """Iterations after the warm-up over which the rate falls to 0."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, on every weight."""
    beta1: Decay = 0.9
    """Decay of the gradient's mean."""
    beta2: Decay = 0.999
    """Decay of its square."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is scaled down to this norm; 0 turns that off."""

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        # Not `iterations`, which may be raised on resuming and would then rewrite the schedule's past.
        if self.schedule != "constant" and self.decay_iterations is None:
            raise ValueError(f"optimizer.schedule={self.schedule} needs optimizer.decay_iterations")
        return self

    def rate(self, iteration: int) -> float:
        """The learning rate of an iteration, counted from 1."""
        if iteration <= self.warmup_iterations:
            return self.learning_rate * iteration / self.warmup_iterations
        done = min((iteration - self.warmup_iterations - 1) / (self.decay_iterations or 1), 1)
        shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shares[self.schedule]
