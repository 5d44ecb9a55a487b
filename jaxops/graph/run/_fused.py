"""Lowers a chain from `passes._fuse` to one call of `jaxops.conv`, as far as its shapes allow.

The weights are combined in JAX on each trace, so gradients still reach the file's own.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import conv
from jaxops.graph.ir._nodes import Node, Ref, definition
from jaxops.graph.ir._values import Scope, Tensor, check_result, is_static
from jaxops.graph.ops._convolution import flat_bias, prepare, window_first
from jaxops.graph.ops._shapes import axis_index, sizes
from jaxops.graph.ops._vocabulary import ACTIVATIONS
from jaxops.graph.ops._windows import Window
from jaxops.graph.passes._channels_last import plain
from jaxops.graph.run._evaluate import Evaluator

# Scaling the kernel in place of the result pays only if the result is this many times larger.
_FOLDING_RATIO = 4


def run_fused(evaluator: Evaluator, node: Node, outer: Scope) -> list[Any]:
    (graph,) = node.graphs
    scope, done = {ref: outer[ref] for ref in graph.captures}, 0
    # What does not fit runs node by node, which also blames the right one for an error.
    with suppress(ValueError, TypeError, IndexError, AttributeError, ArithmeticError):
        result, count = _fuse([plain(link) for link in graph.nodes], scope)
        scope[Ref(graph.nodes[count - 1].name)], done = result, count
    evaluator.run(graph.nodes[done:], scope)
    return [scope[graph.results[0]]]


@dataclass(frozen=True)
class _Activation:
    """Equal for equal settings, so that a compiled convolution is used again."""

    op: str
    operands: tuple[float | None, ...]
    attrs: tuple[tuple[str, Any], ...]

    def __call__(self, x: Tensor) -> Tensor:
        operands = (v if v is None else np.asarray(v, x.dtype) for v in self.operands)
        return definition(self.op).function(x, *operands, **dict(self.attrs))


class _Layer:
    """The arguments of the one call. Each method takes in a node, or says that it cannot."""

    def __init__(self, x: Tensor, kernel: Tensor, bias: Tensor | None = None, **attrs: Any) -> None:
        if is_static(x) or x.size == 0 or x.dtype not in (np.float32, np.float64):
            raise ValueError("static values must stay so, and short floats round at each node")
        self._x = x
        self._kernel, self._window, self._groups = prepare(x, kernel, **attrs)
        self._bias = self._vector(flat_bias(bias), self._kernel.shape[-1])
        self._pointwise: Tensor | None = None
        self._activation: _Activation | None = None
        self._check_dtype(kernel)

    @property
    def _last_kernel(self) -> Tensor:
        return self._kernel if self._pointwise is None else self._pointwise

    @property
    def _shape(self) -> list[int]:
        """The result's."""
        counts = self._window.counts(self._window.spatial(self._x.shape))
        batch, channels = len(self._x), self._last_kernel.shape[-1]
        return (
            [batch, channels, *counts]
            if self._window.channels_first
            else [batch, *counts, channels]
        )

    @property
    def _is_depthwise(self) -> bool:
        channels = self._x.shape[self._window.channel_axis]
        return self._kernel.shape[-2] == 1 and self._groups == channels > 1

    def _check_dtype(self, value: Tensor) -> None:
        if value.dtype != self._x.dtype:
            raise ValueError("the dtypes differ")

    def _vector(self, value: Tensor | None, channels: int) -> Any:
        if value is not None:
            self._check_dtype(value)
            if value.shape != (channels,):
                raise ValueError("it is not one value for each channel")
        return value

    def join(self, kernel: Tensor, bias: Tensor | None, attrs: Any) -> bool:
        """A pointwise convolution after a depthwise one."""
        window, rank = attrs["window"], self._x.ndim - 2
        kernel = window_first(kernel, attrs.get("layout", "WIO"))
        plainest = Window((1,) * rank, channels_first=self._window.channels_first)
        spatial = self._window.spatial(self._shape)
        if not (
            self._is_depthwise
            and attrs["groups"] in (1, "implied")
            and kernel.shape[:-1] == (*plainest.size, self._kernel.shape[-1])
            and window.sized(plainest.size).over(spatial) == plainest.over(spatial)
        ):
            return False
        self._check_dtype(kernel)
        self._pointwise, self._bias = kernel, self._vector(flat_bias(bias), kernel.shape[-1])
        return True

    def fold(self, node: Node, operands: Sequence[Any]) -> bool:
        """A scale or a shift of each channel, into the kernel and the bias."""
        shape = self._shape
        rank, channels = len(shape), shape[self._window.channel_axis]
        axis = self._window.channel_axis % rank
        scales = node.op in ("batch_norm", "multiply")
        if scales and _FOLDING_RATIO * self._last_kernel.size > math.prod(shape):
            return False
        if node.op in ("add", "multiply"):
            (value,) = operands or node.attrs.values()
            aligned = (1,) * (rank - value.ndim) + value.shape
            if len(aligned) != rank or value.size != aligned[axis] or value.dtype != self._x.dtype:
                return False
            operands = [jnp.broadcast_to(value.reshape(-1), channels)]
        elif [axis_index(k, rank) for k in node.attrs.get("axes") or [node.attrs["axis"]]] != [
            axis
        ]:
            return False
        vectors = [self._vector(value, channels) for value in operands]
        if node.op == "batch_norm":
            mean, variance, scale, offset = [*vectors, None, None][:4]
            gain = lax.rsqrt(variance + node.attrs["epsilon"])
            self._shift(-mean)
            self._scale(gain if scale is None else gain * scale)
            self._shift(offset)
        else:
            (self._scale if scales else self._shift)(*vectors)
        return True

    def _shift(self, shift: Tensor | None) -> None:
        if shift is not None:
            self._bias = shift if self._bias is None else jnp.add(self._bias, shift)

    def _scale(self, scale: Tensor) -> None:
        scaled = self._last_kernel * jnp.expand_dims(scale, range(self._x.ndim - 1))
        if self._pointwise is None:
            self._kernel = scaled
        else:
            self._pointwise = scaled
        self._bias = None if self._bias is None else jnp.multiply(self._bias, scale)

    def activate(self, node: Node, operands: Sequence[Any]) -> bool:
        """An activation whose settings are numbers, after a depthwise convolution."""
        given = [value for value in operands if value is not None]
        numbers = all(is_static(v) and v.ndim == 0 and v.dtype == self._x.dtype for v in given)
        if not (
            self._is_depthwise and numbers and all(np.ndim(v) == 0 for v in node.attrs.values())
        ):
            return False
        values = tuple(value if value is None else value.item() for value in operands)
        attrs = tuple((name, np.asarray(value).item()) for name, value in node.attrs.items())
        self._activation = _Activation(str(node.op), values, attrs)
        return True

    def run(self) -> Tensor:
        x, kernel, window = self._x, self._kernel, self._window
        check_result(self._shape, x.dtype)
        if not self._is_depthwise:
            return window.slide(conv.conv, x, kernel, self._bias, groups=self._groups)
        kernel = kernel.reshape(*window.size, self._groups, -1)
        operands = kernel, self._pointwise, self._bias
        return window.slide(conv.separable_conv, x, *operands, activation=self._activation)


def _fuse(chain: Sequence[Node], scope: Scope) -> tuple[Tensor, int]:
    """The result of the chain's first few nodes, and how many those are."""
    operands: list[list[Any]] = [
        [ref and scope[ref] for ref in node.inputs if ref is None or ref in scope] for node in chain
    ]
    spread = int(chain[0].op == "space_to_batch")
    x, attrs = operands[0].pop(0), dict(chain[spread].attrs)
    if spread:
        undoing = operands[[node.op for node in chain].index("batch_to_space")]
        attrs["window"] = _dilated(attrs["window"], x, *operands[0], *undoing)
    layer = _Layer(x, *operands[spread], **attrs)
    for k in range(spread + 1, len(chain)):
        node, given = chain[k], operands[k]
        if node.op == "conv":
            fits = layer.join(given[0], (*given, None)[1], node.attrs)
            if spread and not fits:
                raise ValueError("the second convolution also works on the spread batch")
        elif node.op in ACTIVATIONS:
            fits = layer.activate(node, given)
        else:
            fits = node.op == "batch_to_space" or layer.fold(node, given)
        if not fits:
            return layer.run(), k
    return layer.run(), len(chain)


def _dilated(
    window: Window, x: Tensor, block: Tensor, paddings: Tensor, undone: Tensor, crops: Tensor
) -> Window:
    """The window over `x` that does what `window` does between the moves to the batch and back."""
    rates, paddings, crops = sizes(block), np.asarray(paddings), np.asarray(crops)
    steps = {*window.strides, *window.dilations, 1}
    if window.channels_first or window.rule or np.any(window.pads) or steps != {1}:
        raise ValueError("the window is not a plain one")
    if rates != sizes(undone) or not paddings.shape == crops.shape == (x.ndim - 2, 2):
        raise ValueError("the moves do not match")
    if np.any((paddings.sum(1) + x.shape[1:-1]) % rates) or crops.min() < 0:
        raise ValueError("the blocks do not fit")
    return replace(window, dilations=rates, pads=tuple(map(tuple, (paddings - crops).tolist())))
