"""Between a reply's tokens and its action: where it stops, what it says, and how an action would be said."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from agentrl_jax.errors import RunError
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.parsers import load_parser
from agentrl_jax.sampler.settings import Setup

Menu = dict[tuple[int, ...], str]  # each admissible action by its ids; empty for a free reply


class Reading(NamedTuple):
    text: str
    action: str
    span: tuple[int, int]  # the action's tokens
    parsed: bool


class Reader:
    def __init__(self, setup: Setup, codec: Codec) -> None:
        self._codec, self._constrained = codec, setup.rollout.reply == "constrained"
        self._parser = load_parser(setup.prompt.parser) if setup.prompt.parser else None
        self._ignore_eos = setup.rollout.ignore_eos
        self._stop_strings = [] if self._ignore_eos else setup.prompt.stop
        # Alone, a token may lose its leading space, or show part of a character as U+FFFD.
        self._may_end_stop = cache(
            lambda token: any(x[-1:] in f" {codec.alone(token)}" or not x.isascii() for x in self._stop_strings)
        )

    def menu(self, actions: Sequence[str]) -> Menu:
        """The terminator keeps "shelf 1" from being a prefix of "shelf 10"."""
        codec, listed = self._codec, actions if self._constrained else ()
        return {(*codec.encode(codec.escape_all(action)).tolist(), codec.end_of_turn): action for action in listed}

    def stops(self, tokens: Sequence[int]) -> bool:
        if tokens[-1] in self._codec.stop_ids:
            return not self._ignore_eos
        if not self._may_end_stop(tokens[-1]):
            return False
        # A token is at least one byte, so a stop string that has just appeared lies within this many tokens.
        return any(stop in self._codec.decode(tokens[-len(stop.encode()) - 1 :]) for stop in self._stop_strings)

    def body(self, tokens: Sequence[int]) -> Sequence[int]:
        """A finished reply without the stop token that ends it."""
        return tokens[:-1] if tokens[-1] in self._codec.stop_ids else tokens

    def read(self, tokens: Sequence[int], menu: Menu) -> Reading:
        """A finished reply. If the parser finds nothing in it, all of it is the action."""
        if menu:
            return Reading(menu[tuple(tokens)], menu[tuple(tokens)], (0, len(tokens)), True)
        text = self._codec.decode(self.body(tokens))
        # The last token may overshoot a stop string.
        text = text[: min((text.index(stop) + len(stop) for stop in self._stop_strings if stop in text), default=None)]
        found = self._parser(text) if self._parser else None
        if found is None:
            return Reading(text, text, (0, len(tokens)), self._parser is None)
        return Reading(text, found.text, self._codec.token_span(tokens, found.start, found.end), found.well_formed)

    def spell(self, action: str, menu: Menu, form: str) -> list[int]:
        """The tokens of a reply that `read` takes for this action."""
        if menu:
            for ids in (ids for ids, listed in menu.items() if listed == action):
                return list(ids)
            raise RunError(f"the expert_action {action!r} is not among the actions {list(menu.values())!r:.200}")
        escaped = self._codec.escape(form).replace("{action}", self._codec.escape_all(action))
        tokens = self._codec.encode(escaped).tolist()
        tokens += [] if tokens and self.stops(tokens) else [self._codec.end_of_turn]
        if (reading := self.read(tokens, menu)).action.strip() != action.strip() or not reading.parsed:
            raise RunError(
                f"prompt.parser does not find the expert's action in {reading.text!r:.200}; "
                "set algorithm.args.reply to a reply that it reads, with {action} in it"
            )
        return tokens
