"""Gives each raw node its op and its attributes."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from jaxops.formats.tensorflow import _lists, _variables
from jaxops.formats.tensorflow._attributes import (
    decode_attribute,
    decode_attributes,
    decode_dtype,
    decode_tensor,
    full_shape,
)
from jaxops.formats.tensorflow._functions import TO_BOOL
from jaxops.formats.tensorflow._messages import Message
from jaxops.formats.tensorflow._ops import OPS
from jaxops.graph.ir import _nodes
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits
from jaxops.graph.ir._nodes import Kind, Node, Op, Role, Stored, stored_node

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"})
_FRAME_OPS = {
    "Enter": _nodes.ENTER,
    "Exit": _nodes.EXIT,
    "Merge": _nodes.MERGE,
    "Switch": _nodes.SWITCH,
    "NextIteration": _nodes.NEXT_ITERATION,
    "Identity": _nodes.IDENTITY,
}
ALL_OPS: dict[str, Op] = {
    **OPS,
    **{prefix + name: op for name, op in _FRAME_OPS.items() for prefix in ("", "Ref")},
    **dict.fromkeys(("IdentityN", "LoopCond", "NoOp", "ControlTrigger"), _nodes.IDENTITY),
    **dict.fromkeys(PLACEHOLDERS, _nodes.INPUT),
    "ToBool": TO_BOOL,
    **_lists.ARRAY_OPS,
    **_lists.LIST_OPS,
    **_variables.VARIABLE_OPS,
}
_REDUNDANT_ATTRIBUTES = {
    **dict.fromkeys(_lists.ARRAY_OPS | _lists.LIST_OPS, _lists.REDUNDANT_ATTRIBUTES),
    **dict.fromkeys(_variables.VARIABLE_OPS, frozenset({"dtype"})),
}


@cache
def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(function).parameters)
    except ValueError:  # built-in functions may have no signature
        return frozenset()


@dataclass(frozen=True)
class Lowering:
    """Turns raw nodes into the compiler's.

    Attributes:
        rewired: Replacements for some of the raw nodes, by name.
        constants: The stored name of each Const.
        kinds: The kind of each Const that is more than a constant, by stored name.
        variable: Gives a variable node's tensor, or raises `ModelError`.
        declared_bytes: The size of each Const lowered so far.
    """

    rewired: Mapping[str, Node]
    constants: Mapping[str, str]
    kinds: Mapping[str, Kind]
    variable: Callable[[Node], Stored]
    overridden: Collection[str]
    limits: Limits
    declared_bytes: dict[str, int] = field(default_factory=dict)

    def lower(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        lowered = []
        for node in nodes:
            node = self.rewired.get(node.name, node)
            try:
                lowered.append(self._lower(node))
            except ModelError as error:
                lowered.append(replace(node, op=_nodes.IDENTITY, attrs={}, problem=str(error)))
        return tuple(lowered)

    def _lower(self, node: Node) -> Node:
        if node.graphs:
            graphs = [replace(graph, nodes=self.lower(graph.nodes)) for graph in node.graphs]
            return replace(node, graphs=tuple(graphs))
        if node.op and not node.attrs:
            return node
        if node.op_type == "Const":
            return self._constant(node)
        if node.op_type in _variables.VARIABLES:
            return stored_node(node.name, node.op_type, self.variable(node), node.after)
        if node.op_type in self.overridden and node.op_type not in PLACEHOLDERS:
            return replace(node, op=OPS.get(node.op_type), attrs=self._all_attributes(node))
        op = node.op or ALL_OPS.get(node.op_type)
        attributes = self._attributes(node, op) if op else {}
        return Node(node.name, node.op_type, op, node.inputs, attributes, node.after)

    def _all_attributes(self, node: Node) -> dict[str, Any]:
        """What a caller's own function may ask for."""
        attributes = {}
        for name in (name for name in node.attrs if not name.startswith("_")):
            with suppress(ModelError):  # a type that JAX lacks need not matter to the function
                attributes[name] = decode_attribute(node.attrs[name], self.limits)
        return attributes

    def _attributes(self, node: Node, op: Op) -> dict[str, Any]:
        if op.role is Role.INPUT:
            if "dtype" in node.attrs and decode_dtype(node.attrs["dtype"].type).hasobject:
                raise ModelError(
                    "it is an input of strings, which JAX cannot compute with. Name the tensors "
                    "that are decoded from it as `inputs`"
                )
            return {}
        if op.role is Role.ENTER:
            given = decode_attributes(node.attrs, (), self.limits)
            frame, is_constant = str(given.get("frame_name", "")), bool(given.get("is_constant"))
            return {"frame_name": frame, "is_constant": is_constant}
        wanted, given = _keywords(op.function), node.attrs
        if node.op_type in _REDUNDANT_ATTRIBUTES:
            unwanted = _REDUNDANT_ATTRIBUTES[node.op_type] - wanted
            given = {name: given[name] for name in given if name not in unwanted}
        return decode_attributes(given, wanted, self.limits)

    def _constant(self, node: Node) -> Node:
        if "value" not in node.attrs:
            raise ModelError("it has no value")
        tensor = node.attrs["value"].tensor
        name, dtype = self.constants[node.name], decode_dtype(tensor.dtype)
        shape = full_shape(tensor.tensor_shape, dtype, self.limits)
        self.declared_bytes[name] = math.prod(shape) * dtype.itemsize
        read = partial(_read_constant, name, tensor, self.limits)
        stored = Stored(name, read, self.kinds.get(name, Kind.CONSTANT))
        return stored_node(node.name, "Const", stored, node.after)


def _read_constant(name: str, tensor: Message, limits: Limits) -> np.ndarray:
    try:
        return decode_tensor(tensor, limits)
    except ModelError as error:
        raise ModelError(f"The constant {name!r} is damaged: {error}.") from None
