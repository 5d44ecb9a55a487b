"""Activations."""

import math

import jax
import jax.numpy as jnp

from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops._layers import widen


def relu(x: Tensor, floor: Tensor | float | None = None) -> Tensor:
    return jax.nn.relu(x) if floor is None else jnp.where(x <= floor, floor, x)


def relu6(x: Tensor, floor: Tensor | float = 0) -> Tensor:
    return jnp.where(x >= 6, 6, relu(x, floor))


def leaky_relu(x: Tensor, alpha: Tensor | float) -> Tensor:
    return jnp.where(x > 0, x, jnp.multiply(x, alpha))


def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jnp.where(x > alpha, x, 0)


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.elu(x, alpha)


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return jnp.clip(alpha * jnp.asarray(x) + beta, 0, 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    wide = widen(jnp.asarray(x))
    if not approximate:
        return jax.nn.gelu(wide, approximate=False).astype(x.dtype)
    # A sigmoid is (1 + tanh) / 2 without the cancellation.
    gate = jax.nn.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return (wide * gate).astype(x.dtype)
