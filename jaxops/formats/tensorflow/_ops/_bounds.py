"""Keeps the constant bounds of a slice apart from the traced ones.

For `x[t, 1:]` TensorFlow packs `t` and 1 into one vector. In a loop that whole vector would be
traced, and the slice's shape with it, so the slice is given the entries instead.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from jaxops.graph.ir._nodes import Node, Op, Role, define, definition
from jaxops.graph.ir._values import Tensor


def _slice_by_entries(
    x: Tensor, *inputs: Tensor, op: str, counts: tuple[int, ...], masks: Mapping[str, int]
) -> Tensor:
    """The op, with each vector of bounds given as `counts` scalars, or whole where that is 0."""
    rest = iter(inputs)
    bounds = [list(itertools.islice(rest, count)) if count else next(rest) for count in counts]
    return definition(op).function(x, *bounds, *rest, **masks)


_BY_ENTRIES = define("tensorflow.slice_by_entries", Op(_slice_by_entries, (-1,), Role.SELECT))


def take_entries(node: Node, raw: Mapping[str, Node]) -> Node:
    """The slice, reading the inputs of any Pack that its bounds come straight from."""
    inputs, after, counts = list(node.inputs[:1]), list(node.after), []
    for bound in node.inputs[1:-1]:
        pack = raw.get(bound.node) if bound and bound.output == 0 else None
        if pack and pack.op_type == "Pack" and pack.op is None and pack.inputs:
            inputs += pack.inputs
            after += pack.after
            counts.append(len(pack.inputs))
        else:
            inputs.append(bound)
            counts.append(0)
    if not any(counts):
        return node
    attrs = {"op": node.op, "counts": tuple(counts), "masks": node.attrs}
    inputs.append(node.inputs[-1])
    return replace(node, op=_BY_ENTRIES, inputs=tuple(inputs), attrs=attrs, after=tuple(after))
