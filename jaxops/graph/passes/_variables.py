"""Turns assignments to variables into plain dataflow."""

from collections.abc import Iterable
from dataclasses import replace

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._nodes import Graph, Node, Ref, Role, walk

Latest = dict[Ref, Ref]  # a variable's stored tensor -> the tensor that now holds its value


def thread_variables(graph: Graph) -> tuple[Graph, list[str]]:
    """A graph that also returns each assigned variable's last value, and their stored names."""
    variables = _assigned(graph.nodes)
    if not variables:
        return graph, []
    stored = {Ref(n.name): n.attrs["stored"].name for n in graph.nodes if n.role is Role.STORED}
    for node in walk(graph.nodes):
        if node.role is Role.ASSIGN and (not node.inputs or node.inputs[0] not in stored):
            raise ModelError(f"Node {node.name!r} assigns to something that is not one variable.")
    return _thread(graph, {}, variables), [stored[variable] for variable in variables]


def _assigned(nodes: Iterable[Node]) -> list[Ref]:
    assignments = (node for node in walk(nodes) if node.role is Role.ASSIGN)
    return list(dict.fromkeys((node.operands or [Ref(node.name)])[0] for node in assignments))


def _thread(graph: Graph, latest: Latest, returned: list[Ref]) -> Graph:
    latest, nodes = dict(latest), []
    for node in graph.nodes:
        variables = _assigned([node])
        node = replace(node, inputs=tuple(ref and latest.get(ref, ref) for ref in node.inputs))
        first = len(node.graphs[-1].results) if node.graphs else 0
        if node.role is Role.LOOP:
            node = _thread_loop(node, latest, variables)
        elif node.role is Role.BRANCH:
            node = replace(node, graphs=tuple(_thread(g, latest, variables) for g in node.graphs))
        latest |= {variable: Ref(node.name, first + k) for k, variable in enumerate(variables)}
        nodes.append(node)
    results = tuple(latest.get(ref, ref) for ref in (*graph.results, *returned))
    return Graph(tuple(nodes), results, graph.parameters)


def _thread_loop(node: Node, latest: Latest, variables: list[Ref]) -> Node:
    condition, body = node.graphs
    if _assigned(condition.nodes):
        raise ModelError(f"The condition of loop {node.name!r} assigns to a variable.")
    carried = {variable: Ref(f"{variable.node} (in {node.name})") for variable in variables}
    parameters = (*body.parameters, *(ref.node for ref in carried.values()))
    graphs = (
        _thread(replace(condition, parameters=parameters), latest | carried, []),
        _thread(replace(body, parameters=parameters), latest | carried, variables),
    )
    initial = (latest.get(variable, variable) for variable in variables)
    return replace(node, inputs=(*node.inputs, *initial), graphs=graphs)
