"""Keeps the constant bounds of a slice apart from the traced ones.

For `x[t, 1:]` TensorFlow packs `t` and 1 into one vector. In a loop that whole vector would be
traced, and the slice's shape with it, so the slice is given the entries instead.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from jaxops.formats.tensorflow._ops.indexing import OPS
from jaxops.graph.ir._nodes import Node, Op
from jaxops.graph.ir._values import Tensor


@cache
def _taking_entries(op_type: str, counts: tuple[int, ...]) -> Op:
    """The op, with each vector of bounds given as `counts` scalars, or whole where that is 0."""
    op = OPS[op_type]

    def regroup(x: Tensor, *inputs: Tensor, **masks: int) -> Tensor:
        rest = iter(inputs)
        bounds = [list(itertools.islice(rest, count)) if count else next(rest) for count in counts]
        return op.function(x, *bounds, *rest, **masks)

    return replace(op, function=regroup, static=(1 + sum(count or 1 for count in counts),))


def rewire_slices(nodes: Mapping[str, Node], overridden: Collection[str]) -> dict[str, Node]:
    """Replacements for the raw slices whose bounds come straight from a Pack."""
    rewired = {}
    for node in nodes.values():
        if node.op_type not in ("Slice", "StridedSlice") or {node.op_type, "Pack"} & {*overridden}:
            continue
        inputs, after, counts = list(node.inputs[:1]), list(node.after), []
        for bound in node.inputs[1:-1]:
            pack = nodes.get(bound.node) if bound and bound.output == 0 else None
            if pack and pack.op_type == "Pack" and pack.inputs:
                inputs += pack.inputs
                after += pack.after
                counts.append(len(pack.inputs))
            else:
                inputs.append(bound)
                counts.append(0)
        if any(counts):
            op = _taking_entries(node.op_type, tuple(counts))
            inputs.append(node.inputs[-1])
            rewired[node.name] = replace(node, op=op, inputs=tuple(inputs), after=tuple(after))
    return rewired
