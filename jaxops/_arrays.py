"""Array helpers that the ops share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def widen(tree: Any) -> tuple[Any, np.dtype]:
    """The arrays in their common dtype or in float32 if that is wider, and the common dtype."""
    dtype = jnp.result_type(*jax.tree.leaves(tree))
    return cast(tree, jnp.promote_types(dtype, jnp.float32)), dtype


def promote(tree: Any) -> Any:
    """The arrays in their common dtype."""
    return cast(tree, jnp.result_type(*jax.tree.leaves(tree)))


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def add_bias(x: jax.Array, bias: jax.Array | None, axis: int = -1) -> jax.Array:
    if bias is None:
        return x
    return x + jnp.expand_dims(bias, [k for k in range(x.ndim) if k != axis % x.ndim])
