"""Conditionals, recovered from the dataflow of Switch and Merge.

A tensor has a value only under the *guards* of the Switches above it, by data or control edges.
A Merge drops the guards on which its inputs differ, and those name the predicate to branch on.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxops.graph.ir._limits import Limits, check_depth
from jaxops.graph.ir._nodes import (
    IDENTITY,
    MERGE,
    Graph,
    Node,
    Op,
    Ref,
    Role,
    branch_node,
    define,
    literal_node,
    origin,
)
from jaxops.graph.ir._order import ordered, reachable

Guard = tuple[Ref, int]  # a predicate, and the value that it must have
Guards = frozenset[Guard]
Choice = tuple[Ref, int]  # an input of a Merge, and its position


def _no_value() -> None:
    raise ValueError("the tensor lies in a branch that was not taken")


_NO_VALUE = define("no_value", Op(_no_value))


class Conditionals:
    """The guards of one graph's nodes, which must be in running order and hold no frames."""

    def __init__(self, nodes: Sequence[Node], limits: Limits) -> None:
        index = {node.name: node for node in nodes}
        self._nodes: dict[str, Node] = {}
        self._position = {node.name: k for k, node in enumerate(nodes)}
        self._guards: dict[str, Guards] = {}
        self._predicates: dict[str, Ref] = {}
        self._choices: dict[str, list[Choice]] = {}
        for node in nodes:
            if node.role is Role.MERGE:
                self._choices[node.name] = [(ref, k) for k, ref in enumerate(node.operands)]
                guards = frozenset.intersection(*map(self.guards, node.operands))
            else:
                awaited = (self._guards.get(name, frozenset()) for name in node.needs)
                guards = frozenset().union(*awaited, *map(self.guards, node.operands))
            check_depth(limits, len(guards), f"Node {node.name!r}")
            if node.role is Role.SWITCH:
                self._predicates[node.name] = origin(node.operands[1], index)
                after = (*node.after, node.operands[1].node)
                node = replace(node, op=IDENTITY, inputs=node.inputs[:1] * 2, attrs={}, after=after)
            self._nodes[node.name], self._guards[node.name] = node, guards

    def guards(self, ref: Ref) -> Guards:
        guards = self._guards.get(ref.node, frozenset())
        if ref.node in self._predicates:
            return guards | {(self._predicates[ref.node], ref.output)}
        return guards

    def recover(self, graph: Graph) -> Graph:
        """The graph with branch nodes in place of its Switches and Merges."""
        names, results = list(self._nodes), []
        for ref in graph.results:
            if self.guards(ref):  # asked for from inside a branch: an error unless that is taken
                names.append(self._add_merge(f"{ref.node}:{ref.output} (result)", [(ref, 0)]))
                ref = Ref(names[-1])
            results.append(ref)
        return replace(graph, nodes=self._level(names, frozenset()), results=tuple(results))

    def _add_merge(self, name: str, choices: list[Choice], given: Guards = frozenset()) -> str:
        self._nodes[name] = Node(name, "Merge", MERGE, tuple(r for r, _ in choices))
        self._choices[name], self._guards[name] = choices, given
        return name

    def _level(self, names: Iterable[str], given: Guards) -> tuple[Node, ...]:
        """Those of `names` that run whenever `given` holds, with the rest inside branch nodes."""
        nodes: list[Node] = []
        undecided: dict[Ref, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            if not self._guards[name] <= given:
                continue
            if name not in self._choices:
                nodes.append(self._nodes[name])
            elif (predicate := self._deciding(name, given)) is not None:
                undecided[predicate].append(name)
            else:
                nodes += self._decided(name, given)
        for predicate, merges in undecided.items():
            for group in self._sharing_work(merges, given):
                nodes += self._branch(predicate, group, given)
        return ordered(nodes)

    def _possible(self, merge: str, given: Guards) -> list[Choice]:
        """The Merge's inputs that can have a value when `given` holds."""

        def consistent(guards: Guards) -> bool:
            return len(dict(guards)) == len(guards)

        return [c for c in self._choices[merge] if consistent(given | self.guards(c[0]))]

    def _deciding(self, merge: str, given: Guards) -> Ref | None:
        """A predicate that the Merge's choice still depends on, and that has a value here."""
        for ref, _ in self._possible(merge, given):
            for predicate, _ in sorted(self.guards(ref) - given):
                if self.guards(predicate) <= given:
                    return predicate
        return None

    def _decided(self, merge: str, given: Guards) -> list[Node]:
        node, possible = self._nodes[merge], self._possible(merge, given)
        if not possible:
            return [Node(merge, node.op_type, _NO_VALUE)]
        # SameDiff leaves a branch's constant unguarded, so a guarded input has the better claim.
        ref, position = max(possible, key=lambda choice: len(self.guards(choice[0])))
        value_index = literal_node(f"{merge} (index)", np.asarray(position, np.int32))
        return [value_index, self._alias(merge, (ref, Ref(value_index.name)), given)]

    def _alias(self, merge: str, inputs: tuple[Ref, ...], given: Guards) -> Node:
        node = self._nodes[merge]
        after = tuple(name for name in node.after if self._guards.get(name, given) <= given)
        return Node(merge, node.op_type, IDENTITY, inputs, after=after)

    def _region(self, refs: Iterable[Ref], given: Guards) -> list[str]:
        """The ancestors of `refs` that need more than `given` to run."""

        def guarded(names: Iterable[str]) -> list[str]:
            return [name for name in names if not self._guards.get(name, given) <= given]

        roots = guarded(ref.node for ref in refs)
        found = reachable(roots, lambda name: guarded(self._nodes[name].needs))
        return sorted(found, key=self._position.__getitem__)

    def _sharing_work(self, merges: list[str], given: Guards) -> list[list[str]]:
        """Groups the Merges of one predicate whose branches overlap.

        The others stay apart, because one conditional may feed another on the same predicate.
        Pivots and constants do not count: optimisers share them between conditionals.
        """
        neighbours: dict[str, list[str]] = defaultdict(list)
        operands = (ref for merge in merges for ref in self._nodes[merge].operands)
        work: dict[str, None] = {}
        for name in self._region(operands, given):
            node = self._nodes[name]
            if any(need in work for need in node.needs) or (
                node.operands and node.role is not Role.IDENTITY
            ):
                work[name] = None
        for name in (*work, *merges):
            for need in self._nodes[name].needs:
                if need in work:
                    neighbours[name].append(need)
                    neighbours[need].append(name)
        groups: dict[str, list[str]] = {}
        leader: dict[str, str] = {}
        for merge in merges:
            if merge not in leader:
                leader |= dict.fromkeys(reachable([merge], neighbours.__getitem__), merge)
            groups.setdefault(leader[merge], []).append(merge)
        return list(groups.values())

    def _branch(self, predicate: Ref, merges: list[str], given: Guards) -> list[Node]:
        """One branch node for `merges`, and each of them as an identity of its results."""
        graphs = []
        for value, label in enumerate(("false", "true")):
            taken = given | {(predicate, value)}
            inner = [
                self._add_merge(f"{merge} (if {label})", self._possible(merge, taken), taken)
                for merge in merges
            ]
            region = self._region((r for name in inner for r in self._nodes[name].operands), given)
            results = tuple(Ref(name, output) for name in inner for output in (0, 1))
            graphs.append(Graph(self._level([*region, *inner], taken), results))
        node = branch_node(f"{merges[0]} (branch)", "Branch", predicate, graphs)
        return [
            node,
            *(
                self._alias(merge, (Ref(node.name, 2 * k), Ref(node.name, 2 * k + 1)), given)
                for k, merge in enumerate(merges)
            ),
        ]
