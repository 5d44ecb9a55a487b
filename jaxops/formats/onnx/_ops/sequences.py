"""Sequences, which are `TensorList`s, and optionals, which are their value or `None`."""

import math
from typing import Any

import numpy as np

from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._tensors import element_dtype
from jaxops.graph.ir._lists import TensorList
from jaxops.graph.ir._nodes import Op, Role, TensorSpec
from jaxops.graph.ir._values import Integers, Tensor, array_module
from jaxops.graph.ops import _shapes as shapes
from jaxops.graph.ops._elementwise import cast


def element_at(sequence: TensorList, position: Tensor) -> Tensor:
    return sequence.read(position + (position < 0) * sequence.length())


def _elements(sequence: TensorList, position: Integers, *, end: int) -> tuple[list[Tensor], int]:
    """The elements and a position in them, which may lie `end` places past the last."""
    elements, index = sequence.elements(), shapes.integer(position)
    if not -len(elements) <= index < len(elements) + end:
        raise IndexError(f"position {index} is outside a sequence of length {len(elements)}")
    return elements, index


def insert(sequence: TensorList, x: Tensor, position: Tensor) -> TensorList:
    elements, index = _elements(sequence, position, end=1)
    elements.insert(index, x)
    return TensorList.of(elements)


def erase(sequence: TensorList, position: Integers = -1) -> TensorList:
    elements, index = _elements(sequence, position, end=0)
    del elements[index]
    return TensorList.of(elements)


def concatenate(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Tensor:
    if sequence.buffer is None and sequence.size:
        return (shapes.stack if new_axis else shapes.concatenate)(sequence.elements(), axis)
    x = sequence.stack()
    axis = shapes.axis_index(axis, x.ndim if new_axis else x.ndim - 1)
    x = array_module(x).moveaxis(x, 0, axis)
    if new_axis:
        return x
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])


def split(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    axis = shapes.axis_index(axis, x.ndim)
    if split is None:
        stacked = array_module(x).moveaxis(x, axis, 0)
        return TensorList.unstack(shapes.expand_dims(stacked, axis + 1) if keepdims else stacked)
    if split.ndim == 0:
        split = np.diff([*range(0, x.shape[axis], int(split)), x.shape[axis]])
    return TensorList.of(shapes.split(x, split, axis))


def _unwrap(optional: Any) -> Any:
    if optional is None:
        raise ValueError("the optional is empty")
    return optional


OPS: Table = {
    "ConcatFromSequence": Op(concatenate),
    "Optional": Op(lambda value=None, *, type=None: (value,)),
    "OptionalGetElement": Op(_unwrap),
    "OptionalHasElement": Op(lambda optional=None: np.asarray(optional is not None)),
    "SequenceAt": Op(element_at, role=Role.LIST_READ),
    "SequenceConstruct": Op(lambda *elements: TensorList.of(elements)),
    "SequenceEmpty": Op(
        lambda *, dtype=1: TensorList(element=TensorSpec(None, element_dtype(dtype)))
    ),
    "SequenceErase": Op(erase, static=(1,)),
    "SequenceInsert": Op(insert, static=(2,)),
    "SequenceLength": Op(lambda sequence: cast(sequence.length(), np.int64)),
    "SplitToSequence": Op(split, static=(1,)),
}
