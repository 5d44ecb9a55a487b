"""Keeps one memory layout through a stack of convolutions.

ONNX puts channels first, and `jaxops.conv` moves them last on a CPU. If the ops between two
convolutions also run channels last, each move meets its inverse and XLA drops both.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.graph.ir._nodes import Node
from jaxops.graph.ir._values import Tensor

_PER_PIXEL = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Clip", "BatchNormalization"),
    *(
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Elu",
        "Gelu",
        "Erf",
        "HardSigmoid",
        "HardSwish",
        "Sigmoid",
        "Tanh",
    ),
}


def keep_channels_last(nodes: Iterable[Node], overridden: Collection[str]) -> list[Node]:
    """The nodes, with the per-pixel ops that follow a convolution run on a batch of pixels."""
    images, result = set(), []
    for node in nodes:
        follows = any(ref.node in images for ref in node.operands)
        if follows and node.op and node.op_type in _PER_PIXEL and node.op_type not in overridden:
            broadcasts = node.op_type != "BatchNormalization"
            node = replace(
                node, op=replace(node.op, function=_on_pixels(node.op.function, broadcasts))
            )
            images.add(node.name)
        elif node.op_type == "Conv":
            images.add(node.name)
        result.append(node)
    return result


@functools.lru_cache(maxsize=256)
def _on_pixels(function: Callable[..., Any], broadcasts: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*inputs: Tensor, **attrs: Any) -> Any:
        arrays = [x for x in inputs if x is not None] if broadcasts else inputs[:1]
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
        if len(shape) < 3 or math.prod(shape) < 2 or jax.default_backend() != "cpu":
            return function(*inputs, **attrs)
        moved = [x if x is None else _pixels(x, shape) for x in (inputs if broadcasts else arrays)]
        results = function(*moved, *inputs[len(moved) :], **attrs)
        y, *others = results if isinstance(results, tuple) else (results,)
        return jnp.moveaxis(y.reshape(shape[0], *shape[2:], shape[1]), -1, 1), *others

    return run


def _pixels(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x`, which broadcasts to `shape`, with one row of channels for each pixel, or one for all."""
    if x.size == 1:
        return x.reshape(())
    x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
    if x.size == x.shape[1]:
        return x.reshape(1, -1)
    last = jnp.broadcast_to(jnp.moveaxis(x, 1, -1), (shape[0], *shape[2:], shape[1]))
    return last.reshape(-1, shape[1])
