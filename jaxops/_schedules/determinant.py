"""The determinant, with derivatives that hold at singular matrices.

Differentiating an LU factorisation divides by its pivots. Where one is tiny, the derivative is
taken of another formula for the same function: complete pivoting moves the rank's deficit into the
last two rows and columns, whose determinant is a polynomial.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules import elimination


def determinant(a: jax.Array) -> jax.Array:
    return _polynomial(a) if a.shape[-1] <= 2 else _determinant(a)


def _polynomial(a: jax.Array) -> jax.Array:
    if a.shape[-1] < 2:
        return a.prod((-2, -1))
    return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]


def _parity(permutation: jax.Array) -> jax.Array:
    inversions = jnp.triu(permutation[..., :, None] > permutation[..., None, :])
    return 1 - 2 * (inversions.sum((-2, -1)) % 2)


def _pivots(a: jax.Array) -> jax.Array:
    return jnp.diagonal(elimination.factor(a)[0], axis1=-2, axis2=-1)


def _from_factors(packed: jax.Array, permutation: jax.Array) -> jax.Array:
    diagonal = jnp.diagonal(packed, axis1=-2, axis2=-1)
    return diagonal.prod(-1) * _parity(permutation).astype(packed.dtype)


def _by_pivots(a: jax.Array) -> jax.Array:
    return _from_factors(*elimination.factor(a))


_determinant = jax.custom_jvp(_by_pivots)


@_determinant.defjvp
def _determinant_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (a,) = primals
    pivots = jnp.abs(_pivots(lax.stop_gradient(a)))
    regular = jnp.all(pivots.min(-1) > math.sqrt(jnp.finfo(a.dtype).eps) * pivots.max(-1))
    by_blocks = jnp.vectorize(_by_blocks, signature="(n,n)->()")
    return jax.jvp(lambda a: lax.cond(regular, _by_pivots, by_blocks, a), primals, tangents)


def _by_blocks(a: jax.Array) -> jax.Array:
    rows, columns = _complete_pivots(lax.stop_gradient(a))
    a = a[rows][:, columns]
    # If even the leading block is singular, the first two derivatives are zero.
    deficient = jnp.any(_pivots(lax.stop_gradient(a[:-2, :-2])) == 0)
    leading = jnp.where(deficient, jnp.eye(len(a) - 2, dtype=a.dtype), a[:-2, :-2])
    factors = elimination.factor(leading)
    reached = jnp.matmul(
        a[-2:, :-2], elimination.substitute(*factors, a[:-2, -2:]), precision="highest"
    )
    sign = jnp.where(deficient, 0, _parity(rows) * _parity(columns)).astype(a.dtype)
    return sign * _from_factors(*factors) * _polynomial(a[-2:, -2:] - reached)


def _complete_pivots(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows and columns in the order that elimination takes them, largest entry first."""
    n = len(a)

    def eliminate(
        carry: tuple[jax.Array, jax.Array], _: None
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        a, unused = carry
        row, column = jnp.unravel_index(jnp.argmax(jnp.where(unused, jnp.abs(a), -1)), a.shape)
        pivot = jnp.where(a[row, column] == 0, 1, a[row, column])
        unused = unused.at[row].set(False).at[:, column].set(False)
        return (a - jnp.outer(a[:, column] / pivot, a[row]), unused), jnp.stack([row, column])

    order = lax.scan(eliminate, (a, jnp.ones_like(a, bool)), length=n)[1]
    return order[:, 0], order[:, 1]
