"""Small MDPs whose policy gradient is known exactly. Each function builds one for a horizon."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, kw_only=True)
class MDP:
    """Tables by turn. Every episode starts in state 0, and the policy is a softmax for each (turn, state)."""

    logits: np.ndarray  # [turns, states, actions]
    transition: (
        np.ndarray
    )  # [turns, states, actions, states]; what a row lacks of 1 is the chance that the episode ends
    reward: np.ndarray  # [turns, states, actions], the mean
    key: np.ndarray  # [turns, states]: the observation that an estimator gets as `state`, which may hide the real one
    noise: float = 0.0  # the rewards' standard deviation

    @property
    def policy(self) -> np.ndarray:
        weights = np.exp(self.logits - self.logits.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def action_values(self) -> np.ndarray:
        """The expected undiscounted return after each (turn, state, action)."""
        q, later, policy = np.zeros(self.logits.shape), np.zeros(self.logits.shape[1]), self.policy
        for turn in reversed(range(len(q))):
            q[turn] = self.reward[turn] + self.transition[turn] @ later
            later = (policy[turn] * q[turn]).sum(axis=-1)
        return q

    def values(self) -> np.ndarray:
        return (self.policy * self.action_values()).sum(axis=-1)

    def gradient(self) -> np.ndarray:
        """Of the expected total reward, with respect to `logits`: `P(state) * pi * (Q - V)`."""
        reached, policy = np.zeros(self.key.shape), self.policy
        reached[0, 0] = 1
        for turn in range(len(reached) - 1):
            reached[turn + 1] = np.einsum("s,sa,san->n", reached[turn], policy[turn], self.transition[turn])
        return reached[..., None] * policy * (self.action_values() - self.values()[..., None])


def _blank(horizon: int, states: int) -> MDP:
    """Two actions that change nothing, a uniform policy, and observations that show the turn and the state."""
    return MDP(
        logits=np.zeros((horizon, states, 2)),
        transition=np.tile(np.eye(states)[None, :, None], (horizon, 1, 2, 1)),
        reward=np.zeros((horizon, states, 2)),
        key=np.arange(horizon * states).reshape(horizon, states),
    )


def corridor(horizon: int) -> MDP:
    """One decisive turn, a quarter of the way along, opens a door. The last turn pays 1 if it did.

    >>> corridor(8).gradient()[2, 0].tolist()
    [-0.25, 0.25]
    """
    if horizon < 2:
        raise ValueError(f"corridor needs a horizon of at least 2, not {horizon}")
    mdp = _blank(horizon, 2)
    mdp.transition[horizon // 4, 0, 1] = 0, 1
    mdp.reward[-1, 1] = 1
    return mdp


def aliased(horizon: int) -> MDP:
    """Rounds of three turns: a start, a random cue, and a choice that looks the same after either cue.

    The choice pays 1 for the second cue, whatever is chosen, and 0.5 more for matching the cue. Only history tells
    the lucky steps from the others.
    """
    if horizon < 3:
        raise ValueError(f"aliased needs a horizon of at least 3, not {horizon}")
    mdp = _blank(horizon, 2)
    mdp.transition[0::3] = 0.5
    mdp.key[2::3, 1] = mdp.key[2::3, 0]
    mdp.reward[2::3] = [[0.5, 0], [1, 1.5]]
    mdp.transition[2::3] = 1, 0
    return mdp


def noisy(horizon: int) -> MDP:
    """Every turn pays 0.5 more for the second action, under Gaussian noise of standard deviation 1."""
    mdp = _blank(horizon, 1)
    mdp.reward[..., 1] = 0.5
    return replace(mdp, noise=1.0)


def cliff(horizon: int) -> MDP:
    """The first action ends the episode with 0, and the last turn pays 1 for the second: lengths are unequal.

    The policy gets to the end about one time in three.
    """
    mdp = _blank(horizon, 1)
    mdp.logits[..., 1] = np.log(horizon)
    mdp.transition[:, :, 0] = 0
    mdp.reward[-1, :, 1] = 1
    return mdp


ALL = (corridor, aliased, noisy, cliff)
