"""Loading into shards, adapters, and the TPU's attention kernel."""

import os
import subprocess
from dataclasses import replace

import agentrl_models
import jax
import numpy as np
import pytest
from agentrl_models import Decoder, ModelError, huggingface
from agentrl_models.attention import forest_attention
from agentrl_models.config import Lora
from agentrl_models.forest import merge
from agentrl_models.lora import new_adapters
from agentrl_models.sharding import make_mesh

from tests.models import with_torch
from tests.models.test_decoder import assert_same_logits
from tests.models.with_torch import REFERENCES, TOKENS

BASE = REFERENCES / "qwen3"


def test_no_device_is_given_more_than_its_shard(monkeypatch):
    whole, moved, put = agentrl_models.load(BASE).weights, [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, device: moved.append(x.size) or put(x, device))
    sharded = agentrl_models.load(BASE, mesh=make_mesh(fsdp=2, tensor=2)).weights
    np.testing.assert_equal(jax.device_get(sharded), jax.device_get(whole))
    assert max(moved) == max(x.size for x in whole.values()) // 4


def test_a_tensor_axis_that_would_cut_a_head_is_refused():
    with pytest.raises(ModelError, match="tensor=4 does not divide the model's key/value heads, 2"):
        agentrl_models.load(BASE, mesh=make_mesh(tensor=4))


def adapted(trained):
    base = agentrl_models.load(BASE, dtype="float32")
    architecture = replace(base.architecture, lora=Lora(4, 8.0, ("q", "v", "down")))
    adapters, rng = new_adapters(architecture, 0), np.random.default_rng(0)
    adapters = {name: x + trained * rng.normal(0, 0.1, x.shape).astype(np.float32) for name, x in adapters.items()}
    return base, Decoder(architecture, base.weights | adapters, dtype="float32"), adapters


def test_new_adapters_change_nothing():
    base, model, _ = adapted(trained=False)
    assert_same_logits(model(TOKENS), base(TOKENS), share=1e-6)


def test_a_merged_export_computes_what_the_adapters_did(tmp_path):
    base, model, _ = adapted(trained=True)
    agentrl_models.export(model, tmp_path / "out", base=BASE)
    assert_same_logits(agentrl_models.load(tmp_path / "out", dtype="float32")(TOKENS), model(TOKENS))
    assert np.abs(model(TOKENS) - base(TOKENS)).max() > 0.1


@pytest.mark.long
def test_peft_loads_exported_adapters_with_the_same_logits(tmp_path):
    if "TORCH_PYTHON" not in os.environ:
        pytest.skip("set TORCH_PYTHON to a Python that has torch, transformers and peft")
    _, model, adapters = adapted(trained=True)
    huggingface.export_adapters(model.architecture, adapters, tmp_path / "out", base=str(BASE))
    subprocess.run([os.environ["TORCH_PYTHON"], with_torch.__file__, tmp_path / "out", tmp_path / "logits"], check=True)
    assert_same_logits(np.load(tmp_path / "logits.npy"), model(TOKENS))


@pytest.mark.parametrize("shape", [None, {"fsdp": 2, "tensor": 2}], ids=["one device", "mesh"])
def test_splash_equals_dense_attention_with_its_gradients(shape):
    rng, length, end = np.random.default_rng(0), 300, np.zeros((2, 300), np.int32)
    for row in end:
        nodes = merge([np.r_[[tree] * 60, rng.integers(9, size=25)] for tree in (1, 1, 1, 2, 2)]).end
        row[: len(nodes)] = nodes
    q, k, v, weight = (rng.normal(0, 0.3, (2, length, heads, 128)).astype(np.float32) for heads in (4, 2, 2, 4))
    query, key = np.arange(length)[:, None], np.arange(length)
    visible, weight = (key <= query) & (query < end[:, None]), weight * (end > 0)[..., None, None]

    def dense(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None], scale=1.0)

    def splash(q, k, v, end):
        mesh = shape and make_mesh(jax.devices()[:4], **shape)
        return forest_attention(end, "float32", mesh, interpret=True)(q, k, v)

    def results(attention, *more):
        out, pull_back = jax.vjp(lambda *x: attention(*x, *more) * weight, q, k, v)
        return out, *pull_back(np.ones_like(weight))

    for ours, theirs in zip(jax.jit(lambda end: results(splash, end))(end), results(dense), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
