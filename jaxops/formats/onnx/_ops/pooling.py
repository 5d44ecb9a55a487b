"""Pools, through `jaxops.conv`."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxops import conv
from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._ops._windows import Ints, Window, inside
from jaxops.formats.onnx._ops.reductions import norm, root
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops import _indexing as indexing
from jaxops.graph.ops import _shapes as shapes
from jaxops.graph.ops._elementwise import absolute, cast
from jaxops.graph.ops._layers import widen
from jaxops.graph.ops._reductions import extremes, reduce


def _round_up(window: Window, sizes: Ints) -> Window:
    """Pads for one more, partial window on each axis, unless it would start in the padding."""
    pads = []
    for size, (before, after), span, stride, count in zip(
        sizes, window.pads, window.spans, window.strides, window.counts(sizes)
    ):
        start, leftover = count * stride - before, (size + before + after - span) % stride
        pads.append((before, start + span - size if leftover and start < size else after))
    return replace(window, pads=tuple(pads))


def _spatial_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    output_count: int,
) -> Tensor | tuple[Tensor, Tensor]:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _round_up(window, x.shape[2:]) if ceil_mode else window
    y = conv.max_pool(x, window.shape, **window.options)
    return y if output_count == 1 else (y, _argmax(x, window, storage_order).reshape(y.shape))


def _argmax(x: Tensor, window: Window, storage_order: int) -> Tensor:
    """Where each window's first maximum lies in the flattened `x`."""
    sizes, area = x.shape[2:], math.prod(x.shape[2:])
    at = window.coordinates(sizes)
    taps = indexing.gather(x.reshape(-1, area), np.ravel_multi_index(at, sizes, "clip"), 1)
    best = jnp.argmax(jnp.where(inside(at, sizes), taps, extremes(x.dtype)[0]), axis=1)
    flat = np.ravel_multi_index(at, sizes, "clip", order="F" if storage_order else "C")
    planes = np.arange(len(best))[:, None] * area
    return cast(jnp.take_along_axis(flat, best, axis=0) + planes, np.int64)


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    declared = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _round_up(declared, x.shape[2:]) if ceil_mode else declared
    # ONNX's reference counts what `ceil_mode` adds as padding. PyTorch and ONNX Runtime do not,
    # and exported models rely on that, so the reference is followed only with dilation.
    if not count_include_pad or window == declared or max(window.dilations) > 1:
        return conv.avg_pool(
            x, window.shape, count_padding=bool(count_include_pad), **window.options
        )
    x = shapes.pad(x, [(0, 0), (0, 0), *declared.pads])
    added = tuple((0, new[1] - old[1]) for new, old in zip(window.pads, declared.pads))
    return conv.avg_pool(x, window.shape, **replace(window, pads=added).options)


def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _round_up(window, x.shape[2:]) if ceil_mode else window
    powers = absolute(widen(x)) ** p
    mean = conv.avg_pool(powers, window.shape, count_padding=True, **window.options)
    return root(mean * math.prod(window.shape), p).astype(x.dtype)


def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    if output_shape is None:
        window = Window.over(x.shape[2:], kernel_shape, strides, pads=pads)
        each = zip(x.shape[2:], window.strides, window.spans, window.pads)
        output_shape = [*x.shape[:2], *((n - 1) * s + span - sum(p) for n, s, span, p in each)]
    zeros = shapes.broadcast_to(np.zeros((), x.dtype), output_shape)
    return indexing.scatter(zeros.ravel(), [indices.ravel()], x.ravel()).reshape(zeros.shape)


OPS: Table = {
    "AveragePool": Op(average_pool),
    "GlobalAveragePool": Op(lambda x: reduce("mean", x, _spatial_axes(x), True)),
    "GlobalLpPool": Op(lambda x, *, p=2: norm(x, _spatial_axes(x), True, p)),
    "GlobalMaxPool": Op(lambda x: reduce("max", x, _spatial_axes(x), True)),
    "LpPool": Op(lp_pool),
    "MaxPool": Op(max_pool),
    "MaxUnpool": Op(max_unpool, static=(2,)),
}
