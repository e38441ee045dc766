"""Passes over a set of terms, through the prefix forest: their scores, or the gradient of their losses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Decoder, Weights
from agentrl_models.sharding import row_shards, sharding, weight_shardings
from jax import Array
from jax.sharding import Mesh

from agentrl_jax.learner.packing import Rows, pack
from agentrl_jax.learner.scoring import score
from agentrl_jax.terms import Loss, Scored, Terms


class Scores(NamedTuple):
    """[steps, tokens] on the host, 0 outside `mask`."""

    logp: np.ndarray
    entropy: np.ndarray
    mask: np.ndarray


class Gradient(NamedTuple):
    gradient: Weights | None  # None if no term has any weight
    losses: dict[str, float]
    scores: Scores
    nodes: int  # tokens computed, without padding
    tokens: int  # what one row for each turn would have computed


@partial(jax.jit, donate_argnums=0)
def _add(total: Weights, part: Weights) -> Weights:
    return jax.tree.map(jnp.add, total, part)


class Passes:
    """Compiled once for each row length. Only the architecture and options of `model` are kept, not its weights."""

    def __init__(
        self, model: Decoder, losses: Sequence[Loss], mesh: Mesh, *, temperature: float, row_tokens: int
    ) -> None:
        self.losses, self.mesh, self.row_tokens = tuple(losses), mesh, row_tokens
        self.shardings = weight_shardings(model.architecture, mesh)
        build = partial(Decoder, model.architecture, dtype=model.dtype, remat=model.remat)

        def scores(weights: Weights, rows: Rows) -> tuple[Array, Array]:
            return score(build(weights), rows, temperature)

        def objective(weights: Weights, rows: Rows, columns: dict[str, Any], on_policy: Array) -> tuple[Array, Any]:
            logp, entropy = scores(weights, rows)
            columns = dict(columns)
            term_weights = columns.pop("weights")
            columns["old_logp"] = jnp.where(on_policy, jax.lax.stop_gradient(logp), columns["old_logp"])
            scored = Scored(logp, entropy, mask=jnp.asarray(rows.mask), step=jnp.asarray(rows.step), **columns)
            parts = [
                jnp.where(weight != 0, weight * loss.per_term(scored), 0).sum()
                for loss, weight in zip(self.losses, term_weights, strict=True)
            ]
            return jnp.stack(parts).sum(), (parts, (logp, entropy))

        self._scores = jax.jit(scores)
        self._gradient = jax.jit(jax.grad(objective, has_aux=True), out_shardings=(self.shardings, None))

    def scores(self, weights: Weights, terms: Terms) -> Scores:
        """Score every term without a gradient, under the policy's weights or any others of its architecture."""
        batches = self._micro_batches(terms, terms.mask)
        return _collect(terms.mask, [(rows, self._scores(weights, placed)) for rows, placed in batches])

    def gradient(
        self, weights: Weights, terms: Terms, *, on_policy: bool = False, progress: Callable[[], None] = lambda: None
    ) -> Gradient:
        """The gradient of the summed losses. With `on_policy`, the old log-probs are the learner's own, detached."""
        term_weights = [np.asarray(loss.weights(terms), np.float32) for loss in self.losses]
        # Whole turns stay, since a loss may couple a turn's tokens.
        needed = terms.mask & np.any([weight.any(axis=1) for weight in term_weights], axis=0)[:, None]
        columns = {name: getattr(terms, name) for name in ("old_logp", "coefficient", "is_action", "signals")}
        columns |= {"weights": term_weights, "episode": np.broadcast_to(terms.episode[:, None], needed.shape)}

        total, sums, results, nodes = None, np.zeros(len(self.losses)), [], 0
        for rows, placed in self._micro_batches(terms, needed):
            part, (losses, scores) = self._gradient(weights, placed, self._place(_at_terms(columns, rows)), on_policy)
            total = part if total is None else _add(total, part)
            del part
            sums += jax.device_get(losses)  # also keeps the devices from queueing a gradient for every micro-batch
            results.append((rows, scores))
            nodes += int(np.count_nonzero(rows.end))
            progress()
        named = {loss.name: float(value) for loss, value in zip(self.losses, sums, strict=True)}
        tokens = sum(len(t.prompt) + len(t.reply) for t, row in zip(terms.turns, needed, strict=True) if row.any())
        return Gradient(total, named, _collect(needed, results), nodes, tokens)

    def _micro_batches(self, terms: Terms, mask: np.ndarray) -> Iterator[tuple[Rows, Rows]]:
        for rows in pack(terms.turns, mask, row_tokens=self.row_tokens, rows=row_shards(self.mesh)):
            candidates = jax.device_put(rows.candidates, sharding(self.mesh))
            yield rows, self._place(rows._replace(candidates=None))._replace(candidates=candidates)

    def _place(self, tree: Any) -> Any:
        return jax.device_put(tree, sharding(self.mesh, "rows"))


def _at_terms(columns: Any, rows: Rows) -> Any:
    return jax.tree.map(lambda x: np.where(rows.mask, x[rows.step, rows.position], np.zeros((), x.dtype)), columns)


def _collect(mask: np.ndarray, results: Sequence[tuple[Rows, tuple[Array, Array]]]) -> Scores:
    tables = np.zeros((2, *mask.shape), np.float32)
    for rows, scores in results:
        tables[:, rows.step[rows.mask], rows.position[rows.mask]] = np.array(jax.device_get(scores))[:, rows.mask]
    return Scores(tables[0], tables[1], mask)
