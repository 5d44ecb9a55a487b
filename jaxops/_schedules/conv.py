"""Chooses how to run a convolution. Backends other than the CPU get XLA's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._arrays import add_bias, promote, widen
from jaxops._schedules import choice, depthwise, separable
from jaxops._schedules.window import Window
from jaxops._sharding import on_any_mesh, varying_like

# XLA's convolution is slow on an image's few channels, whose patches are cheap to write out.
_FEW_CHANNELS = 4
_FEW_TAPS = 25


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike,
    activation: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """A grouped convolution, then any pointwise matrix, any bias and any activation."""
    linear = partial(_convolve, window=window, groups=groups, precision=precision)
    if activation is None:
        return linear(x, kernel, pointwise, bias)

    def apart(*operands: Any) -> jax.Array:
        return activation(linear(*operands))

    operands = x, kernel, pointwise, bias
    fusable = _is_depthwise(kernel, pointwise, groups) and all(
        w.dtype != "float64" for w in jax.tree.leaves(operands)
    )
    formula = separable.formula_of(activation) if fusable else None
    if formula is None:
        return apart(*operands)
    # The activation's derivative needs its input, which the fused kernel never stores.
    fused = jax.custom_jvp(partial(linear, activation=formula))
    fused.defjvp(partial(jax.jvp, apart))
    return fused(*operands)


@partial(jax.jit, static_argnames=("window", "groups", "precision", "activation"))
@on_any_mesh
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
    *,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike,
    activation: separable.Activation | None = None,
) -> jax.Array:
    x, kernel, pointwise, bias = promote((x, kernel, pointwise, bias))
    if window.mode != "constant" or not all(isinstance(n, int) for n in sum(window.padding, ())):
        x = jnp.pad(x, window.full((0, 0), window.padding, (0, 0)), window.mode)
        window = window._replace(padding=((0, 0),) * len(window.size), mode="constant")
    size = window.output_size(window.spatial(x.shape))
    shape = window.full(x.shape[0], size, (kernel if pointwise is None else pointwise).shape[-1])
    finish = activation.function if activation else lambda y: y
    if 0 in (*shape, x.size, kernel.size):
        return finish(add_bias(jnp.zeros(shape, x.dtype), bias, window.channel_axis))

    def twin(*operands: Any, window: Window = window, groups: int = groups) -> jax.Array:
        standard = partial(_standard, window=window, groups=groups, precision=precision)
        if not all(isinstance(n, int) for n in (*operands[0].shape[1:], *operands[1].shape)):
            return finish(standard(*operands))
        tuned = partial(_on_cpu, window=window, groups=groups)
        return finish(choice.on_cpu(tuned, standard, *operands))

    operands = x, kernel, pointwise, bias
    if not _is_depthwise(kernel, pointwise, groups):
        return twin(*operands)
    return choice.choose(
        "depthwise_conv" if pointwise is None else "separable_conv",
        jax.tree.leaves(operands),
        lambda target: separable.by_kernel(target, twin, window, activation, *operands),
        lambda: twin(*operands),
        dtypes=("float32", "bfloat16", "float16"),
    )


def _standard(
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
    *,
    window: Window,
    groups: int,
    precision: lax.PrecisionLike,
) -> jax.Array:
    y = _xla(x, kernel, window, groups, precision)
    if pointwise is not None:
        y = jnp.tensordot(y, pointwise, (window.channel_axis, 0), precision=precision)
        y = jnp.moveaxis(y, -1, window.channel_axis)
    return add_bias(y, bias, window.channel_axis)


def _is_depthwise(kernel: jax.Array, pointwise: jax.Array | None, groups: int) -> bool:
    return kernel.shape[-2] == 1 and (groups > 1 or pointwise is not None)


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
    if _is_depthwise(kernel, pointwise, groups) and taps <= depthwise.MOST_TAPS:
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
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], matrix.shape[-1])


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
    x, kernel, bias = promote((x, kernel, bias))
    zeros = jnp.zeros(window.full(x.shape[0], size, kernel.shape[-2] * groups), x.dtype)
    _, transposed = jax.vjp(
        lambda y: convolve(y, kernel, None, None, window, groups, precision),
        varying_like(zeros, x, kernel),
    )
    return add_bias(transposed(varying_like(x, kernel))[0], bias, window.channel_axis)
