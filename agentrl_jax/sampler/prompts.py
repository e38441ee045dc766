"""An episode's prompts: a growing chat, or a window of the last turns."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from agentrl_models.forest import common_prefix
from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from agentrl_jax.errors import RunError
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.settings import PromptSettings

_SLOT = "\ufdd1"  # a Unicode noncharacter, to find where the chat template puts a message
# For a chat template that has no place for tools.
_TOOLS = """You can call these tools:
{}
To call one, write <tool_call>{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}</tool_call>"""

Message = tuple[str, str]  # role and content


class Prompt(NamedTuple):
    ids: np.ndarray
    dropped: int  # earlier turns left out to make it fit


class _Past(NamedTuple):
    turn: int
    observation: str
    action: str


class Prompter:
    """What all episodes of a run share."""

    def __init__(self, settings: PromptSettings, codec: Codec) -> None:
        self.settings, self.codec = settings, codec
        self._template = SandboxedEnvironment(undefined=StrictUndefined).from_string(settings.turn)
        self._system, self._tools = settings.system, json.dumps(settings.tools)
        greeting = partial(codec.render, (("user", "Hello"),), thinking=False)
        self._knows_tools = not settings.tools or greeting(tools=self._tools) != greeting()
        if not self._knows_tools:
            described = _TOOLS.format("\n".join(json.dumps(tool.get("function", tool)) for tool in settings.tools))
            self._system = "\n\n".join(filter(None, [settings.system, described]))

    def tool_messages(self, results: Sequence[str]) -> list[Message]:
        if self._knows_tools:
            return [("tool", result) for result in results]
        return [("user", "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results))]

    def user_message(self, **variables: object) -> Message:
        try:
            return "user", self._template.render(variables)
        except TemplateError as error:
            raise RunError(f"prompt.turn could not be filled in: {error}") from error

    def render(self, messages: Sequence[Message]) -> str:
        system = [] if self._system is None else [("system", self._system)]
        return self.codec.render((*system, *messages), thinking=self.settings.thinking, tools=self._tools)

    def lone_message(self, message: str | Sequence[int], *, limit: int) -> Prompt:
        """A chat of one message, without the run's system prompt; or given ids. It loses its middle if too long."""
        if isinstance(message, str):
            ids = self.codec.encode(self.codec.render((("user", self.codec.escape_all(message)),), thinking=False))
        else:
            ids = np.array(message, np.int32)
        return Prompt(_shortened(ids, limit), dropped=int(len(ids) > limit))

    def annotated(self, prompt: np.ndarray, note: str, where: Literal["start", "end"], *, limit: int) -> Prompt:
        """A recorded prompt with a note before its first user message or after its last. Its own ids all stay.

        The note loses its middle if the whole would pass `limit` tokens.
        """
        opening, closing = (self.codec.encode(part) for part in self.render([("user", _SLOT)]).split(_SLOT))
        if where == "start":
            place, note = common_prefix(prompt, opening), f"{note}\n\n"
        else:
            place, note = len(prompt) - common_prefix(prompt[::-1], closing[::-1]), f"\n\n{note}"
        ids, room = self.codec.encode(self.codec.escape_all(note)), max(limit - len(prompt), 0)
        return Prompt(np.insert(prompt, place, _shortened(ids, room)), dropped=int(len(ids) > room))


def _shortened(ids: np.ndarray, limit: int) -> np.ndarray:
    return ids if len(ids) <= limit else np.concatenate([ids[: limit // 2], ids[len(ids) - (limit + 1) // 2 :]])


class Conversation:
    """One episode's context. Call `prompt` and `record` in turn."""

    def __init__(self, prompter: Prompter) -> None:
        self._prompter, self._codec, self._settings = prompter, prompter.codec, prompter.settings
        self._past: list[_Past] = []
        self._messages: list[list[Message]] = []  # of each turn
        self._dropped = 0
        self._text, self._ids = "", np.zeros(0, np.int32)  # the last prompt, and then its reply

    def prompt(
        self,
        goal: str,
        observation: str,
        actions: Sequence[str],
        results: Sequence[str] = (),
        *,
        limit: int,
        drop: bool,
    ) -> Prompt | None:
        """The next prompt in at most `limit` tokens, or None if it cannot fit.

        In a chat, tools' `results` take the observation's place.
        With `drop`, the oldest turns make room. A chat keeps its first turn, which states the task.
        """
        escape, turn = self._codec.escape_all, len(self._past) + 1
        self._observation = escape(observation)
        variables = {"observation": self._observation, "actions": [escape(action) for action in actions], "turn": turn}
        if self._settings.context == "chat":
            message = self._prompter.user_message(**variables, goal=escape(goal), history=[], first=turn == 1)
            self._messages.append(self._prompter.tool_messages(list(map(escape, results))) if results else [message])
            drops = range(self._dropped, max(turn - 2, 0) + 1)
            chats = ((n, list(chain(self._messages[0], *self._messages[1 + n :]))) for n in drops)
        else:
            history = self._past[max(len(self._past) - self._settings.window, 0) :]
            variables |= {"first": True}

            def window(dropped: int) -> list[Message]:
                # Without a goal, the first observation is the only statement of the task.
                lost = len(history) - dropped < len(self._past)
                task = self._past[0].observation if lost and not goal else escape(goal)
                return [self._prompter.user_message(**variables, goal=task, history=history[dropped:])]

            chats = ((n, window(n)) for n in range(len(history) + 1))
        for dropped, messages in chats:
            text = self._prompter.render(messages)
            ids = self._encode(text)
            if len(ids) <= limit:
                self._text, self._ids, self._dropped = text, ids, dropped
                return Prompt(ids, dropped)
            if not drop:
                break
        return None

    def _encode(self, text: str) -> np.ndarray:
        """Keep the ids seen and sampled so far if the template has kept their text, so that the cache applies."""
        if self._past and self._settings.context == "chat" and text.startswith(self._text):
            return np.concatenate([self._ids, self._codec.encode(text[len(self._text) :])])
        return self._codec.encode(text)

    def record(self, reply: str, ids: Sequence[int], action: str) -> None:
        """Add the reply to the last prompt. `ids` are its tokens, without the one that ended it."""
        self._past.append(_Past(len(self._past) + 1, self._observation, self._codec.escape_all(action)))
        if self._settings.context != "chat":
            return
        self._messages[-1].append(("assistant", reply))
        if self._codec.special_ids.isdisjoint(ids) and self._codec.decode(ids) == reply:
            self._text += self._codec.escape(reply)
            self._ids = np.concatenate([self._ids, np.array(ids, np.int32)])
