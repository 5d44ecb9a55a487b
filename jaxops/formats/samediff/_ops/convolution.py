"""Convolutions and pooling.

Their iArgs are the kernel, stride, padding and dilation for each axis, and then the padding mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jaxops import conv
from jaxops.formats.samediff._ops.kernel import Counts, Kernel, expect_rank, floating, padded
from jaxops.graph.ir._nodes import Role
from jaxops.graph.ir._values import Tensor, namespace
from jaxops.graph.ops import _shapes as shapes

Ints = tuple[int, ...]

_EXPLICIT, _SAME, _CAUSAL = range(3)


@dataclass(frozen=True)
class _Window:
    size: Ints
    strides: Ints
    padding: Ints
    dilation: Ints
    mode: int
    channels_last: bool

    @classmethod
    def read(cls, x: Tensor, i: Ints, rank: int, channels_last: int) -> "_Window":
        expect_rank("input", x, rank + 2)
        size, strides, padding, dilation = (i[k * rank : (k + 1) * rank] for k in range(4))
        if min(*strides, *dilation) < 1 or min(padding) < 0:
            raise ValueError(
                "strides and dilations must be positive and padding not negative, but they are "
                f"{list(strides)}, {list(dilation)} and {list(padding)}"
            )
        mode = i[4 * rank] if rank == 1 else int(bool(i[4 * rank]))
        return cls(size, strides, padding, dilation, mode, bool(channels_last))

    @property
    def extents(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.size, self.dilation)]

    def spatial(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[1:-1] if self.channels_last else shape[2:]

    def per_axis(self, amounts: Sequence[int]) -> list[tuple[int, int]]:
        """Paddings before the spatial axes, as pairs for every axis."""
        pairs = [(amount, 0) for amount in amounts]
        return [(0, 0), *pairs, (0, 0)] if self.channels_last else [(0, 0), (0, 0), *pairs]

    def plan(self, sizes: Sequence[int]) -> tuple[list[int], dict[str, Any]]:
        """How many elements to skip at the start of each axis, and the keywords for `jaxops.conv`.

        Where a stride outruns the window, ND4J's SAME padding is negative and TensorFlow's is zero.
        """
        skipped = [0] * len(sizes)
        if self.mode == _EXPLICIT:
            padding = tuple((p, p) for p in self.padding) if any(self.padding) else "VALID"
        elif self.mode == _CAUSAL:
            padding = "CAUSAL"
        else:
            totals = [(-n % s) + e - s for n, s, e in zip(sizes, self.strides, self.extents)]
            skipped = [max(-total, 0) // 2 for total in totals]
            pairs = tuple((max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in totals)
            padding = pairs if any(skipped) else "SAME"
        namespace(shape=[n + e + 2 * p for n, e, p in zip(sizes, self.extents, self.padding)])
        axes = "DHW"[-len(sizes) :]
        return skipped, {
            "strides": self.strides,
            "padding": padding,
            "dilation": self.dilation,
            "data_format": f"N{axes}C" if self.channels_last else f"NC{axes}",
        }

    def slide(
        self, function: Callable[..., Tensor], x: Tensor, *operands: Any, **extra: Any
    ) -> Tensor:
        skipped, options = self.plan(self.spatial(x.shape))
        x = shapes.pad(x, self.per_axis([-amount for amount in skipped]))
        return function(x, *operands, **options, **extra)


def _standard_layout(weights: Tensor, layout: int, rank: int) -> Tensor:
    """From [out, in, *window] (layout 1) or [out, *window, in] (2) to [*window, in, out] (0)."""
    expect_rank("weights", weights, rank + 2)
    if layout not in range(3):
        raise ValueError(f"the weights format must be 0, 1 or 2, but is {layout}")
    if layout == 1:
        return jnp.moveaxis(weights, (1, 0), (-2, -1))
    return jnp.moveaxis(weights, 0, -1) if layout else weights


def _prepare(
    x: Tensor, weights: Tensor, i: Ints, rank: int, *, infer: bool = True
) -> tuple[_Window, Tensor]:
    channels_last, layout = padded(i[4 * rank + 1 :], 0, 0)
    window = _Window.read(x, i, rank, channels_last)
    weights = _standard_layout(weights, layout, rank)
    size = tuple(weights.shape[:rank])
    if any(given != n and (given > 0 or not infer) for given, n in zip(window.size, size)):
        raise ValueError(f"the kernel size is {list(window.size)}, but `weights` has {list(size)}")
    return replace(window, size=size), weights


def _flat(bias: Tensor | None) -> Tensor | None:
    if bias is not None and bias.ndim > 2:
        raise ValueError(f"`bias` must have rank 1 or 2, but has shape {list(bias.shape)}")
    return None if bias is None else bias.reshape(-1)


def _convolution(function: Callable[..., Tensor], rank: int) -> Kernel:
    def apply(x: Tensor, weights: Tensor, bias: Tensor = None, *, i: Ints) -> Tensor:
        window, weights = _prepare(x, weights, i, rank)
        return window.slide(function, x, weights, _flat(bias))

    return Kernel(
        apply, Counts(2, i=4 * rank + 1), floating(0, inputs=range(2, 4)), role=Role.PRODUCT
    )


def _transposed(rank: int) -> Kernel:
    def apply(x: Tensor, weights: Tensor, bias: Tensor = None, *, i: Ints) -> Tensor:
        window, weights = _prepare(x, weights, i, rank)
        axes = zip(window.spatial(x.shape), window.strides, window.extents, window.padding)
        sizes = [s * n if window.mode == _SAME else s * (n - 1) + e - 2 * p for n, s, e, p in axes]
        skipped, options = window.plan(shapes.sizes(sizes))
        reached = tuple(size - skip for size, skip in zip(sizes, skipped))
        y = conv.conv_transpose(x, weights, output_size=reached, **options)
        y = shapes.pad(y, window.per_axis(skipped))
        if bias is None:
            return y
        shape = [1] * y.ndim
        shape[-1 if window.channels_last else 1] = weights.shape[-2]
        return y + bias.reshape(shape)

    return Kernel(
        apply, Counts(2, i=4 * rank + 1), floating(0, inputs=range(2, 4)), role=Role.PRODUCT
    )


def _separable(*, as_saved: bool) -> Kernel:
    def apply(
        x: Tensor, depthwise: Tensor, third: Tensor = None, bias: Tensor = None, *, i: Ints
    ) -> Tensor:
        window, depthwise = _prepare(x, depthwise, i, 2, infer=False)
        pointwise, bias = (
            (third, bias) if bias is not None or getattr(third, "ndim", 0) == 4 else (None, third)
        )
        if as_saved and depthwise.shape[2] == 1:
            pointwise = None  # a defect of ND4J's kernel
        if pointwise is not None:
            pointwise = _standard_layout(pointwise, padded(i[10:], 0)[0], 2)
        return window.slide(conv.separable_conv2d, x, depthwise, pointwise, _flat(bias))

    return Kernel(apply, Counts(2, i=9), floating(0, inputs=range(2, 5)))


def _pooling(rank: int, needed: int, *, average: bool) -> Kernel:
    def apply(x: Tensor, *, i: Ints) -> Tensor:
        count_padding, channels_last = padded(i[4 * rank + 1 :], 0, 0)
        window = _Window.read(x, i, rank, channels_last)
        if average:
            return window.slide(conv.avg_pool, x, window.size, count_padding=bool(count_padding))
        return window.slide(conv.max_pool, x, window.size)

    return Kernel(apply, Counts(i=needed))


KERNELS: dict[str, Kernel] = {
    "conv1d": _convolution(conv.conv, 1),
    "conv2d": _convolution(conv.conv, 2),
    "conv3dnew": _convolution(conv.conv, 3),
    "depthwise_conv2d": _convolution(conv.depthwise_conv, 2),
    "sconv2d": replace(_separable(as_saved=False), as_saved=_separable(as_saved=True)),
    "deconv2d": _transposed(2),
    "deconv3d": _transposed(3),
    "maxpool2d": _pooling(2, 9, average=False),
    "avgpool2d": _pooling(2, 10, average=True),
    "maxpool3dnew": _pooling(3, 14, average=False),
    "avgpool3dnew": _pooling(3, 14, average=True),
}
