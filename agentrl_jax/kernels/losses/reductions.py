"""From a loss for each token to one number."""

from typing import Literal

import jax
import jax.numpy as jnp

from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.segments import Groups, group, token_mean
from agentrl_jax.kernels.shards import total
from agentrl_jax.kernels.types import AxisName, CellMask, Cells, Positive, Scalar, TokenIds, TokenMask, Tokens

Reduction = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "fixed-length", "action-mean"]


def row_groups(segments: TokenIds, mask: TokenMask) -> Groups:
    """Within each row, the tokens that share a segment id. Apply the methods of `Groups` under `vmap`."""
    return jax.vmap(lambda ids, mask: group(ids, mask=mask))(segments, mask)


def segment_mean(x: Tokens, mask: TokenMask, segments: TokenIds | None) -> Tokens:
    """For each token, the mean over its segment, or over its row if there are no segments."""
    return token_mean(x, mask)[:, None] if segments is None else jax.vmap(Groups.mean)(row_groups(segments, mask), x)


@kernel
def reduction_weights(
    mask: CellMask,
    reduction: Reduction = "token-mean",
    *,
    actions: TokenIds | None = None,
    max_length: Positive | None = None,
    axis_name: AxisName = None,
) -> Cells:
    """The weights of a reduction, which is always `sum(weights * x)`. B is the number of rows that have a token.

    - "token-mean": `1 / tokens`.
    - "seq-mean-token-mean": `1 / (B * tokens of the row)`.
    - "seq-mean-token-sum": `1 / B`.
    - "fixed-length" (Dr.GRPO, arXiv 2503.20783): `1 / (B * max_length)`.
    - "action-mean" (FACTOR, arXiv 2608.07118): `1 / (actions * tokens of the action)`. `actions` tells a row's
      actions apart, and is negative on other tokens. Without it, each row is one action.

    Compute them on the whole batch, and any split into micro-batches gives the same sum.

    >>> reduction_weights([[1, 0], [1, 1]], "seq-mean-token-mean").tolist()
    [[0.5, 0.0], [0.25, 0.25]]
    """
    ones = mask.astype(float)
    if actions is not None and actions.shape != mask.shape:
        raise ValueError(f"actions has shape {list(actions.shape)}, but mask has {list(mask.shape)}")
    if reduction == "token-mean":
        return ones / jnp.maximum(total(mask, axis_name), 1)
    if mask.ndim != 2:
        raise ValueError(f"for {reduction}, mask must have shape [rows, tokens], not {list(mask.shape)}")
    if reduction == "action-mean" and actions is not None:
        groups = row_groups(actions, mask & (actions >= 0))
        count = total(groups.mask & (groups.ids == jnp.arange(mask.shape[1])), axis_name)
        return ones * groups.mask / jnp.maximum(jax.vmap(Groups.size)(groups), 1) / jnp.maximum(count, 1)
    weights = ones / jnp.maximum(total(mask.any(axis=1), axis_name), 1)
    if reduction == "seq-mean-token-sum":
        return weights
    if reduction != "fixed-length":
        return weights / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
    if max_length is None:
        raise ValueError("fixed-length needs max_length, a constant such as the longest reply allowed")
    return weights / max_length


@kernel(grad="per_token")
def reduce(
    per_token: Cells,
    mask: CellMask,
    reduction: Reduction = "token-mean",
    *,
    actions: TokenIds | None = None,
    max_length: Positive | None = None,
    axis_name: AxisName = None,
) -> Scalar:
    """`sum(reduction_weights(mask, ...) * per_token)`, as in verl; 0 if the mask is empty.

    With `axis_name`, every shard gets the loss of the whole batch.

    >>> reduce([[4.0, 0.0, 0.0], [0.0, 0.0, 0.0]], [[1, 0, 0], [1, 1, 1]], "token-mean").item()
    1.0
    """
    weights = reduction_weights(mask, reduction, actions=actions, max_length=max_length, axis_name=axis_name)
    return total(weights.astype(per_token.dtype) * per_token, axis_name)
