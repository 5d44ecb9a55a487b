"""Writes one fused loop over the features of one row."""

import itertools
import math
from collections.abc import Callable, Container, Sequence

from jaxops._native import inline
from jaxops._native.code import Code, Variable
from jaxops._native.memory import Pointer
from jaxops._native.products import add_to
from jaxops._native.recurrent.graph import Node
from jaxops._native.recurrent.plan import Loop, Write
from jaxops._native.values import Size, Vector

_NEUTRAL = {"add": 0.0, "or": 0.0, "and": 1.0, "max": -math.inf, "min": math.inf}


class _Reduction:
    def __init__(self, code: Code, operation: inline.Operation) -> None:
        self._operation, self._neutral = operation, _NEUTRAL[str(operation[0])]
        self._total = Variable(code, self._neutral)

    def _combine(self, a: Vector, b: Vector) -> Vector:
        return inline.apply(self._operation, a, b)

    def add(self, vector: Vector, count: int) -> None:
        self._total.set(self._combine(self._total.get(), vector.first_lanes(count, self._neutral)))

    def result(self) -> Vector:
        return self._total.get().fold(self._combine)


def write_loop(
    code: Code,
    nodes: Sequence[Node],
    loop: Loop,
    stored: Container[int],
    source: Callable[[int], Pointer],
    destination: Callable[[Write], tuple[Pointer, bool]],
) -> None:
    """`source` finds a node in memory. `destination` also says whether a write adds to it."""
    scalars: dict[int, Vector] = {}

    def value(number: int, known: dict[int, Vector], column: Size, count: int) -> Vector:
        kind, width, inputs, detail = nodes[number]
        known, column = (scalars, 0) if width == 1 else (known, column)
        if kind == "constant":
            return code.vector(float(detail))
        if kind == "spread":
            return value(inputs[0], known, column, count)
        if number in known:
            return known[number]
        if number in loop.computes:
            known[number] = inline.apply(detail, *(value(k, known, column, count) for k in inputs))
            if number in stored:
                (source(number) + column).store(known[number])
        else:
            place = source(number) + column
            known[number] = place.broadcast() if width == 1 else place.load(count)
        return known[number]

    # Values that are one for the whole row are made once, ahead of the loop.
    operands = itertools.chain(*(nodes[k].inputs for k in loop.computes))
    for number in [*(write.piece for write in loop.writes), *loop.computes, *operands]:
        if nodes[number].width == 1 or nodes[number].kind == "spread":
            value(number, scalars, 0, 1)
    reductions = {
        write: _Reduction(code, nodes[write.target[1]].detail)
        for write in loop.writes
        if write.target[0] == "node" and nodes[write.target[1]].kind == "reduce"
    }
    destinations = {write: destination(write) for write in loop.writes}
    for column, count in code.vectors(loop.width):
        known: dict[int, Vector] = {}
        # The loads come first, since LLVM would not move one past a store that might overlap it.
        for write, vector in [(w, value(w.piece, known, column, count)) for w in loop.writes]:
            start, adds = destinations[write]
            if write in reductions:
                reductions[write].add(vector, count)
            elif adds:
                add_to(start + write.offset + column, vector, count)
            else:
                (start + write.offset + column).store(vector, count)
    for write, reduction in reductions.items():
        destinations[write][0].store(reduction.result())
