import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models import numerics


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("held_as", ["float32", "bfloat16"])
def test_a_bfloat16_product_is_the_exact_one_of_its_rounded_inputs(monkeypatch, emulated, held_as):
    monkeypatch.setattr(numerics, "_emulates_bfloat16", lambda: emulated)
    x, weight = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    found = jax.jit(lambda x, w: numerics.linear(x, w, "bfloat16"))(x, weight.astype(jnp.dtype(held_as)))
    exact = np.matmul(*(np.float64(each.astype(jnp.bfloat16)) for each in (x, weight)))
    np.testing.assert_allclose(found, exact, atol=1e-4)


@pytest.mark.parametrize(("platform", "widened"), [("cpu", True), ("cuda", False), ("tpu", False)])
def test_only_a_cpu_s_products_are_widened(monkeypatch, platform, widened):
    monkeypatch.setattr(numerics, "_emulates_bfloat16", lambda: True)
    traced = jax.jit(lambda x: numerics.linear(x, x, "bfloat16")).trace(np.ones((64, 64), np.float32))
    (product,) = (x for x in traced.lower(lowering_platforms=(platform,)).as_text().splitlines() if "dot_general" in x)
    assert ("bf16" not in product) == widened
