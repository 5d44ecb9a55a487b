"""Telling which constants of a frozen graph were once weights, and which running statistics."""

import re
from collections.abc import Iterator, Mapping

from jaxops.formats.tensorflow._attributes import decode_shape, is_inexact
from jaxops.formats.tensorflow._tracing import ROUTES, Tracer
from jaxops.formats.tensorflow._variables import ASSIGNMENTS
from jaxops.graph.ir._nodes import Kind, Node

_READ = re.compile(r"(^|/|:)(read|ReadVariableOp)(_\d+)?$")
_FILLER = re.compile(r"(^|/|:)(zeros|ones)(_like)?(_\d+)?$")
_LITERAL = re.compile(r"(^|/|:)(Const|params)(_\d+)?$")
_STATISTIC = re.compile(r"(moving|running)_(mean|var)|ExponentialMovingAverage")


def frozen_kinds(nodes: Mapping[str, Node]) -> dict[str, Kind]:
    """The kind of each raw Const node that is more than a plain constant."""
    floating = {name: node for name, node in nodes.items() if _is_floating_constant(node)}
    tracer = Tracer(nodes, ROUTES)

    def constants_read_by(readers: list[Node]) -> set[str]:
        sources = (tracer.producer(node, 0) for node in readers)
        return {source.name for source in sources if source and source.name in floating}

    # Freezing turns a variable into a Const, and leaves an Identity where it was read.
    copies = [node for node in nodes.values() if node.op_type == "Identity"]
    weights = constants_read_by([node for node in copies if _READ.search(node.name)])
    if weights:
        # An embedding is gathered without being read, and folding may rename a weight.
        gathers = [node for node in nodes.values() if node.op_type.startswith("Gather")]
        weights |= {name for name in constants_read_by(gathers) if not _LITERAL.search(name)}
        weights |= {name for name in floating if "ReadVariableOp" in name}
    else:
        # An optimiser has removed those traces, or the graph never had variables.
        arrays = [name for name, node in floating.items() if _shape(node) and 0 not in _shape(node)]
        weights = {name for name in arrays if not _FILLER.search(name)}
    statistics = {name for name in weights if _STATISTIC.search(name)}
    statistics |= weights & {node.name for node in _normalising_statistics(nodes) if node}
    assigned = [tracer.producer(node, 0) for node in nodes.values() if node.op_type in ASSIGNMENTS]
    statistics |= {node.name for node in assigned if node}
    return dict.fromkeys(weights, Kind.WEIGHT) | dict.fromkeys(statistics, Kind.STATE)


def _is_floating_constant(node: Node) -> bool:
    is_constant = node.op_type == "Const" and "value" in node.attrs
    return is_constant and is_inexact(node.attrs["value"].tensor.dtype)


def _shape(constant: Node) -> tuple[int | None, ...]:
    return decode_shape(constant.attrs["value"].tensor.tensor_shape) or ()


def _normalising_statistics(nodes: Mapping[str, Node]) -> Iterator[Node | None]:
    """The means and variances of batch normalisations, which Keras freezes under other names."""
    source = Tracer(nodes, ROUTES | dict.fromkeys(("Cast", "Reshape", "Neg"), 0)).producer

    def variance_behind(factor: Node | None) -> Node | None:
        # The factor is `rsqrt(variance + epsilon)`, which a scale may multiply.
        root = source(factor, 0) if factor and factor.op_type == "Mul" else factor
        total = source(root, 0) if root and root.op_type == "Rsqrt" else None
        variance = source(total, 0) if total and total.op_type in ("Add", "AddV2") else None
        return variance if variance and _is_floating_constant(variance) else None

    for node in nodes.values():
        if node.op_type.startswith("FusedBatchNorm"):
            yield from (source(node, 3), source(node, 4))
        elif node.op_type == "Mul" and (variance := variance_behind(source(node, 1))):
            mean = source(node, 0)
            if mean and _is_floating_constant(mean) and _shape(mean) == _shape(variance):
                yield from (mean, variance)
