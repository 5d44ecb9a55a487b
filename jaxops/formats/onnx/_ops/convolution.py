"""Convolutions, through `jaxops.conv`."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxops import conv
from jaxops.formats.onnx._ops._table import Table, check_result
from jaxops.formats.onnx._ops._windows import Ints, Window, halves, inside, pad_first
from jaxops.graph.ir._nodes import Op, Role
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops import _shapes as shapes
from jaxops.graph.ops._layers import along


def window_shape(weight: Tensor, kernel_shape: Ints) -> tuple[int, ...]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weight is {weight.shape}")
    return weight.shape[2:]


def _spatial_first(weight: Tensor) -> Tensor:
    # XLA folds the transpose of a matrix into the product that reads it, but no other transpose.
    if math.prod(weight.shape[2:]) == 1:
        return weight.reshape(weight.shape[:2]).T.reshape(*weight.shape[2:], *weight.shape[1::-1])
    return jnp.moveaxis(weight, (0, 1), (-1, -2))


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    shape = window_shape(weight, kernel_shape)
    window = Window.over(x.shape[2:], shape, strides, dilations, pads, auto_pad)
    return conv.conv(x, _spatial_first(weight), bias, groups=group, **window.options)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes = x.shape[2:]
    window = Window.over(sizes, window_shape(weight, kernel_shape), strides, dilations, pads)
    full = [(n - 1) * stride + span for n, stride, span in zip(sizes, window.strides, window.spans)]
    check_result([len(x), weight.shape[1], group, *full])
    unpadded = replace(window, pads=((0, 0),) * len(sizes))
    y = conv.conv_transpose(x, _spatial_first(weight), groups=group, **unpadded.options)

    # The pads crop the full result, and a requested size may also extend it.
    first = pad_first(auto_pad)
    if first is not None and not output_shape:
        output_shape = [n * stride for n, stride in zip(sizes, window.strides)]
    changes = [(0, 0), (0, 0)]
    for axis, (before, after) in enumerate(window.pads):
        extra = output_padding[axis] if output_padding else 0
        if output_shape:
            excess = full[axis] + extra - output_shape[axis - len(sizes)]
            before, _ = halves(max(excess, 0), larger_first=first is not False)
            after = excess - before
        changes.append((-before, extra - after))
    y = shapes.pad(y, changes)
    return y if bias is None else y + along(bias, 1, y.ndim)


def columns_to_image(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    sizes = shapes.sizes(image_shape)
    window = Window.over(sizes, shapes.integers(block_shape), strides, dilations, pads)
    at = window.coordinates(sizes)
    blocks = columns.reshape(len(columns), columns.shape[1] // at.shape[1], *at.shape[1:])
    shape = (*blocks.shape[:2], math.prod(sizes))
    check_result(shape)
    flat = np.where(inside(at, sizes), np.ravel_multi_index(at, sizes, "clip"), shape[-1])
    image = jnp.zeros(shape, columns.dtype).at[:, :, flat].add(blocks, mode="drop")
    return image.reshape(*shape[:2], *sizes)


OPS: Table = {
    "Col2Im": Op(columns_to_image, static=(1, 2)),
    "Conv": Op(convolve, role=Role.PRODUCT),
    "ConvTranspose": Op(convolve_transposed, role=Role.PRODUCT),
}
