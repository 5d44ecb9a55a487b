"""`DynamicCustomOp`, and its builders, which check each call against the op's descriptor."""

from collections.abc import Sequence
from typing import Any, Self

from jaxops.formats.samediff._ops.kernel import Kernel, UnlistedOperation
from jaxops.nd4j._errors import ND4JIllegalStateException, UnsupportedOperationException
from jaxops.nd4j._java import is_flag, listed, numbers, present, spread, take
from jaxops.nd4j._types import LongShapeDescriptor, VariableType
from jaxops.nd4j.ops._function import DifferentialFunction
from jaxops.nd4j.ops._gradients import array_gradients, backward_kernel, local_kernel
from jaxops.nd4j.ops._kernel_op import KernelOp
from jaxops.nd4j.samediff._store import GraphStore
from jaxops.nd4j.samediff._variable import SDVariable


class DynamicCustomOp(KernelOp):
    """Any op in the table, by its kernel's name.

    In graph mode it is built from `([opName,] sameDiff, inputs[, inPlace])`, and in array mode from
    `([opName,] inputs, outputs[, tArgs, iArgs])`. `Nd4j.exec` runs one in array mode.
    """

    def __init__(self, *arguments: Any) -> None:
        rest = list(arguments)
        if len(rest) > 2 and rest[0] is None:
            rest.pop(0)
        name = take(rest, str, self._op_name)
        inplace = bool(rest.pop()) if rest and is_flag(rest[-1]) else False
        graph = take(rest, GraphStore)
        super().__init__(name, graph, spread(rest), inplace)
        if graph is None:
            inputs, outputs, t_args, i_args = [*rest, None, None, None, None][:4]
            self.addInputArgument(listed(inputs))
            self.addOutputArgument(listed(outputs))
            self.addTArgument(t_args)
            self.addIArgument(i_args)

    @staticmethod
    def builder(opName: str) -> "DynamicCustomOpsBuilder":
        """A builder for an op in array mode."""
        return DynamicCustomOpsBuilder(opName)

    @staticmethod
    def sameDiffBuilder(opName: str, sameDiff: Any) -> "SameDiffBuilder":
        """A builder for an op in graph mode."""
        return SameDiffBuilder(opName, sameDiff)

    def _differentiate(self, gradients: Sequence[Any]) -> list[Any]:
        kernel = local_kernel(self)
        if self.sameDiff is None:
            return array_gradients(self, gradients)
        backward = backward_kernel(self, kernel, gradients)
        inputs = [self._args[0], *present(gradients), *self._args[1:]]  # as for ND4J's `_bp` ops
        return GradientOp(f"{self.opName()}_bp", self.sameDiff, inputs, backward).outputVariables()


class GradientOp(DynamicCustomOp):
    """An op whose kernel gives gradients. As in ND4J, it is never saved."""

    _is_gradient = True

    def __init__(
        self, name: str, graph: Any, inputs: Sequence[Any], kernel: Kernel, of: Sequence[Any] = ()
    ) -> None:
        super().__init__(name, graph, inputs)
        self._origin, self._of = UnlistedOperation("", "", kernel=kernel), of

    def _sources(self) -> list[Any]:
        """Also what it is the gradient of, since a change to that changes it."""
        return [*super()._sources(), *self._of]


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
