"""Gaussian elimination in plain JAX: by LAPACK or a backend's equivalent, or in vector lanes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules import lanes
from jaxops._schedules.choice import on_cpu

# Lanes unroll the elimination, so compile time limits the order and needs a batch to repay it.
_FEWEST_MATRICES = 256
_LARGEST_UNROLLED = 8
_LARGEST_FACTORED = 16  # the factorisation alone, without its derivative or any substitution

Factors = tuple[jax.Array, jax.Array]


def _fits_lanes(a: jax.Array, largest: int, columns: int = 1) -> bool:
    if not all(isinstance(size, int) for size in (*a.shape, columns)) or jnp.iscomplexobj(a):
        return False
    n, many = a.shape[-1], math.prod(a.shape[:-2]) >= _FEWEST_MATRICES
    return many and 1 < n == a.shape[-2] <= largest and 0 < columns <= 2 * n


def factor(a: jax.Array) -> Factors:
    """The packed factors and the permutation."""
    if _fits_lanes(a, _LARGEST_UNROLLED):
        return on_cpu(_factor_in_lanes, _factor, a)
    if _fits_lanes(a, _LARGEST_FACTORED):
        return on_cpu(_factor_in_lanes_unless_differentiated, _factor, a)
    return _factor(a)


def _factor(a: jax.Array) -> Factors:
    packed, _, permutation = lax.linalg.lu(a)
    return packed, permutation


def _factor_in_lanes(a: jax.Array) -> Factors:
    packed, permutation = lanes.factor(lanes.to_lanes(a))
    return lanes.from_lanes(packed, a.shape[:-2]), lanes.from_lanes(permutation, a.shape[:-2])


_factor_in_lanes_unless_differentiated = jax.custom_jvp(_factor_in_lanes)
_factor_in_lanes_unless_differentiated.defjvp(partial(jax.jvp, _factor))


def substitute(packed: jax.Array, permutation: jax.Array, b: jax.Array) -> jax.Array:
    """The `x` of `a @ x = b`, from the factors of `a`."""

    def in_lanes(packed: jax.Array, permutation: jax.Array, b: jax.Array) -> jax.Array:
        order = lanes.to_lanes(permutation[..., None].astype(b.dtype))[:, :, 0].astype(jnp.int32)
        x = lanes.substitute(lanes.to_lanes(packed), order, lanes.to_lanes(b))
        return lanes.from_lanes(x, b.shape[:-2])

    if _fits_lanes(packed, _LARGEST_UNROLLED, b.shape[-1]):
        return on_cpu(in_lanes, _substitute, packed, permutation, b)
    return _substitute(packed, permutation, b)


def _substitute(packed: jax.Array, permutation: jax.Array, b: jax.Array) -> jax.Array:
    b = jnp.take_along_axis(b, permutation[..., None], axis=-2)
    b = lax.linalg.triangular_solve(packed, b, left_side=True, lower=True, unit_diagonal=True)
    return lax.linalg.triangular_solve(packed, b, left_side=True, lower=False)


def substitute_transposed(packed: jax.Array, permutation: jax.Array, b: jax.Array) -> jax.Array:
    triangular = partial(lax.linalg.triangular_solve, packed, left_side=True, transpose_a=True)
    x = triangular(triangular(b, lower=False), lower=True, unit_diagonal=True)
    unpermute = jnp.vectorize(lambda x, order: x.at[order].set(x), signature="(n,k),(n)->(n,k)")
    return unpermute(x, permutation)


def solve(a: jax.Array, b: jax.Array) -> jax.Array:
    """The `x` of `a @ x = b`. JAX's rule for linear solves lets its derivatives reuse factors."""
    if _fits_lanes(a, _LARGEST_UNROLLED, b.shape[-1]):
        return on_cpu(_solve_in_lanes, _solve, a, b)
    return _solve(a, b)


def _solve(a: jax.Array, b: jax.Array) -> jax.Array:
    factors = factor(lax.stop_gradient(a))
    return lax.custom_linear_solve(
        partial(product, a),
        b,
        lambda _, b: _substitute(*factors, b),
        lambda _, b: substitute_transposed(*factors, b),
    )


def _solve_in_lanes(a: jax.Array, b: jax.Array) -> jax.Array:
    factors = lanes.factor(lanes.to_lanes(lax.stop_gradient(a)))

    def by(method: Callable[..., jax.Array], _: Any, b: jax.Array) -> jax.Array:
        return lanes.from_lanes(method(*factors, lanes.to_lanes(b)), b.shape[:-2])

    forwards, backwards = partial(by, lanes.substitute), partial(by, lanes.substitute_transposed)
    return lax.custom_linear_solve(partial(product, a), b, forwards, backwards)


def product(a: jax.Array, x: jax.Array) -> jax.Array:
    if x.shape[-1] == 1:  # so that the gradient in `a` is one fused outer product
        return (a * x.mT).sum(-1, keepdims=True)
    return jnp.matmul(a, x, precision="highest")
