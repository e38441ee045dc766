"""Numbers that summarise a set of episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from agentrl_jax.episodes import Episode


def outcomes(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    judged = [episode.scores for episode in episodes if episode.scores]
    return {f"{prefix}/reward/{name}": fmean(x[name] for x in judged) for name in (judged or [{}])[0]} | {
        f"{prefix}/success": fmean(episode.success for episode in episodes),
        f"{prefix}/reward": fmean(episode.reward for episode in episodes),
        f"{prefix}/turns": fmean(len(episode.turns) for episode in episodes),
        f"{prefix}/context_ended": sum(episode.end == "context" for episode in episodes),
        f"{prefix}/context_dropped": sum(turn.dropped > 0 for episode in episodes for turn in episode.turns),
    }


def by_type(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    kinds = sorted({episode.task_type for episode in episodes} - {""})
    return {f"{prefix}/success/{kind}": fmean(e.success for e in episodes if e.task_type == kind) for kind in kinds}


def health(episodes: Sequence[Episode], computed_tokens: int) -> dict[str, float]:
    turns = [turn for episode in episodes for turn in episode.turns]
    rewards = defaultdict(set)
    for episode in episodes:
        rewards[episode.job.group].add(episode.reward)
    chosen = sum(int(turn.chosen.sum()) for turn in turns)
    return {
        "train/steps": len(turns),
        "train/tied_groups": fmean(len(values) == 1 for values in rewards.values()),
        "train/invalid_actions": fmean(not turn.valid for turn in turns),
        "sampler/entropy": sum(float(turn.entropy.sum()) for turn in turns) / max(chosen, 1),
        "sampler/reply_tokens": fmean(len(turn.reply) for turn in turns),
        "sampler/cut_replies": fmean(turn.finish == "length" for turn in turns),
        "sampler/constrained": fmean(turn.allowed is not None for turn in turns),
        "sampler/sharing": sum(len(turn.prompt) + len(turn.reply) for turn in turns) / max(computed_tokens, 1),
    }
