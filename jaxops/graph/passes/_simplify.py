"""Removes copies and unused work from a structured graph, and keeps the order of what is left."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._nodes import Graph, Node, Ref, Role, rewire, walk
from jaxops.graph.ir._order import reachable

_ITSELF = -1  # the `output` of a Ref that stands for running the node, whatever its results


def simplify(graph: Graph) -> Graph:
    """The same computation without identities, control edges, or values that nothing reads.

    Stored tensors move to the top level, a value that a loop only passes on becomes a capture,
    and a loop's condition takes the parameters of its body.
    """
    awaited = {name for node in walk(graph.nodes) for name in node.after}
    awaited |= {name for node in walk(graph.nodes) for g in node.graphs for name in g.after}
    copies = _Copies()
    copies.collect(graph)
    graph = rewire(graph, copies.resolve)
    live = reachable([*graph.results, *_effects(graph, awaited)], Dataflow(graph).requirements)
    moved: dict[Ref, Ref] = {}
    graph = _keep(graph, live, moved)
    stored = [node for node in copies.stored.values() if Ref(node.name, _ITSELF) in live]
    graph = replace(graph, nodes=(*stored, *graph.nodes))
    return rewire(graph, lambda ref: moved.get(ref, ref)) if moved else graph


class _Copies:
    """Which tensors are the same as an earlier one."""

    def __init__(self) -> None:
        self.stored: dict[str, Node] = {}
        self._sources: dict[Ref, Ref] = {}

    def resolve(self, ref: Ref) -> Ref:
        while ref in self._sources:
            ref = self._sources[ref]
        return ref

    def _add(self, copy: Ref, source: Ref) -> None:
        if (source := self.resolve(source)) != copy:
            self._sources[copy] = source

    def collect(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.problem:
                continue
            if node.role is Role.STORED:
                first = self.stored.setdefault(node.attrs["stored"].name, node)
                self._add(Ref(node.name), Ref(first.name))
            elif node.role is Role.IDENTITY:
                for k, source in enumerate(node.inputs):
                    if source is not None:
                        self._add(Ref(node.name, k), source)
            elif node.role is Role.LOOP:
                self._collect_loop(node)
            elif node.role is Role.BRANCH:
                self._collect_branch(node)

    def _collect_loop(self, node: Node) -> None:
        condition, body = node.graphs
        counts = {len(condition.parameters), len(body.parameters), len(body.results)}
        if counts != {len(node.inputs)} or None in node.inputs or len(condition.results) != 1:
            raise ModelError(f"Loop {node.name!r} disagrees with its body on the carried values.")
        for tested, carried in zip(condition.parameters, body.parameters):
            self._add(Ref(tested), Ref(carried))
        self.collect(condition)
        self.collect(body)
        for k, (initial, name, result) in enumerate(
            zip(node.operands, body.parameters, body.results)
        ):
            if self.resolve(result) in (Ref(name), self.resolve(initial)):
                self._add(Ref(name), initial)
                self._add(Ref(node.name, k), initial)

    def _collect_branch(self, node: Node) -> None:
        if len({len(branch.results) for branch in node.graphs}) != 1 or None in node.inputs:
            raise ModelError(f"The branches of {node.name!r} differ in their number of results.")
        for branch in node.graphs:
            self.collect(branch)
        for k, results in enumerate(zip(*(branch.results for branch in node.graphs))):
            source, *others = {self.resolve(ref) for ref in results}
            if not others and source.node not in node.graphs[0].names:
                self._add(Ref(node.name, k), source)


def _effects(graph: Graph, awaited: set[str]) -> list[Ref]:
    """The nodes that run though nothing reads them, and the loops and branches that hold one."""
    found = []
    for node in graph.nodes:
        inner = [ref for subgraph in node.graphs for ref in _effects(subgraph, awaited)]
        unknown = (node.op is None or node.problem) and node.name in awaited
        if inner or unknown or node.role in (Role.ASSIGN, Role.CHECK):
            found += [*inner, Ref(node.name, _ITSELF)]
    return found


class Dataflow:
    """Follows single tensors back through nodes, loops and branches."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = {node.name: node for node in walk(graph.nodes)}
        self._carried = {
            name: Ref(node.name, k)
            for node in self.nodes.values()
            if node.role is Role.LOOP
            for k, name in enumerate(node.graphs[1].parameters)
        }

    def sources(self, ref: Ref) -> Iterable[Ref]:
        """The tensors that `ref` is computed from, apart from those that steer control flow."""
        if ref.node in self._carried:
            return [self._carried[ref.node]]
        node = self.nodes[ref.node]
        if not node.graphs:
            return node.operands
        if not 0 <= ref.output < len(node.graphs[-1].results):
            raise ModelError(f"Node {node.name!r} has no output {ref.output}.")
        if node.role is Role.LOOP:
            return node.operands[ref.output], node.graphs[1].results[ref.output]
        return [branch.results[ref.output] for branch in node.graphs]

    def requirements(self, ref: Ref) -> Iterator[Ref]:
        """All that must be computed for `ref`."""
        node = self.nodes.get(ref.node)
        if node is None:
            yield from self.sources(ref)
        elif ref.output != _ITSELF:
            yield Ref(node.name, _ITSELF)
            yield from self.sources(ref) if node.graphs and not node.problem else ()
        elif not node.problem:
            yield from (
                node.graphs[0].results if node.role is Role.LOOP else filter(None, node.inputs)
            )


def _keep(graph: Graph, live: set[Ref], moved: dict[Ref, Ref]) -> Graph:
    """The live part of the graph. Notes in `moved` where loops and branches now give a result."""
    nodes = []
    for node in graph.nodes:
        if Ref(node.name, _ITSELF) not in live or (node.role is Role.STORED and not node.problem):
            continue
        if node.problem:
            node = replace(node, inputs=(), graphs=())
        elif node.graphs:
            node = _keep_results(node, live, moved)
        nodes.append(replace(node, after=()) if node.after else node)
    return Graph(tuple(nodes), graph.results, graph.parameters)


def _keep_results(node: Node, live: set[Ref], moved: dict[Ref, Ref]) -> Node:
    kept = [k for k in range(len(node.graphs[-1].results)) if Ref(node.name, k) in live]
    moved |= {Ref(node.name, k): Ref(node.name, new) for new, k in enumerate(kept) if new != k}
    graphs = [_keep(graph, live, moved) for graph in node.graphs]
    if node.role is Role.BRANCH:
        branches = (replace(g, results=tuple(g.results[k] for k in kept)) for g in graphs)
        return replace(node, graphs=tuple(branches))
    condition, body = graphs
    parameters = tuple(body.parameters[k] for k in kept)
    condition = replace(condition, parameters=parameters)
    body = Graph(body.nodes, tuple(body.results[k] for k in kept), parameters)
    return replace(node, inputs=tuple(node.inputs[k] for k in kept), graphs=(condition, body))
