"""Passes over a set of terms, through the prefix forest: their scores, or the gradient of their losses."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture, Decoder, Weights
from agentrl_models.sharding import row_shards, sharding, weight_shardings
from jax import Array
from jax.sharding import Mesh

from agentrl_jax.learner.packing import Rows, pack
from agentrl_jax.learner.scoring import Outputs, score
from agentrl_jax.terms import Loss, Scored, Scores, Teacher, Terms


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
        self.architecture, self._dtype, self._temperature = model.architecture, model.dtype, temperature
        self.losses, self.mesh, self.row_tokens = tuple(losses), mesh, row_tokens
        self.shardings = weight_shardings(model.architecture, mesh)
        build = partial(Decoder, model.architecture, dtype=model.dtype, remat=model.remat)

        def scores(weights: Weights, rows: Rows) -> tuple[Outputs, Array]:
            return score(build(weights), rows, temperature)

        def objective(
            weights: Weights, rows: Rows, columns: dict[str, Any], teacher: Teacher | None, on_policy: Array
        ) -> tuple[Array, Any]:
            outputs, _ = score(build(weights), rows, temperature, teacher)
            columns = columns | outputs._asdict() | {"mask": rows.mask, "step": rows.step}
            term_weights = columns.pop("weights")
            columns["old_logp"] = jnp.where(on_policy, jax.lax.stop_gradient(outputs.logp), columns["old_logp"])
            scored = Scored(**columns)
            parts = [
                jnp.where(weight != 0, weight * loss.per_term(scored), 0).sum()
                for loss, weight in zip(self.losses, term_weights, strict=True)
            ]
            return jnp.stack(parts).sum(), (parts, outputs)

        self._scores = jax.jit(scores)
        self._gradient = jax.jit(jax.grad(objective, has_aux=True), out_shardings=(self.shardings, None))

    def for_scoring(self, architecture: Architecture) -> "Passes":
        """The same passes for another model."""
        model = Decoder(architecture, {}, dtype=self._dtype)
        return Passes(model, (), self.mesh, temperature=self._temperature, row_tokens=self.row_tokens)

    def scores(self, weights: Weights, terms: Terms, mask: np.ndarray | None = None, *, hidden: bool = False) -> Scores:
        """Score the tokens of `mask`, by default every term, under any weights of this architecture."""
        mask = terms.mask if mask is None else mask
        results, states = [], np.zeros((mask.sum() * hidden, len(weights["norm"])), np.float32)
        places = np.cumsum(mask).reshape(mask.shape) - 1
        for rows, placed in self._micro_batches(terms, mask):
            outputs, at_terms = self._scores(weights, placed)
            results.append((rows, jax.device_get(outputs)))
            if hidden:
                states[places[rows.step, rows.position][rows.mask]] = np.asarray(at_terms)[rows.mask]
        return _collect(mask, results)._replace(hidden=states if hidden else None)

    def gradient(self, weights: Weights, terms: Terms, *, on_policy: bool = False) -> Gradient:
        """The gradient of the summed losses. With `on_policy`, the old log-probs are the learner's own, detached."""
        term_weights = [np.asarray(loss.weights(terms), np.float32) for loss in self.losses]
        # Whole turns stay, since a loss may couple a turn's tokens.
        needed = terms.mask & np.any([weight.any(axis=1) for weight in term_weights], axis=0)[:, None]
        columns = {name: getattr(terms, name) for name in ("old_logp", "coefficient", "is_action", "signals")}
        columns |= {"weights": term_weights, "episode": np.broadcast_to(terms.episode[:, None], needed.shape)}

        total, sums, results, nodes = None, np.zeros(len(self.losses)), [], 0
        for rows, placed in self._micro_batches(terms, needed):
            at_terms, teacher = _at_terms(columns, rows), terms.teacher
            if teacher:
                teacher = teacher._replace(hidden=self._place(teacher.hidden[at_terms["signals"]["teacher_place"]]))
            part, (losses, scores) = self._gradient(weights, placed, self._place(at_terms), teacher, on_policy)
            total = part if total is None else _add(total, part)
            del part
            sums += jax.device_get(losses)  # also keeps the devices from queueing a gradient for every micro-batch
            results.append((rows, scores))
            nodes += int(np.count_nonzero(rows.end))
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


def _collect(mask: np.ndarray, results: Sequence[tuple[Rows, Outputs]]) -> Scores:
    tables = np.zeros((2, *mask.shape), np.float32)
    for rows, scores in results:
        tables[:, rows.step[rows.mask], rows.position[rows.mask]] = np.array(jax.device_get(scores[:2]))[:, rows.mask]
    return Scores(tables[0], tables[1], mask)
