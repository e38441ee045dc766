"""Pure JAX functions on arrays: segment statistics, advantages, token credit, losses and reductions."""
