from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax.sampler import attending, inputs
from agentrl_jax.sampler.cache import PrefixCache
from tests import tiny

MODEL, SLOTS = replace(tiny.ARCHITECTURE, heads=6, kv_heads=2, head_dim=64), 8192


def a_pass(prompts, group, length, decoding):
    """Replies of uneven lengths, to prompts that share their first half."""
    rng, cache, paths = np.random.default_rng(0), PrefixCache(SLOTS), []
    for _ in range(prompts):
        prompt = [1] * (length // 2) + rng.integers(2, 999, length // 2).tolist()
        for _ in range(group):
            paths.append(
                cache.extend(np.zeros(0, np.int32), prompt + rng.integers(2, 999, rng.integers(2, 30)).tolist())
            )
    for path in paths:
        cache.computed[path[: -1 if decoding else length // 4]] = True
    return inputs.next_pass(cache, paths, 1024, cpu=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    ("layout", "most", "expected"),
    [
        ((50, 1, 200, True), 1 << 17, (4, True)),
        ((1, 50, 6000, True), 1 << 17, (64, True)),
        ((9, 3, 150, False), 1 << 17, (64, True)),
        ((50, 1, 200, True), 256, (4, False)),
    ],
)
def test_an_accelerator_s_tilings_equal_dense_attention(monkeypatch, layout, most, expected, dtype, tolerance):
    monkeypatch.setattr(attending, "ROUND_KEYS", most)
    work, shape = a_pass(*layout)
    count, rng = len(work.tokens), np.random.default_rng(1)
    assert (shape.queries, shape.once) == expected
    q, k, v = (rng.normal(size=(*x, 64)).astype(jnp.dtype(dtype)) for x in ((count, 6), (SLOTS, 2), (SLOTS, 2)))

    @jax.jit
    def attend(work, q, k, v):
        return attending.attention(*work[3:], count, shape, MODEL, dtype)(q / 4, lambda slots: [k[slots], v[slots]])

    found, real = np.float32(attend(work, q, k, v)), np.flatnonzero(work.slots < SLOTS)
    assert np.isfinite(found).all()
    for index in real[:: len(real) // 25]:
        seen = work.keys[(work.first <= index) & (index < work.end)]
        keys, values = (np.float64(x[seen]).repeat(3, axis=1) for x in (k, v))
        p = np.exp(np.einsum("hd,khd->hk", np.float64(q[index]) / 4, keys))
        expected = np.einsum("hk,khd->hd", p / p.sum(axis=1, keepdims=True), values)
        np.testing.assert_allclose(found[index], expected, atol=tolerance)
