"""LU."""

import jax.numpy as jnp
from jax import lax


def factor(a):
    packed, _, permutation = lax.linalg.lu(a)
    return packed, permutation


def substitute(packed, permutation, b):
    b = jnp.take_along_axis(b, permutation[..., None], -2)
    b = lax.linalg.triangular_solve(packed, b, left_side=True, lower=True, unit_diagonal=True)
    return lax.linalg.triangular_solve(packed, b, left_side=True, lower=False)


def solve(a, b):
    return jnp.linalg.solve(a, b)
