"""Passes over a set of terms, through the prefix forest: their scores, or the gradient of their losses."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from agentrl_models import Architecture, Decoder, Weights
from agentrl_models.sharding import abstract_trained, row_shards, sharding, weight_shardings
from jax import Array

from agentrl_jax import hosts
from agentrl_jax.learner.packing import Rows, pack
from agentrl_jax.learner.scoring import Outputs, score
from agentrl_jax.terms import Loss, Scored, Scores, Teacher, Terms


class Gradient(NamedTuple):
    gradient: Weights | None  # None if no term has any weight
    losses: dict[str, float]
    scores: Scores
    clipped: float  # the share of the surrogate's terms to which it gave no gradient
    nodes: int  # tokens computed, without padding
    tokens: int  # what one row for each turn would have computed


class Passes:
    """Compiled once for each row length. Only the architecture and options of `model` are kept, not its weights."""

    def __init__(
        self,
        model: Decoder,
        losses: Sequence[Loss],
        mesh: Any,
        *,
        temperature: float,
        row_tokens: int,
        longest: int = 0,
    ) -> None:
        self.architecture, self._dtype, self._temperature = model.architecture, model.dtype, temperature
        self.losses, self.mesh, self.sizes = tuple(losses), mesh, {"row_tokens": row_tokens, "longest": longest}
        self.shardings = weight_shardings(model.architecture, mesh)
        trained = abstract_trained(model.architecture, mesh)
        places = {name: self.shardings[name] for name in trained}
        build = partial(Decoder, model.architecture, dtype=model.dtype, remat=model.remat, mesh=mesh)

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
            counts = [_clipped(x, scored, w != 0) for x, w in zip(self.losses, term_weights, strict=True) if x.clips]
            return jnp.stack(parts).sum(), (jnp.append(jnp.stack(parts), sum(counts, jnp.zeros(2))), outputs)

        def accumulate(total: Weights, weights: Weights, *batch: Any) -> tuple[Weights, Any]:
            """Each layer's gradient is added into `total` as it appears, so no second copy of the whole exists."""
            own = {name: weights[name] for name in total}
            _, pull_back, found = jax.vjp(lambda own: objective(weights | own, *batch), own, has_aux=True)
            sums = jax.tree.map(jax.new_ref, total)
            pull_back.with_refs(sums)(jnp.float32(1))  # type: ignore[attr-defined]
            return jax.tree.map(jax.freeze, sums), found

        self._scores = jax.jit(scores, out_shardings=(sharding(mesh), sharding(mesh, "rows")))
        self._zeros = jax.jit(lambda: optax.tree.zeros_like(trained), out_shardings=places)
        self.accumulate = jax.jit(accumulate, donate_argnums=0, out_shardings=(places, sharding(mesh)))

    def for_scoring(self, architecture: Architecture) -> "Passes":
        """The same passes for another model."""
        model = Decoder(architecture, {}, dtype=self._dtype)
        return Passes(model, (), self.mesh, temperature=self._temperature, **self.sizes)

    def scores(self, weights: Weights, terms: Terms, mask: np.ndarray | None = None, *, hidden: bool = False) -> Scores:
        """Score the tokens of `mask`, by default every term, under any weights of this architecture."""
        mask = terms.mask if mask is None else mask
        results, states = [], np.zeros((mask.sum() * hidden, len(weights["norm"])), np.float32)
        places = np.cumsum(mask).reshape(mask.shape) - 1
        for rows, placed in self._micro_batches(terms, mask):
            outputs, at_terms = self._scores(weights, placed)
            results.append((rows, jax.device_get(outputs)))
            if hidden:
                everywhere = np.asarray(jax.device_put(at_terms, sharding(self.mesh)))
                states[places[rows.step, rows.position][rows.mask]] = everywhere[rows.mask]
        return _collect(mask, results)._replace(hidden=states if hidden else None)

    def gradient(self, weights: Weights, terms: Terms, *, on_policy: bool = False) -> Gradient:
        """The gradient of the summed losses. With `on_policy`, the old log-probs are the learner's own, detached."""
        term_weights = [np.asarray(loss.weights(terms), np.float32) for loss in self.losses]
        # Whole turns stay, since a loss may couple a turn's tokens.
        needed = terms.mask & np.any([weight.any(axis=1) for weight in term_weights], axis=0)[:, None]
        columns = {name: getattr(terms, name) for name in ("old_logp", "coefficient", "is_action", "signals")}
        columns |= {"weights": term_weights, "episode": np.broadcast_to(terms.episode[:, None], needed.shape)}

        total, sums, results, nodes = None, [np.zeros(len(self.losses) + 2)], [], 0
        for rows, placed in self._micro_batches(terms, needed):
            at_terms, teacher = _at_terms(columns, rows), terms.teacher
            if teacher:
                teacher = teacher._replace(hidden=self._place(teacher.hidden[at_terms["signals"]["teacher_place"]]))
            batch = placed, self._place(at_terms), teacher, on_policy
            jax.block_until_ready(total)  # the host lays out one micro-batch ahead, and no more
            total, (losses, scores) = self.accumulate(total or self._zeros(), weights, *batch)
            sums.append(losses)
            results.append((rows, scores))
            nodes += int(np.count_nonzero(rows.end))
        *values, clipped, weighted = np.sum(jax.device_get(sums), axis=0).tolist()
        named = {loss.name: value for loss, value in zip(self.losses, values, strict=True)}
        tokens = sum(len(t.prompt) + len(t.reply) for t, row in zip(terms.turns, needed, strict=True) if row.any())
        return Gradient(total, named, _collect(needed, results), clipped / max(weighted, 1), nodes, tokens)

    def _micro_batches(self, terms: Terms, mask: np.ndarray) -> Iterator[tuple[Rows, Rows]]:
        """Every host has all the turns, so all lay out the same rows, and each gives its devices theirs."""
        lengths = np.array([len(turn.prompt) for turn in terms.turns])
        hosts.check_agreement("which tokens to compute; see `Trainer.once`", mask, lengths)
        for rows in pack(terms.turns, mask, rows=row_shards(self.mesh), **self.sizes):
            candidates = self._place(rows.candidates, None)
            yield rows, self._place(rows._replace(candidates=None))._replace(candidates=candidates)

    def _place(self, tree: Any, axis: str | None = "rows") -> Any:
        return jax.tree.map(lambda x: hosts.place(x, sharding(self.mesh, axis)), tree)


def _clipped(loss: Loss, scored: Scored, weighted: Array) -> Array:
    scored = jax.lax.stop_gradient(scored)
    slope = jax.grad(lambda logp: jnp.where(weighted, loss.per_term(scored._replace(logp=logp)), 0).sum())(scored.logp)
    return jnp.stack([(weighted & (slope == 0)).sum(), weighted.sum()])


def _at_terms(columns: Any, rows: Rows) -> Any:
    return jax.tree.map(lambda x: np.where(rows.mask, x[rows.step, rows.position], np.zeros((), x.dtype)), columns)


def _collect(mask: np.ndarray, results: Sequence[tuple[Rows, Outputs]]) -> Scores:
    tables = np.zeros((2, *mask.shape), np.float32)
    for rows, scores in results:
        tables[:, rows.step[rows.mask], rows.position[rows.mask]] = np.array(jax.device_get(scores[:2]))[:, rows.mask]
    return Scores(tables[0], tables[1], mask)
