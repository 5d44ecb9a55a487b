"""Max and average pooling."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._arrays import widen
from jaxops._conv.geometry import Padding, PerAxis, Signal, make_window, per_axis, read_signal
from jaxops._schedules.window import Window


def max_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    data_format: str | None = None,
) -> jax.Array:
    """The largest value in each window. On a tie the gradient goes to the first.

    Args:
        x: `(batch, *size, channels)`, or as `data_format` says. It may hold integers.
        window: One size for all spatial axes, or one for each.
        strides: The window's size by default. The other options are those of `conv`.

    Examples:
        >>> max_pool(jnp.arange(6.0).reshape(1, 6, 1), 2).ravel().tolist()
        [1.0, 3.0, 5.0]
    """
    signal = read_signal("max_pool", x, data_format, integers=True)
    return _max_pool(signal.x, _window(signal, window, strides, padding, dilation))


def avg_pool(
    x: ArrayLike,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    data_format: str | None = None,
    count_padding: bool = False,
) -> jax.Array:
    """The mean of each window. The arguments are those of `max_pool`.

    Args:
        count_padding: Whether padding counts as zeros, as in PyTorch. TensorFlow leaves it out.

    Examples:
        >>> avg_pool(jnp.arange(3.0).reshape(1, 3, 1), 2, padding="SAME").ravel().tolist()
        [0.5, 2.0]
    """
    signal = read_signal("avg_pool", x, data_format)
    return _avg_pool(signal.x, _window(signal, window, strides, padding, dilation), count_padding)


def _window(
    signal: Signal, size: PerAxis, strides: PerAxis | None, padding: Padding, dilation: PerAxis
) -> Window:
    size = per_axis(signal.check, "window", size, len(signal.spatial))
    return make_window(signal, size, size if strides is None else strides, padding, dilation)


def _reduce(
    x: jax.Array, identity: float, combine: Callable[..., jax.Array], window: Window
) -> jax.Array:
    size, strides, dilation = (window.full(1, member, 1) for member in window[:3])
    padding = window.full((0, 0), window.padding, (0, 0))
    return lax.reduce_window(
        x, np.array(identity, x.dtype), combine, size, strides, padding, None, dilation
    )


@functools.partial(jax.jit, static_argnums=1)
def _max_pool(x: jax.Array, window: Window) -> jax.Array:
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -math.inf
    if max(window.dilation) == 1 and x.dtype == jnp.float32:
        return _reduce(x, lowest, lax.max, window)
    # JAX differentiates a window's maximum only without dilation, and not twice in every dtype.
    taps = (values for _, values in window.taps(window.pad(x, lowest)))
    return functools.reduce(
        lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _avg_pool(x: jax.Array, window: Window, count_padding: bool) -> jax.Array:
    x, dtype = widen(x)
    counts = np.asarray(math.prod(window.size))
    if not count_padding and np.any(window.padding):
        counts = functools.reduce(np.multiply.outer, _taps_inside(window, window.spatial(x.shape)))
        counts = np.maximum(counts, 1).reshape(window.full(1, counts.shape, 1))
    return (_reduce(x, 0, lax.add, window) / counts.astype(x.dtype)).astype(dtype)


def _taps_inside(window: Window, spatial: tuple[int, ...]) -> list[np.ndarray]:
    """For each axis, how many taps miss the padding at each output position."""
    counts = []
    for axis, outputs in enumerate(window.output_size(spatial)):
        starts = np.arange(outputs) * window.strides[axis] - window.padding[axis][0]
        taps = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        counts.append(((taps >= 0) & (taps < spatial[axis])).sum(1))
    return counts
