"""The determinant, with derivatives that hold at singular matrices.

Differentiating an LU factorisation divides by its pivots. Where one is tiny, the derivative is
taken of another formula for the same function: complete pivoting moves the rank's deficit into the
last two rows and columns, whose determinant is a polynomial.
"""

import functools
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules import elimination

Factor = Callable[[jax.Array], elimination.Factors]


def determinant(a: jax.Array, factor: Factor = elimination.factor) -> jax.Array:
    small = isinstance(a.shape[-1], int) and a.shape[-1] <= 2
    return _polynomial(a) if small else _determinant(factor, a)


def _polynomial(a: jax.Array) -> jax.Array:
    if a.shape[-1] < 2:
        return a.prod((-2, -1))
    return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]


def parity(permutation: jax.Array) -> jax.Array:
    inversions = jnp.triu(permutation[..., :, None] > permutation[..., None, :])
    return 1 - 2 * (inversions.sum((-2, -1)) % 2)


def pivots(packed: jax.Array) -> jax.Array:
    return jnp.diagonal(packed, axis1=-2, axis2=-1)


def _from_factors(packed: jax.Array, permutation: jax.Array) -> jax.Array:
    """Each pivot is scaled by a power of two that keeps the running product near 1."""
    diagonal = pivots(packed)
    sizes = jnp.abs(lax.stop_gradient(diagonal))
    logarithms = jnp.where((sizes > 0) & jnp.isfinite(sizes), jnp.log2(sizes), 0)
    most = jnp.finfo(sizes.dtype).maxexp - 2
    exponents = jnp.diff(jnp.round(logarithms.cumsum(-1)), prepend=0).clip(-most, most)
    total = exponents.sum(-1).clip(-3 * most, 3 * most)
    product = (diagonal * _power_of_two(-exponents).astype(packed.dtype)).cumprod(-1)[..., -1]
    for third in range(3):
        product *= _power_of_two((total + third) // 3).astype(packed.dtype)
    return product * parity(permutation).astype(packed.dtype)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Exact, which `exp2` is not."""
    info = jnp.finfo(exponent.dtype)
    biased = exponent.astype(f"int{info.bits}") + (info.maxexp - 1)
    return lax.bitcast_convert_type(biased << info.nmant, exponent.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _determinant(factor: Factor, a: jax.Array) -> jax.Array:
    return _from_factors(*factor(a))


@_determinant.defjvp
def _determinant_jvp(
    factor: Factor, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (a,) = primals
    sizes = jnp.abs(pivots(factor(lax.stop_gradient(a))[0]))
    regular = _everywhere(sizes.min(-1) > math.sqrt(jnp.finfo(a.dtype).eps) * sizes.max(-1))
    by_blocks = functools.reduce(lambda f, _: jax.vmap(f), a.shape[:-2], _by_blocks)
    formulas = lambda a: _from_factors(*factor(a)), by_blocks
    return jax.jvp(lambda a: lax.cond(regular, *formulas, a), primals, tangents)


# A `cond` on a mapped predicate runs both branches, and cannot be transposed.
_everywhere = jax.custom_batching.custom_vmap(lambda flags: jnp.all(flags))
_everywhere.def_vmap(lambda _, __, flags: (_everywhere(flags), False))


def _by_blocks(a: jax.Array) -> jax.Array:
    rows, columns = _complete_pivots(lax.stop_gradient(a))
    a = a[rows][:, columns]
    # If even the leading block is singular, the first two derivatives are zero.
    deficient = jnp.any(pivots(elimination.factor(lax.stop_gradient(a[:-2, :-2]))[0]) == 0)
    leading = jnp.where(deficient, jnp.eye(len(a) - 2, dtype=a.dtype), a[:-2, :-2])
    factors = elimination.factor(leading)
    reached = jnp.matmul(
        a[-2:, :-2], elimination.substitute(*factors, a[:-2, -2:]), precision="highest"
    )
    sign = jnp.where(deficient, 0, parity(rows) * parity(columns)).astype(a.dtype)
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
