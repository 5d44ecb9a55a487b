"""Reads a jaxpr on whole batches as a graph on one row."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._native import inline
from jaxops._native.recurrent.graph import Graph, Pieces
from jaxops._native.target import Unsupported

_MOST_PIECES = 64
_REDUCTIONS = {
    "reduce_sum": ("add",),
    "reduce_max": ("max",),
    "reduce_min": ("min",),
    "reduce_and": ("and",),
    "reduce_or": ("or",),
}


class Weight(NamedTuple):
    operand: int


class Array(NamedTuple):
    """An array of the jaxpr, as one row sees it.

    Attributes:
        places: Each element's place in `pieces`. An axis along which nothing varies has size 1.
        batch: The batch axis, if it has one. In a batch of one row, nothing needs one.
        summed: Whether the array is the sum of this over all rows.
    """

    pieces: Pieces
    places: np.ndarray
    shape: tuple[int, ...]
    batch: int | None = None
    summed: bool = False

    @classmethod
    def of(cls, pieces: Pieces, shape: Sequence[int], batch: int | None) -> "Array":
        own = _in_row(shape, batch)
        return cls(pieces, np.arange(math.prod(own)).reshape(own), tuple(shape), batch)

    def dense(self, batch: int | None = None) -> np.ndarray:
        """The place of every element in a row."""
        batch = self.batch if batch is None else batch
        if self.batch not in (None, batch) or (batch is not None and self.places.shape[batch] > 1):
            raise Unsupported("the cell mixes the rows of the batch")
        return np.broadcast_to(self.places, _in_row(self.shape, batch))

    def moved(self, places: np.ndarray, shape: Sequence[int], batch: int | None) -> "Array":
        for axis in range(places.ndim):
            if not np.diff(places, axis=axis).any():
                places = places.take([0], axis)
        return self._replace(places=places, shape=tuple(shape), batch=batch)


def _in_row(shape: Sequence[int], batch: int | None) -> tuple[int, ...]:
    return tuple(1 if axis == batch else size for axis, size in enumerate(shape))


def _not_along(array: Array, *axes: int) -> None:
    if array.batch in axes:
        raise Unsupported("the cell mixes the rows of the batch")


def _common_batch(arrays: Sequence[Array]) -> int | None:
    return next((array.batch for array in arrays if array.batch is not None), None)


class Reader:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def read(self, program: Any, arguments: Sequence[Array | Weight]) -> list[Array]:
        return inline.evaluate(program, arguments, self._constant, self._step)

    def gather(self, array: Array, places: np.ndarray) -> Pieces:
        """The elements at these places, as runs that count up or repeat."""
        graph, places, pieces, start = self._graph, places.ravel(), (), 0
        steps = np.diff(places)
        while start < len(places):
            step = 0 if start < len(steps) and steps[start] == 0 else 1
            length = 1 + int(np.argmax(np.append(steps[start:] != step, True)))
            if step and start + length <= len(steps) and steps[start + length - 1] == 0:
                length -= 1  # that element starts a run of its own
            first = int(places[start])
            if step:
                pieces += graph.cut(array.pieces, first, first + length)
            else:
                pieces += (graph.spread(graph.cut(array.pieces, first, first + 1)[0], length),)
            start += length
            if len(pieces) > _MOST_PIECES:
                raise Unsupported("the cell rearranges its features too finely")
        return pieces

    def _constant(self, value: Any) -> Array:
        return Array.of((self._graph.constant(inline.number(value)),), (), None)

    def _step(self, equation: Any, *operands: Any) -> list[Array]:
        inline.check_dtypes(equation)
        name, params = equation.primitive.name, equation.params
        shapes = [variable.aval.shape for variable in equation.outvars]
        if any(0 in shape for shape in shapes):
            raise Unsupported("the cell makes an empty array")
        if name == "dot_general":
            return [self._product(shapes[0], *operands, **params)]
        if any(isinstance(operand, Weight) for operand in operands):
            raise Unsupported(f"`{name}` is applied to a weight")
        if (operation := inline.operation(equation)) is not None:
            return [self._elementwise(operation, shapes[0], operands)]
        if name in _REDUCTIONS:
            return [self._reduce(_REDUCTIONS[name], shapes[0], operands[0], params["axes"])]
        if name == "concatenate":
            return [self._concatenate(operands, params["dimension"])]
        if name == "stack":
            axis = params["axis"]
            wider = [_reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in operands]
            return [self._concatenate(wider, axis)]
        if name == "pad":
            return [self._pad(shapes[0], operands[0], operands[1], params["padding_config"])]
        if name in _MOVES:
            return _MOVES[name](operands[0], shapes, params)
        raise Unsupported(f"the cell uses `{name}`")

    def _elementwise(
        self, operation: inline.Operation, shape: tuple[int, ...], operands: Sequence[Array]
    ) -> Array:
        if len(operands) > 3:
            raise Unsupported("the cell selects among more than two values")
        batch, summed = _common_batch(operands), [x.summed for x in operands]
        if any(summed) and not (all(summed) and operation in (("add",), ("copy",))):
            raise Unsupported("the cell mixes the rows of the batch")
        for operand in operands:
            operand.dense(batch if operand.shape else None)
        varying = np.broadcast_shapes((1,) * len(shape), *(x.places.shape for x in operands))
        gathered = [self.gather(x, np.broadcast_to(x.places, varying)) for x in operands]
        pieces = self._graph.elementwise(operation, gathered)
        return Array.of(pieces, varying, None)._replace(
            shape=shape, batch=batch, summed=any(summed)
        )

    def _lines(self, array: Array, axes: Sequence[int]) -> list[Pieces]:
        """The elements along these axes, for each place on the others."""
        places = np.moveaxis(array.dense(), axes, range(-len(axes), 0))
        lines = places.reshape(-1, math.prod(places.shape[places.ndim - len(axes) :]))
        if len(lines) > _MOST_PIECES:
            raise Unsupported("the cell works on too many groups of features")
        return [self.gather(array, line) for line in lines]

    def _reduce(
        self, operation: inline.Operation, shape: tuple[int, ...], x: Array, axes: Sequence[int]
    ) -> Array:
        summed = x.summed or x.batch in axes
        if summed and operation != ("add",):
            raise Unsupported("the cell mixes the rows of the batch")
        batch = None if summed or x.batch is None else x.batch - sum(k < x.batch for k in axes)
        if math.prod(x.dense().shape[axis] for axis in axes) == 1:
            return x.moved(x.dense().squeeze(tuple(axes)), shape, batch)._replace(summed=summed)
        if max(k for k, size in enumerate(x.dense().shape) if size > 1) not in axes:
            # Across groups of features, as in the transpose of a broadcast, it is elementwise.
            places = np.moveaxis(x.dense(), axes, range(len(axes)))
            groups = places.reshape(math.prod(places.shape[: len(axes)]), -1)
            if len(groups) > _MOST_PIECES:
                raise Unsupported("the cell works on too many groups of features")
            pieces = self.gather(x, groups[0])
            for group in groups[1:]:
                pieces = self._graph.elementwise(operation, [pieces, self.gather(x, group)])
        else:
            pieces = tuple(self._graph.reduce(operation, line) for line in self._lines(x, axes))
        return Array.of(pieces, shape, batch)._replace(summed=summed)

    def _product(
        self, shape: tuple[int, ...], x: Any, weight: Any, *, dimension_numbers: Any, **_: Any
    ) -> Array:
        (axes, inner), _ = dimension_numbers
        if isinstance(x, Weight) or not isinstance(weight, Weight) or x.summed:
            raise Unsupported("a product in the cell has no fixed weight")
        _not_along(x, *axes)
        pieces = tuple(
            self._graph.product(line, weight.operand, tuple(inner) == (1,), shape[-1])
            for line in self._lines(x, axes)
        )
        return Array.of(pieces, shape, None if x.batch is None else x.batch - (axes[0] < x.batch))

    def _concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        batch, pieces, parts = _common_batch(arrays), (), []
        real = [x for x in arrays if not all(map(self._graph.is_zero, x.pieces))]
        if batch == axis or len({x.summed for x in real}) > 1:
            raise Unsupported("the cell mixes the rows of the batch")
        for array in arrays:
            parts.append(array.dense(batch) + self._graph.width(pieces))
            pieces += array.pieces
        places = np.concatenate(parts, axis)
        shape = [n if k != axis else places.shape[k] for k, n in enumerate(arrays[0].shape)]
        joined = arrays[0]._replace(pieces=pieces, summed=any(x.summed for x in arrays))
        return joined.moved(places, shape, batch)

    def _pad(self, shape: tuple[int, ...], x: Array, fill: Array, widths: Any) -> Array:
        _not_along(x, *(axis for axis, amounts in enumerate(widths) if any(amounts)))
        places = x.dense()
        for axis, (before, _, between) in enumerate(widths):
            size = 1 if axis == x.batch else shape[axis]
            source, gap = np.divmod(np.arange(size) - before, between + 1)
            real = (gap == 0) & (source >= 0) & (source < places.shape[axis])
            filled = np.insert(places, places.shape[axis], self._graph.width(x.pieces), axis)
            places = filled.take(np.where(real, source, -1), axis)
        padded = x._replace(pieces=x.pieces + self.gather(fill, fill.places))
        return padded.moved(places, shape, x.batch)


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    batch = None
    if x.batch is not None:
        before, size = math.prod(x.shape[: x.batch]), x.shape[x.batch]
        fitting = [k for k, n in enumerate(shape) if (math.prod(shape[:k]), n) == (before, size)]
        if not fitting:
            raise Unsupported("the cell mixes the rows of the batch")
        batch = fitting[0]
    return x.moved(x.dense().reshape(_in_row(shape, batch)), shape, batch)


def _transpose(x: Array, order: Sequence[int]) -> Array:
    batch = None if x.batch is None else list(order).index(x.batch)
    return x.moved(x.places.transpose(order), [x.shape[k] for k in order], batch)


def _broadcast(x: Array, shape: tuple[int, ...], axes: Sequence[int]) -> Array:
    places = np.expand_dims(x.places, [k for k in range(len(shape)) if k not in axes])
    return x.moved(places, shape, None if x.batch is None else axes[x.batch])


def _slice(x: Array, shape: tuple[int, ...], ranges: dict[int, slice]) -> Array:
    _not_along(
        x, *(k for k, part in ranges.items() if range(x.shape[k])[part] != range(x.shape[k]))
    )
    parts = (ranges.get(k, slice(None)) for k in range(len(x.shape)))
    return x.moved(x.dense()[tuple(parts)], shape, x.batch)


def _split(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    return [
        _slice(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), {axis: slice(stop - size, stop)})
        for size, stop in zip(map(int, sizes), np.cumsum(sizes).tolist())
    ]


def _unstack(x: Array, shapes: Any, params: Any) -> list[Array]:
    return [_reshape(part, shapes[0]) for part in _split(x, params["axis"], [1] * len(shapes))]


def _read_slice(x: Array, shapes: Any, params: Any) -> list[Array]:
    bounds = (
        params["start_indices"],
        params["limit_indices"],
        params["strides"] or [1] * len(x.shape),
    )
    return [_slice(x, shapes[0], dict(enumerate(map(slice, *bounds))))]


def _read_reshape(x: Array, shapes: Any, params: Any) -> list[Array]:
    return [_reshape(_transpose(x, params["dimensions"] or range(len(x.shape))), shapes[0])]


def _reverse(x: Array, axes: Sequence[int]) -> Array:
    return _slice(x, x.shape, dict.fromkeys(axes, slice(None, None, -1)))


def _tile(x: Array, shape: tuple[int, ...], repeats: Sequence[int]) -> Array:
    _not_along(x, *(axis for axis, count in enumerate(repeats) if count > 1))
    return x.moved(np.tile(x.dense(), repeats), shape, x.batch)


# The primitives that only move elements, each from its operand, result shapes and parameters.
_MOVES: dict[str, Callable[[Array, Any, Any], list[Array]]] = {
    "broadcast_in_dim": lambda x, shapes, p: [_broadcast(x, shapes[0], p["broadcast_dimensions"])],
    "reshape": _read_reshape,
    "squeeze": lambda x, shapes, _: [_reshape(x, shapes[0])],
    "transpose": lambda x, _, p: [_transpose(x, p["permutation"])],
    "slice": _read_slice,
    "split": lambda x, _, p: _split(x, p["axis"], p["sizes"]),
    "unstack": _unstack,
    "rev": lambda x, _, p: [_reverse(x, p["dimensions"])],
    "tile": lambda x, shapes, p: [_tile(x, shapes[0], p["reps"])],
}
