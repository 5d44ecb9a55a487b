"""Tells XLA's CPU compiler where one fused loop should end."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules.choice import on_cpu


def stored(array: jax.Array) -> jax.Array:
    """The array, computed once into memory and not again inside each loop that reads it.

    The same holds for its tangent and cotangent. JAX 0.10 drops the barrier too early, but it never
    duplicates a division, unless it can see that the divisor is constant along some axis.
    """
    indices = (lax.broadcasted_iota(jnp.int32, array.shape, axis) for axis in range(array.ndim))
    ones = jnp.minimum(sum(indices, jnp.int32(1)), 1).astype(array.dtype)
    return lax.optimization_barrier(array / ones)


def stored_on_cpu(array: jax.Array) -> jax.Array:
    if array.ndim == 0 or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return on_cpu(stored, lambda array: array, array)
