"""What holds for every kernel in the catalogue."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import advantages, losses
from agentrl_jax.testing import sharded
from tests.kernels.catalogue import CALLS, KERNELS, ROWS, arguments

every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.id)
DIFFERENTIABLE = {"logp", "values", "logits", "per_token"}


def assert_close(actual, expected, tolerance=1e-4):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def map_floats(function, tree):
    return jax.tree.map(lambda x: function(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def poisoned(inputs):
    """NaN in the filler rows, and in masked cells."""
    mask, real = inputs.get("mask", np.ones(0)), arguments()["steps"].mask

    def poison(x):
        keep = mask if mask.ndim > 1 and x.shape[: mask.ndim] == mask.shape else real
        return np.where(keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim)), x, np.nan).astype(x.dtype)

    return map_floats(poison, inputs)


@every_call
def test_masked_cells_never_matter_and_filler_rows_get_0(call):
    expected = call(call.inputs())
    assert all(np.any(x) and (x.ndim == 0 or not np.any(x[-3:])) for x in jax.device_get(jax.tree.leaves(expected)))
    assert_close(call(poisoned(call.inputs())), expected, 0)


@every_call
def test_dtypes(call):
    def results(dtype):
        shapes = jax.tree.leaves(jax.eval_shape(call, map_floats(lambda x: x.astype(dtype), call.inputs())))
        return {x.dtype.name for x in shapes if jnp.issubdtype(x.dtype, jnp.floating)}

    assert results(jnp.bfloat16) | results(np.float16) <= {"float32"}
    with jax.enable_x64():
        assert results(np.float64) <= {"float64"}
        assert results(np.float32) <= {"float32"} or call.function is losses.reduction_weights  # it takes no floats


@every_call
def test_a_wrong_shape_is_named_at_trace_time(call):
    inputs = call.inputs()
    for name in inputs if len(inputs) > 1 else ():
        with pytest.raises(ValueError, match=name):
            jax.eval_shape(call, inputs | {name: jax.tree.map(lambda x: x[1:], inputs[name])})
    if "steps" in inputs:
        with pytest.raises(ValueError, match=r"steps\.reward must have shape \[rows\]"):
            jax.eval_shape(call, inputs | {"steps": inputs["steps"].replace(reward=np.zeros((ROWS, 1)))})


@every_call
def test_it_lowers_for_tpu_and_cuda(call):
    exported = jax.export.export(jax.jit(call), platforms=["tpu", "cuda"])(call.inputs())
    assert [x.shape for x in exported.out_avals] == [x.shape for x in jax.tree.leaves(call(call.inputs()))]


@pytest.mark.slow
@every_call
def test_vmap_and_grad(call):
    """Only a loss has a gradient, and only through its first argument."""
    inputs = poisoned(call.inputs())
    other = map_floats(lambda x: x / 2, inputs)
    stacked = jax.tree.map(lambda *x: np.stack(x), inputs, other)

    def summed(inputs):
        result = call(inputs)
        return sum(x.astype(float).sum() for x in jax.tree.leaves(result)), result

    gradients, results = jax.jit(jax.vmap(jax.grad(summed, allow_int=True, has_aux=True)))(stacked)
    assert_close(results, jax.tree.map(lambda *x: np.stack(x), call(inputs), call(other)))
    floats = {name: [x for x in jax.tree.leaves(tree) if x.dtype.kind == "f"] for name, tree in gradients.items()}
    assert all(np.isfinite(x).all() for leaves in floats.values() for x in leaves)
    first = {next(iter(call.inputs()))} & DIFFERENTIABLE if call.id.startswith("losses") else set()
    assert {name for name, leaves in floats.items() if any(map(np.any, leaves))} == first


@pytest.mark.slow
@pytest.mark.parametrize("mode", sharded.MODES)
@every_call
def test_8_devices_give_the_answer_of_one(call, mode):
    assert jax.device_count() == 8
    assert_close(sharded.runner(call, mode)(poisoned(call.inputs())), call(call.inputs()))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_loss_has_the_gradient_of_one_device(mode):
    def gradient(x, **axis):
        advantage = advantages.grpo(x["rewards"], x["group_ids"], **axis)

        def loss(logp):
            return losses.reduce(losses.dgpo(logp, x["old_logp"], advantage, x["mask"]), x["mask"], **axis)

        return jax.grad(loss)(x["logp"])

    with jax.set_mesh(sharded.mesh(mode)):
        result = sharded.runner(gradient, mode)(arguments())
    assert_close(result, gradient(arguments()), 1e-6)


def test_an_explicit_result_stays_sharded_by_rows():
    result = advantages.gigpo(sharded.place(arguments()["steps"], "explicit"))
    assert result.sharding.shard_shape(result.shape) == (ROWS // 8,)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.__name__)
def test_the_docstring_has_a_source_and_an_example(kernel):
    assert ">>>" in inspect.getdoc(kernel)
    assert "arXiv" in kernel.__doc__ or "as in verl" in kernel.__doc__
