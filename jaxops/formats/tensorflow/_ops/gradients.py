"""Ops that `tf.gradients` writes into a graph, for a file whose outputs include a gradient."""

from collections.abc import Callable

import jax
import numpy as np

from jaxops.formats.tensorflow._ops import layers
from jaxops.formats.tensorflow._ops._attributes import channel_axis
from jaxops.formats.tensorflow._ops.indexing import update_slice, with_masks
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops import _reductions as reductions
from jaxops.graph.ops import _shapes as shapes


def _pull_back(function: Callable[[Tensor], Tensor]) -> Op:
    return Op(lambda cotangent, x: jax.vjp(function, x)[1](cotangent)[0])


def _sum_over_all_but_channels(x: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return reductions.reduce("sum", x, np.delete(np.arange(x.ndim), channel_axis(data_format)))


def _broadcast_axes(first: Tensor, second: Tensor) -> tuple[np.ndarray, ...]:
    """The axes along which each of two shapes is stretched to meet the other."""
    rank, equal = max(len(first), len(second)), np.array_equal(first, second)
    padded = (np.pad(shape, (rank - len(shape), 0), constant_values=1) for shape in (first, second))
    return tuple(np.flatnonzero((shape == 1) & (not equal)).astype(first.dtype) for shape in padded)


def _concat_offsets(axis: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    along_axis = np.arange(len(parts[0])) == shapes.axis_index(axis, len(parts[0]))
    steps = shapes.stack(parts) * along_axis
    return shapes.unstack(reductions.cumulative("sum", steps, 0, exclusive=True))


def _embed_slice(
    shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, part: Tensor, **masks: int
) -> Tensor:
    zeros = shapes.broadcast_to(np.zeros((), part.dtype), shape)
    return update_slice(zeros, begin, end, strides, part, **masks)


OPS = {
    **{
        f"{name}Grad": _pull_back(layers.OPS[name].function)
        for name in ("Relu", "Relu6", "Softplus", "Softsign")
    },
    "BiasAddGrad": Op(_sum_over_all_but_channels),
    "BroadcastGradientArgs": Op(_broadcast_axes, static=(0, 1)),
    "ConcatOffset": Op(_concat_offsets, static=(0,)),
    "StridedSliceGrad": Op(with_masks(_embed_slice), static=(0, 3)),
    # These are given the activation's result and not its input, so they are plain polynomials.
    "SigmoidGrad": Op(lambda y, scale: scale * y * (1 - y)),
    "TanhGrad": Op(lambda y, scale: scale * (1 - y * y)),
}
