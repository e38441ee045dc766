"""The decoder: pre-norm blocks with grouped-query attention, rotary positions and a gated MLP."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from agentrl_models._flax import nnx
from agentrl_models.attention import forest_attention
from agentrl_models.config import Architecture, ModelError
from agentrl_models.numerics import linear

Weights = dict[str, Array]
Cache = TypeVar("Cache")
DTYPES = ("bfloat16", "float32")


class Decoder(nnx.Module):
    """A causal language model. `dtype` is that of the products' inputs; all else is computed in float32.

    With `remat`, the backward pass recomputes each layer from its input instead of keeping its activations.
    """

    def __init__(
        self, architecture: Architecture, weights: Weights, *, dtype: str = "bfloat16", remat: bool = False
    ) -> None:
        self.architecture, self.dtype, self.remat = architecture, jnp.dtype(dtype).name, remat
        if self.dtype not in DTYPES:
            raise ModelError(f"dtype must be one of {DTYPES}, not {dtype!r}")
        self.params = nnx.Dict({name: nnx.Param(value) for name, value in weights.items()})

    @property
    def weights(self) -> Weights:
        """The parameters as a plain pytree, named as in `Architecture.tensors`."""
        return {name: param.get_value() for name, param in self.params.items()}

    @property
    def head(self) -> Float[Array, "vocabulary hidden"]:
        return self.weights[self.architecture.head]

    def __call__(self, token_ids: ArrayLike) -> Float[Array, "batch tokens vocabulary"]:
        """Next-token logits of causal rows."""
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 2:
            raise ValueError(f"token_ids must be [batch, tokens], not {tokens.shape}")
        if not isinstance(tokens, jax.core.Tracer) and not np.isin(tokens, range(self.architecture.vocabulary)).all():
            raise ValueError(f"token_ids must be integers from 0 to {self.architecture.vocabulary - 1}")
        return _causal_logits(self, tokens)

    def forest(
        self, tokens: Int[Array, "rows nodes"], depth: Int[Array, "rows nodes"], end: Int[Array, "rows nodes"]
    ) -> Float[Array, "rows nodes hidden"]:
        """Final hidden states of rows of prefix trees (see `agentrl_models.forest`)."""
        attention = forest_attention(end, self.dtype)
        return self.transform(tokens, depth, lambda q, k, v, layer, cache: (attention(q, k, v), cache), None)[0]

    def transform(
        self,
        tokens: Int[Array, "*tokens"],
        positions: Int[Array, "*tokens"],
        attention: Callable[[Array, Array, Array, Array, Cache], tuple[Array, Cache]],
        cache: Cache,
    ) -> tuple[Float[Array, "*tokens hidden"], Cache]:
        """Final hidden states, given `attention(scaled queries, keys, values, layer, cache) -> (output, cache)`."""
        arch, weights = self.architecture, self.weights
        frequencies = arch.rope_theta ** -(np.arange(0, arch.head_dim, 2) / arch.head_dim)
        angles = positions[..., None, None] * frequencies.astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def norm(x: Array, scale: Array) -> Array:
            return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + arch.norm_eps) * scale

        def rotate(x: Array) -> Array:
            a, b = jnp.split(x, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        def block(carry: tuple[Array, Cache], layer: tuple[Array, Weights]) -> tuple[tuple[Array, Cache], None]:
            (x, cache), (index, w) = carry, layer

            def project(x: Array, name: str) -> Array:
                y = linear(x, w[name], self.dtype)
                return y + w[f"{name}_bias"] if name in arch.biases else y

            h = norm(x, w["attention_norm"])
            q, k, v = (project(h, name).reshape(*tokens.shape, -1, arch.head_dim) for name in "qkv")
            if arch.qk_norm:
                q, k = norm(q, w["q_norm"]), norm(k, w["k_norm"])
            mixed, cache = attention(rotate(q) * arch.head_dim**-0.5, rotate(k), v, index, cache)
            x += project(mixed.reshape(*tokens.shape, -1), "o")
            h = norm(x, w["mlp_norm"])
            return (x + project(jax.nn.silu(project(h, "gate")) * project(h, "up"), "down"), cache), None

        stacked = {name: weights[name] for name, tensor in arch.tensors().items() if tensor.stacked}
        x = weights["embed"][tokens].astype(jnp.float32)
        if self.dtype != "float32":  # as a sampler that holds narrow weights sees them; the gradient stays float32
            x += jax.lax.stop_gradient(x.astype(self.dtype) - x)
        step: Any = jax.checkpoint(block, prevent_cse=False) if self.remat else block
        (x, cache), _ = jax.lax.scan(step, (x, cache), (jnp.arange(arch.layers), stacked))
        return norm(x, weights["norm"]), cache


@jax.jit
def _causal_logits(model: Decoder, tokens: Array) -> Array:
    depth = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    hidden = model.forest(tokens, depth, jnp.full(tokens.shape, tokens.shape[1]))
    return linear(hidden, model.head, model.dtype, "oi")


def distribution(
    hidden: Float[Array, "*sites hidden"],
    head: Float[Array, "candidates hidden"],
    allowed: Bool[Array, "*sites candidates"] | None,
    temperature: ArrayLike,
    dtype: str,
) -> tuple[Float[Array, "*sites candidates"], Float[Array, "*sites"]]:
    """Log-probabilities and entropy of the next token, among the `allowed` rows of `head` (all if None)."""
    logits = linear(hidden, head, dtype, "oi") / temperature
    if allowed is not None:
        logits = jnp.where(allowed, logits, -1e30)  # finite, so that p * log p is 0 and not NaN
    logp = jax.nn.log_softmax(logits)
    return logp, -(jnp.exp(logp) * logp).sum(axis=-1)


def candidate_table(choices: Sequence[tuple[int, ...]], sites: int) -> tuple[np.ndarray, np.ndarray]:
    """For `distribution`: the ids that any site allows, padded to one of a few sizes, and which each site allows."""
    ids = sorted({token for allowed in set(choices) for token in allowed})
    column = {token: index for index, token in enumerate(ids)}
    size = 64
    while size < len(ids):
        size *= 4
    allowed = np.zeros((sites, size), bool)
    for site, tokens in enumerate(choices):
        allowed[site, [column[token] for token in tokens]] = True
    return np.array(ids + [0] * (size - len(ids)), np.int32), allowed


def inference_weights(architecture: Architecture, weights: Weights, dtype: str) -> Weights:
    """The weights with every matrix already in the products' dtype: the same outputs from less memory."""
    tensors = architecture.tensors()
    return {name: value.astype(dtype) if tensors[name].is_matrix else value for name, value in weights.items()}
