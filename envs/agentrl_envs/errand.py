"""Errand: find objects in a room and bring them to a named place."""

import itertools
import random
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from agentrl_envs import Info
from agentrl_envs.common import of_split

OBJECTS = ("apple", "book", "cup", "key", "pen", "hat", "coin", "ball")
PLACES = ("desk", "shelf", "bed", "chair", "drawer", "box", "cabinet", "basket", "fridge", "chest")
CONTAINERS = PLACES[4:]


class Level(NamedTuple):
    places: int  # from the fifth on they are containers, which start closed
    objects: int
    hidden: bool  # the goal does not say where the objects are
    turns: int


LEVELS = {
    1: Level(places=4, objects=1, hidden=False, turns=8),
    2: Level(places=4, objects=1, hidden=True, turns=12),
    3: Level(places=7, objects=1, hidden=True, turns=20),
    4: Level(places=10, objects=2, hidden=True, turns=40),
}


class Task(NamedTuple):
    objects: tuple[str, ...]
    sources: tuple[str, ...]
    target: str


class Errand:
    """The reward is 1 for delivering every object within the level's turns, and 0 until then.

    A task is a combination of objects, where they are and where they go. A quarter of the combinations form the
    "test" split and never occur in "train".
    """

    def __init__(self, level: Literal[1, 2, 3, 4] = 1) -> None:
        self.level = LEVELS[level]
        self.places = PLACES[: self.level.places]
        self.prompt = {
            "system": "Do the task, one action at a time.",
            "turn": "{% if first %}{{ goal }}\n{% endif %}{{ observation }}",
            # A search needs a memory of where the agent has been; a known route does not.
            **({"context": "chat"} if self.level.hidden else {"context": "window", "window": 0}),
        }
        self.choices = list(itertools.combinations(OBJECTS, self.level.objects))
        self.routes = list(itertools.permutations(self.places, self.level.objects + 1))

    def num_tasks(self, split: str) -> int:
        return len(self.routes) * len(self.choices) // 4 * of_split({"train": 3, "test": 1}, split)

    def task(self, split: str, index: int) -> Task:
        """Each route is held out with a different quarter of the objects, so both splits see every word."""
        if not 0 <= index < self.num_tasks(split):
            raise ValueError(f"task {index} is not among the {self.num_tasks(split)} of {split!r}")
        rank, route = divmod(index, len(self.routes))
        choices = [names for i, names in enumerate(self.choices) if ((i + route) % 4 == 0) == (split == "test")]
        *sources, target = self.routes[route]
        return Task(choices[rank], tuple(sources), target)

    def reset(self, *, seed: int = 0, options: Mapping[str, Any] | None = None) -> tuple[str, Info]:
        split, index = (options or {}).get("split", "train"), (options or {}).get("task")
        task = self.task(split, random.Random(seed).randrange(self.num_tasks(split)) if index is None else index)
        origin = "" if self.level.hidden else f" from the {task.sources[0]}"
        self.goal = f"Bring the {' and the '.join(task.objects)}{origin} to the {task.target}."
        self.target = task.target
        self.lying = dict(zip(task.sources, task.objects, strict=True))  # by place, the objects not yet taken
        self.closed = set(CONTAINERS) & set(self.places)
        self.seen: set[str] = set()
        self.place: str | None = None
        self.held: str | None = None
        self.turn, self.success = 0, False
        return "You are at the door.", self._info(valid=True)

    def step(self, action: str) -> tuple[str, float, bool, bool, Info]:
        action = action.strip().rstrip(".").lower()
        valid = action in self._actions()
        verb, _, name = action.partition(" ")
        if not valid:
            text = "Nothing happens."
        elif verb == "go":
            self.place = name.removeprefix("to ")
            text = f"You are at the {self.place}{self._look()}"
        elif verb == "open":
            self.closed.remove(name)
            text = f"You open the {name}{self._look()}"
        elif verb == "take":
            self.held = self.lying.pop(str(self.place))
            text = f"You take the {name}."
        elif self.place == self.target:
            self.held, self.success = None, not self.lying
            text = f"You put the {name} down."
        else:
            text = "Wrong place."
        self.turn += 1
        truncated = self.turn >= self.level.turns and not self.success
        return text, float(self.success), self.success, truncated, self._info(valid)

    def _look(self) -> str:
        carrying = f" with the {self.held}." if self.held else "."
        if self.place in self.closed:
            return f"{carrying} It is closed."
        self.seen.add(str(self.place))
        return f"{carrying} You see the {self.lying[self.place]}." if self.place in self.lying else carrying

    def _actions(self) -> list[str]:
        actions = [f"go to {place}" for place in self.places if place != self.place]
        if self.place in self.closed:
            return [*actions, f"open {self.place}"]
        if self.held:
            return [*actions, f"put {self.held}"]
        return [*actions, f"take {self.lying[self.place]}"] if self.place in self.lying else actions

    def _expert(self) -> str:
        """Uses only what the agent has been told or has seen, so it searches as an agent must."""
        known = [place for place in self.lying if place in self.seen or not self.level.hidden]
        unseen = [place for place in self.places if place not in self.seen and place != self.target]
        wanted = [self.target] if self.held else known or unseen
        if self.place not in wanted:
            return f"go to {wanted[0]}"
        return self._actions()[-1]  # open, put or take

    def _info(self, valid: bool) -> Info:
        state = f"at {self.place}, holding {self.held}, left {sorted(self.lying)}, closed {sorted(self.closed)}"
        info = {"goal": self.goal, "actions": self._actions(), "state": state, "valid": valid, "success": self.success}
        return info | {"expert_action": self._expert()} if self.held or self.lying else info
