"""What one step does to one row of the batch, as a graph of one-dimensional values.

Splits and joins cost nothing. A value is a list of pieces, and a slice of a piece is pushed down
through the maths to whatever is stored, so `sigmoid(z)[:n]` becomes `sigmoid(z[:n])`.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxops._native.inline import Operation
from jaxops._native.target import Unsupported

Pieces = tuple[int, ...]

_MOST_NODES = 3000
_DEEPEST = 200
_ADD = ("add",)


class Node(NamedTuple):
    """By kind, with its `detail`:

    - step, row, shared (an operand's number): an input that varies by step, by row, or not at all
    - state (its number), constant (its value as text, since 0.0 equals -0.0)
    - view (an offset): part of something stored
    - spread: one value, repeated
    - map (an operation): elementwise maths
    - reduce (an operation): one value from all
    - join: pieces side by side in memory, for a product to read
    - product (each term's weight, and whether it is transposed): the sum of some products
    """

    kind: str
    width: int
    inputs: Pieces = ()
    detail: Any = None


class Graph:
    """Nodes by number. Equal nodes have one number, which is above those of their inputs."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._depths: list[int] = []
        self._slices: dict[tuple[int, int, int], int] = {}
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._depths.append(1 + max((self._depths[k] for k in node.inputs), default=0))
            if len(self.nodes) == _MOST_NODES or self._depths[-1] > _DEEPEST:
                raise Unsupported("the cell has too many operations")
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def width(self, pieces: Iterable[int]) -> int:
        return sum(self.nodes[piece].width for piece in pieces)

    def constant(self, value: float) -> int:
        return self.add(Node("constant", 1, (), repr(float(value))))

    def spread(self, scalar: int, width: int) -> int:
        return scalar if width == 1 else self.add(Node("spread", width, (scalar,)))

    def _scalar(self, piece: int) -> int | None:
        node = self.nodes[piece]
        return node.inputs[0] if node.kind == "spread" else None

    def is_zero(self, piece: int) -> bool:
        node = self.nodes[piece]
        return (
            self.is_zero(node.inputs[0])
            if node.kind == "spread"
            else (node.kind, node.detail) == ("constant", "0.0")
        )

    def map(self, operation: Operation, *operands: int) -> int:
        width, scalars = self.nodes[operands[0]].width, [self._scalar(k) for k in operands]
        if operation == ("copy",):
            return operands[0]
        if None not in scalars:
            return self.spread(self.map(operation, *(k for k in scalars if k is not None)), width)
        if operation == _ADD and (simpler := self._simpler_sum(*operands)) is not None:
            return simpler
        return self.add(Node("map", width, operands, operation))

    def _simpler_sum(self, a: int, b: int) -> int | None:
        """Products that are added share their sums, even with a bias between them."""
        if self.is_zero(a) or self.is_zero(b):
            return b if self.is_zero(a) else a
        addends = [k for operand in (a, b) for k in self._addends(operand)]
        products = [self.nodes[k] for k in addends if self.nodes[k].kind == "product"]
        if len(products) < 2:
            return None
        inputs = tuple(k for node in products for k in node.inputs)
        terms = tuple(term for node in products for term in node.detail)
        total = self.add(Node("product", products[0].width, inputs, terms))
        for k in addends:
            if self.nodes[k].kind != "product":
                total = self.add(Node("map", products[0].width, (total, k), _ADD))
        return total

    def _addends(self, piece: int) -> Pieces:
        node = self.nodes[piece]
        return node.inputs if (node.kind, node.detail) == ("map", _ADD) else (piece,)

    def slice(self, piece: int, start: int, width: int) -> int:
        node, key = self.nodes[piece], (piece, start, width)
        if width == node.width:
            return piece
        if node.kind == "spread":
            return self.spread(node.inputs[0], width)
        if node.kind == "view":
            return self.add(Node("view", width, node.inputs, node.detail + start))
        if node.kind != "map":
            return self.add(Node("view", width, (piece,), start))
        if key not in self._slices:
            self._slices[key] = self.map(
                node.detail, *(self.slice(k, start, width) for k in node.inputs)
            )
        return self._slices[key]

    def offsets(self, pieces: Pieces) -> list[int]:
        """Where each piece starts, and where the last ends."""
        return [0, *itertools.accumulate(self.nodes[piece].width for piece in pieces)]

    def cut(self, pieces: Pieces, start: int, stop: int) -> Pieces:
        edges = self.offsets(pieces)
        return tuple(
            self.slice(piece, max(start, left) - left, min(stop, right) - max(start, left))
            for piece, left, right in zip(pieces, edges, edges[1:])
            if left < stop and start < right
        )

    def elementwise(self, operation: Operation, operands: Sequence[Pieces]) -> Pieces:
        edges = sorted({edge for pieces in operands for edge in self.offsets(pieces)})
        return tuple(
            self.map(operation, *(self.cut(pieces, start, stop)[0] for pieces in operands))
            for start, stop in itertools.pairwise(edges)
        )

    def reduce(self, operation: Operation, pieces: Pieces) -> int:
        parts = [
            piece
            if self.nodes[piece].width == 1
            else self.add(Node("reduce", 1, (piece,), operation))
            for piece in pieces
        ]
        for part in parts[1:]:
            parts[0] = self.map(operation, parts[0], part)
        return parts[0]

    def join(self, pieces: Pieces) -> int:
        return self.add(Node("join", self.width(pieces), pieces))

    def product(self, pieces: Pieces, weight: int, transposed: bool, width: int) -> int:
        return self.add(Node("product", width, (self.join(pieces),), ((weight, transposed),)))

    def reached(self, roots: Iterable[int], stop: Iterable[int] = ()) -> list[int]:
        """The roots and all that they need, in order. What `stop` needs is not looked at."""
        found, ends = set(roots), set(stop)
        for number in reversed(range(len(self.nodes))):
            if number in found and number not in ends:
                found.update(self.nodes[number].inputs)
        return sorted(found)
