"""Which nodes a result needs, and in what order they can run."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._nodes import Node

Key = TypeVar("Key", bound=Hashable)


def reachable(roots: Iterable[Key], edges: Callable[[Key], Iterable[Key]]) -> set[Key]:
    """The roots, and all that `edges` leads to from them."""
    found = set(roots)
    pending = list(found)
    while pending:
        for key in edges(pending.pop()):
            if key not in found:
                found.add(key)
                pending.append(key)
    return found


def ancestors(nodes: Sequence[Node], roots: Iterable[str]) -> list[Node]:
    """Those of `nodes` that `roots` names or needs, in the order given."""
    index = {node.name: node for node in nodes}
    found = reachable(roots, lambda name: index[name].needs if name in index else ())
    return [node for node in nodes if node.name in found]


def topological(needs: Mapping[Key, Iterable[Key]]) -> list[Key]:
    """The keys, each after those that it needs and otherwise as given."""
    finished: dict[Key, None] = {}
    for root in needs:
        path = {} if root in finished else {root: iter(needs[root])}
        stack = list(path)
        while stack:
            for key in path[stack[-1]]:
                if key in path:
                    cycle = " <- ".join(map(repr, stack[stack.index(key) :][:6]))
                    raise ModelError(f"Node {key!r} is on a cycle outside any loop frame: {cycle}.")
                if key in needs and key not in finished:
                    path[key] = iter(needs[key])
                    stack.append(key)
                    break
            else:
                del path[stack[-1]]
                finished[stack.pop()] = None
    return list(finished)


def ordered(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The nodes in an order in which they can run."""
    index = {node.name: node for node in nodes}
    return tuple(index[name] for name in topological({n.name: n.needs for n in index.values()}))
