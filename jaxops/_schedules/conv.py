"""Convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._arrays import cast, widen
from jaxops._schedules.window import Window


def standard(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike,
) -> jax.Array:
    rank = len(window.size)
    spatial = tuple(axis for axis in range(1, rank + 2) if axis != window.channel_axis)
    data = (0, window.channel_axis, *spatial)
    layout = lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)
    return lax.conv_general_dilated(
        x,
        kernel,
        window.strides,
        window.padding,
        None,
        window.dilation,
        layout,
        groups,
        precision=precision,
    )


@partial(jax.jit, static_argnums=(4, 5, 6))
def convolve(x, kernel, pointwise, bias, window, groups, precision):
    (x, kernel, pointwise, bias), dtype = widen((x, kernel, pointwise, bias))
    y = standard(x, kernel, window, groups, precision)
    if pointwise is not None:
        y = jnp.moveaxis(
            jnp.tensordot(y, pointwise, (window.channel_axis, 0), precision=precision),
            -1,
            window.channel_axis,
        )
    if bias is not None:
        y = y + bias.reshape(window.full(1, (1,) * len(window.size), -1))
    return cast(y, dtype)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def convolve_transposed(x, kernel, bias, window, groups, size, precision):
    (x, kernel, bias), dtype = widen((x, kernel, bias))
    like = jax.ShapeDtypeStruct(window.full(len(x), size, kernel.shape[-2] * groups), x.dtype)
    (y,) = jax.linear_transpose(lambda y: standard(y, kernel, window, groups, precision), like)(x)
    if bias is not None:
        y = y + bias.reshape(window.full(1, (1,) * len(window.size), -1))
    return cast(y, dtype)
