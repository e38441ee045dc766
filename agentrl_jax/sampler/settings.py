"""The config sections that decide how episodes are played."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from jinja2 import TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from agentrl_jax.errors import nearest
from agentrl_jax.settings import Settings

if TYPE_CHECKING:  # a config is checked before JAX is imported
    from agentrl_models import Architecture

Projection = Literal["q", "k", "v", "o", "gate", "up", "down"]
TURN_VARIABLES = ("goal", "observation", "actions", "history", "turn", "first")
DEFAULT_TURN = """\
{% if first and goal %}Task: {{ goal }}
{% endif %}{% for past in history %}Observation {{ past.turn }}: {{ past.observation }}
Action {{ past.turn }}: {{ past.action }}
{% endfor %}{{ observation }}{% if actions %}
Actions: {{ actions | join(", ") }}{% endif %}"""


class EnvSettings(Settings):
    name: str = "errand"
    """A built-in name, `package.module:Class` or `path/file.py:Class`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keywords for the class."""
    reward_scale: float = 1.0
    """The environment's rewards are multiplied by this."""
    timeout: PositiveFloat = 120
    """Seconds after which a reset or a step costs its episode."""
    workers: NonNegativeInt | None = None
    """Worker processes, each with one episode at a time; 0 for none. By default, for engines that need them."""
    memory_gb: PositiveFloat = 12
    """What the default number of workers may use together."""


class RewardFunction(Settings):
    name: str
    weight: float = 1.0
    args: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def metric(self) -> str:
        return self.name.rpartition(":")[2]


class RewardSettings(Settings):
    functions: list[RewardFunction] = Field(default_factory=list)
    """Each is `path/file.py:function`, or has the keys `name`, `weight` and `args`."""
    concurrency: PositiveInt = 8
    """Most calls at once."""
    timeout: PositiveFloat = 120
    """Seconds for one call."""
    retries: Annotated[int, Field(ge=0, le=8)] = 2
    """Further attempts after a call has raised or timed out. The group is then lost."""

    @field_validator("functions")
    @classmethod
    def _check_names(cls, functions: list[RewardFunction]) -> list[RewardFunction]:
        if len({function.metric for function in functions}) < len(functions):
            raise ValueError("rewards.functions must have different names, since each names a metric")
        return functions


class PromptSettings(Settings):
    """A key that the config leaves out takes the value in the environment's `prompt` dict, if there is one."""

    system: str | None = None
    """The system message. Without one, the chat template's own applies."""
    turn: str = DEFAULT_TURN
    """A Jinja template for the user's message."""
    context: Literal["chat", "window"] = "chat"
    """A growing chat, or one message that is rebuilt each turn from the last `window` turns."""
    window: NonNegativeInt = 2
    """Earlier turns in `history`."""
    thinking: bool = False
    """`enable_thinking` of the chat template (Qwen3)."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a free reply, and stay part of it."""
    parser: str | None = None
    """Finds the action in a free reply; see [replies](environments.md#replies)."""
    tools: list[dict[str, Any]] = Field(default_factory=list)
    """JSON schemas of tools, for the chat template."""

    @field_validator("turn")
    @classmethod
    def _check_template(cls, source: str) -> str:
        try:
            used = meta.find_undeclared_variables(SandboxedEnvironment().parse(source))
        except TemplateSyntaxError as error:
            raise ValueError(f"prompt.turn is not a valid template: {error}") from None
        for name in used - set(TURN_VARIABLES):
            raise ValueError(f"prompt.turn uses the unknown variable {name!r}; {nearest(name, TURN_VARIABLES)}")
        if "observation" not in used:
            raise ValueError("prompt.turn never shows the observation; write {{ observation }} where it belongs")
        return source

    @field_validator("parser")
    @classmethod
    def _check_pattern(cls, parser: str | None) -> str | None:
        if parser and parser.startswith("re:"):
            try:
                re.compile(parser[3:])
            except re.error as error:
                raise ValueError(f"prompt.parser is not a valid pattern: {error}") from None
        return parser


class RolloutSettings(Settings):
    tasks: PositiveInt = 16
    """Groups in an iteration."""
    group_size: PositiveInt = 8
    """Episodes in a group."""
    max_turns: PositiveInt = 50
    """Turns after which an episode ends, if the environment has not ended it."""
    max_new_tokens: PositiveInt = 512
    """Tokens in a free reply."""
    max_context: PositiveInt = 4096
    """Tokens in a prompt and its reply. The model's own limit applies if it is lower."""
    overflow: Literal["drop", "end"] = "drop"
    """When a prompt outgrows `max_context`: drop its oldest turns, or end the episode."""
    reply: Literal["free", "constrained"] = "free"
    """`constrained` draws the reply from the admissible actions, on every turn that has some."""
    temperature: PositiveFloat = 1.0
    """Applies to sampler, learner and reference alike."""
    staleness: NonNegativeInt = 0
    """Iterations by which the sampler may run ahead of the learner. 0 is on-policy; from 1, the two overlap."""
    ignore_eos: bool = False
    """Make every free reply `max_new_tokens` long, for benchmarks."""

    def context(self, architecture: Architecture) -> int:
        return min(self.max_context, architecture.max_positions)


class SamplerSettings(Settings):
    placement: Literal["auto", "process", "inline", "ray"] = "auto"
    """`auto` is a separate process, or the learner's own if [no other can open the chips](scale.md#samplers)."""
    devices: PositiveInt | None = None
    """A sampler's chips. By default half of the host's for a process, and all for an inline one or an actor."""
    fsdp: PositiveInt = 1
    """Chips over which an engine splits each weight. A sampler runs an engine on every `fsdp` times `tensor` chips."""
    tensor: PositiveInt = 1
    """Chips over which an engine splits heads, MLP, vocabulary and KV cache."""
    memory_share: Annotated[float, Field(ge=0.01, le=0.8)] = 0.25
    """The sampler's share of a lone GPU's memory. The learner gets 0.9 less this."""
    cache_tokens: PositiveInt | None = None
    """Most tokens whose keys and values an engine keeps; see [sizes](training.md#sizes)."""
    batch_tokens: Annotated[int, Field(ge=8)] | None = None
    """Most tokens in one forward pass; see [sizes](training.md#sizes)."""
    max_episodes: PositiveInt = 256
    """Most episodes in play at once, each with an environment of its own. Workers limit them too."""
    timeout: PositiveFloat = 600
    """Seconds without progress after which a sampler counts as stalled."""
    restarts: NonNegativeInt = 2
    """How often in a row a sampler that died or stalled is started again."""
    actors: PositiveInt = 1
    """Ray actors, for each of the learner's hosts."""
    actor_options: dict[str, Any] = Field(default_factory=dict)
    """Ray's options for an actor, such as `{num_gpus: 1}` or `{resources: {TPU: 4}}`."""
    address: str = "auto"
    """Of a running Ray cluster. `auto` is `RAY_ADDRESS`, or else the one on this host."""

    def slots(self, episodes: int, context: int) -> int:
        """An engine's cache: one context at least, and no more than the episodes could fill."""
        tokens = max(min(self.cache_tokens or 32768, episodes * context), context)
        step = min(max(1 << tokens.bit_length() >> 3, 64), 1024)  # so that it divides into whole rounds of tiles
        return -(-tokens // step) * step

    @property
    def pass_tokens(self) -> int:
        return self.batch_tokens or 512

    def device_count(self, accelerators: int | None) -> int:
        """How many devices it uses of those that it sees. On a CPU, more engines would only share the same cores."""
        return self.devices or accelerators or self.fsdp * self.tensor


class LoraSettings(Settings):
    rank: NonNegativeInt = 0
    """Of the adapters. 0 trains all weights instead."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    targets: list[Projection] = Field(default=list(get_args(Projection)), min_length=1)
    """The projections that get an adapter."""

    def adapt(self, architecture: Architecture) -> Architecture:
        from agentrl_models.config import Lora

        targets = tuple(name for name in get_args(Projection) if name in self.targets)
        return replace(architecture, lora=Lora(self.rank, self.alpha, targets) if self.rank else None)


class Setup(Settings):
    """All that a sampler needs besides the trained weights."""

    model_folder: str  # config and tokenizer
    base: str = ""  # the model under the adapters
    dtype: str
    env: EnvSettings
    prompt: PromptSettings
    rollout: RolloutSettings
    sampler: SamplerSettings
    lora: LoraSettings = LoraSettings()
    branches: bool = False  # episodes will be restored, so snapshots are worth taking
    stride: int = 1  # how many samplers share the run's requests

    def architecture(self) -> Architecture:
        from agentrl_models.huggingface import read_architecture

        return self.lora.adapt(read_architecture(Path(self.model_folder)))

    def context_limit(self) -> int:
        return self.rollout.context(self.architecture())
