"""Finding the action in a free reply."""

import re
from collections.abc import Callable
from typing import NamedTuple

from agentrl_jax import plugins
from agentrl_jax.errors import RunError

BUILT_IN = {name: f"{__name__}:{name.replace('-', '_')}" for name in ("action-tags", "think-action", "search-answer")}


class Action(NamedTuple):
    """What the environment is given, and the characters of the reply that it came from."""

    text: str
    start: int
    end: int
    well_formed: bool = True


Parser = Callable[[str], Action | None]


def last_match(pattern: str) -> Parser:
    """The action is the first group of the pattern's last match, or the whole match if it has no group."""
    compiled = re.compile(pattern, re.DOTALL)
    group = min(compiled.groups, 1)

    def parse(reply: str) -> Action | None:
        matches = [match for match in compiled.finditer(reply) if match[group] is not None]
        return Action(matches[-1][group].strip(), *matches[-1].span(group)) if matches else None

    return parse


action_tags = last_match(r"<action>((?:(?!<action>).)*?)</action>")
search_answer = last_match(r"(<(search|answer)>(?:(?!<\2>).)*?</\2>)")


def think_action(reply: str) -> Action | None:
    """GiGPO's rule: without think tags, or with Chinese characters, the action is taken but the turn is invalid."""
    found = action_tags(reply)
    thought = "<think>" in reply and "</think>" in reply
    return found and found._replace(well_formed=thought and not re.search("[\u4e00-\u9fff]", reply))


def load_parser(name: str) -> Parser:
    if name.startswith("re:"):
        return last_match(name[3:])
    function = plugins.resolve(name, BUILT_IN, "prompt.parser")

    def parse(reply: str) -> Action | None:
        try:
            found = function(reply)
        except Exception as error:
            raise RunError(f"parser {name} failed on {reply!r:.200} with {plugins.describe(error)}") from error
        match found:
            case None | Action():
                return found
            case (str(text), int(start), int(end)) if 0 <= start <= end <= len(reply):
                return Action(text, start, end)
        raise RunError(f"parser {name} returned {found!r:.200}; it must return (action, start, end) or None")

    return parse
