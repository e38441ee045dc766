"""Hypothesis strategies for the inputs on which estimators and losses go wrong. All arrays are NumPy."""

from typing import Any, NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st

from agentrl_jax.kernels.steps import Steps

# The mean of several copies of 9.9 or 0.35 misses them in float32.
REWARDS = (0.0, 1.0, 10.0, 9.9, 0.35, -1.0)
POISONS = (np.nan, np.inf, -np.inf, 1e30)
LOG_RATIOS = (0.0, 0.05, -0.05, 0.5, -0.5, 2.0, -2.0, 15.0, -15.0, 100.0, -100.0)

seeds = st.integers(0, 2**32 - 1)


class Episodes(NamedTuple):
    rewards: np.ndarray
    group_ids: np.ndarray


class TokenBatch(NamedTuple):
    """`advantage` is [rows], and the rest [rows, tokens]."""

    logp: np.ndarray
    old_logp: np.ndarray
    advantage: np.ndarray
    mask: np.ndarray
    teacher_logp: np.ndarray
    entropy: np.ndarray


@st.composite
def ragged_groups(draw: st.DrawFn, *, max_groups: int = 4, max_size: int = 8) -> Episodes:
    """Interleaved groups of unequal size with scattered ids, some tied and some of one member."""
    ids = draw(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=max_groups, unique=True))
    rows = []
    for group in ids:
        rewards = draw(st.lists(st.sampled_from(REWARDS), min_size=1, max_size=max_size))
        rows += [(reward, group) for reward in (rewards[:1] * len(rewards) if draw(st.booleans()) else rewards)]
    rewards_column, ids_column = zip(*draw(st.permutations(rows)), strict=True)
    return Episodes(np.array(rewards_column, np.float32), np.array(ids_column, np.int32))


@st.composite
def steps(
    draw: st.DrawFn,
    *,
    min_tasks: int = 1,
    max_tasks: int = 3,
    max_episodes: int = 4,
    max_turns: int = 4,
    states: int = 3,
    dense: bool = True,
    invalid: bool = True,
) -> Steps:
    """Ragged groups of episodes that revisit a few states, which all tasks name alike. Some groups are tied.

    Rows are in (episode, turn) order. With `dense`, turns before the last may pay too. Beside `success` and
    `action`, there are the columns "value" and "features", the latter one-hot in the state.
    """
    reward = st.sampled_from(REWARDS)
    turn = st.tuples(st.integers(0, states - 1), st.integers(0, 1), st.sampled_from((True, True, not invalid)))
    rows: list[tuple[Any, ...]] = []
    for task in range(draw(st.integers(min_tasks, max_tasks))):
        tie = draw(st.sampled_from((None, None, None, 9.9)))
        pays_early = dense and tie is None and draw(st.booleans())
        for episode in range(draw(st.integers(1, max_episodes))):
            turns, outcome = draw(st.lists(turn, min_size=1, max_size=max_turns)), tie or draw(reward)
            paid = [draw(reward) if pays_early else 0.0 for _ in turns[1:]] + [outcome]
            rows += [(task, episode, t, *turns[t], paid[t], outcome > 0.5) for t in range(len(turns))]
    names = "task", "episode", "turn", "state", "action", "valid", "reward", "success"
    table: dict[str, Any] = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    table["reward"] = table["reward"].astype(np.float32)
    value = np.random.default_rng(draw(seeds)).normal(size=len(rows)).astype(np.float32)
    return Steps.from_rows(**table, value=value, features=np.eye(states, dtype=np.float32)[table["state"]])


@st.composite
def tied_steps(draw: st.DrawFn, *, max_episodes: int = 12, max_turns: int = 3) -> Steps:
    """One group of identical episodes, whose reward is likely to round badly."""
    episode = draw(steps(max_tasks=1, max_episodes=1, max_turns=max_turns, states=max_turns, invalid=False))
    turns = np.asarray(episode.turn)  # no state is revisited, so nothing within an episode is compared either
    episode = episode.replace(state=turns, columns=episode.columns | {"features": np.eye(max_turns, dtype="f")[turns]})
    count = draw(st.integers(1, max_episodes))
    group = jax.tree.map(lambda x: np.concatenate([x] * count), episode)
    return group.replace(episode=np.repeat(np.arange(count, dtype=np.int32), len(episode)))


@st.composite
def poisoned_padding(draw: st.DrawFn, table: Steps, *, max_rows: int = 8) -> Steps:
    """The table with masked rows mixed in. They copy real rows' ids, and hold NaN, infinities or huge numbers."""
    copied = np.array(draw(st.lists(st.integers(0, len(table) - 1), min_size=1, max_size=max_rows)))
    places, poison = [draw(st.integers(0, len(table))) for _ in copied], draw(st.sampled_from(POISONS))
    padded = jax.tree.map(lambda x: np.insert(x, places, poison if x.dtype.kind == "f" else x[copied], axis=0), table)
    return padded.replace(mask=np.insert(table.mask, places, False))


@st.composite
def token_batches(draw: st.DrawFn, *, rows: int = 6, tokens: int = 5, extreme: bool = True) -> TokenBatch:
    """Masks with holes and empty rows, advantages of both signs and 0, and ratios out to exp(100) if `extreme`."""

    def cells(element: st.SearchStrategy, *shape: int) -> np.ndarray:
        size = int(np.prod(shape))
        return np.array(draw(st.lists(element, min_size=size, max_size=size))).reshape(shape)

    rng = np.random.default_rng(draw(seeds))
    log_ratio = cells(st.sampled_from([x for x in LOG_RATIOS if extreme or abs(x) <= 2]), rows, tokens)
    nearer_one, teacher_logp, entropy = rng.exponential(size=(3, rows, tokens))
    mask = ~cells(st.sampled_from((False, False, True)), rows, tokens) & (cells(st.integers(0, 5), rows, 1) < 5)
    floats = {
        "logp": np.minimum(log_ratio, 0) - nearer_one,
        "old_logp": np.minimum(-log_ratio, 0) - nearer_one,
        "advantage": cells(st.sampled_from((1.0, -1.0, 0.0, 0.3, -2.5, 20.0)), rows),
        "teacher_logp": -3 * teacher_logp,
        "entropy": entropy,
    }
    return TokenBatch(mask=mask, **{name: x.astype(np.float32) for name, x in floats.items()})


@st.composite
def poisoned_tokens(draw: st.DrawFn, batch: TokenBatch) -> TokenBatch:
    """The batch with NaN, infinities or huge numbers in its masked cells and wholly masked rows."""
    poison = np.float32(draw(st.sampled_from(POISONS)))
    real = {1: batch.mask.any(axis=1), 2: batch.mask}
    return TokenBatch(*(x if x is batch.mask else np.where(real[x.ndim], x, poison) for x in batch))
