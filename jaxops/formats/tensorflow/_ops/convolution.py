"""Convolutions, pooling and patches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops import conv
from jaxops.formats.tensorflow._ops._attributes import INT64, Integers, channel_axis
from jaxops.graph.ir._nodes import Op, Role
from jaxops.graph.ir._values import Tensor, canonical, namespace
from jaxops.graph.ops import _indexing as indexing
from jaxops.graph.ops import _shapes as shapes
from jaxops.graph.ops._choices import choose
from jaxops.graph.ops._elementwise import cast
from jaxops.graph.ops._reductions import extremes
from jaxops.graph.ops._shapes import integers


def _spatial(values: Sequence[Any], data_format: str, name: str, neutral: Any = 1) -> tuple:
    """An attribute that has an entry for every axis, without those for the batch and channels."""
    rest, channels = list(values), channel_axis(data_format)
    if len(rest) != len(data_format):
        raise ValueError(f"{name} is {rest}, but needs an entry for each axis of {data_format!r}")
    if (rest.pop(channels), rest.pop(0)) != (neutral, neutral):
        raise ValueError(f"{name} is {list(values)}, but must be {neutral} for batch and channels")
    return tuple(rest)


def _layout(
    x: Tensor,
    spans: Integers,
    strides: Integers,
    padding: str,
    explicit: Integers,
    data_format: str,
) -> dict[str, Any]:
    """The keywords that every function of `jaxops.conv` takes, for windows that cover `spans`."""
    namespace(x, shape=spans)
    pairs = list(zip(explicit[::2], explicit[1::2]))
    if choose("padding", padding, {"SAME": False, "VALID": False, "EXPLICIT": True}):
        namespace(x, shape=[size + sum(pair) for size, pair in zip(x.shape, pairs)])
    return {
        "strides": _spatial(strides, data_format, "strides"),
        "padding": _spatial(pairs, data_format, "explicit_paddings", (0, 0))
        if padding == "EXPLICIT"
        else padding,
        "data_format": data_format,
    }


def _convolve(
    x: Tensor,
    kernel: Tensor,
    sizes: Tensor | None,
    strides: Integers,
    padding: str,
    explicit: Integers,
    data_format: str,
    dilations: Integers,
) -> Tensor:
    """A convolution, or given its input's `sizes` its transpose. The shapes imply the groups."""
    dilation = _spatial(dilations, data_format, "dilations")
    spans = tuple((taps - 1) * rate + 1 for taps, rate in zip(kernel.shape, dilation))
    options = _layout(x, spans, strides, padding, explicit, data_format)
    options["dilation"] = dilation
    channels = channel_axis(data_format)
    if sizes is None:
        return conv.conv(x, kernel, groups=max(x.shape[channels] // kernel.shape[-2], 1), **options)
    shape = shapes.sizes(sizes)
    namespace(x, shape=shape)
    if len(shape) == x.ndim - 2:
        return conv.conv_transpose(x, kernel, output_size=shape, **options)
    size, groups = shape[2:] if channels == 1 else shape[1:-1], shape[channels] // kernel.shape[-2]
    return conv.conv_transpose(x, kernel, output_size=size, groups=groups, **options)


def _convolution(rank: int, *, depthwise: bool = False, transposed: bool = False) -> Op:
    def function(
        *inputs: Tensor,
        strides: Integers,
        padding: str,
        explicit_paddings: Integers = (),
        data_format: str = "NHWC" if rank == 2 else "NDHWC",
        dilations: Integers = (1,) * (rank + 2),
    ) -> Tensor:
        sizes, kernel, x = inputs if transposed else (None, *inputs[::-1])
        if depthwise:
            kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
        return _convolve(
            x, kernel, sizes, strides, padding, explicit_paddings, data_format, dilations
        )

    return Op(function, static=(0,) if transposed else (), role=Role.PRODUCT)


def _conv_of_any_rank(
    x: Tensor,
    kernel: Tensor,
    *,
    strides: Integers,
    padding: str,
    explicit_paddings: Integers = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Integers = (),
    batch_dims: int = 1,
    groups: int = 1,
) -> Tensor:
    space = "DHW"[5 - kernel.ndim :]
    layouts = {"CHANNELS_LAST": f"N{space}C", "CHANNELS_FIRST": f"NC{space}"}
    layout = choose("data_format", data_format, layouts)
    flat = x.reshape(math.prod(x.shape[:batch_dims]), *x.shape[batch_dims:])
    if flat.shape[layout.index("C")] != groups * kernel.shape[-2]:
        raise ValueError(f"{groups} groups of a {kernel.shape} kernel do not fit {x.shape}")
    dilations = dilations or (1,) * kernel.ndim
    y = _convolve(flat, kernel, None, strides, padding, explicit_paddings, layout, dilations)
    return y.reshape(*x.shape[:batch_dims], *y.shape[1:])


def _max_pool(
    x: Tensor,
    ksize: Tensor,
    strides: Tensor,
    *,
    padding: str,
    explicit_paddings: Integers = (),
    data_format: str = "NHWC",
) -> Tensor:
    ksize, strides = integers(ksize), integers(strides)
    if data_format == "NHWC" and ksize[-1] != 1:  # across channels, as if they were a third axis
        pooled = _max_pool(
            x[..., None], (*ksize, 1), (*strides, 1), padding=padding, data_format="NDHWC"
        )
        return pooled[..., 0]
    options = _layout(x, ksize, strides, padding, explicit_paddings, data_format)
    return conv.max_pool(x, _spatial(ksize, data_format, "ksize"), **options)


def _avg_pool(
    x: Tensor, *, ksize: Integers, strides: Integers, padding: str, data_format: str = "NHWC"
) -> Tensor:
    options = _layout(x, ksize, strides, padding, (), data_format)
    return conv.avg_pool(x, _spatial(ksize, data_format, "ksize"), **options)


def _patches(
    x: Tensor, ksize: Integers, strides: Integers, rates: Integers, padding: str, fill: Any
) -> Tensor:
    """Every window of channels-last `x`, as (batch, *positions, elements of a window, channels)."""
    layout = "NHWC" if x.ndim == 4 else "NDHWC"
    same = choose("padding", padding, {"SAME": True, "VALID": False})
    attributes = {"ksize": ksize, "strides": strides, "rates": rates}
    steps = list(zip(*(_spatial(values, layout, name) for name, values in attributes.items())))
    for axis, (taps, stride, rate) in reversed(list(enumerate(steps, start=1))):
        size, span = x.shape[axis], (taps - 1) * rate + 1
        count = max(-(-(size if same else size - span + 1) // stride), 0)
        extra = max((count - 1) * stride + span - size, 0)
        pairs = [(extra // 2, extra - extra // 2) if k == axis else (0, 0) for k in range(x.ndim)]
        namespace(x, shape=[max(count, 1), taps])
        window = np.arange(count)[:, None] * stride + np.arange(taps) * rate
        x = indexing.gather(shapes.pad(x, pairs, value=np.asarray(fill, x.dtype)), window, axis)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    return x.reshape(*x.shape[: len(steps) + 1], math.prod(ksize), x.shape[-1])


def _extract_patches(
    x: Tensor, *, ksizes: Integers, strides: Integers, rates: Integers = (1,) * 5, padding: str
) -> Tensor:
    patches = _patches(x, ksizes, strides, rates, padding, 0)
    return patches.reshape(*patches.shape[:-2], math.prod(patches.shape[-2:]))


def _dilate(
    x: Tensor, kernel: Tensor, *, strides: Integers, rates: Integers, padding: str
) -> Tensor:
    lowest = extremes(x.dtype)[0]
    patches = _patches(x, (1, *kernel.shape[:2], 1), strides, rates, padding, lowest)
    sums = jnp.where(patches == lowest, lowest, patches + kernel.reshape(-1, kernel.shape[2]))
    return jnp.take_along_axis(sums, sums.argmax(axis=3, keepdims=True), axis=3)[:, :, :, 0]


def _max_pool_with_argmax(
    x: Tensor,
    *,
    ksize: Integers,
    strides: Integers,
    padding: str,
    Targmax: np.dtype = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Tensor, Tensor]:
    shape = x.shape if include_batch_in_index else (1, *x.shape[1:])
    flat = jnp.arange(math.prod(shape), dtype=canonical(Targmax)).reshape(shape)
    values = _patches(x, ksize, strides, (1,) * 4, padding, extremes(x.dtype)[0])
    places = _patches(flat, ksize, strides, (1,) * 4, padding, -1)
    first = jnp.argmax((values == values.max(axis=3, keepdims=True)) & (places >= 0), 3, None, True)
    values, places = (jnp.take_along_axis(v, first, axis=3)[:, :, :, 0] for v in (values, places))
    return values, cast(places, Targmax)


OPS = {
    "Conv": Op(_conv_of_any_rank, role=Role.PRODUCT),
    "Conv2D": _convolution(2),
    "Conv2DBackpropInput": _convolution(2, transposed=True),
    "Conv3D": _convolution(3),
    "Conv3DBackpropInputV2": _convolution(3, transposed=True),
    "DepthwiseConv2dNative": _convolution(2, depthwise=True),
    "DepthwiseConv2dNativeBackpropInput": _convolution(2, depthwise=True, transposed=True),
    # Windows without weights, or without products
    "AvgPool": Op(_avg_pool),
    "AvgPool3D": Op(partial(_avg_pool, data_format="NDHWC")),
    "Dilation2D": Op(_dilate),
    "ExtractImagePatches": Op(_extract_patches),
    "ExtractVolumePatches": Op(_extract_patches),
    "MaxPool": Op(_max_pool),
    "MaxPool3D": Op(partial(_max_pool, data_format="NDHWC")),
    "MaxPoolV2": Op(_max_pool, static=(1, 2)),
    "MaxPoolWithArgmax": Op(_max_pool_with_argmax),
}
