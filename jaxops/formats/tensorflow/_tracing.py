"""Following a tensor back to where it came from."""

from collections.abc import Mapping

from jaxops.graph.ir._nodes import Node, Ref, Role

# Op types that hand on one of their inputs, and which.
ROUTES = {
    prefix + op_type: 0
    for prefix in ("", "Ref")
    for op_type in ("Identity", "Enter", "Exit", "Merge", "Switch")
}


class Tracer:
    """Finds the origins of tensors, each in constant time on average.

    It steps back through calls, from a loop's values to their first, into a first branch, and
    through the op types in `through`, to the input that each is mapped to.
    """

    def __init__(self, nodes: Mapping[str, Node], through: Mapping[str, int]) -> None:
        self._nodes, self._through = nodes, through
        self._origins: dict[Ref, Ref] = {}
        self._sources: dict[Ref, Ref] = {}
        for node in filter(lambda node: node.graphs, nodes.values()):
            is_loop = node.role is Role.LOOP
            results = [*filter(None, node.inputs)] if is_loop else node.graphs[0].results
            self._sources |= {Ref(node.name, index): ref for index, ref in enumerate(results)}
            for graph in node.graphs:
                self._sources |= zip(map(Ref, graph.parameters), results)

    def origin(self, ref: Ref) -> Ref:
        path = []
        while ref not in self._origins and (source := self._step(ref)):
            self._origins[ref] = ref  # ends a cycle
            path.append(ref)
            ref = source
        origin = self._origins.get(ref, ref)
        self._origins.update(dict.fromkeys(path, origin))
        return origin

    def producer(self, node: Node | None, position: int) -> Node | None:
        """The origin of one of a node's inputs, if there is such a node, input and origin."""
        ref = node.inputs[position] if node and position < len(node.inputs) else None
        return ref and self._nodes.get(self.origin(ref).node)

    def _step(self, ref: Ref) -> Ref | None:
        node = self._nodes.get(ref.node)
        if node and (node.role is Role.IDENTITY or node.op_type == "IdentityN"):
            position = ref.output
        elif node and node.op_type in self._through:
            position = self._through[node.op_type]
        else:
            return self._sources.get(ref)
        return node.inputs[position] if position < len(node.inputs) else None
