"""The config section that chooses a method and its loss."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat

from agentrl_jax.settings import Settings

LOSSES = {
    name: f"agentrl_jax.kernels.losses:{name}"
    for name in ("ppo", "dgpo", "maspo", "gppo", "ce_gppo", "aspo", "gspo", "cispo", "sapo")
}


class AlgorithmSettings(Settings):
    name: str = "gigpo"
    """One of `agentrl-jax methods`, or `path/file.py:function`: an advantage kernel, or a maker of a `Recipe`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The method's options, such as `gamma`."""
    loss: str | None = None
    """A surrogate of `agentrl_jax.losses`, or `path/file.py:function`. By default, the method's own."""
    loss_args: dict[str, Any] = Field(default_factory=dict)
    """The surrogate's options, such as `eps_high`."""
    reduction: (
        Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "fixed-length", "action-mean"] | None
    ) = None
    """A sequence is a turn. By default, the reduction that the surrogate or the method was published with."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL loss to the initial model, which is held in memory if this is not 0."""
    kl_estimator: Literal["k2", "k3"] = "k3"
    """See `losses.kl`."""
    entropy: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
