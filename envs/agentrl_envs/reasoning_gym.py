"""reasoning-gym's generated puzzles, one turn each."""

from functools import cache
from typing import Any

from pydantic import PositiveInt

from agentrl_envs import Info, Step
from agentrl_envs.common import Options, choose, of_split, require, split_of
from agentrl_envs.quiz import tagged

_SEEDS = {"train": 0, "test": 2**31}  # an item is drawn from the seed plus its index


class ReasoningGym:
    """The reward is the generator's score of the last <answer>, and only 1 is a success."""

    def __init__(
        self, names: str | list[str] = "chain_sum", size: PositiveInt = 100_000, config: dict[str, Any] | None = None
    ) -> None:
        require("reasoning-gym", "reasoning_gym")
        self.names, self.size, self._config = [names] if isinstance(names, str) else names, size, config or {}
        self._dataset = cache(self._create)
        self.prompt = {
            "system": "Reason step by step, and put your final answer in <answer> </answer> tags.",
            "turn": "{{ observation }}",
            "stop": ["</answer>"],
        }

    def _create(self, name: str, split: str) -> Any:
        import reasoning_gym

        return reasoning_gym.create_dataset(name, size=self.size, seed=of_split(_SEEDS, split), **self._config)

    def start(self) -> None:
        for name in self.names:
            self._dataset(name, "train")

    def num_tasks(self, split: str) -> int:
        of_split(_SEEDS, split)
        return self.size * len(self.names)

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        kind, index = divmod(choose(range(self.size * len(self.names)), seed, options), self.size)
        self._source = self._dataset(self.names[kind], split_of(options))
        self._item = item = self._source[index]
        expert = None if item["answer"] is None else f"<answer>{item['answer']}</answer>"
        return item["question"], {"task_type": self.names[kind], "expert_action": expert}

    def step(self, action: str) -> Step:
        given = tagged(action)
        score = 0.0 if given is None else self._source.score_answer(given, self._item)
        return f"Score: {score:g}", score, True, False, {"success": score == 1, "valid": given is not None}
