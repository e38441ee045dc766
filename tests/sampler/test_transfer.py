import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agentrl_models.sharding import make_mesh, sharding

from agentrl_jax.sampler.transfer import to_host, write
from tests import tiny


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(3, 4, 6), (5, 1024, 1024)])
def test_a_weight_arrives_whole_from_any_layout(shape, dtype):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    width = 2 if jax.device_count() >= 4 else 1
    cut = jax.device_put(values, sharding(make_mesh(fsdp=width, tensor=width), None, "hidden", "mlp"))
    weights = {"host": values, "whole": jnp.asarray(values), "cut": cut}
    write(weights, out := {name: np.full(shape, np.nan, jnp.dtype(dtype)) for name in weights})
    assert all(np.array_equal(x, values.astype(x.dtype)) for x in out.values())


def test_a_copy_is_held_as_the_sampler_holds_it_and_shares_no_memory():
    copies = to_host(weights := jax.device_get(tiny.weights()), tiny.ARCHITECTURE, "bfloat16")
    assert (copies["q"].dtype.name, copies["norm"].dtype.name) == ("bfloat16", "float32")
    assert np.array_equal(copies["norm"], weights["norm"]) and not np.shares_memory(copies["norm"], weights["norm"])
