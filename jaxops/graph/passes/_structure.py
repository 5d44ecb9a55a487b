"""From a reader's nodes to a graph whose loops and conditionals are nodes, in running order."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits, check_depth, check_nodes
from jaxops.graph.ir._nodes import Graph, Node, Ref, Role, walk
from jaxops.graph.ir._order import ancestors, ordered
from jaxops.graph.passes._frames import recover_loops
from jaxops.graph.passes._switches import Conditionals

_FRAME_ROLES = (Role.ENTER, Role.EXIT, Role.NEXT_ITERATION, Role.MERGE, Role.SWITCH)


def check_size(nodes: Sequence[Node], limits: Limits) -> None:
    """Refuses a graph that is too deep or too large, before anything recurses into it."""
    depth = count = 0
    while nodes:
        count += len(nodes)
        check_depth(limits, depth, f"Node {nodes[0].name!r}")
        check_nodes(limits, count)
        nodes = [inner for node in nodes for graph in node.graphs for inner in graph.nodes]
        depth += 1


def structure(nodes: Sequence[Node], results: Sequence[Ref], limits: Limits) -> Graph:
    """The graph that computes `results`."""
    needed = ancestors(nodes, (ref.node for ref in results))
    graph = _structure(Graph(tuple(needed), tuple(results)), limits)
    for name in graph.awaits:
        if any(node.name == name for node in walk(needed)):
            raise ModelError(f"Node {name!r} lies inside a loop, and cannot be read from outside.")
        reader = next((n for n in walk(needed) if name in n.needs and not n.graphs), None)
        where = f"Node {reader.name!r}" if reader else "A result"
        raise ModelError(f"{where} has a dangling edge: the graph has no node {name!r}.")
    check_size(graph.nodes, limits)
    return graph


def unconditional(nodes: Sequence[Node], refs: Collection[Ref], limits: Limits) -> set[Ref]:
    """Those of `refs` that lie outside every frame and every branch of a Switch."""
    if not any(node.role in _FRAME_ROLES for node in nodes):
        return set(refs)
    outer = ordered(recover_loops(ancestors(nodes, (ref.node for ref in refs)), limits))
    names, conditionals = {node.name for node in outer}, Conditionals(outer, limits)
    return {ref for ref in refs if ref.node in names and not conditionals.guards(ref)}


def _structure(graph: Graph, limits: Limits) -> Graph:
    nodes = graph.nodes
    has_dataflow = any(node.role in _FRAME_ROLES for node in nodes)
    if has_dataflow:
        nodes = recover_loops(nodes, limits)
    nodes = ordered(
        replace(node, graphs=tuple(_structure(inner, limits) for inner in node.graphs))
        if node.graphs
        else node
        for node in nodes
    )
    if has_dataflow:
        return Conditionals(nodes, limits).recover(graph)
    return replace(graph, nodes=nodes)
