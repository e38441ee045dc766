from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models.attention import Tiling
from agentrl_models.sharding import abstract_mesh, make_mesh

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
    return inputs.next_pass(cache, paths, 1024)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    ("layout", "most", "queries"),
    [
        ((50, 1, 200, True), None, 4),
        ((1, 27, 6000, True), None, 32),
        ((9, 3, 150, False), None, 128),
        ((1, 3, 1200, False), 2048, 1024),
        ((50, 1, 200, True), 256, None),
    ],
)
def test_each_shape_for_an_accelerator_equals_dense_attention(monkeypatch, layout, most, queries, dtype, tolerance):
    monkeypatch.setattr(attending, "MOST_KEYS", most or attending.MOST_KEYS)
    kernel = attending.kernel_for(MODEL, dtype, make_mesh(jax.devices()[:1])).replace("tiles", "xla")
    work, rng = a_pass(*layout), np.random.default_rng(1)
    shape = attending.choose(work.first, work.end, count := len(work.tokens), kernel)
    assert (None if isinstance(shape, Tiling) else shape.queries) == queries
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


@pytest.mark.parametrize(
    ("kind", "tensor", "dtype", "kernel"),
    [
        (None, 1, "bfloat16", "tiles"),
        ("GPU h100", 1, "bfloat16", "cudnn"),
        ("GPU h100", 1, "float32", "xla"),
        ("GPU h100", 2, "bfloat16", "xla"),
        ("TPU v5e", 1, "bfloat16", "xla"),
    ],
)
def test_cudnn_serves_only_where_it_can(kind, tensor, dtype, kernel):
    assert attending.kernel_for(MODEL, dtype, abstract_mesh(tensor, tensor=tensor, kind=kind)) == kernel
