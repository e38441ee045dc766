"""ALFWorld (Shridhar et al., ICLR 2021), on its own PDDL engine."""

import json
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from agentrl_envs import Info, Step
from agentrl_envs.common import (
    PAPER_PROMPT,
    Options,
    SetupError,
    Walkthrough,
    choose,
    of_split,
    paper_turn,
    require,
    split_of,
)

_GOAL = "Your task is to: "


@cache
def _games(folder: Path) -> list[Path]:
    """The solvable ones, in an order that does not depend on the file system."""
    paths = sorted(folder.glob("*/*/game.tw-pddl"))
    usable = [path for path in paths if not re.search("movable|Sliced", path.parts[-3])]
    games = [path for path in usable if re.search(rb'"solvable":\s*true', path.read_bytes())]
    if not games:
        raise SetupError(f"there are no games in {folder}; run alfworld-download, or point env.args.data at its folder")
    return games


class ALFWorld:
    """The reward is 1 on winning. `test` is `valid_unseen`, and `train` is the folder `train_split`.

    The expert follows a plan that knows where hidden objects are.
    """

    worker_mb = 200  # the engine is not thread-safe, and can take seconds

    def __init__(self, data: str | None = None, train_split: str = "train") -> None:
        require("alfworld", "alfworld", "textworld", "fast_downward")
        self._root = Path(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
        folders = {name: name for name in ("valid_seen", "valid_unseen", "valid_train")}
        folders |= {"train": train_split, "test": "valid_unseen"}
        self._folders = {split: self._root / "json_2.1.1" / name for split, name in folders.items()}
        self.prompt = {
            "turn": paper_turn("You are an agent in a household, which you know through text."),
            **PAPER_PROMPT,
        }

    def num_tasks(self, split: str) -> int:
        return len(_games(of_split(self._folders, split)))

    def start(self) -> None:
        os.environ.setdefault("ALFWORLD_DATA", str(self._root))  # importing the package creates this folder
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        # One engine serves every game, since each maps a library that is never released.
        self._infos = textworld.EnvInfos(won=True, admissible_commands=True)
        self._engine, self._loaded = AlfredDemangler(textworld.envs.PddlEnv(self._infos)), Path()

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        path, arguments = choose(_games(of_split(self._folders, split_of(options))), seed, options), sys.argv
        game = json.loads(path.read_bytes())
        self._infos.extras = [] if "walkthrough" in game else ["walkthrough"]  # older games need the planner
        try:
            if path != self._loaded:
                self._engine.load(game)
            state, self._loaded = self._engine.reset(), path
        finally:
            sys.argv = arguments  # the engine overwrites it
        self._expert = Walkthrough(game.get("walkthrough") or state.get("extra.walkthrough") or [])
        scene, _, goal = state.feedback.partition(_GOAL)
        info = {"goal": goal.strip(), "task_type": path.parts[-3].partition("-")[0]}
        return scene.rpartition("=-")[2].strip(), info | self._info(state)

    def step(self, action: str) -> Step:
        self._expert.took(action := action.strip().lower())
        state, _, _ = self._engine.step(action)
        return state.feedback.strip(), float(state.won), bool(state.won), False, self._info(state)

    def _info(self, state: Any) -> dict[str, Any]:
        actions = [command for command in state.admissible_commands if command != "help"]
        return {"actions": actions, "success": bool(state.won), "expert_action": self._expert.next}
