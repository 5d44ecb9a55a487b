"""Checking a model against the limits before its local functions are expanded."""

from collections.abc import Iterable, Mapping

from onnx import FunctionProto, NodeProto

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits, check_depth, check_nodes

FunctionKey = tuple[str, str, str]  # domain, name, overload


def called(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def check_size(
    nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto], limits: Limits
) -> None:
    """Takes time in proportion to the file, however large the expanded graph would be."""
    measured: dict[FunctionKey, tuple[int, int] | None] = {}  # None while it is being measured

    def measure(nodes: Iterable[NodeProto], level: int) -> tuple[int, int]:
        """The number of nodes once expanded, and how many levels lie below them."""
        count = below = 0
        for node in nodes:
            # A node with very many edges costs as much as several.
            count += 1 + (len(node.input) + len(node.output) + len(node.attribute)) // 32
            graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            key = called(node)
            if not graphs and key not in functions:
                continue
            where = f"The {node.op_type!r} node {node.name!r}"
            check_depth(limits, level + 1, where)
            parts = [measure(graph.node, level + 1) for graph in graphs]
            if key in functions:
                parts.append(measure_function(key, level + 1))
            count += sum(inner for inner, _ in parts)
            count += sum(len(graph.initializer) for graph in graphs)
            below = max(below, *(levels + 1 for _, levels in parts))
            check_depth(limits, level + below, f"The body of the {node.op_type!r} node")
        check_nodes(limits, count, "With its functions expanded, the graph")
        return count, below

    def measure_function(key: FunctionKey, level: int) -> tuple[int, int]:
        if key not in measured:
            measured[key] = None
            measured[key] = measure(functions[key].node, level)
        size = measured[key]
        if size is None:
            raise ModelError(f"The function {key[1]!r} calls itself, which ONNX does not allow.")
        return size

    measure(nodes, 0)
