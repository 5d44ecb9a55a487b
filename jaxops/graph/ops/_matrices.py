"""Bands, diagonals and least squares, over the last two axes."""

import math

import jax.numpy as jnp

from jaxops import linalg
from jaxops.graph.ir._values import Tensor


def adjoint(a: Tensor, wanted: bool = True) -> Tensor:
    return a.conj().mT if wanted else a


def band_part(a: Tensor, below: Tensor | int, above: Tensor | int) -> Tensor:
    """Keeps that many diagonals on each side of the main one, or all where it is negative."""
    offset = jnp.arange(a.shape[-1]) - jnp.arange(a.shape[-2])[:, None]
    kept = ((below < 0) | (-offset <= below)) & ((above < 0) | (offset <= above))
    return jnp.where(kept, a, jnp.zeros((), a.dtype))


def tensor_diagonal(x: Tensor) -> Tensor:
    """The elements whose first half of coordinates equals the second."""
    half = x.shape[: x.ndim // 2]
    if half * 2 != x.shape:
        raise ValueError(f"the halves of the shape must agree, but it is {list(x.shape)}")
    return jnp.diagonal(x.reshape(math.prod(half), math.prod(half))).reshape(half)


def svd(a: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The singular values, and the left and the right singular vectors as columns."""
    left, values, right = jnp.linalg.svd(a, full_matrices)
    return values.astype(a.dtype), left, adjoint(right)


def least_squares(a: Tensor, b: Tensor, ridge: Tensor | float, *, fast: bool) -> Tensor:
    """The least `x` that best fits `a @ x = b`. Only the `fast` normal equations use `ridge`."""
    if not fast:
        return jnp.linalg.pinv(a) @ b
    damping = jnp.asarray(ridge, a.dtype) * jnp.eye(min(a.shape[-2:]), dtype=a.dtype)
    if a.shape[-2] >= a.shape[-1]:
        return linalg.solve(adjoint(a) @ a + damping, adjoint(a) @ b)
    return adjoint(a) @ linalg.solve(a @ adjoint(a) + damping, b)
