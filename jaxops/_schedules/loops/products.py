"""A weight's gradient over many steps as one matrix product, in place of one a step and a sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxops._schedules.linear_map import Arrays
from jaxops._schedules.program import apply, size, variables

_STEPS_AT_ONCE = 16


class Product(NamedTuple):
    """The equations that give a weight's cotangent in one step: a product, perhaps transposed."""

    dot: JaxprEqn
    transpose: JaxprEqn | None

    @classmethod
    def giving(cls, atom: Any, producers: dict[Any, JaxprEqn]) -> "Product | None":
        """The product that gives this value, if its operands are much smaller than it is."""
        eqn, transpose = None if isinstance(atom, Literal) else producers.get(atom), None
        if eqn is not None and eqn.primitive.name == "transpose" and variables(eqn.invars):
            eqn, transpose = producers.get(eqn.invars[0]), eqn
        if eqn is None or eqn.primitive.name != "dot_general" or len(variables(eqn.invars)) < 2:
            return None
        return cls(eqn, transpose) if 4 * size(eqn.invars) <= size(eqn.outvars) else None

    def add(self, total: jax.Array, operands: Arrays, steps: jax.Array) -> jax.Array:
        """`total` plus the products of the first `steps` rows of the stacked operands."""
        length = len(operands[0])
        count = min(_STEPS_AT_ONCE, length)
        summed, batch = jax.tree.map(lambda axis: axis + 1, self.dot.params["dimension_numbers"])
        params = self.dot.params | {
            "dimension_numbers": (((0, *summed[0]), (0, *summed[1])), batch),
            "preferred_element_type": total.dtype,
        }

        def add_some(k: jax.Array, total: jax.Array) -> jax.Array:
            start = jnp.minimum(k * count, length - count)
            positions = start + jnp.arange(count, dtype=start.dtype)
            fresh = (positions >= k * count) & (positions < steps)

            def rows(stack: jax.Array) -> jax.Array:
                part = lax.dynamic_slice_in_dim(stack, start, count, allow_negative_indices=False)
                return jnp.where(lax.expand_dims(fresh, range(1, part.ndim)), part, 0).astype(
                    total.dtype
                )

            product = apply(self.dot.replace(params=params), *map(rows, operands))
            return total + (apply(self.transpose, product) if self.transpose else product)

        return lax.fori_loop(jnp.int32(0), (steps - 1) // count + 1, add_some, total)
