"""Helpers for property tests."""

import numpy as np
from hypothesis import given

from agentrl_jax.testing import seeded


def for_all(*strategies, examples=30):
    return lambda test: seeded(examples)(given(*strategies)(test))


def on_host(module):
    """The module's kernels, returning NumPy: arithmetic on JAX arrays would compile for every new shape."""

    class Host:
        def __getattr__(self, name):
            def call(*args, **kwargs):
                result = getattr(module, name)(*args, **kwargs)
                return type(result)(*map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)

            return call

    return Host()


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def between(low, x, high, slack=1e-4):
    assert np.all((low - slack <= x) & (x <= high + slack)), (low, x, high)


def members(*keys):
    """The rows of each group."""
    labels = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)[1].ravel()
    return [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]


def row_mean(x, mask):
    return (x * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 1)
