"""Chooses how to run a convolution. Backends other than the CPU get XLA's own."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._arrays import add_bias, cast, widen
from jaxops._schedules import depthwise
from jaxops._schedules.window import Window
from jaxops._sharding import on_any_mesh, varying_like

# XLA's convolution is slow on an image's few channels, whose patches are cheap to write out.
_FEW_CHANNELS = 4
_FEW_TAPS = 25


@partial(jax.jit, static_argnums=(4, 5, 6))
@on_any_mesh
def convolve(
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """A grouped convolution, then any pointwise matrix, then any bias."""
    dtype = jnp.result_type(*jax.tree.leaves((x, kernel, pointwise, bias)))
    x, kernel, pointwise, bias = cast((x, kernel, pointwise, bias), dtype)
    size = window.output_size(window.spatial(x.shape))
    shape = window.full(len(x), size, (kernel if pointwise is None else pointwise).shape[-1])
    if 0 in (*shape, x.size, kernel.size):
        return add_bias(jnp.zeros(shape, dtype), bias, window.channel_axis)

    def standard(
        x: jax.Array, kernel: jax.Array, pointwise: jax.Array | None, bias: jax.Array | None
    ) -> jax.Array:
        y = _xla(x, kernel, window, groups, precision)
        if pointwise is not None:
            y = jnp.tensordot(y, pointwise, (window.channel_axis, 0), precision=precision)
            y = jnp.moveaxis(y, -1, window.channel_axis)
        return add_bias(y, bias, window.channel_axis)

    on_cpu = partial(_on_cpu, window=window, groups=groups)
    return lax.platform_dependent(x, kernel, pointwise, bias, cpu=on_cpu, default=standard)


def _xla(
    x: jax.Array,
    kernel: jax.Array,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    rank = len(window.size)
    data = (0, window.channel_axis, *window.spatial(tuple(range(rank + 2))))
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


def _on_cpu(
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
    *,
    window: Window,
    groups: int,
) -> jax.Array:
    """XLA's CPU kernels want channels last. Inside a loop it would not rearrange them itself."""
    (x, kernel, pointwise, bias), dtype = widen((x, kernel, pointwise, bias))
    x, last = jnp.moveaxis(x, window.channel_axis, -1), window._replace(channels_first=False)
    taps = math.prod(window.size)
    if (
        kernel.shape[-2] == 1
        and (groups > 1 or pointwise is not None)
        and taps <= depthwise.MOST_TAPS
    ):
        x = jnp.repeat(x, kernel.shape[-1] // groups, axis=-1)
        y = depthwise.convolve(last, x, kernel.squeeze(-2))
    elif groups == 1 and (taps == 1 or (x.shape[-1] <= _FEW_CHANNELS and taps <= _FEW_TAPS)):
        patches = jnp.concatenate([part for _, part in last.taps(last.pad(x, 0))], axis=-1)
        y = _mix(patches, kernel.reshape(-1, kernel.shape[-1]))
    else:
        y = _xla(x, kernel, last, groups)
    y = y if pointwise is None else _mix(y, pointwise)
    return jnp.moveaxis(add_bias(y, bias), -1, window.channel_axis).astype(dtype)


def _mix(x: jax.Array, matrix: jax.Array) -> jax.Array:
    # With more than one leading axis, XLA copies an operand to form the matrix's gradient.
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
@on_any_mesh
def convolve_transposed(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    size: tuple[int, ...],
    precision: lax.PrecisionLike,
) -> jax.Array:
    """The transpose of `convolve` on inputs of the spatial `size`, then any bias."""
    dtype = jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    x, kernel, bias = cast((x, kernel, bias), dtype)
    zeros = jnp.zeros(window.full(len(x), size, kernel.shape[-2] * groups), dtype)
    _, transposed = jax.vjp(
        lambda y: convolve(y, kernel, None, None, window, groups, precision),
        varying_like(zeros, x, kernel),
    )
    return add_bias(transposed(varying_like(x, kernel))[0], bias, window.channel_axis)
