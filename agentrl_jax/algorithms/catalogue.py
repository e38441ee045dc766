"""The built-in methods, described without importing JAX."""

from collections.abc import Mapping
from typing import Any, NamedTuple

CODE, VERL, ABSTRACT = "authors' code", "verl's code", "abstract and README; our choices marked"


class Entry(NamedTuple):
    module: str
    title: str
    arxiv: str
    sourcing: str
    needs: str = "groups"
    defaults: Mapping[str, Any] = {}  # for config keys that are not given


CATALOGUE = {
    "gigpo": Entry("grouped", "GiGPO", "2505.10978", CODE),
    "grpo": Entry("grouped", "GRPO", "2402.03300", VERL),
    "hgpo": Entry("grouped", "HGPO", "2602.22817", CODE),
    "proxmo": Entry("grouped", "ProxMO", "2602.19225", CODE, defaults={"algorithm.kl": 0.01}),
    "factor": Entry(
        "factor", "FACTOR", "2608.07118", f"{CODE}, in part", "groups, restoring", {"optimizer.learning_rate": 5e-7}
    ),
    "dr_grpo": Entry("grouped", "Dr.GRPO", "2503.20783", VERL),
    "rloo": Entry("grouped", "RLOO", "2402.14740", VERL),
    "reinforce_pp": Entry("temporal", "REINFORCE++", "2501.03262", VERL, "nothing"),
    "dapo": Entry("budgets", "DAPO", "2503.14476", f"{VERL}, read but not run"),
    "ppo": Entry("temporal", "PPO with a critic", "1707.06347", VERL, "nothing"),
    "steppo": Entry("temporal", "StepPO", "2604.18401", CODE, "nothing", {"algorithm.kl": 0.001}),
    "bipace": Entry("grouped", "after BiPACE", "2606.25556", ABSTRACT),
    "ocsd": Entry("distilling", "OCSD", "2608.04788", f"{CODE}, read in a fork"),
    "grsd": Entry("reflecting", "GRSD", "2607.28076", CODE, defaults={"algorithm.kl": 0.01}),
    "adrs": Entry("skills", "ADRS", "2608.03223", CODE, "groups, a file of skills"),
    "stepopsd": Entry("distilling", "StepOPSD", "2605.27140", CODE),
    "scope": Entry("distilling", "SCOPE", "2604.10688", CODE, "a teacher model"),
    "dynamo": Entry("budgets", "DynaMO", "2602.19208", CODE, "groups, counted tasks", {"rollout.group_size": 16}),
    "selskill": Entry(
        "preferring",
        "SelSkill",
        "2606.00510",
        CODE,
        "groups, restoring",
        {"rollout.group_size": 10, "learner.epochs": 3, "optimizer.learning_rate": 5e-6},
    ),
    "sft": Entry("supervised", "Supervised warm start", "", "our own", "an expert, or stored episodes"),
}
RECIPES = {name: f"agentrl_jax.algorithms.{entry.module}:{name}" for name, entry in CATALOGUE.items()}
PATH_OPTIONS = {"adrs": "skills", "scope": "teacher", "sft": "episodes", "grsd": "judge"}


def table() -> list[tuple[str, ...]]:
    """A header, and a row for each method."""
    rows = [(name, x.title, x.arxiv and f"arXiv {x.arxiv}", x.needs, x.sourcing) for name, x in CATALOGUE.items()]
    return [("Name", "Method", "Paper", "Needs", "Sourced from"), *rows]
