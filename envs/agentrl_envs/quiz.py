"""A file of questions with accepted answers: its splits, and ways to mark a reply."""

import hashlib
import math
import os
import re
import string
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from agentrl_envs import Info
from agentrl_envs.common import Options, SetupError, choose, of_split, split_of
from agentrl_envs.concurrency import call
from agentrl_envs.tables import Row, column_name, read_rows

Check = Callable[[str, Row], Any]  # a reply and its question's row -> a reward, or an awaitable of one
_OTHER_ANSWERS = "answer_aliases", "golden_answers"


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]
    row: Row


def _texts(value: Any) -> list[str]:
    """A cell as the answers that it holds. What follows "####" is the answer, as in GSM8K."""
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    if isinstance(value, float):
        value = format(Decimal(repr(value)).normalize(), "f") if math.isfinite(value) else None
    text = "" if value is None or isinstance(value, dict) else str(value).rpartition("####")[2].strip()
    return [text] * bool(text)


@lru_cache(maxsize=8)
def _read(file: str, changed: float, question: str, answer: str, optional: bool) -> list[Question]:
    questions = []
    for place, row in read_rows(file, key=question):
        text = row.get(column_name(question))
        answers = [text for name in (answer, *_OTHER_ANSWERS) for text in _texts(row.get(column_name(name)))]
        lacking = (
            "question" if not isinstance(text, str) or not text.strip() else "answer" * (not (answers or optional))
        )
        if lacking:
            column = question if lacking == "question" else answer
            raise SetupError(
                f"{place}: no text under {column!r}; its columns are {list(row)}, and env.args.{lacking} names one"
            )
        questions.append(Question(str(text).strip().replace("\r\n", "\n"), tuple(dict.fromkeys(answers)), row))
    if not questions:
        raise SetupError(f"{file} holds no questions")
    return questions


@lru_cache(maxsize=8)
def _splits(files: tuple[tuple[str, float], ...], share: float, *columns: Any) -> dict[str, list[Question]]:
    first, *others = (_read(*file, *columns) for file in files)
    if others:
        return {"train": first, "test": others[0]}
    # By the text's hash, so that the file's order does not matter and a repeated question is on one side.
    ranked = sorted({q.text for q in first}, key=lambda text: hashlib.sha256(text.encode(errors="replace")).digest())
    held_out = set(ranked[: min(math.ceil(share * len(ranked)), len(ranked) - 1)])
    return {"train": [q for q in first if q.text not in held_out], "test": [q for q in first if q.text in held_out]}


class Quiz:
    """The base of the environments whose tasks are a file's rows."""

    def __init__(
        self,
        file: str,
        test_file: str | None,
        test_share: float,
        question: str,
        answer: str,
        kind: str | None,
        *,
        own_check: bool = False,
    ) -> None:
        """With a check of the user's own, a row needs no answer."""
        paths = [os.path.expanduser(path) for path in (file, test_file) if path]
        for path in (path for path in paths if not os.path.isfile(path)):
            raise SetupError(f"there is no file {path}")
        self.splits = _splits(
            tuple((path, os.path.getmtime(path)) for path in paths), test_share, question, answer, own_check
        )
        self._kind = kind and column_name(kind)

    def num_tasks(self, split: str) -> int:
        if not of_split(self.splits, split):
            raise SetupError("no question is held out; give env.args.test_file, or set eval.every=0")
        return len(self.splits[split])

    def pose(self, seed: int, options: Options) -> Info:
        self.question = choose(of_split(self.splits, split_of(options)), seed, options)
        details = {"question": self.question.text, "answers": self.question.answers}
        return {"task_type": self.question.row.get(self._kind or ""), "details": details}

    async def checked(self, check: Check, reply: str) -> float:
        return await call(check, reply, self.question.row)


def exact_match(reply: str, answers: Sequence[str]) -> bool:
    """Ignoring case, punctuation, articles and spacing, as in open-domain QA."""

    def words(text: str) -> list[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
        return [word for word in plain if word not in ("a", "an", "the")] or text.lower().split()

    return any(words(reply) == words(answer) for answer in answers)


def same_answer(reply: str, answers: Sequence[str]) -> bool:
    """`exact_match`, except that a number must have the same value, so that -1.5 is not 15."""

    def number(text: str) -> Decimal | None:
        found = re.fullmatch(r"([-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)(?<=\d)\.?", text.strip())
        return Decimal(found[1].replace(",", "")) if found else None

    return any(exact_match(reply, [x]) if number(x) is None else number(x) == number(reply) for x in answers)


def boxed(reply: str) -> str | None:
    """What is inside the last complete \\boxed{...}."""
    for start in reversed([match.end() for match in re.finditer(r"\\boxed\s*\{", reply)]):
        depth = 1
        for brace in re.finditer(r"(?<!\\)[{}]", reply[start:]):
            if (depth := depth + (1 if brace[0] == "{" else -1)) == 0:
                return reply[start : start + brace.start()].strip()
    return None


def tagged(reply: str, tag: str = "answer") -> str | None:
    """What is inside the last pair of these tags."""
    found = re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", reply, re.DOTALL)
    return found[-1].strip() if found else None
