"""TextWorldExpress (Jansen and Côté, EACL 2023): small text games in a JVM."""

from typing import Any, Literal

from agentrl_envs import Info, Step
from agentrl_envs.common import Options, Walkthrough, choose, java_heap, of_split, require, split_of

Game = Literal["twc", "cookingworld", "coin", "mapreader", "arithmetic", "sorting", "simonsays", "peckingorder"]
_SEEDS = {"train": range(1000), "dev": range(10_000, 11_000), "test": range(20_000, 21_000)}


class TextWorldExpress:
    """The reward is the change in score, which reaches 1 on winning. `params` are the game's own."""

    worker_mb = 300

    def __init__(self, game: Game = "twc", params: dict[str, int] | None = None) -> None:
        require("textworld-express", "textworld_express", java=True)
        self._game = {"gameName": game, "gameParams": ",".join(f"{key}={x}" for key, x in (params or {}).items())}
        self._engine: Any = None

    def num_tasks(self, split: str) -> int:
        return len(of_split(_SEEDS, split))

    def start(self) -> None:
        from textworld_express import TextWorldExpressEnv

        with java_heap(128):
            self._engine = TextWorldExpressEnv(envStepLimit=10**9)
        self.reset()  # it refuses bad parameters

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        game_seed = choose(of_split(_SEEDS, split_of(options)), seed, options)
        text, info = self._engine.reset(seed=game_seed, gameFold=split_of(options), generateGoldPath=True, **self._game)
        self._engine.clearRunHistory()
        self._expert = Walkthrough(self._engine.getGoldActionSequence())
        return text.strip(), {"goal": info["taskDescription"], **self._info(info)}

    def step(self, action: str) -> Step:
        valid = (action := action.strip()) in self._actions
        self._expert.took(action)
        text, reward, done, info = self._engine.step(action)
        return text.strip(), reward, done, False, {**self._info(info), "valid": valid}

    def _info(self, info: dict[str, Any]) -> Info:
        self._actions = sorted(set(info["validActions"]))
        state = info["look"], info["inventory"], info["score"]
        return {
            "actions": self._actions,
            "state": state,
            "success": info["tasksuccess"],
            "expert_action": self._expert.next,
        }
