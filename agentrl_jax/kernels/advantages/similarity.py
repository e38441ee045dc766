"""Step advantages from steps with similar features: ProxMO and BiPACE. Rows of two tasks are never compared."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from agentrl_jax.kernels.advantages.episode import Singleton
from agentrl_jax.kernels.advantages.grouped import Mode, deviation, episode_advantage, penalized, step_advantage
from agentrl_jax.kernels.contract import kernel
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.kernels.types import Features, Fraction, Ids, NonNegative, Positive, Values

_TILE, _CENTROID_TILE = 64, 16


def _by_task(steps: Steps, *keys: Ids) -> tuple[Ids, Ids, Ids]:
    """An order that makes each task contiguous, and for each row in that order where its task starts and ends."""
    tasks = steps.group().ids  # a filler row is a task of its own
    order = jnp.lexsort((*reversed(keys), tasks))
    sizes = jnp.zeros_like(tasks).at[tasks].add(1)
    end = jnp.cumsum(sizes)[tasks[order]].astype(tasks.dtype)
    return order, end - sizes[tasks[order]], end


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def _soft_deviation(steps: Steps, z: Features, returns: Values, temperature: float) -> Values:
    """`sum_j W_ij * (G_i - G_j)`, from only the tiles of the similarity matrix that touch a task's block."""
    order, start, end = _by_task(steps)

    def tiled(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % _TILE)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return padded.reshape(len(padded) // _TILE, _TILE, *x.shape[1:])

    z, returns = tiled(z[order]), tiled(returns[order])

    def row_tile(rows: tuple[Array, ...]) -> Array:
        own_z, own_returns, start, end = rows
        ceiling = jnp.linalg.norm(own_z, axis=1, keepdims=True)  # no similarity exceeds it

        def add(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            columns = tile * _TILE + jnp.arange(_TILE)
            inside = (start[:, None] <= columns) & (columns < end[:, None])
            weights = jnp.where(inside, jnp.exp((_dot(own_z, z[tile].T) - ceiling) / temperature), 0)
            return sums[0] + (weights * (own_returns[:, None] - returns[tile])).sum(axis=1), sums[1] + weights.sum(
                axis=1
            )

        zeros = jnp.zeros_like(own_returns + ceiling[:, 0])
        weighted, weight = jax.lax.fori_loop(start[0] // _TILE, (end[-1] - 1) // _TILE + 1, add, (zeros, zeros))
        return weighted / jnp.maximum(weight, jnp.finfo(weight.dtype).tiny)

    result = jax.lax.map(row_tile, (z, returns, tiled(start), tiled(end))).ravel()[: len(order)]
    return jnp.zeros_like(result).at[order].set(result)


@kernel
def proxmo(
    steps: Steps,
    features: Features,
    *,
    gamma: Fraction = 0.95,
    alpha: Positive = 4.0,
    target_range: NonNegative = 0.05,
    step_weight: NonNegative = 1.0,
    temperature: Positive = 0.1,
    singleton: Singleton = "zero",
) -> Values:
    """ProxMO (arXiv 2602.19225): `A = w * (R - mean over the task's rows) + step_weight * (G_i - sum_j W_ij * G_j)`.

    W is the softmax over the task's steps of `cosine(features) / temperature`; the authors' features are `tfidf` of
    the observations. `w = 1 + beta * (sigmoid(x) - 0.5)`, where x is `(1 - p) ** alpha` for a success and
    `-(p ** alpha)` for a failure, and `beta = target_range / (sigmoid(1) - 0.5)`. p is the task's success rate if
    the steps have `success`. If not, it is the mean of R clipped to [0, 1] and a success has R > 0.5, as in the
    authors' code, where a reward of 10 saturates it.

    >>> from agentrl_jax.kernels.text import tfidf
    >>> steps = Steps.from_rows(task="tt", episode="ab", turn=[0, 0], state="xy", reward=[1, 0])
    >>> proxmo(steps, tfidf(["a red door", "the red door"]), target_range=0, temperature=1e9).tolist()
    [1.0, -1.0]
    """
    tasks, totals = steps.group(), steps.totals()
    lone = (tasks.size() == 1) & (singleton == "raw")
    if steps.success is None:
        success, p = totals > 0.5, jnp.clip(jnp.where(lone, 0, tasks.mean(totals)), 0, 1)
    else:
        success = steps.success.astype(bool)
        p = tasks.counting(steps.turn == 0).mean(success.astype(totals.dtype))
    surprise = jax.nn.sigmoid(jnp.where(success, (1 - p) ** alpha, -(p**alpha)))
    weight = 1 + target_range * (surprise - 0.5) / (jax.nn.sigmoid(1.0) - 0.5)
    episode = weight * jnp.where(lone, totals, tasks.center(totals))
    if features.shape[1] == 0:
        return episode
    z = features / (jnp.linalg.norm(features, axis=1, keepdims=True) + 1e-8)
    return episode + step_weight * _soft_deviation(steps, z, steps.returns(gamma), temperature)


def _unit(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-30)


@kernel
def bipace_clusters(steps: Steps, features: Features, *, radius: NonNegative = 0.1) -> Ids:
    """State ids by greedy clustering, after BiPACE (arXiv 2606.25556), whose code is not public.

    A step joins its task's nearest centroid if `1 - cosine <= radius`, or else founds a cluster. Our choices: steps
    are scanned in (episode, turn) order, a centroid is its members' sum, ties go to the older cluster, and the
    comparison has 1e-6 of slack. The id is the cluster's rank by age within its task.

    >>> steps = Steps.from_rows(task="ttt", episode="abc", turn=[0, 0, 0], state="xyz", reward=[0, 0, 0])
    >>> bipace_clusters(steps, [[1.0, 0.0], [0.0, 1.0], [5.0, 0.1]]).tolist()
    [0, 1, 0]
    """
    order, start, _ = _by_task(steps, steps.episode, steps.turn)
    points = _unit(features[order])

    def place(state: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (sums, count), (point, first) = state, row
        count = jnp.where(first, 0, count)  # the next task reuses the table

        def nearest(tile: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            clusters = tile * _CENTROID_TILE + jnp.arange(_CENTROID_TILE, dtype=count.dtype)
            centroids = _unit(jax.lax.dynamic_slice_in_dim(sums, clusters[0], _CENTROID_TILE))
            cosines = jnp.where(clusters < count, _dot(centroids, point), -jnp.inf)
            better = cosines.max() > best[0]
            return jnp.maximum(cosines.max(), best[0]), jnp.where(better, clusters[cosines.argmax()], best[1])

        none = jnp.zeros_like(point.sum()) - jnp.inf, count
        cosine, cluster = jax.lax.fori_loop(jnp.zeros_like(count), -(-count // _CENTROID_TILE), nearest, none)
        joins = 1 - cosine <= radius + 1e-6
        cluster = jnp.where(joins, cluster, count)
        return (sums.at[cluster].set(jnp.where(joins, sums[cluster], 0) + point), count + ~joins), cluster

    table = jnp.pad(jnp.zeros_like(points), [(0, _CENTROID_TILE), (0, 0)])
    firsts = start == jnp.arange(len(start))
    _, clusters = jax.lax.scan(place, (table, jnp.zeros_like(start[0])), (points, firsts))
    return jnp.zeros_like(clusters).at[order].set(clusters)


@kernel
def bipace(
    steps: Steps,
    features: Features,
    *,
    radius: NonNegative = 0.1,
    variant: Literal["q", "diff_peer", "bigpo"] = "q",
    gamma: Fraction = 0.95,
    omega: NonNegative = 1.0,
    mode: Mode = "mean_std_norm",
    invalid_penalty: NonNegative = 0.1,
) -> Values:
    """After BiPACE (arXiv 2606.25556): `A = A_E + omega * A_S`, with A_S taken within `bipace_clusters`.

    `features` are the actor's hidden states. "q" is `mean(Q of the steps with this action) - mean(Q)`, "diff_peer"
    is `Q - mean(Q of the steps with another action)`, and "bigpo" is GiGPO's step term. Our choices: Q and A_E are
    GiGPO's, the first two variants are not divided by a std, and they give 0 in a cluster with one action.

    >>> rows = dict(task="ttt", episode="abc", turn=[0, 0, 0], state="xxx", reward=[4, 2, 0], action="llr")
    >>> bipace(Steps.from_rows(**rows), [[1.0], [1.0], [1.0]], mode="mean_norm").tolist()
    [3.0, 1.0, -4.0]
    """
    steps = steps.replace(state=bipace_clusters(steps, features, radius=radius))
    episode = episode_advantage(steps, mode=mode, invalid_penalty=invalid_penalty)
    if variant == "bigpo":
        return episode + omega * step_advantage(steps, gamma=gamma, mode=mode, invalid_penalty=invalid_penalty)
    if steps.action is None:
        raise ValueError(f"bipace: variant {variant!r} needs steps.action; pass action= to Steps.from_rows")
    clusters, alike = steps.group(steps.state), steps.group(steps.state, steps.action)
    centred, _ = deviation(clusters, penalized(steps, steps.returns(gamma), invalid_penalty), "mean_norm", 1, 0)
    others = clusters.size() - alike.size()
    # The centred returns of the other actions sum to minus those of this one.
    step = alike.mean(centred) if variant == "q" else centred + alike.sum(centred) / jnp.maximum(others, 1)
    return episode + omega * jnp.where(others > 0, step, 0)
