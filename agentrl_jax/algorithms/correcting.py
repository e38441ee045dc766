"""Methods that find a reply's better and worse steps: Full-Step-DPO, Step-APO and step-aligned critique."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations
from statistics import fmean
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.pairs import Pair, paired
from agentrl_jax.algorithms.parts import UserFunction, by_group, continuations_of, distillation, mean_over
from agentrl_jax.algorithms.reasoning import Reasoning, Split, checked_split, one_reply, step_ends, step_ids
from agentrl_jax.algorithms.recipe import Batch, Recipe, takes
from agentrl_jax.algorithms.signals import FREE_TEXT, GROUPS, RESTORING
from agentrl_jax.episodes import Episode, Turn
from agentrl_jax.errors import RunError
from agentrl_jax.kernels import credit, losses
from agentrl_jax.kernels.types import NonNegative, Positive
from agentrl_jax.requests import Branch

CRITIQUE = "Feedback on an earlier attempt at this:\n{}"


def _rewarded(episode: Episode, turn: Turn, rewards: ArrayLike) -> Episode:
    return replace(
        episode, turns=(replace(turn, credit=np.broadcast_to(np.asarray(rewards, np.float32), len(turn.reply))),)
    )


@takes(losses.full_step_dpo)
def full_step_dpo(*, prm: str, split: Split = "paragraph", **options: Any) -> Recipe:
    """`prm(episode, steps)` gives a number for the text of each step. What follows the thinking gets the last."""
    scorer, split = UserFunction(prm, "prm"), checked_split(split)

    def pairs(batch: Batch) -> Sequence[Pair]:
        trainer = batch.trainer
        played = [episode for episode in trainer.play(trainer.draw_tasks()) if episode.turns]
        found = [
            (played[a], played[b])
            for x in by_group(played).values()
            for a, b in permutations(x, 2)
            if played[a].reward > played[b].reward
        ]
        ids = {e: step_ids(trainer, one_reply(e), split) for pair in found for e in pair}
        steps = [
            [trainer.decode(e.turns[0].reply[a:b].tolist()) for a, b in pairwise([0, *step_ends(own)])]
            for e, own in ids.items()
        ]
        scores = zip(ids.items(), steps, scorer.each(batch, list(ids), steps), strict=True)
        sides = {e: _rewarded(e, e.turns[0], scorer.checked(x, len(texts))[own]) for (e, own), texts, x in scores}
        return [(sides[a], sides[b]) for a, b in found]

    return paired(pairs, partial(losses.full_step_dpo, **options), needs=[GROUPS, FREE_TEXT])


def _sibling_pairs(steps: Sequence[tuple[Episode, float, bool]], final_weight: float) -> Iterator[Pair]:
    """From steps with their values, and whether they are final solutions."""
    plans, finals = ([(e, value) for e, value, is_final in steps if is_final == wanted] for wanted in (False, True))
    finals.sort(key=lambda final: final[1])
    for weight, candidates in (
        (1.0, permutations(plans, 2)),
        (final_weight, zip(finals[-1:], finals[:1], strict=True)),
    ):
        for (a, better), (b, worse) in candidates:
            if better > 0 > worse:
                yield _rewarded(a, a.turns[0], weight * better), _rewarded(b, b.turns[0], weight * worse)


def step_apo(
    *, split: Split = "paragraph", continuations: PositiveInt = 4, beta: Positive = 0.3, final_weight: NonNegative = 0.3
) -> Recipe:
    """After a random step of a reply to each task, a group of next steps is drawn, and each is valued by playing on.

    Our choice: one level of siblings, in place of a tree search.
    """
    checked_split(split)

    def pairs(batch: Batch) -> Sequence[Pair]:
        trainer, tasks = batch.trainer, batch.trainer.draw_tasks()
        forks, siblings = [], []
        for episode in (e for e in trainer.play(tasks, [1] * len(tasks)) if e.turns):
            cut = batch.rng.choice([0, *step_ends(step_ids(trainer, one_reply(episode), split))[:-1]])
            forks.append(Branch(source=episode, turn=0, begun=tuple(episode.turns[0].reply[:cut].tolist())))
        for fork, answers in zip(forks, continuations_of(batch, forks, trainer.facts.group_size), strict=True):
            for episode in answers:
                turn, start = episode.turns[0], len(fork.begun)
                ends = [end for end in step_ends(step_ids(trainer, turn, split)) if end > start]
                end = ends[0] if len(ends) > 1 else len(turn.reply)
                prompt = np.concatenate([turn.prompt, turn.reply[:start]])
                step = replace(turn, prompt=prompt, reply=turn.reply[start:end], logp=turn.logp[start:end])
                siblings.append(
                    (
                        replace(episode, turns=(step,)),
                        replace(fork, begun=tuple(turn.reply[:end].tolist())),
                        end == len(turn.reply),
                    )
                )
        played = iter(continuations_of(batch, [on for _, on, final in siblings if not final], continuations - 1))
        valued = [
            (e, 2 * fmean(x.success for x in [e, *([] if final else next(played))]) - 1, final)
            for e, _, final in siblings
        ]
        groups = by_group([episode for episode, *_ in valued]).values()
        return [pair for members in groups for pair in _sibling_pairs([valued[i] for i in members], final_weight)]

    def loss(logp: Array, ref_logp: Array, values: Array, mask: Array) -> Array:
        return losses.step_apo(logp, ref_logp, values[:, 0, 0] - values[:, 1, 0], mask, beta=beta)

    return paired(pairs, loss, needs=[GROUPS, FREE_TEXT, RESTORING])


def critique(*, critic: str, sampled: bool = False, split: Split = "paragraph") -> Recipe:
    """`critic(episode)` writes a critique, or None to leave the episode out. The initial model reads it, and teaches.

    A critique should repeat the correct steps word for word, leave out the first wrong one, and go on correctly.
    With `sampled`, the log-ratio of the sampled tokens is the advantage, in place of the KL over all tokens.
    """
    writer, split = UserFunction(critic, "critic"), checked_split(split)

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        terms, trainer, written = batch.terms, batch.trainer, writer.each(batch, batch.episodes)
        for wrong in (x for x in written if not isinstance(x, str | None)):
            raise RunError(f"algorithm.args.critic must give a text or None, not {wrong!r:.200}")
        notes = [CRITIQUE.format(written[episode]) if written[episode] else "" for episode in terms.episode]
        taught = terms.mask & np.array(list(map(bool, notes)))[:, None]
        teacher = trainer.score(terms, taught, notes=notes, model=trainer.facts.model, hidden=not sampled)
        gap, blame = map(np.asarray, credit.critique(teacher.logp, terms.old_logp, Reasoning(batch, split).ids, taught))
        batch.log(worst_step_blame=blame.max(axis=1).sum() / max(taught.any(axis=1).sum(), 1))
        batch.terms = terms.with_signals(taught=taught)
        if not sampled and taught.any():
            batch.terms = batch.terms.with_teacher(teacher, trainer.output_layer(trainer.facts.model))
        return gap

    distill = distillation(lambda terms: mean_over(terms.signals["taught"]))
    return (
        Recipe(token_credit=token_credit)
        if sampled
        else Recipe(token_credit=token_credit, loss=None, extra_losses=[distill])
    )
