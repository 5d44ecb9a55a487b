"""Replaces the ops that ND4J would get wrong, or could not load, by ones that it gets right."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxops.formats.samediff._graph import ARRAY, Operation, SameDiffGraph, Variable, unique_name
from jaxops.formats.samediff._ops.kernel import padded
from jaxops.graph.ir._errors import ModelError


def portable(graph: SameDiffGraph) -> SameDiffGraph:
    rewriter = _Rewriter(graph)
    for operation in graph.operations:
        expand = _EXPANSIONS.get(operation.op_name)
        if expand is None or operation.saved:
            rewriter.operations.append(operation)
        else:
            expand(rewriter, operation)
    return replace(graph, variables=rewriter.variables, operations=rewriter.operations)


class _Rewriter:
    def __init__(self, graph: SameDiffGraph) -> None:
        self.variables = dict(graph.variables)
        self.operations: list[Operation] = []
        self.op_names = {operation.name for operation in graph.operations}
        self.passed_on = {
            output: operation.inputs[0]
            for operation in graph.operations
            if operation.op_name in ("enter", "switch") and operation.inputs
            for output in operation.outputs
        }

    def shape(self, name: str) -> tuple[int, ...] | None:
        """That of a stored or fed variable, which may have been passed into a loop or a branch."""
        for _ in range(len(self.passed_on)):
            if name not in self.passed_on:
                break
            name = self.passed_on[name]
        variable = self.variables[name]
        return variable.shape if variable.value is None else variable.value.shape

    def step(self, original: Operation, op_name: str, *inputs: str, **arguments: Any) -> str:
        """Adds an op with a new variable for its result, and returns that variable's name."""
        name = unique_name(f"{original.name}/{op_name}", self.variables, self.op_names)
        self.variables[name] = Variable(name, ARRAY, self.variables[original.outputs[0]].dtype)
        self.operations.append(Operation(name, op_name, inputs, (name,), **arguments))
        return name

    def finish(self, original: Operation, op_name: str, *inputs: str, **arguments: Any) -> None:
        """Adds the op that gives the original's result."""
        self.operations.append(
            Operation(original.name, op_name, inputs, original.outputs, **arguments)
        )


def _separable(rewriter: _Rewriter, operation: Operation) -> None:
    """ND4J's sconv2d leaves out the pointwise weights when there is one input channel."""
    x, depthwise, *rest = operation.inputs
    channels_last, layout = padded(operation.i[9:], 0, 0)
    shape = rewriter.shape(depthwise)
    channels = shape[{1: 1, 2: 3}.get(layout, 2)] if shape and len(shape) == 4 else -1
    if channels > 1 or not _has_pointwise(rewriter, operation):
        rewriter.operations.append(replace(operation, properties={}))
        return
    spread = rewriter.step(operation, "depthwise_conv2d", x, depthwise, i=operation.i)
    one_by_one = (1, 1, 1, 1, 0, 0, 1, 1, 0, channels_last, layout)
    rewriter.finish(operation, "conv2d", spread, *rest, i=one_by_one)


def _has_pointwise(rewriter: _Rewriter, operation: Operation) -> bool:
    if len(operation.inputs) != 3:
        return len(operation.inputs) > 3
    if "pointwise" in operation.properties:
        return operation.properties["pointwise"]
    if (shape := rewriter.shape(operation.inputs[2])) is None:
        raise ModelError(
            f"{operation.name!r} cannot be saved, since nothing tells whether its third input is "
            "pointwise weights or a bias. Give SConv2D both, with None for the one that it lacks."
        )
    return len(shape) == 4


def _linear(rewriter: _Rewriter, operation: Operation) -> None:
    """ND4J has no kernel for Linear."""
    x, weights, *bias = operation.inputs
    if not bias:
        rewriter.finish(operation, "matmul", x, weights, i=(0, 1, 0))
        return
    product = rewriter.step(operation, "matmul", x, weights, i=(0, 1, 0))
    row = rewriter.step(operation, "reshape", *bias, i=(-ord("c"), -1))
    rewriter.finish(operation, "add", product, row)


def _mish(rewriter: _Rewriter, operation: Operation) -> None:
    """ND4J's loader does not know mish."""
    gate = rewriter.step(operation, "tanh", rewriter.step(operation, "softplus", *operation.inputs))
    rewriter.finish(operation, "multiply", *operation.inputs, gate)


_EXPANSIONS: dict[str, Callable[[_Rewriter, Operation], None]] = {
    "sconv2d": _separable,
    "linear": _linear,
    "mish": _mish,
}
