"""A cell's sweep over a sequence, and the sweep of its `jax.vjp`, as kernels."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from jaxops._native.code import Code
from jaxops._native.kernel import Kernel, Spec
from jaxops._native.memory import Buffer
from jaxops._native.recurrent.graph import Graph, Node, Pieces
from jaxops._native.recurrent.plan import Result, Sweep, worth_keeping
from jaxops._native.recurrent.reader import Array, Reader, Weight
from jaxops._native.recurrent.writer import SweepWriter
from jaxops._native.target import Unsupported

Arrays = Sequence[Any]


class Cell(NamedTuple):
    """A step on whole batches, and the shapes and dtypes of its operands.

    The kernel takes the operands in this order, each with its features along one axis.

    Attributes:
        step: `(multiply, captured, state, inputs) -> (state, outputs)`, all lists of arrays.
        products: For each weight, the function `(x, weight)` that `multiply` should apply.
        batch: The rows in the batch. An operand with that leading size has a part for each row. An
            input without it comes to the kernel repeated for each row.
    """

    step: Callable[..., tuple[Arrays, Arrays]]
    products: Sequence[Callable[..., jax.Array]]
    inputs: Arrays
    state: Arrays
    captured: Arrays
    weights: Arrays
    batch: int
    time_major: bool

    @property
    def operands(self) -> list[Any]:
        return [*self.inputs, *self.state, *self.captured, *self.weights]

    @property
    def kinds(self) -> list[str]:
        captured = ["row" if self.has_rows(x.shape) else "shared" for x in self.captured]
        kinds = ["step"] * len(self.inputs) + ["state"] * len(self.state)
        return kinds + captured + ["weight"] * len(self.weights)

    def has_rows(self, shape: Sequence[int]) -> bool:
        return self.batch > 1 and tuple(shape[:1]) == (self.batch,)

    def axis(self, kind: str) -> int | None:
        return {"step": int(self.time_major), "state": 0, "row": 0}.get(kind)

    def run(self, operands: Arrays, multiply: Callable[..., jax.Array]) -> list[jax.Array]:
        """The outputs and then the state. `multiply` also takes the product and its weight."""
        groups, source = (self.inputs, self.state, self.captured, self.weights), iter(operands)
        inputs, state, captured, weights = ([next(source) for _ in group] for group in groups)
        state, outputs = self.step(
            lambda k, x: multiply(k, x, self.products[k](x, weights[k])), captured, state, inputs
        )
        return [*outputs, *state]


class _Reading:
    """A cell, read into a graph to which its derivatives can be added."""

    def __init__(self, cell: Cell, reverse: bool) -> None:
        self._cell, self._reverse, self._graph = cell, reverse, Graph()
        self._batch_axis = 0 if cell.batch > 1 else None
        self._arguments = [self._argument(*x) for x in enumerate(zip(cell.kinds, cell.operands))]
        self._products: list[Any] = []

        def multiply(k: int, x: jax.Array, y: jax.Array) -> jax.Array:
            self._products.append(jax.typeof(y))
            return y

        traced = jax.make_jaxpr(lambda *x: cell.run(x, multiply))(*cell.operands)
        self._types = list[Any](traced.out_avals)
        if any(str(y.dtype) not in ("float32", "bfloat16") for y in self._types):
            raise Unsupported("the cell's outputs and state are not all float32 or bfloat16")
        self._pieces = [self._row(y) for y in Reader(self._graph).read(traced, self._arguments)]
        self._outputs = len(self._types) - len(cell.state)
        self._kept = worth_keeping(self._graph, list(itertools.chain(*self._pieces)))

    def _input(self, kind: str, detail: int, shape: Sequence[int]) -> Array:
        batch = 0 if self._cell.has_rows(shape) else None
        width = math.prod(shape[batch is not None :])
        return Array.of((self._graph.add(Node(kind, width, (), detail)),), shape, batch)

    def _argument(self, number: int, operand: tuple[str, Any]) -> Array | Weight:
        kind, x = operand
        if kind == "weight":
            return Weight(number)
        return self._input(kind, number - len(self._cell.inputs) * (kind == "state"), x.shape)

    def _row(self, array: Array, *, summed: bool = False) -> Pieces:
        """A result's elements in one row, or one row's share of a result that all rows add to."""
        zero = all(map(self._graph.is_zero, array.pieces))
        if self._batch_axis is not None and not zero and array.summed != summed:
            raise Unsupported("the cell mixes the rows of the batch")
        if not summed and self._batch_axis is not None and array.shape[:1] != (self._cell.batch,):
            raise Unsupported("a result of the cell has no batch axis")
        return Reader(self._graph).gather(array, array.dense(None if summed else self._batch_axis))

    def _result(self, kind: str, parts: Any, width: int, dtype: Any) -> Result:
        return Result(kind, parts, (width,), str(dtype), self._cell.axis(kind))

    def forward(self, keep: bool) -> Sweep:
        graph, first_state = self._graph, len(self._cell.inputs)
        results = [
            self._result("step", pieces, graph.width(pieces), y.dtype)
            if k < self._outputs
            else self._result("state", k - self._outputs, graph.width(pieces), y.dtype)
            for k, (pieces, y) in enumerate(zip(self._pieces, self._types))
        ]
        results += [Result("step", (k,), (graph.width([k]),), axis=0) for k in self._kept * keep]
        initial = tuple(range(first_state, first_state + len(self._cell.state)))
        return self._sweep(initial, self._pieces[self._outputs :], results, self._reverse, {})

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> "Recurrent":
        cell, graph, outputs = self._cell, self._graph, self._outputs
        kinds, first_kept = cell.kinds, len(wanted)
        numbers = iter(itertools.count(first_kept + len(self._kept)))
        sources = [next(numbers) if has else None for has in given]
        carried = [k for k, has in enumerate(given) if has or k >= outputs]
        moving = [
            k for k, kind in enumerate(kinds) if kind == "state" or (wanted[k] and kind != "weight")
        ]
        weights = {
            k - kinds.index("weight"): k
            for k, kind in enumerate(kinds)
            if kind == "weight" and wanted[k]
        }

        def pull_back(operands: Arrays, offsets: Mapping[int, Any], cotangents: Arrays) -> Any:
            """An offset is a zero added to a product, whose cotangent is thus the product's."""

            def step(varied: Arrays, offsets: Mapping[int, Any]) -> Any:
                seen = {}

                def multiply(k: int, x: jax.Array, y: jax.Array) -> jax.Array:
                    seen[k] = x
                    return y + offsets[k] if k in offsets else y

                values = (dict(enumerate(operands)) | dict(zip(moving, varied))).values()
                results = cell.run(list(values), multiply)
                return [results[k] for k in carried], [seen[k] for k in offsets]

            _, transposed, seen = jax.vjp(
                step, [operands[k] for k in moving], offsets, has_aux=True
            )
            return *transposed(list(cotangents)), seen

        offsets, types = {k: self._products[k] for k in weights}, [self._types[k] for k in carried]
        traced = jax.make_jaxpr(pull_back)(cell.operands, offsets, types)
        zero = Array.of((graph.constant(0.0),), (), None)
        zeros = [
            zero.moved(zero.places.reshape([1] * y.ndim), y.shape, None) for y in offsets.values()
        ]
        cotangents = [
            self._input("step", sources[k] or 0, y.shape)
            if k < outputs
            else self._input("state", len(cell.state) + k - outputs, y.shape)
            for k, y in zip(carried, types)
        ]
        read = Reader(graph).read(traced, [*self._arguments, *zeros, *cotangents])
        pulled = {k: self._row(x, summed=not cell.has_rows(x.shape)) for k, x in zip(moving, read)}
        by_products, seen = read[len(moving) :][: len(weights)], read[len(moving) + len(weights) :]
        pairs = dict(zip(weights.values(), map(self._pairs, seen, by_products)))

        def result(k: int) -> Result:
            if kinds[k] == "weight":
                return Result("weight", pairs[k], cell.operands[k].shape)
            parts = k - len(cell.inputs) if kinds[k] == "state" else pulled[k]
            dtype = cell.operands[k].dtype if kinds[k] in ("step", "state") else "float32"
            return self._result(kinds[k], parts, graph.width(pulled[k]), dtype)

        renamed = {
            number: Node("state", node.width, (), node.detail - len(cell.state))
            for number, node in enumerate(graph.nodes)
            if node.kind == "state"
        } | {
            k: Node("step", graph.width([k]), (), first_kept + j) for j, k in enumerate(self._kept)
        }
        following = [pulled[k] for k in moving if kinds[k] == "state"]
        results = [result(k) for k, needed in enumerate(wanted) if needed]
        sweep = self._sweep(
            tuple(sources[outputs:]), following, results, not self._reverse, renamed
        )
        axes = [*map(cell.axis, kinds), *[0] * len(self._kept)]
        axes += [cell.axis("step") if k < outputs else 0 for k, has in enumerate(given) if has]
        return Recurrent(sweep, tuple(axes))

    def _pairs(self, x: Array, cotangent: Array) -> tuple[tuple[int, int], ...]:
        """A product's operand and its cotangent, for each group of features."""
        batch, reader = x.batch if x.batch is not None else cotangent.batch, Reader(self._graph)
        if self._batch_axis is not None and batch is None:
            raise Unsupported("a product in the cell does not depend on the batch")
        sides = [
            [
                self._graph.join(reader.gather(y, line))
                for line in y.dense(batch).reshape(-1, y.shape[-1])
            ]
            for y in (x, cotangent)
        ]
        return tuple(zip(*sides))

    def _sweep(
        self,
        initial: tuple[int | None, ...],
        following: Sequence[Pieces],
        results: Sequence[Result],
        reverse: bool,
        renamed: Mapping[int, Node],
    ) -> Sweep:
        """With only the nodes that it needs, numbered afresh so that equal sweeps are equal."""

        def nodes_of(result: Result) -> Sequence[int]:
            if result.kind == "weight":
                return list(itertools.chain(*result.parts))
            return () if result.kind == "state" else result.parts

        roots = itertools.chain(*following, *map(nodes_of, results))
        fresh, numbers = Graph(), {}

        def renumbered(parts: Any) -> Any:
            return numbers[parts] if isinstance(parts, int) else tuple(map(renumbered, parts))

        for number in self._graph.reached(roots, renamed):
            node = renamed.get(number, self._graph.nodes[number])
            numbers[number] = fresh.add(node._replace(inputs=renumbered(node.inputs)))
        results = [
            r if r.kind == "state" else r._replace(parts=renumbered(r.parts)) for r in results
        ]
        return Sweep(tuple(fresh.nodes), initial, renumbered(following), tuple(results), reverse)

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(range(len(self._types), len(self._types) + len(self._kept)))


@dataclass(frozen=True)
class Recurrent(Kernel):
    label = "recurrent"
    sweep: Sweep
    batch_axes: tuple[int | None, ...]
    reading: _Reading | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, cell: Cell, reverse: bool) -> "Recurrent":
        """Raises `Unsupported` for a cell that cannot be fused."""
        reading = _Reading(cell, reverse)
        reading.backward = functools.cache(reading.backward)
        return cls(reading.forward(keep=False), tuple(map(cell.axis, cell.kinds)), reading)

    def counted(self) -> "Recurrent":
        """For a cell without inputs or outputs. A further operand says how many steps to take."""
        return Recurrent(self.sweep._replace(counted=True), (*self.batch_axes, None))

    @property
    def axes(self) -> tuple[int | None, ...]:
        return self.batch_axes

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        x, axis = operands[0], operands[0].axis or 0
        rows, steps = x.shape[axis], x.shape[1 - axis]

        def leading(result: Result) -> tuple[int, ...]:
            if result.kind == "step":
                return (steps, rows) if result.axis else (rows, steps)
            return () if result.axis is None else (rows,)

        return [Spec((*leading(r), *r.shape), r.dtype, r.axis) for r in self.sweep.results]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        SweepWriter(code, self.sweep, self.axes, operands, results).write()

    def keeping(self) -> tuple[Kernel, tuple[int, ...]]:
        if self.reading is None:
            return self, ()
        return replace(self, sweep=self.reading.forward(keep=True)), self.reading.kept

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel | None:
        try:
            return self.reading and self.reading.backward(wanted, given)
        except Unsupported:
            return None
