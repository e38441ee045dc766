"""Continuous batching over a prefix cache: each distinct prefix is computed once for each version of the weights."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture, Weights
from agentrl_models.sharding import abstract_weights, is_cpu, sharding
from jax import Array
from jax.sharding import Mesh

from agentrl_jax.errors import RunError
from agentrl_jax.sampler import compute, inputs
from agentrl_jax.sampler.cache import PrefixCache
from agentrl_jax.sampler.reply import Reply

Drawn = tuple[Array, Array, Array]


class Engine:
    """Tokens in, tokens out. What runs next depends on token counts alone, never on the clock."""

    def __init__(
        self, architecture: Architecture, dtype: str, mesh: Mesh, *, cache_tokens: int, batch_tokens: int
    ) -> None:
        self._architecture, self._dtype = architecture, dtype
        self._batch = inputs.power_of_two(batch_tokens + 1) // 2
        self._slots, self._cpu = cache_tokens, is_cpu(mesh)
        self._place = partial(jax.device_put, device=sharding(mesh))
        self._wanted, self._program = (
            abstract_weights(architecture, mesh, dtype),
            compute.forward_program(architecture, dtype, mesh),
        )
        memory = compute.abstract_memory(architecture, self._slots, dtype, mesh)
        self._memory = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), memory)
        self._weights: Weights = {}
        self.counts: Counter[str] = Counter()
        self.clear()

    def set_weights(self, weights: Weights) -> None:
        """Those that are not given stay. Each is replaced in turn, so the devices never hold two whole models."""
        for name, x in weights.items():
            self._weights.pop(name, None)
            wanted = self._wanted[name]
            self._weights[name] = jax.device_put(
                x if x.dtype == wanted.dtype else x.astype(wanted.dtype), wanted.sharding, may_alias=True
            )
        self.clear()

    def clear(self) -> None:
        """Forget every cached prefix and every reply in progress."""
        self._cache = PrefixCache(self._slots)
        self._waiting: deque[Reply] = deque()
        self._paths: dict[Reply, np.ndarray] = {}
        self._in_flight: Iterator[list[Reply]] | None = None
        self._queued, self._since = 0, 0.0  # tokens that are not in `counts` yet, and when their time began

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._paths)

    def submit(self, reply: Reply) -> None:
        if len(reply.prompt) + len(reply.uniform) > self._slots:
            raise ValueError(f"a prompt of {len(reply.prompt)} tokens and its reply exceed the cache's {self._slots}")
        if not len(reply.prompt):
            raise RunError("a prompt has no tokens; check the model's tokenizer and chat template")
        if reply.prompt.max() >= self._architecture.vocabulary:
            raise RunError(f"the tokenizer gave id {reply.prompt.max()}, which the model's vocabulary lacks")
        self._waiting.append(reply)

    def step(self, temperature: float) -> list[Reply]:
        """Go on for a pass, or within a stride until a reply finishes. Returns the replies that finished."""
        if finished := self._admit():
            return finished
        if self._in_flight is None:
            self._since = self._since if self._queued else perf_counter()
            if (draws := self._stride_length()) == 1:
                return self._one_pass(temperature)
            self._in_flight = self._stride(draws, temperature)
        return next(self._in_flight)

    def _one_pass(self, temperature: float) -> list[Reply]:
        """Draw wherever a token can be drawn, after a forward pass if need be."""
        if not self._ready():
            self._forward(list(self._paths.values()))
        # A pass with more tokens than there are replies is mostly reading prompts.
        phase, ready = "prefill" if self._queued > len(self._paths) else "decode", self._ready()
        for constrained in (False, True):
            if replies := [reply for reply in ready if (reply.choices is not None) == constrained]:
                places, menus = inputs.draws(replies, [self._paths[reply][-1] for reply in replies])
                slots, uniform = self._place(places)
                _add(replies, self._draw(slots, uniform, temperature, menus))
        for reply in ready:
            self._catch_up(reply)
        self._count(phase, self._queued, self._memory)
        return [reply for reply in ready if reply.finish]

    def _catch_up(self, reply: Reply, taken: np.ndarray | None = None) -> None:
        """Add a reply's new tokens to its path, and let go of it if it has finished."""
        path = self._paths[reply]
        new = reply.tokens[len(path) - len(reply.prompt) : -1 if reply.finish else None]
        if taken is not None or not reply.finish:
            self._paths[reply] = self._cache.extend(path, new, taken)
        if reply.finish:
            self._cache.release(self._paths.pop(reply))

    def _count(self, phase: str, tokens: int, result: Any) -> None:
        jax.block_until_ready(result)
        began, self._since = self._since, perf_counter()
        self.counts.update({f"{phase}_tokens": tokens, f"{phase}_seconds": self._since - began})
        self._queued -= tokens

    def _ready(self) -> list[Reply]:
        return [reply for reply, path in self._paths.items() if self._cache.computed[path[-1]]]

    def _admit(self) -> list[Reply]:
        """Start replies while the cache has room for all that they may write. Returns those that were wholly forced."""
        cache, forced = self._cache, []
        promised = sum(reply.room for reply in self._paths) if self._waiting else 0
        while self._waiting:
            reply = self._waiting[0]
            if reply.finish:
                forced.append(self._waiting.popleft())
                continue
            tokens = reply.prompt.tolist() + reply.tokens
            path = cache.match(tokens)
            if cache.held + promised + cache.cost(path) + len(tokens) - len(path) + reply.room > cache.slots:
                break
            cache.hold(path)
            self._paths[self._waiting.popleft()] = cache.extend(path, tokens[len(path) :])
            promised += reply.room
        return forced

    def _forward(self, paths: list[np.ndarray]) -> None:
        work, tiling = inputs.next_pass(self._cache, paths, self._batch, self._cpu)
        self._memory = self._program(self._weights, self._memory, self._place(work), tiling)
        self._cache.computed[new := work.slots[work.slots < self._slots]] = True
        self._queued += len(new)

    def _unread(self) -> list[np.ndarray]:
        """The paths that lack more than their last token."""
        return [path for path in self._paths.values() if not self._cache.computed[path[max(len(path) - 2, 0)]]]

    def _stride_length(self) -> int:
        """A reply that stops early is computed to the stride's end, so strides grow only as the replies do.

        They save the host's time, which counts for nothing beside a CPU's pass.
        """
        replies = self._paths
        if self._cpu or len(replies) > self._batch or any(reply.choices is not None for reply in replies):
            return 1
        written = sum(len(reply.tokens) for reply in replies) // len(replies)
        return min(inputs.LONGEST_STRIDE, 1 + written // 2, *(reply.room for reply in replies))

    def _stride(self, draws: int, temperature: float) -> Iterator[list[Reply]]:
        """Queue several passes and draws on the device. Replies that finish are yielded while it works on the rest.

        Their slots are free at once, since whatever uses them next is queued behind the stride.
        """
        while prompts := self._unread():
            self._forward(prompts)
        taken = self._cache.take(len(self._paths) * draws).reshape(-1, draws)
        own = dict(zip(self._paths, taken, strict=True))
        paths = {reply: np.concatenate([self._paths[reply], own[reply][:-1]]) for reply in own}
        replies, stride, tiling = inputs.stride(self._cache, paths, draws)
        placed, drawn = self._place(stride), []
        if self._queued:  # only now, so that the stride was laid out while the device read the prompts
            self._count("prefill", self._queued, self._memory)
        tokens = placed.work.tokens
        for index in range(draws):
            work, uniform = compute.nth_pass(placed, index, tokens)
            self._memory = self._program(self._weights, self._memory, work, tiling)
            drawn.append(self._draw(work.slots, uniform, temperature))
            tokens = drawn[-1][0]
        self._cache.computed[stride.slots[:draws, : len(replies)]] = True
        self._queued += len(replies) * draws
        for each in drawn:
            if each is drawn[-1] and (prompts := self._unread()):
                self._forward(prompts)  # work for the device while the host ends this stride and plans the next
            for reply in (finished := _add(replies, each)):
                self._catch_up(reply, own.pop(reply))
            if each is drawn[-1] or not own:
                break
            if finished:
                yield finished
        self._count("decode", len(replies) * draws, drawn[-1])
        for reply, slots in own.items():
            self._catch_up(reply, slots)
        self._in_flight = None
        yield finished

    def _draw(self, slots: Any, uniform: Array, temperature: float, menus: tuple = (None, None, None)) -> Drawn:
        head, options = self._weights[self._architecture.head], {"dtype": self._dtype, "greedy": temperature == 0}
        drawn = compute.draw(head, self._memory.hidden, slots, uniform, *menus, temperature or 1.0, **options)
        return jax.copy_to_host_async(drawn)


def _add(replies: list[Reply], drawn: Drawn) -> list[Reply]:
    """Give each unfinished reply its draw. Returns those that it finishes."""
    tokens, logps, entropies = (np.asarray(x)[: len(replies)] for x in drawn)
    if not np.isfinite(logps).all():
        raise RunError("the model gave logits that are not finite; its weights are damaged or diverged")
    finished: list[Reply] = []
    for reply, token, logp, entropy in zip(replies, tokens.tolist(), logps.tolist(), entropies.tolist(), strict=True):
        if not reply.finish:
            reply.add(token, logp, entropy)
            if reply.finish:
                finished.append(reply)
    return finished
