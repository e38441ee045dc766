"""Text environments. They follow Gymnasium's protocol, need no base class and import no JAX."""

from collections.abc import Mapping
from typing import Any, Protocol

BUILT_IN = {
    "errand": "agentrl_envs.errand:Errand",
    "alfworld": "agentrl_envs.alfworld:ALFWorld",
    "webshop": "agentrl_envs.webshop.shop:WebShop",
    "search-qa": "agentrl_envs.search:SearchQA",
    "scienceworld": "agentrl_envs.scienceworld:ScienceWorld",
    "textworld-express": "agentrl_envs.textworld_express:TextWorldExpress",
    "textcraft": "agentrl_envs.textcraft:TextCraft",
    "sokoban": "agentrl_envs.sokoban:Sokoban",
    "questions": "agentrl_envs.questions:Questions",
    "reasoning-gym": "agentrl_envs.reasoning_gym:ReasoningGym",
    "tools": "agentrl_envs.tools:Tools",
}
PATH_ARGUMENTS = "data", "file", "test_file", "corpus"  # of the built-in ones

Info = Mapping[str, Any]
Step = tuple[str, float, bool, bool, Info]


class Environment(Protocol):
    """Both methods may be async. The manual's page on environments lists the optional members and info keys."""

    def reset(self, *, seed: int, options: Mapping[str, Any]) -> tuple[str, Info]: ...

    def step(self, action: str, /) -> Step: ...
