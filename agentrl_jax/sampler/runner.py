"""Playing episodes against environments: the inline sampler, which the other placements wrap."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from agentrl_models import Weights
from agentrl_models.decoder import inference_weights
from agentrl_models.huggingface import read_architecture

from agentrl_jax.episodes import Episode, Job, Turn
from agentrl_jax.sampler.codec import Codec
from agentrl_jax.sampler.engine import Engine
from agentrl_jax.sampler.environment import CheckedEnvironment
from agentrl_jax.sampler.parsers import load_parser
from agentrl_jax.sampler.prompts import Conversation, Prompter
from agentrl_jax.sampler.reply import Reply, trie
from agentrl_jax.sampler.settings import Setup

Progress = Callable[[int], None]  # called often, with the number of finished episodes
Play = Generator[Reply, None, Episode]  # yields each reply that it waits for


class Rollouts(NamedTuple):
    episodes: list[Episode]  # in the jobs' order
    computed_tokens: int


class Sampler(Protocol):
    def set_weights(self, weights: Weights, version: int) -> None: ...

    def play(self, jobs: Sequence[Job], temperature: float, progress: Progress = ...) -> Rollouts: ...

    def close(self) -> None: ...


class InlineSampler:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._rollout = setup, setup.rollout
        self._architecture = read_architecture(Path(setup.model_folder))
        self._codec = Codec(Path(setup.model_folder))
        self._prompter = Prompter(setup.prompt, self._codec)
        self._parser = load_parser(setup.prompt.parser) if setup.prompt.parser else None
        self._limit = min(setup.rollout.max_context, self._architecture.max_positions)
        self._engine = Engine(
            self._architecture,
            setup.dtype,
            cache_tokens=max(setup.sampler.cache_tokens, self._limit),
            batch_tokens=setup.sampler.batch_tokens,
        )
        self._environments: list[CheckedEnvironment] = []
        self._version = 0

    def set_weights(self, weights: Weights, version: int) -> None:
        local = jax.device_put(weights, jax.local_devices()[0], may_alias=True)
        self._engine.set_weights(inference_weights(self._architecture, local, self._setup.dtype))
        self._version = version

    def play(self, jobs: Sequence[Job], temperature: float, progress: Progress = lambda done: None) -> Rollouts:
        """Play every job. An episode takes its next turn as soon as its reply is done. Temperature 0 is greedy."""
        # Batch shape moves float results, so a run must not depend on what an evaluation left in the cache.
        self._engine.clear()
        computed = self._engine.computed_tokens
        while len(self._environments) < min(len(jobs), self._setup.sampler.max_episodes):
            self._environments.append(CheckedEnvironment(self._setup.env))
            progress(0)
        queue = deque(enumerate(jobs))
        episodes: dict[int, Episode] = {}
        waiting: dict[Reply, Generator[Reply, None, None]] = {}

        def lane(environment: CheckedEnvironment) -> Generator[Reply, None, None]:
            while queue:
                index, job = queue.popleft()
                episodes[index] = yield from self._episode(job, environment)

        runnable = [lane(environment) for environment in self._environments]
        while True:
            for player in runnable:
                if reply := next(player, None):
                    waiting[reply] = player
                    self._engine.submit(reply)
                progress(len(episodes))
            if not waiting:
                return Rollouts([episodes[i] for i in range(len(jobs))], self._engine.computed_tokens - computed)
            runnable = [waiting.pop(reply) for reply in self._engine.step(temperature)]
            progress(len(episodes))

    def close(self) -> None:
        while self._environments:
            self._environments.pop().close()

    def _episode(self, job: Job, environment: CheckedEnvironment) -> Play:
        conversation, rollout = Conversation(self._prompter), self._rollout
        now = environment.reset(job)
        goal, success = now.goal or "", None
        turns: list[Turn] = []
        while not (now.terminated or now.truncated) and len(turns) < rollout.max_turns:
            menu = self._menu(now.actions) if rollout.reply == "constrained" else {}
            longest = max(map(len, menu), default=rollout.max_new_tokens)
            limit, drop = self._limit - longest, rollout.overflow == "drop"
            prompt = conversation.prompt(goal, now.observation, now.actions, limit=limit, drop=drop)
            if prompt is None:
                break
            uniform = np.random.default_rng([*job.key, len(turns)]).random(longest, np.float32)
            reply = Reply(prompt.ids, uniform, trie(menu) if menu else None, self._stops)
            yield reply

            ended = reply.finish == "stop" and reply.tokens[-1] in self._codec.stop_ids
            body = reply.tokens[:-1] if ended else reply.tokens
            text = menu[tuple(reply.tokens)] if menu else self._text(body)
            action, span, parsed = (text, (0, len(reply.tokens)), True) if menu else self._parse(text, reply.tokens)
            conversation.record(text, body, action)
            before, now = now, environment.step(action)
            goal, success = now.goal or goal, success if now.success is None else now.success
            turns.append(
                Turn(
                    observation=before.observation,
                    state=before.state,
                    prompt=prompt.ids,
                    reply=np.array(reply.tokens, np.int32),
                    logp=np.array(reply.logp, np.float32),
                    entropy=np.array(reply.entropy, np.float32),
                    allowed=tuple(reply.allowed) if menu else None,
                    finish="stop" if reply.finish == "stop" else "length",
                    version=self._version,
                    text=text,
                    action=action,
                    action_span=span,
                    valid=parsed and now.valid,
                    reward=now.reward,
                    dropped=prompt.dropped,
                )
            )
        causes = {
            "terminated": now.terminated,
            "truncated": now.truncated,
            "max_turns": len(turns) == rollout.max_turns,
        }
        end: Any = next((cause for cause, applies in causes.items() if applies), "context")
        success = sum(turn.reward for turn in turns) > 0 if success is None else success
        return Episode(
            job=job, goal=goal, turns=tuple(turns), last_observation=now.observation, success=success, end=end
        )

    def _menu(self, actions: Sequence[str]) -> dict[tuple[int, ...], str]:
        """Each action by its ids. The terminator keeps "shelf 1" from being a prefix of "shelf 10"."""
        codec = self._codec
        return {(*codec.encode(codec.escape_all(action)).tolist(), codec.end_of_turn): action for action in actions}

    def _stops(self, tokens: Sequence[int]) -> bool:
        if self._rollout.ignore_eos:
            return False
        if tokens[-1] in self._codec.stop_ids:
            return True
        # A token is at least one byte, so a stop string that has just appeared lies within this many tokens.
        return any(stop in self._codec.decode(tokens[-len(stop.encode()) - 1 :]) for stop in self._setup.prompt.stop)

    def _text(self, tokens: Sequence[int]) -> str:
        """The reply up to the end of its first stop string, which its last token may overshoot."""
        text = self._codec.decode(tokens)
        stops = [] if self._rollout.ignore_eos else self._setup.prompt.stop
        return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=None)]

    def _parse(self, text: str, tokens: Sequence[int]) -> tuple[str, tuple[int, int], bool]:
        """The action, its tokens, and whether the reply was well formed. Failing a parse, all of it is the action."""
        found = self._parser(text) if self._parser else None
        if found is None:
            return text, (0, len(tokens)), self._parser is None
        return found.text, self._codec.token_span(tokens, found.start, found.end), True
