"""Question and answer: one turn on a row of a user's file."""

from typing import Annotated, Literal

from annotated_types import Ge, Lt

from agentrl_envs import Info, Step, maths
from agentrl_envs.common import Options, require
from agentrl_envs.concurrency import call
from agentrl_envs.quiz import Check, Quiz, boxed, same_answer


class Questions(Quiz):
    """The reply's last \\boxed{} is compared by math-verify or as text, unless `check` is a function."""

    def __init__(
        self,
        file: str,
        test_file: str | None = None,
        test_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        question: str = "question",
        answer: str = "answer",
        task_type: str | None = None,
        check: Literal["math", "text"] | Check = "math",
    ) -> None:
        if check == "math":
            require("questions", "math_verify")
        super().__init__(file, test_file, test_share, question, answer, task_type, own_check=callable(check))
        self._check = check
        self.prompt = {"turn": "{{ observation }}"}
        if not callable(check):
            self.prompt["system"] = "Reason step by step, and put your final answer in \\boxed{}."

    def reset(self, *, seed: int = 0, options: Options = None) -> tuple[str, Info]:
        info = self.pose(seed, options)
        return self.question.text, {
            **info,
            "expert_action": next((f"\\boxed{{{x}}}" for x in self.question.answers), None),
        }

    async def step(self, action: str) -> Step:
        if callable(self._check):
            reward = await self.checked(self._check, action)
            return "", reward, True, False, {"success": reward is not None and reward >= 1}
        given, compare = boxed(action), maths.equal if self._check == "math" else same_answer
        right = bool(given) and await call(compare, given, self.question.answers)
        return "Right." if right else "Wrong.", float(right), True, False, {"success": right, "valid": bool(given)}
