"""The builders of `DynamicCustomOp`. Each call is checked on its own against the descriptor."""

from collections.abc import Sequence
from typing import Any, Self

from jaxops.nd4j._errors import ND4JIllegalStateException, UnsupportedOperationException
from jaxops.nd4j._java import numbers, spread
from jaxops.nd4j._types import LongShapeDescriptor, VariableType
from jaxops.nd4j.ops._custom_op import DynamicCustomOp
from jaxops.nd4j.ops._function import DifferentialFunction
from jaxops.nd4j.samediff._variable import SDVariable


class DynamicCustomOpsBuilder:
    """Builds an op in array mode. `DynamicCustomOp.builder` makes one."""

    def __init__(self, opName: str) -> None:
        self._op = DynamicCustomOp(opName)
        if self._op.getDescriptor() is None:
            self._op = DynamicCustomOp(opName.lower())
        if (descriptor := self._op.getDescriptor()) is None:
            raise ND4JIllegalStateException(f"There is no op named {opName!r}.")
        self._descriptor = descriptor

    def addInputs(self, *arrays: Any) -> Self:
        self._op.addInputArgument(
            self._enough("inputs", spread(arrays), self._descriptor.numInputs)
        )
        return self

    def addOutputs(self, *arrays: Any) -> Self:
        """`Nd4j.exec` writes into these if they are NumPy arrays. They may be left out."""
        self._op.addOutputArgument(
            self._enough("outputs", spread(arrays), self._descriptor.numOutputs)
        )
        return self

    def addIntegerArguments(self, *values: Any) -> Self:
        self._op.addIArgument(self._enough("iArgs", numbers(values), self._descriptor.numIArgs))
        return self

    def addFloatingPointArguments(self, *values: Any) -> Self:
        self._op.addTArgument(self._enough("tArgs", numbers(values), self._descriptor.numTArgs))
        return self

    def addBooleanArguments(self, *values: Any) -> Self:
        self._op.addBArgument(*values)
        return self

    def addOutputShape(self, shape: LongShapeDescriptor) -> Self:
        self._op._output_shapes.append(shape)
        return self

    def callInplace(self, inplace: bool) -> Self:
        if inplace and not self._descriptor.allowsInplace:
            raise ND4JIllegalStateException(f"Op {str(self._op)!r} cannot be called in place.")
        self._op.inplaceCall = bool(inplace)
        return self

    def build(self) -> DynamicCustomOp:
        op = self._op.dup()
        op.setOwnName(None)
        op.setInstanceId()
        return op

    def _enough(self, what: str, values: Sequence[Any], needed: int) -> Sequence[Any]:
        if len(values) < needed:
            raise ND4JIllegalStateException(
                f"Op {str(self._op)!r} needs at least {needed} {what} in one call, "
                f"but got {len(values)}."
            )
        return values


class SameDiffBuilder(DynamicCustomOpsBuilder):
    """Builds an op in graph mode, from variables or ops. `sameDiffBuilder` makes one."""

    def __init__(self, opName: str, sameDiff: Any) -> None:
        super().__init__(opName)
        self._graph = sameDiff
        self._inputs: list[SDVariable] = []
        self._outputs: list[SDVariable] = []

    def addInputs(self, *arrays: Any) -> Self:
        self._inputs += self._variables(arrays)
        return self

    def addOutputs(self, *arrays: Any) -> Self:
        """Makes these variables the op's results, in place of whatever they held."""
        self._outputs += self._variables(arrays)
        return self

    def build(self) -> DynamicCustomOp:
        op = super().build()
        op._join(self._graph, self._inputs)
        for variable in self._outputs:
            variable._kind, variable._value, variable._producer = VariableType.ARRAY, None, op
        op._results = list(self._outputs) or None
        op._changed()
        return op

    def _variables(self, nodes: Sequence[Any]) -> list[SDVariable]:
        nodes = [
            n.outputVariable() if isinstance(n, DifferentialFunction) else n for n in spread(nodes)
        ]
        if not all(isinstance(node, SDVariable) for node in nodes):
            raise UnsupportedOperationException(
                f"A SameDiffBuilder for {str(self._op)!r} takes variables or ops, not arrays."
            )
        return nodes
