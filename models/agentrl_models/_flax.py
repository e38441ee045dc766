"""Imports Flax NNX on every supported JAX.

Flax up to 0.12.12 imports a private table that JAX 0.12.2 removed, and only asks it whether a type is a
pytree node. The public function answers the same question.
"""

import jax
from jax._src import tree_util


class _NodeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _NodeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
