"""A method is a recipe: six slots, each with a default, and a state that the run checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from agentrl_jax.episodes import Episode
from agentrl_jax.errors import RunError
from agentrl_jax.kernels.steps import Steps
from agentrl_jax.terms import Loss, Terms

State = Any  # a pytree of arrays and numbers


@dataclass(frozen=True, kw_only=True)
class Batch:
    """An iteration's episodes. `steps` and `terms` have the same rows: every turn, episode by episode."""

    iteration: int
    episodes: Sequence[Episode]
    steps: Steps
    terms: Terms
    state: State


@dataclass(frozen=True, kw_only=True)
class Recipe:
    advantage: Callable[[Batch], ArrayLike]
    """One number for each step."""
    plan: Callable[[State, Sequence[int | None], int], Sequence[int]] = lambda state, tasks, size: [size] * len(tasks)
    """How many episodes each task gets, given `rollout.group_size`."""
    rewards: Callable[[Batch], ArrayLike] = lambda batch: batch.steps.reward
    """The steps' rewards, as `advantage` will see them."""
    token_credit: Callable[[Batch, np.ndarray], ArrayLike] = lambda batch, advantage: advantage[:, None]
    """Each token's coefficient, [steps, tokens], given the steps' advantages."""
    loss: str = "ppo"
    loss_args: Mapping[str, Any] = field(default_factory=dict)
    reduction: str = "token-mean"
    extra_losses: Sequence[Loss] = ()
    state: State = ()
    """The state before the first iteration."""
    next_state: Callable[[Batch], State] = lambda batch: batch.state


def step_table(episodes: Sequence[Episode]) -> Steps:
    """The episodes' turns as `Steps`. A group is a task here, even if two groups played the same one."""
    rows = [
        (number, episode, t, turn) for number, episode in enumerate(episodes) for t, turn in enumerate(episode.turns)
    ]
    return Steps.from_rows(
        task=[episode.job.group for _, episode, _, _ in rows],
        episode=[number for number, *_ in rows],
        turn=[t for _, _, t, _ in rows],
        success=[episode.success for _, episode, _, _ in rows],
        state=[turn.state for *_, turn in rows],
        reward=[turn.reward for *_, turn in rows],
        valid=[turn.valid for *_, turn in rows],
        action=[turn.action for *_, turn in rows],
    )


def assign_credit(recipe: Recipe, state: State, episodes: Sequence[Episode], iteration: int) -> tuple[Terms, State]:
    """The episodes' terms with their coefficients, and the recipe's next state."""
    terms = Terms.from_episodes(episodes)
    batch = Batch(iteration=iteration, episodes=episodes, steps=step_table(episodes), terms=terms, state=state)
    rewards = _checked("rewards", recipe.rewards(batch), [(len(terms),)])
    batch = replace(batch, steps=batch.steps.replace(reward=rewards))
    advantage = _checked("advantage", recipe.advantage(batch), [(len(terms),)])
    credit = _checked("token_credit", recipe.token_credit(batch, advantage), [terms.mask.shape, (len(terms), 1)])
    return replace(terms, coefficient=np.where(terms.mask, credit, np.float32(0))), recipe.next_state(batch)


def _checked(slot: str, result: ArrayLike, shapes: list[tuple[int, ...]]) -> np.ndarray:
    values = np.asarray(result, np.float32)
    if values.shape not in shapes:
        raise RunError(f"the recipe's {slot} has shape {list(values.shape)}, but must have {list(shapes[0])}")
    if values.ndim == 1 and len(bad := np.flatnonzero(~np.isfinite(values))):
        raise RunError(f"the recipe's {slot} is {values[bad[0]]} at step {bad[0]}")
    return values
