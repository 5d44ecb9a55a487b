"""Matrix products, normalisation and losses."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops.graph.ir._values import Tensor


def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The product over the last two axes. Leading axes broadcast, and vectors act as in NumPy."""
    return jnp.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank`."""
    return vector.reshape(vector.shape + (1,) * (rank - 1 - axis % rank))


def widen(x: Tensor) -> Tensor:
    """`x` in float32, unless it is in float64: for sums that short floats would spoil."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def channel_moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over every axis but `axis`, in float32 at least."""
    others = tuple(k for k in range(x.ndim) if k != axis % x.ndim)
    return jnp.mean(widen(x), others), jnp.var(widen(x), others)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    offset: Tensor | None,
    *,
    epsilon: float,
    axis: int,
) -> Tensor:
    """Normalises `x` by vectors that run along `axis`. The result has the dtype of `x`."""
    gain = lax.rsqrt(widen(variance) + epsilon)
    gain = gain if scale is None else gain * scale
    y = (widen(x) - along(mean, axis, x.ndim)) * along(gain, axis, x.ndim)
    return (y if offset is None else y + along(offset, axis, x.ndim)).astype(x.dtype)


def local_response_norm(
    x: Tensor, *, before: int, after: int, bias: float, alpha: float, beta: float, axis: int
) -> Tensor:
    """`x / (bias + alpha * s) ** beta`, where `s` sums squares over nearby channels."""
    axis %= x.ndim
    before, after = min(before, x.shape[axis]), min(after, x.shape[axis])
    window = [before + 1 + after if k == axis else 1 for k in range(x.ndim)]
    padding = [(before, after) if k == axis else (0, 0) for k in range(x.ndim)]
    squares = lax.reduce_window(jnp.square(widen(x)), 0.0, lax.add, window, [1] * x.ndim, padding)
    return (x * (bias + alpha * squares) ** -beta).astype(x.dtype)


def adjust_contrast(images: Tensor, factor: Tensor | float) -> Tensor:
    """Scales each pixel's distance from its channel's mean. Channels come last."""
    mean = jnp.mean(images, axis=(-3, -2), keepdims=True)
    return ((images - mean) * factor + mean).astype(images.dtype)


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss of each row, for `labels` that are probabilities along the last axis."""
    return -jnp.sum(labels * jax.nn.log_softmax(logits), axis=-1)


def sparse_softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss of each row, for `labels` that are classes. One out of range gives NaN."""
    labels = jnp.where(labels < 0, logits.shape[-1], labels)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]
