"""ScienceWorld (Wang et al., EMNLP 2022): school science experiments in a JVM."""

import re
from typing import Any

from agentrl_envs import Info, Step
from agentrl_envs.common import (
    PAPER_PROMPT,
    Options,
    SetupError,
    Walkthrough,
    choose,
    java_heap,
    of_split,
    paper_turn,
    require,
    split_of,
)

_SPLITS = {split: f"get_variations_{split}" for split in ("train", "dev", "test")}
_PLACES = 720  # for each experiment; no split has more variations than this


class ScienceWorld:
    """The reward is the change in score over 100, and a mistake that ends the episode takes the total back to 0.

    Every experiment is played equally often, with its variations spread evenly. `expert` searches for a gold path
    at each reset, which takes time.
    """

    worker_mb = 1100

    def __init__(self, names: list[str] | None = None, simplifications: str = "easy", expert: bool = False) -> None:
        require("scienceworld", "scienceworld", java=True)
        from scienceworld.constants import ID2TASK

        self.names, self._simplifications, self._gold = names or list(ID2TASK.values()), simplifications, expert
        for name in (name for name in self.names if name not in ID2TASK.values()):
            raise SetupError(f"there is no experiment {name!r}; choose from {', '.join(ID2TASK.values())}")
        self._engine: Any = None
        self._variations: dict[tuple[str, str], list[int]] = {}
        # The engine's own list can pass 1,000 commands, so the prompt has their forms and the observation the objects.
        forms = (
            "look around, look at X, look in X, read X, inventory, go to X, open X, close X, pick up X, put down X, "
            "move X to Y, pour X in Y, dunk X in Y, mix X, activate X, deactivate X, use X on Y, connect X to Y, "
            "eat X, focus on X, wait"
        )
        self.prompt = {"turn": paper_turn("You are an agent that does science experiments.", forms), **PAPER_PROMPT}

    def num_tasks(self, split: str) -> int:
        of_split(_SPLITS, split)
        return len(self.names) * _PLACES

    def start(self) -> None:
        from scienceworld import ScienceWorldEnv

        with java_heap(768):
            self._engine = ScienceWorldEnv(envStepLimit=10**9)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine.close = lambda: None  # its finaliser would close it again, and fail

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        split, engine = split_of(options), self._engine
        kind, rank = divmod(choose(range(self.num_tasks(split)), seed, options), _PLACES)
        if (key := (name := self.names[kind], split)) not in self._variations:
            engine.load(name, 0, self._simplifications)
            self._variations[key] = list(getattr(engine, _SPLITS[split])())
        variation = self._variations[key][rank * len(self._variations[key]) // _PLACES]
        engine.load(name, variation, self._simplifications, generateGoldPath=self._gold)
        self._expert = Walkthrough(engine.get_gold_action_sequence() if self._gold else [])
        text, info = engine.reset()
        self._paid = 0  # some tasks begin with a score, which the first step pays
        goal = info["taskDesc"].removeprefix("Task Description:").strip()
        return self._seen(text), {"goal": goal, "task_type": name, **self._info(info)}

    def step(self, action: str) -> Step:
        self._expert.took(action := action.strip())
        text, _, done, info = self._engine.step(action)
        reward, self._paid = max(info["score"], 0) - self._paid, max(info["score"], 0)
        valid = not text.startswith("No known action")
        return self._seen(text), reward / 100, done or info["score"] >= 100, False, {**self._info(info), "valid": valid}

    def _seen(self, text: str) -> str:
        return f"{text.strip()}\nObjects: {', '.join(sorted(self._engine.get_possible_objects()))}"

    def _info(self, info: dict[str, Any]) -> Info:
        # Another JVM lists the same objects in another order.
        state = [" ".join(sorted(re.findall(r"\w+", info[view]))) for view in ("look", "inv")], info["score"]
        actions = sorted(set(info["valid"]) - {"reset task"})
        return {"actions": actions, "state": state, "success": info["score"] >= 100, "expert_action": self._expert.next}
