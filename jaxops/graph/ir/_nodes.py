"""The graph that every reader produces.

A name stands for one node across the whole model, and subgraphs are scoped lexically: a node in a
loop or a branch refers to an outer tensor by its `Ref`, as any other node would.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np


class Ref(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0


class TensorSpec(NamedTuple):
    """The shape and dtype of a model's input or output.

    Attributes:
        shape: `None` marks an unknown size, and stands alone for an unknown rank.
        dtype: As the file has it, or `None` if it cannot be told without running the model.
    """

    shape: tuple[int | None, ...] | None = None
    dtype: np.dtype | None = None


class Role(enum.Enum):
    """What the compiler may assume about an op. Most ops need no role."""

    INPUT = enum.auto()  # fed by the caller; an input of its own is the default
    STORED = enum.auto()  # a tensor in the file: see `stored_node`
    IDENTITY = enum.auto()  # output k is input k
    LOOP = enum.auto()  # see `loop_node`
    BRANCH = enum.auto()  # see `branch_node`
    FUSED = enum.auto()  # gives the result of its one graph, a chain around a convolution

    ENTER = enum.auto()  # attrs: frame_name, is_constant
    EXIT = enum.auto()
    MERGE = enum.auto()
    SWITCH = enum.auto()  # (data, predicate) -> (if false, if true)
    NEXT_ITERATION = enum.auto()

    ASSIGN = enum.auto()  # input 0 is a stored tensor, and the one result replaces it
    CHECK = enum.auto()  # may raise, so it runs even if only a control edge leads from it
    RANDOM = enum.auto()  # is passed `draw_key`, a function that gives a PRNG key

    SHAPE = enum.auto()  # reads the shapes of its inputs, never their values
    AND = enum.auto()  # logical and of two inputs
    PRODUCT = enum.auto()  # a matrix product or a convolution, with its weight as input 1
    SELECT = enum.auto()  # one result, a part of input 0 that the other inputs choose
    LIST_READ = enum.auto()
    LIST_WRITE = enum.auto()
    LIST_APPEND = enum.auto()


def _pass_through(*values: Any) -> tuple[Any, ...]:
    return values


@dataclass(frozen=True)
class Op:
    """What an op's name stands for. See `define`.

    Attributes:
        function: Takes inputs by position (`None` for an omitted one) and attributes by keyword.
            Returns a value, or a tuple of several. Whatever it raises is reported as a
            `ModelError` that names the node.
        static: The inputs that are sizes, axes or flags. They arrive as NumPy arrays, and a
            stored tensor that only such inputs derive from is never made a weight.
    """

    function: Callable[..., Any] = _pass_through
    static: tuple[int, ...] = ()
    role: Role | None = None


_DEFINITIONS: dict[str, Op] = {}


def define(name: str, op: Op) -> str:
    """Gives the op the name by which nodes refer to it. Only modules call this, as they load."""
    if _DEFINITIONS.setdefault(name, op) is not op:
        raise ValueError(f"Two ops are named {name!r}.")
    return name


def definition(name: str) -> Op:
    return _DEFINITIONS[name]


class Kind(enum.Enum):
    """What a person would call a stored tensor."""

    WEIGHT = enum.auto()
    STATE = enum.auto()  # a running statistic, or a variable that is not trained
    CONSTANT = enum.auto()


@dataclass(frozen=True)
class Stored:
    """A tensor in the file. `read` gives it in the file's dtype, and is called only if needed.

    `expands_to` has the shape and dtype of one that the file holds in far fewer bytes.
    """

    name: str
    read: Callable[[], np.ndarray]
    kind: Kind
    expands_to: jax.ShapeDtypeStruct | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op.

    Attributes:
        op_type: The format's name for the op. `ops=` overrides by it.
        op: The name of a defined op, or `None` if jaxops lacks it.
        attrs: Plain data, which the op takes by keyword.
        after: Control edges: nodes that must run first.
        problem: What is wrong with the node. It is reported only if the outputs need the node.
    """

    name: str
    op_type: str
    op: str | None
    inputs: tuple[Ref | None, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    after: tuple[str, ...] = ()
    graphs: tuple["Graph", ...] = ()
    problem: str | None = None

    @property
    def role(self) -> Role | None:
        return _DEFINITIONS[self.op].role if self.op else None

    @property
    def function(self) -> Callable[..., Any]:
        return _DEFINITIONS[self.op or IDENTITY].function

    @property
    def static_inputs(self) -> list[int]:
        """The positions of the inputs that must be static."""
        count, static = len(self.inputs), _DEFINITIONS[self.op or IDENTITY].static
        static = self.attrs["static"] if self.op == CUSTOM else static
        return [k % count for k in static if -count <= k < count]

    @property
    def operands(self) -> list[Ref]:
        """Every tensor that the node reads, those that its subgraphs capture included."""
        direct = [ref for ref in self.inputs if ref is not None]
        return direct + [ref for graph in self.graphs for ref in graph.captures]

    @property
    def needs(self) -> list[str]:
        """The nodes that must run before this one."""
        awaited = [name for graph in self.graphs for name in graph.awaits]
        return [*(ref.node for ref in self.operands), *self.after, *awaited]


@dataclass(frozen=True, eq=False)
class Graph:
    """A loop's condition or body, a branch, or a whole program.

    Attributes:
        nodes: In any order from a reader; in running order once compiled.
        parameters: The names under which a loop's carried values arrive, each as `Ref(name)`.
        after: Nodes that must run though no result reads them.
    """

    nodes: tuple[Node, ...]
    results: tuple[Ref, ...]
    parameters: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset((*self.parameters, *(node.name for node in self.nodes)))

    @cached_property
    def captures(self) -> tuple[Ref, ...]:
        """The tensors of enclosing graphs that this one reads."""
        read = [*(ref for node in self.nodes for ref in node.operands), *self.results]
        return tuple(dict.fromkeys(ref for ref in read if ref.node not in self.names))

    @cached_property
    def awaits(self) -> tuple[str, ...]:
        """The nodes of enclosing graphs that this one needs."""
        needed = [*(name for node in self.nodes for name in node.needs), *self.after]
        needed += [ref.node for ref in self.results]
        return tuple(dict.fromkeys(name for name in needed if name not in self.names))


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their subgraphs at every depth."""
    pending = [nodes]
    while pending:
        for node in pending.pop():
            yield node
            pending.extend(graph.nodes for graph in node.graphs)


def origin(ref: Ref, index: Mapping[str, Node]) -> Ref:
    """The tensor that `ref` is a copy of, through any identities among the nodes in `index`."""
    while (node := index.get(ref.node)) and node.role is Role.IDENTITY:
        source = node.inputs[ref.output] if ref.output < len(node.inputs) else None
        if source is None:
            break
        ref = source
    return ref


def rewire(graph: Graph, target: Callable[[Ref], Ref]) -> Graph:
    """The graph with every tensor that it reads, at any depth, replaced by its `target`."""
    nodes = []
    for node in graph.nodes:
        inputs = tuple(ref and target(ref) for ref in node.inputs)
        if inputs != node.inputs or node.graphs:
            node = replace(
                node, inputs=inputs, graphs=tuple(rewire(g, target) for g in node.graphs)
            )
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), results=tuple(map(target, graph.results)))


def contains(node: Node, *roles: Role) -> bool:
    """Whether the node, or one in its subgraphs, has one of `roles`."""
    return any(inner.role in roles for inner in walk([node]))


def _call_custom(*inputs: Any, function: Callable[..., Any], static: Any, **random: Any) -> Any:
    return function(*inputs, **random)


IDENTITY = define("identity", Op(role=Role.IDENTITY))
INPUT = define("input", Op(role=Role.INPUT))
ENTER = define("enter", Op(role=Role.ENTER))
EXIT = define("exit", Op(role=Role.EXIT))
MERGE = define("merge", Op(role=Role.MERGE))
SWITCH = define("switch", Op(role=Role.SWITCH))
NEXT_ITERATION = define("next_iteration", Op(role=Role.NEXT_ITERATION))
CUSTOM = define("custom", Op(_call_custom))
_CUSTOM_RANDOM = define("custom_random", Op(_call_custom, role=Role.RANDOM))
_STORED = define("stored", Op(role=Role.STORED))
_LITERAL = define("literal", Op(lambda *, value: value))
_LOOP = define("loop", Op(role=Role.LOOP))
_BRANCH = define("branch", Op(role=Role.BRANCH))


def stored_node(name: str, op_type: str, stored: Stored, after: tuple[str, ...] = ()) -> Node:
    """A constant, weight or variable. Nodes whose `stored.name` agree are the same tensor."""
    return Node(name, op_type, _STORED, attrs={"stored": stored}, after=after)


def literal_node(name: str, value: np.ndarray) -> Node:
    """A constant that a reader or the compiler makes up, and that the file does not hold."""
    return Node(name, "Literal", _LITERAL, attrs={"value": value})


def custom_node(
    node: Node, function: Callable[..., Any], static: tuple[int, ...] = (), *, random: bool = False
) -> Node:
    """The node run by a function from outside the tables, such as a caller's. No pass sees in."""
    op = _CUSTOM_RANDOM if random else CUSTOM
    return replace(node, op=op, attrs={"function": function, "static": static})


def loop_node(
    name: str, op_type: str, initial: Iterable[Ref], condition: Graph, body: Graph
) -> Node:
    """Runs `body` while `condition` holds. Both have one parameter for each carried value."""
    return Node(name, op_type, _LOOP, tuple(initial), graphs=(condition, body))


def branch_node(name: str, op_type: str, selector: Ref, branches: Iterable[Graph]) -> Node:
    """Runs one of `branches`, which have no parameters.

    A boolean selector picks from (false, true). An integer out of range picks the last.
    """
    return Node(name, op_type, _BRANCH, (selector,), graphs=tuple(branches))
