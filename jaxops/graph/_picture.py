"""A graph in Graphviz's language, with loops and branches as nested boxes."""

import itertools
from collections import ChainMap
from collections.abc import Iterator

from jaxops.graph.ir._nodes import Graph, Node, Role

_FILLS: dict[Role | None, str] = {
    Role.INPUT: "#cfe8cf",
    Role.STORED: "#e4e4e4",
    Role.LOOP: "#c5dbf2",
    Role.BRANCH: "#f7e2b8",
}
_UNSUPPORTED_FILL = "#f4b6b6"


def printable(text: str) -> str:
    """Text from a file, with control characters spelled out so that nothing acts on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def to_dot(graph: Graph) -> str:
    edges: list[str] = []
    boxes = list(_draw(graph, None, ChainMap(), itertools.count(), edges))
    style = 'node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica];'
    return "\n".join(["digraph model {", "fontname=Helvetica;", style, *boxes, *edges, "}", ""])


def _label(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return 'label="' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


def _draw(
    graph: Graph,
    owner: str | None,
    outer: ChainMap[str, str],
    numbers: Iterator[int],
    edges: list[str],
) -> Iterator[str]:
    """Yields the boxes and adds to `edges`. Nodes go by number: a name may be any text."""
    ids = outer.new_child({name: f"n{next(numbers)}" for name in sorted(graph.names)})
    for name in graph.parameters:
        yield f"{ids[name]} [{_label(name)}, shape=ellipse];"
    for node in graph.nodes:
        fill = _UNSUPPORTED_FILL if node.op is None else _FILLS.get(node.role, "white")
        box = f'{ids[node.name]} [{_label(node.op_type, node.name)}, fillcolor="{fill}"];'
        sources = (ref.node for ref in node.inputs if ref and ref.node in ids)
        edges += [f"{ids[source]} -> {ids[node.name]};" for source in sources]
        if not node.graphs:
            yield box
            continue
        yield f"subgraph cluster_{next(numbers)} {{ {_label(node.name)};"
        yield f'color="{fill}"; penwidth=3;'
        yield box
        for title, subgraph in zip(_titles(node), node.graphs):
            yield f"subgraph cluster_{next(numbers)} {{ {_label(title)}; color=grey; penwidth=1;"
            yield from _draw(subgraph, ids[node.name], ids, numbers, edges)
            yield "}"
        yield "}"
    if owner:
        results = (ref.node for ref in graph.results if ref.node in ids)
        edges += [f"{ids[result]} -> {owner} [style=dashed];" for result in results]


def _titles(node: Node) -> list[str]:
    if node.role is Role.LOOP:
        return ["condition", "body"]
    return (
        ["if false", "if true"]
        if len(node.graphs) == 2
        else [f"case {k}" for k in range(len(node.graphs))]
    )
