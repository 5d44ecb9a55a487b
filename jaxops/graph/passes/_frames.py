"""Loops, recovered from the dataflow of Enter, Merge, Switch, NextIteration and Exit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits, check_depth
from jaxops.graph.ir._nodes import IDENTITY, Graph, Node, Op, Ref, Role, define, loop_node, origin
from jaxops.graph.ir._order import ancestors, topological

_ARITY = {Role.ENTER: 1, Role.EXIT: 1, Role.NEXT_ITERATION: 1, Role.SWITCH: 2}
_NOT = define("is_zero", Op(lambda predicate: predicate == 0))


@dataclass(eq=False, repr=False)
class _Frame:
    name: str
    enters: list[Node] = field(default_factory=list)
    exits: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    path: tuple["_Frame", ...] = ()  # from the outermost frame down to this one

    def __repr__(self) -> str:
        return f"frame {self.name!r}"

    def malformed(self, cause: str) -> ModelError:
        return ModelError(f"Loop {self!r} is malformed: {cause}.")


def recover_loops(nodes: Sequence[Node], limits: Limits) -> list[Node]:
    """The nodes outside all frames, with one loop node for each frame."""
    index = {node.name: node for node in nodes}
    for node in nodes:
        _check_arity(node)
    root, frames = _assign_frames(index, limits)
    for frame in sorted(frames, key=lambda frame: -len(frame.path)):
        if frame.exits:
            frame.path[-2].nodes += _collapse(frame, index)
    for node in root.nodes:
        if node.role is Role.NEXT_ITERATION:
            raise ModelError(f"Node {node.name!r} is a NextIteration outside any loop frame.")
        if _back_edges(node, index):
            raise ModelError(
                f"Merge {node.name!r} is malformed: it has a NextIteration but no Enter."
            )
    return root.nodes


def _check_arity(node: Node) -> None:
    if node.role in _ARITY or node.role is Role.MERGE:
        wanted = _ARITY.get(node.role, max(1, len(node.inputs)))
        if node.problem or len(node.inputs) != wanted or None in node.inputs:
            cause = node.problem or f"it needs {wanted} input(s) and has {len(node.operands)}"
            raise ModelError(f"Node {node.name!r} ({node.op_type!r}) is malformed: {cause}.")


def _back_edges(node: Node, index: dict[str, Node]) -> list[Ref]:
    sources = node.operands if node.role is Role.MERGE else ()
    return [r for r in sources if r.node in index and index[r.node].role is Role.NEXT_ITERATION]


def _assign_frames(index: dict[str, Node], limits: Limits) -> tuple[_Frame, list[_Frame]]:
    """Puts each node in the deepest frame of its inputs. Enter and Exit go in the outer frame."""
    root = _Frame("")
    root.path = (root,)
    frames: dict[str, _Frame] = {}
    entered: dict[str, _Frame] = {}
    for node in index.values():
        if node.role is Role.ENTER:
            name = node.attrs.get("frame_name")
            if not name or not isinstance(name, str):
                raise ModelError(f"Node {node.name!r} is an Enter that names no frame.")
            entered[node.name] = frames.setdefault(name, _Frame(name))
            entered[node.name].enters.append(node)

    # A frame's place is known only once all its Enters are, so their readers wait for the frame.
    needs: dict[str | _Frame, list[str | _Frame]] = {}
    for node in index.values():
        back = {ref.node for ref in _back_edges(node, index)}
        needs[node.name] = [entered.get(name, name) for name in node.needs if name not in back]
    needs |= {frame: [enter.name for enter in frame.enters] for frame in frames.values()}

    home: dict[str | _Frame, _Frame] = {}
    for key in topological(needs):
        frame = _deepest(key, (home.get(need, root) for need in needs[key]), root)
        if isinstance(key, _Frame):
            key.path = (*frame.path, key)
            check_depth(limits, len(frame.path), f"Loop {key!r}")
            frame.nodes += [replace(enter, op=IDENTITY, attrs={}) for enter in key.enters]
            frame = key
        elif index[key].role is Role.EXIT:
            if frame is root:
                raise ModelError(f"Node {key!r} is an Exit outside any loop frame.")
            frame.exits.append(index[key])
            frame = frame.path[-2]
        elif key not in entered:
            frame.nodes.append(index[key])
        home[key] = frame
    return root, list(frames.values())


def _deepest(reader: str | _Frame, frames: Iterable[_Frame], root: _Frame) -> _Frame:
    deepest = root
    for frame in frames:
        outer, deepest = sorted((frame, deepest), key=lambda frame: len(frame.path))
        if deepest.path[len(outer.path) - 1] is not outer:
            raise deepest.malformed(f"{reader!r} also reads from {outer!r} without an Exit")
    return deepest


def _collapse(frame: _Frame, index: dict[str, Node]) -> list[Node]:
    """The frame's loop node, and each of its Exits as an identity of one result."""
    merges = [node for node in frame.nodes if _back_edges(node, index)]
    parameters = tuple(merge.name for merge in merges)
    initial, updates = [], []
    enters, inside = {node.name for node in frame.enters}, {node.name for node in frame.nodes}
    for merge in merges:
        first = [ref for ref in merge.operands if ref.node in enters]
        if len(merge.inputs) != 2 or not first:
            raise frame.malformed(f"Merge {merge.name!r} must join one Enter and one NextIteration")
        initial += first
        updates += _back_edges(merge, index)

    predicate, leaving, exited = _follow_exits(frame, index)
    name = f"{frame.name} (loop)"
    results = {Ref(parameter): Ref(name, k) for k, parameter in enumerate(parameters)}
    exits = []
    for node, value in zip(frame.exits, exited):
        if value not in results and value.node in inside:
            raise frame.malformed(f"Exit {node.name!r} does not lead back to one of its Merges")
        exits.append(
            Node(node.name, node.op_type, IDENTITY, (results.get(value, value),), after=(name,))
        )

    nodes = []
    for node in frame.nodes:
        if node.role is Role.SWITCH and origin(node.operands[1], index) == predicate:
            nodes.append(replace(node, op=IDENTITY, inputs=node.inputs[:1] * 2, attrs={}))
        elif node.role is Role.NEXT_ITERATION:
            nodes.append(replace(node, op=IDENTITY, attrs={}))
        elif Ref(node.name) not in results:
            nodes.append(node)
    if leaving:
        nodes.append(Node(f"{frame.name} (not)", "Not", _NOT, (predicate,)))
        predicate = Ref(nodes[-1].name)
    condition = Graph(tuple(ancestors(nodes, [predicate.node])), (predicate,), parameters)
    body = Graph(tuple(ancestors(nodes, [ref.node for ref in updates])), tuple(updates), parameters)
    loop = loop_node(name, "Loop", initial, condition, body)
    return [replace(loop, after=tuple(enter.name for enter in frame.enters)), *exits]


def _follow_exits(frame: _Frame, index: dict[str, Node]) -> tuple[Ref, int, list[Ref]]:
    """The loop's predicate, the value of it that ends the loop, and what each Exit passes out."""
    tests, values = set(), []
    for node in frame.exits:
        source = origin(node.operands[0], index)
        switch = index.get(source.node)
        if switch is None or switch.role is not Role.SWITCH or source.output > 1:
            raise frame.malformed(f"Exit {node.name!r} does not come from a Switch")
        tests.add((origin(switch.operands[1], index), source.output))
        values.append(origin(switch.operands[0], index))
    if len(tests) > 1:
        names = sorted(ref.node for ref, _ in tests)
        raise frame.malformed(f"its Exits do not share one predicate: {names}")
    return *tests.pop(), values
