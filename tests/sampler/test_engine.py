"""The engine's bookkeeping, over a stand-in for the model that reports exactly which tokens each draw saw."""

import zlib

import jax
import numpy as np
import pytest
from agentrl_models.sharding import make_mesh

from agentrl_jax.sampler import compute, engine
from agentrl_jax.sampler.reply import Reply
from tests import tiny


def digest(tokens):
    return zlib.crc32(np.int32(tokens).tobytes()) % 2**20


class Model:
    def __init__(self, slots):
        self.token, self.position, self.seen = np.zeros((3, slots + 1), int)
        self.computed = 0

    def forward(self, weights, memory, work, tiling):
        work = jax.device_get(work)
        self.token[work.slots], self.position[work.slots] = work.tokens, work.positions
        self.computed += np.count_nonzero(work.slots < len(self.token) - 1)
        for index, slot in enumerate(work.slots):
            keys = work.keys[(work.first <= index) & (index < work.end)]
            self.seen[slot] = digest(self.token[keys[np.argsort(self.position[keys])]])
        return memory

    def draw(self, head, hidden, slots, uniform, *others, **options):
        tokens = np.searchsorted([0.08, 0.85], np.asarray(uniform)).astype(np.int32)  # so that replies often coincide
        seen = np.float32(self.seen[np.asarray(slots)])
        return tokens, seen, seen


def on_an_accelerator(monkeypatch, slots):
    model = Model(slots)
    monkeypatch.setattr(engine, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(compute, "forward_program", lambda *_: model.forward)
    monkeypatch.setattr(compute, "draw", model.draw)
    sampler = engine.Engine(
        tiny.ARCHITECTURE, "float32", make_mesh(jax.devices()[:1]), cache_tokens=slots, batch_tokens=16
    )
    sampler.set_weights(tiny.weights())
    return sampler, model


@pytest.mark.parametrize("slots", [128, 256, 2048])
@pytest.mark.parametrize("seed", range(4))
def test_chats_that_begin_during_strides_see_their_own_tokens_and_leave_no_slot_held(monkeypatch, seed, slots):
    rng, (sampler, model) = np.random.default_rng(seed), on_an_accelerator(monkeypatch, slots)

    def ask(history):
        prompt = np.int32([*history, *rng.integers(1, 3, rng.integers(1, 4))])
        sampler.submit(Reply(prompt, rng.random(24, np.float32), stops=lambda tokens: tokens[-1] == 0))

    for _ in range(8):
        ask([])
    done = []
    while sampler.busy:
        for reply in sampler.step(1.0):
            done.append(reply)
            if len(done) <= 100:  # its next turn, a branch from within it, or a new chat
                said = [*reply.prompt, *reply.tokens]
                ask(said[: rng.choice([len(said), len(said) - 2, 0], p=[0.5, 0.3, 0.2])][:70])
    assert len(done) == 108 and sampler._cache.held == 0
    assert sampler.counts["prefill_tokens"] + sampler.counts["decode_tokens"] == model.computed
    for reply in done:
        assert reply.logp == [digest([*reply.prompt, *reply.tokens[:n]]) for n in range(len(reply.tokens))]


def test_a_prompt_that_arrives_during_a_stride_is_queued_before_the_stride_ends(monkeypatch):
    sampler, model = on_an_accelerator(monkeypatch, 256)
    short, long = (Reply(np.int32([n]), np.full(60, 0.5), stops=lambda said, n=n: len(said) == n) for n in (30, 60))
    sampler.submit(short), sampler.submit(long)
    while not short.finish:
        sampler.step(1.0)
    sampler.submit(Reply(np.int32([7] * 16), np.full(4, 0.5)))
    assert len(long.tokens) == 30 and 7 not in model.token
    sampler.step(1.0)
    assert len(long.tokens) > 30 and np.count_nonzero(model.token == 7) == 16
