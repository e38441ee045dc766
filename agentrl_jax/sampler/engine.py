"""Continuous batching over a prefix cache: each distinct prefix is computed once for each version of the weights."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from agentrl_models import Architecture, Weights
from agentrl_models.forest import Forest, merge
from agentrl_models.output import candidate_table
from agentrl_models.sharding import abstract_weights, is_cpu, sharding
from jax import Array
from jax.sharding import Mesh

from agentrl_jax.errors import RunError
from agentrl_jax.sampler import compute
from agentrl_jax.sampler.cache import PrefixCache
from agentrl_jax.sampler.reply import Reply

_SMALLEST = 8
_LONGEST_STRIDE = 16  # draws between two looks by the host, whose own work can take as long as an accelerator's pass
Drawn = tuple[Array, Array, Array]


def _power_of_two(count: int) -> int:
    return max(_SMALLEST, 1 << (count - 1).bit_length())


def _padded(values: Sequence | np.ndarray, size: int, fill: int = 0, dtype: type = np.int32) -> np.ndarray:
    out: np.ndarray = np.full(size, fill, dtype)
    out[: len(values)] = values
    return out


class Engine:
    """Tokens in, tokens out. What runs next depends on token counts alone, never on the clock."""

    def __init__(
        self, architecture: Architecture, dtype: str, mesh: Mesh, *, cache_tokens: int, batch_tokens: int
    ) -> None:
        self._architecture, self._dtype = architecture, dtype
        self._batch = _power_of_two(batch_tokens + 1) // 2
        self._slots, self._cpu = cache_tokens, is_cpu(mesh)
        self._longest_stride = 1 if self._cpu else _LONGEST_STRIDE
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
        """Draw wherever a token can be drawn, after a forward pass if need be. Returns the replies that finished."""
        if finished := self._admit():
            return finished
        ready, draws = list(self._paths), self._stride_length()
        if draws > 1:
            while prompts := [path for path in self._paths.values() if not self._cache.computed[path[-2:]][0]]:
                began = perf_counter()
                self._count("prefill", self._forward(prompts), began)
            began = perf_counter()
            self._stride(ready, draws, temperature)
            self._count("decode", len(ready) * draws, began)
        else:
            ready = self._one_step(temperature)
        finished = [reply for reply in ready if reply.finish]
        for reply in finished:
            self._cache.release(self._paths.pop(reply))
        return finished

    def _one_step(self, temperature: float) -> list[Reply]:
        """Returns the replies that got a token."""
        began, computed = perf_counter(), 0 if self._ready() else self._forward(list(self._paths.values()))
        ready = self._ready()
        for constrained in (False, True):
            if replies := [reply for reply in ready if (reply.choices is not None) == constrained]:
                self._draw_once(replies, temperature)
        # A pass with more tokens than there are replies is mostly reading prompts.
        self._count("prefill" if computed > len(self._paths) else "decode", computed, began)
        return ready

    def _count(self, phase: str, tokens: int, began: float) -> None:
        jax.block_until_ready(self._memory)
        self.counts.update({f"{phase}_tokens": tokens, f"{phase}_seconds": perf_counter() - began})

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

    def _forward(self, paths: list[np.ndarray]) -> int:
        """Returns the number of tokens that it computes."""
        forest = merge(paths)
        new = ~self._cache.computed[forest.tokens]
        size = min(_power_of_two(int(new.sum())), self._batch)
        if size > 4 * _SMALLEST and new.sum() < 0.75 * size:
            size //= 2  # a full pass now; the rest joins the next one
        new &= np.cumsum(new) <= size
        work = self._work(forest, new, size)
        self._memory = self._program(self._weights, self._memory, self._place(work), compute.tiling(work, self._cpu))
        self._cache.computed[forest.tokens[new]] = True
        return int(new.sum())

    def _work(self, forest: Forest, new: np.ndarray, size: int) -> compute.Work:
        slots, before = forest.tokens, np.concatenate([[0], np.cumsum(new)])
        first, end = before[:-1], before[forest.end]
        seen = first < end
        return compute.Work(
            _padded(self._cache.token[slots[new]], size),
            _padded(forest.depth[new], size),
            _padded(slots[new], size, fill=self._slots),
            *(_padded(x[seen], self._slots) for x in (slots, first, end)),
        )

    def _draw_once(self, replies: list[Reply], temperature: float) -> None:
        size, menus = _power_of_two(len(replies)), (None, None, None)
        if replies[0].choices is not None:
            size = max(size, compute.MOST_DRAWS)  # cheap whatever the size, so one shape serves
            menus = _menus(replies, size)
        slots = _padded([self._paths[reply][-1] for reply in replies], size)
        uniform = _padded([reply.uniform[len(reply.tokens)] for reply in replies], size, dtype=np.float32)
        drawn = self._draw(*self._place((slots, uniform)), temperature, menus)
        for reply, added in zip(replies, _add(replies, [drawn]), strict=True):
            if not reply.finish:
                self._paths[reply] = self._cache.extend(self._paths[reply], added)

    def _stride_length(self) -> int:
        """A reply that stops early is computed to the stride's end, so strides grow only as the replies do."""
        if len(replies := self._paths) > self._batch or any(reply.choices is not None for reply in replies):
            return 1
        written = sum(len(reply.tokens) for reply in replies) // len(replies)
        return min(self._longest_stride, 1 + written // 2, *(reply.room for reply in replies))

    def _stride(self, replies: list[Reply], draws: int, temperature: float) -> None:
        """A pass and a draw for each reply, several times over, without waiting for the device in between."""
        size, taken = _power_of_two(len(replies)), self._cache.take(len(replies) * draws).reshape(-1, draws)
        paths = [np.concatenate([self._paths[reply], own[:-1]]) for reply, own in zip(replies, taken, strict=True)]
        forest = merge(paths)
        nodes = np.array([path[-draws:] for path in forest.paths])  # those that the passes compute
        order = np.argsort(nodes[:, -1])
        replies, taken, nodes = [replies[index] for index in order], taken[order], nodes[order]

        leaves, born = np.zeros(len(forest.tokens), bool), np.zeros(self._slots, np.int8)
        leaves[nodes[:, -1]], born[nodes] = True, np.arange(draws)
        slots = np.full((self._longest_stride, size), self._slots, np.int32)
        uniform = np.zeros(slots.shape, np.float32)
        slots[:draws, : len(replies)] = forest.tokens[nodes].T
        uniform[:draws, : len(replies)] = np.transpose([r.uniform[len(r.tokens) :][:draws] for r in replies])
        first = (_padded(x[nodes[:, 0]], size) for x in (self._cache.token[forest.tokens], forest.depth))
        work = compute.Work(*first, *self._work(forest, leaves, size)[2:])
        stride, tiling = self._place(compute.Stride(work, born, slots, uniform)), compute.tiling(work, self._cpu)

        drawn: list[Drawn] = []
        for index in range(draws):
            work, numbers = compute.nth_pass(stride, index, drawn[-1][0] if drawn else stride.work.tokens)
            self._memory = self._program(self._weights, self._memory, work, tiling)
            drawn.append(self._draw(work.slots, numbers, temperature))
        self._cache.computed[forest.tokens[nodes]] = True
        for reply, own, added in zip(replies, taken, _add(replies, drawn), strict=True):
            self._paths[reply] = self._cache.extend(self._paths[reply], added[:-1] if reply.finish else added, own)

    def _draw(self, slots: Any, uniform: Array, temperature: float, menus: tuple = (None, None, None)) -> Drawn:
        head, options = self._weights[self._architecture.head], {"dtype": self._dtype, "greedy": temperature == 0}
        return compute.draw(head, self._memory.hidden, slots, uniform, *menus, temperature or 1.0, **options)


def _menus(replies: list[Reply], size: int) -> tuple:
    """The candidates, allowed and within of `compute.draw`."""
    candidates, allowed = candidate_table([tuple(reply.choices or ()) for reply in replies], size)
    if not any(reply.within for reply in replies):
        return candidates, allowed, None
    within = allowed.copy()
    for row, reply in zip(within, replies, strict=False):
        row &= np.isin(candidates, list(reply.within or reply.choices or ()))
    return candidates, allowed, within


def _add(replies: list[Reply], draws: list[Drawn]) -> Iterator[list[int]]:
    """Give each reply its draws until it finishes. Yields the tokens that it gained."""
    tokens, logps, entropies = (np.transpose(x)[: len(replies)] for x in zip(*jax.device_get(draws), strict=True))
    if not np.isfinite(logps).all():
        raise RunError("the model gave logits that are not finite; its weights are damaged or diverged")
    for reply, *own in zip(replies, tokens.tolist(), logps.tolist(), entropies.tolist(), strict=True):
        length = len(reply.tokens)
        for drawn in zip(*own, strict=True):
            reply.add(*drawn)
            if reply.finish:
                break
        yield reply.tokens[length:]
