"""When each part of a step is done, and what has to be stored for later.

Steps are taken a chunk at a time. A product that does not wait for the state is done for the whole
chunk BEFORE the steps, and one that the state does not wait for AFTER them, so that its weights
are read once for many rows. Between products, the work is fused into as few loops as it allows.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops._native.recurrent.graph import Graph, Node, Pieces

BEFORE, DURING, AFTER = range(3)
_STORED = ("join", "reduce", "product")


class Result(NamedTuple):
    """By kind, with its `parts`:

    - step (pieces): stored at every step
    - state (its number): as it is after the last step
    - row, shared (pieces): added up over the steps, and if shared over the rows too
    - weight (pairs of joins): the outer product of each pair, added up over steps and rows
    """

    kind: str
    parts: Any
    shape: tuple[int, ...]  # of one step and row
    dtype: str = "float32"
    axis: int | None = None


class Sweep(NamedTuple):
    """A pass over a sequence, either way: a recurrent layer, or its gradient.

    Attributes:
        initial: The operand that each part of the state starts as, or `None` for zeros.
        following: Each part of the state after a step.
        counted: Whether there is no sequence, and the last operand holds the number of steps.
    """

    nodes: tuple[Node, ...]
    initial: tuple[int | None, ...]
    following: tuple[Pieces, ...]
    results: tuple[Result, ...]
    reverse: bool
    counted: bool = False


def worth_keeping(graph: Graph, results: Sequence[int]) -> list[int]:
    """The nodes that a step stores for the backward sweep, which makes all else again from them.

    They are the state and the products. If it takes no more room, a product gives way to the gates
    made from it, since neither a sum's derivative nor a squashing function's needs its operands.
    """
    nodes, reached = graph.nodes, graph.reached(results)
    sums, squashed, fixed = set(), set(), set()
    for number in reached:
        kind, _, inputs, detail = nodes[number]
        adds = kind == "view" or (kind, detail) == ("map", ("add",))
        if kind in ("shared", "constant") or (
            kind != "product" and fixed.issuperset(inputs) and inputs
        ):
            fixed.add(number)
        elif kind == "product" or (adds and (sums | fixed).issuperset(inputs)):
            sums.add(number)
        elif kind == "map" and detail in (("logistic",), ("tanh",)) and inputs[0] in sums:
            squashed.add(number)
    inner = sums | squashed
    used = {
        k for n in reached if n not in inner or nodes[n].kind == "product" for k in nodes[n].inputs
    }
    gates = sorted(inner & used.union(results))
    products, state = (
        [k for k in reached if nodes[k].kind == kind] for kind in ("product", "state")
    )
    return state + min(gates, products, key=graph.width)


class Write(NamedTuple):
    """A piece goes to this offset in a `("node" | "state" | "result", number)`."""

    target: tuple[str, int]
    offset: int
    piece: int


class Loop(NamedTuple):
    """Writes of one width, and the maths nodes that they are the first to need."""

    width: int
    writes: list[Write]
    computes: list[int]


class Multiplication(NamedTuple):
    """One term of a product node. The first to run starts the sum."""

    node: int
    operand: int
    weight: int
    transposed: bool
    first: bool


Stage = list[Loop] | Multiplication


class Plan:
    """A sweep's work, in order.

    Attributes:
        stages: Those of each phase.
        stored: The nodes that are kept in scratch, and whether for each step of a chunk.
    """

    def __init__(self, sweep: Sweep) -> None:
        self._graph, self._nodes = Graph(sweep.nodes), sweep.nodes
        self._times: list[tuple[int, int]] = []  # when each node is ready: its phase and level
        self._tasks: dict[tuple[int, int], list[Any]] = defaultdict(list)
        self._schedule_nodes(sweep)
        for number, pieces in enumerate(sweep.following):
            self._schedule_writes(("state", number), pieces, DURING)
        for number, result in enumerate(sweep.results):
            if result.kind in ("step", "row", "shared"):
                self._schedule_writes(("result", number), result.parts, DURING)
        self.stages: list[list[Stage]] = [[], [], []]
        self.stored: dict[int, bool] = {}
        self._computed: dict[int, int] = {}  # a maths node -> the phase of its loop
        self._started: set[int] = set()
        for (phase, _), tasks in sorted(self._tasks.items()):
            self._add_stages(phase, tasks)
        for result in sweep.results:
            for node in itertools.chain(*result.parts) if result.kind == "weight" else ():
                self._store(node, AFTER)

    def in_memory(self, number: int) -> int:
        """A join of nothing but a state is that state."""
        node = self._nodes[number]
        whole = node.kind == "join" and len(node.inputs) == 1
        return node.inputs[0] if whole and self._nodes[node.inputs[0]].kind == "state" else number

    def _schedule_nodes(self, sweep: Sweep) -> None:
        nodes, carried = self._nodes, []
        for node in nodes:
            carried.append(node.kind == "state" or any(carried[k] for k in node.inputs))
        awaited = set(self._graph.reached(itertools.chain(*sweep.following)))
        operands = (k for node in nodes if node.kind == "product" for k in node.inputs)
        early = set(self._graph.reached(k for k in operands if not carried[k]))
        for number, node in enumerate(nodes):
            time = self._ready(node.inputs)
            if node.kind == "product":
                for operand, weight in zip(node.inputs, node.detail):
                    phase = (
                        BEFORE if not carried[operand] else DURING if number in awaited else AFTER
                    )
                    when = self._after((operand,), phase)
                    self._tasks[when].append((number, self.in_memory(operand), *weight))
                    time = max(time, when)
            elif node.kind in _STORED and self.in_memory(number) == number:
                phase = BEFORE if number in early else DURING
                time = self._schedule_writes(("node", number), node.inputs, phase)
            self._times.append(time)

    def _ready(self, pieces: Pieces) -> tuple[int, int]:
        return max((self._times[k] for k in pieces), default=(BEFORE, 0))

    def _after(self, pieces: Pieces, earliest: int) -> tuple[int, int]:
        phase, level = max(self._ready(pieces), (earliest, 0))
        return phase, level + 1

    def _schedule_writes(self, target: tuple[str, int], pieces: Pieces, earliest: int) -> Any:
        """All the pieces wait for the last, since they usually share their maths."""
        when = self._after(pieces, earliest)
        self._tasks[when].extend(
            map(Write, itertools.repeat(target), self._graph.offsets(pieces), pieces)
        )
        return when

    def _add_stages(self, phase: int, tasks: list[Any]) -> None:
        stages, by_width = self.stages[phase], defaultdict(list)
        for task in tasks:
            if isinstance(task, Write):
                by_width[self._nodes[task.piece].width].append(task)
        loops = [Loop(width, writes, []) for width, writes in by_width.items()]
        for loop in loops:
            for write in loop.writes:
                self._visit(write.piece, loop, phase)
                if write.target[0] == "node":
                    self._store(write.target[1], phase)
            self._computed.update(dict.fromkeys(loop.computes, phase))
        if stages and isinstance(last := stages[-1], list):
            last.extend(loops)
        elif loops:
            stages.append(loops)
        for node, operand, weight, transposed in (t for t in tasks if not isinstance(t, Write)):
            stages.append(
                Multiplication(node, operand, weight, transposed, node not in self._started)
            )
            self._started.add(node)
            self._store(node, phase)
            self._store(operand, phase)

    def _store(self, number: int, phase: int) -> None:
        if self._nodes[number := self.in_memory(number)].kind != "state":
            self.stored[number] = self.stored.get(number, False) or phase != DURING

    def _visit(self, number: int, loop: Loop, phase: int) -> None:
        node = self._nodes[number]
        if number in self._computed:
            self._store(number, self._computed[number])
        if number in self._computed or node.kind in _STORED:
            self._store(number, phase)
        elif number not in loop.computes:
            for k in node.inputs:
                self._visit(k, loop, phase)
            if node.kind == "map":
                loop.computes.append(number)
