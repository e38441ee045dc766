"""ADRS: the policy, shown a user's skills, is the teacher whose log-probs shape the tokens' credit."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml
from jax.typing import ArrayLike
from pydantic import PositiveInt

from agentrl_jax.algorithms.parts import entropy_bonus, mean_over
from agentrl_jax.algorithms.recipe import DUAL_CLIP, Batch, Recipe, takes
from agentrl_jax.algorithms.signals import GROUPS
from agentrl_jax.errors import RunError
from agentrl_jax.kernels import credit
from agentrl_jax.kernels.types import NonNegative

SKILLS = "Skills for this task:\n{}"


class _Loader(yaml.BaseLoader):
    """Every value stays text, and a mapping is a tuple of pairs, so that a repeated phrase loses nothing."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return tuple(self.construct_pairs(node, deep))


def read_skills(path: Path) -> dict[str, str]:
    """Skills by the phrase that a task must contain, in lower case; "" is in every task.

    A YAML or JSON file maps phrases, or "*" for all tasks, to a text or a list of texts. Any other file is one text.
    """
    try:
        structured = path.suffix.lower() in (".yaml", ".yml", ".json")
        found = yaml.load(path.read_bytes(), _Loader) if structured else path.read_text("utf-8-sig")
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise RunError(f"cannot read the skills in {path}: {error}") from error
    skills: dict[str, list[str]] = {}
    for phrase, entry in found if isinstance(found, tuple) else [("*", found or "")]:
        texts = entry if isinstance(entry, list) else [entry]
        if not all(isinstance(text, str) for text in texts):
            raise RunError(
                f"in {path}, the skills for {phrase!r} must be a text or a list; quote any text with a colon"
            )
        lines = [line.rstrip() for text in texts for line in text.splitlines() if line.strip()]
        skills.setdefault(str(phrase).strip("* ").casefold(), []).extend(lines)
    if not any(skills.values()):
        raise RunError(f"{path} holds no skills")
    return {phrase: "\n".join(lines) for phrase, lines in skills.items() if lines}


@takes(credit.adrs)
def adrs(
    *,
    skills: str,
    first: PositiveInt = 21,
    last: PositiveInt = 70,
    eta: NonNegative = 0.02,
    active_entropy: NonNegative = 0.0,
    **options: Any,
) -> Recipe:
    """The teacher acts from iteration `first` to `last`, and meanwhile `active_entropy` adds to the entropy bonus."""
    known = read_skills(Path(skills))

    def token_credit(batch: Batch, advantage: np.ndarray) -> ArrayLike:
        terms, trainer, active = batch.terms, batch.trainer, first <= batch.iteration <= last
        tasks = [(episode.goal or episode.turns[0].observation).casefold() for episode in batch.episodes]
        found = ["\n".join(text for phrase, text in known.items() if phrase in task) for task in tasks]
        notes = [found[episode] and SKILLS.format(found[episode]) for episode in terms.episode]
        taught = terms.mask & batch.by_step([active and eta > 0 and bool(text) for text in found])[:, None]
        teacher = trainer.score(terms, taught, notes=notes, where="start").logp
        reference = (
            trainer.score(terms, taught, model=trainer.facts.model).logp if options.get("level") == "L1" else None
        )
        batch.terms = terms.with_signals(explore=np.float32(active_entropy * active) * terms.mask)
        batch.log(taught=taught.any(axis=1).mean())
        return credit.adrs(batch.steps, teacher, terms.mask, reference, eta=eta, **options)

    bonus = entropy_bonus("active_entropy", lambda t: t.signals["explore"] * mean_over(t.mask))
    extra = [bonus] * (active_entropy > 0)
    return Recipe(token_credit=token_credit, loss_args=DUAL_CLIP, extra_losses=extra, needs=[GROUPS])
