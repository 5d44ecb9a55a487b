"""An op that is a kernel's name with lists of arrays and arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.formats.samediff._graph import Operation
from jaxops.formats.samediff._hash import op_hash
from jaxops.formats.samediff._ops import kernel_for, primary_name
from jaxops.formats.samediff._ops.kernel import Kernel
from jaxops.graph.ir._errors import DynamicShapeError
from jaxops.graph.ir._nodes import Role
from jaxops.graph.ir._values import canonical, narrow, require
from jaxops.nd4j._errors import (
    IllegalStateException,
    ND4JIllegalStateException,
    NoOpNameFoundException,
    Rejected,
    UnsupportedOperationException,
    blaming,
)
from jaxops.nd4j._java import CallableList, listed, numbers, present, spread
from jaxops.nd4j._random import RANDOM
from jaxops.nd4j._types import CustomOpDescriptor, DataType, LongShapeDescriptor, as_array
from jaxops.nd4j.ops._function import DifferentialFunction
from jaxops.nd4j.samediff._variable import SDVariable


class KernelOp(DifferentialFunction):
    """The arguments of an op in the table, and how its kernel runs on them."""

    _op_name: ClassVar[str | None] = None
    _has_descriptor: ClassVar[bool] = True
    _is_gradient: ClassVar[bool] = False
    _classes: ClassVar[dict[str, type[Any]]] = {}  # by op name, for loading

    def __init_subclass__(cls) -> None:
        if name := vars(cls).get("_op_name"):
            cls._classes.setdefault(name, cls)

    def __init__(self, name: str | None, graph: Any, args: Sequence[Any], inplace: bool) -> None:
        self._name = name
        self._origin = Operation("", "")  # what the lists below do not cover
        self._after: list[SDVariable] = []
        self._output_shapes: list[LongShapeDescriptor] = []
        self.inputArguments, self.outputArguments = CallableList(), CallableList()
        self.iArguments: list[int] = []
        self.tArguments: list[float] = []
        self.bArguments: list[bool] = []
        self.dArguments: list[DataType] = []
        self.axis: list[int] = []
        self.inplaceCall = inplace
        super().__init__(graph, args)

    @staticmethod
    def wrapOrNull(value: Any) -> list[Any] | None:
        return None if value is None else [value]

    @staticmethod
    def wrapFilterNull(*values: Any) -> list[Any]:
        return present(spread(values))

    def opName(self) -> str:
        return self._name or type(self).__name__

    def getDescriptor(self) -> CustomOpDescriptor | None:
        kernel = kernel_for(Operation("", self.opName()))
        if kernel is None or not self._classes.get(self.opName(), type(self))._has_descriptor:
            return None
        inputs, outputs, t_args, i_args = kernel.counts
        identity = op_hash(primary_name(self.opName()))
        return CustomOpDescriptor(identity, inputs, outputs, kernel.inplace, t_args, i_args)

    def opHash(self) -> int:
        return self._descriptor(ND4JIllegalStateException).hash

    def opNum(self) -> int:
        return (self.opHash() + 2**31) % 2**32 - 2**31

    def isInplaceCall(self) -> bool:
        return self.inplaceCall

    def asProperties(self) -> dict[str, Any]:
        """The op's name, iArgs, tArgs and `propertiesForFunction()`."""
        lists = {"iArgs": self.iArgs(), "tArgs": self.tArgs()}
        return {"opName": self.opName(), **lists, "properties": self.propertiesForFunction()}

    # Integer, floating-point, boolean and dtype arguments.

    def addIArgument(self, *values: Any) -> None:
        self._extend(self.iArguments, operator.index, values)

    def addTArgument(self, *values: Any) -> None:
        self._extend(self.tArguments, float, values)

    def addBArgument(self, *values: Any) -> None:
        self._extend(self.bArguments, bool, values)

    def addDArgument(self, *values: Any) -> None:
        self._extend(self.dArguments, DataType, values)

    def iArgs(self) -> list[int]:
        return list(self.iArguments)

    def tArgs(self) -> list[float]:
        return list(self.tArguments)

    def bArgs(self) -> list[bool]:
        return list(self.bArguments)

    def dArgs(self) -> list[DataType]:
        return list(self.dArguments)

    def getIArgument(self, index: int) -> int:
        return self._element("iArgs", self.iArguments, index)

    def getTArgument(self, index: int) -> float:
        return self._element("tArgs", self.tArguments, index)

    def getBArgument(self, index: int) -> bool:
        return self._element("bArgs", self.bArguments, index)

    def numIArguments(self) -> int:
        return len(self.iArguments)

    def numTArguments(self) -> int:
        return len(self.tArguments)

    def numBArguments(self) -> int:
        return len(self.bArguments)

    def numDArguments(self) -> int:
        return len(self.dArguments)

    def removeIArgument(self, value: int) -> None:
        """Removes the first iArg that equals `value`."""
        self._remove(self.iArguments, value)

    def removeTArgument(self, value: float) -> None:
        self._remove(self.tArguments, value)

    # Arrays.

    def addInputArgument(self, *arrays: Any) -> None:
        checked = self._arrays("input", arrays)
        for variable, array in zip(self._args[len(self.inputArguments) :], checked):
            shape = variable.getShape()
            if shape is not None and (
                len(shape) != array.ndim
                or any(n not in (-1, m) for n, m in zip(shape, array.shape))
            ):
                raise ND4JIllegalStateException(
                    f"Op {str(self)!r}: the array for {variable.name()!r} must have shape {shape}, "
                    f"but has {list(array.shape)}."
                )
        self.inputArguments.extend(checked)

    def addOutputArgument(self, *arrays: Any) -> None:
        self.outputArguments.extend(self._arrays("output", arrays))

    def getInputArgument(self, index: int) -> Any:
        return self.inputArguments[index] if index < len(self.inputArguments) else None

    def getOutputArgument(self, index: int) -> Any:
        return self.outputArguments[index] if index < len(self.outputArguments) else None

    def setInputArgument(self, index: int, array: Any) -> None:
        set_growing(self.inputArguments, index, array)

    def setOutputArgument(self, index: int, array: Any) -> None:
        set_growing(self.outputArguments, index, array)

    def setInputArguments(self, *arrays: Any) -> None:
        self.inputArguments[:] = listed(arrays[0]) if len(arrays) == 1 else arrays

    def removeInputArgument(self, array: Any) -> None:
        self._remove(self.inputArguments, array)

    def removeOutputArgument(self, array: Any) -> None:
        self._remove(self.outputArguments, array)

    def numInputArguments(self) -> int:
        return len(self.inputArguments)

    def numOutputArguments(self) -> int:
        return len(self.outputArguments)

    def clearArrays(self) -> None:
        self.inputArguments.clear()
        self.outputArguments.clear()

    def updateInputsFromSameDiff(self) -> None:
        """Refills the input arrays with the values of the input variables."""
        self._graph("updateInputsFromSameDiff")
        self.inputArguments[:] = [v.eval() if v._value is None else v._value for v in self._args]

    def populateInputsAndOutputsFromSameDiff(self) -> None:
        """Refills whichever array list has not the descriptor's length. Outputs become zeros."""
        descriptor = self._descriptor(ND4JIllegalStateException)
        if self.sameDiff is not None and len(self.inputArguments) != descriptor.numInputs:
            self.updateInputsFromSameDiff()
        if len(self.outputArguments) != descriptor.numOutputs:
            self.outputArguments[:] = [
                np.zeros(o.shape, o.dtype) for o in self.calculateOutputShape()
            ]

    # Checks, shapes and dtypes.

    def assertValidForExecution(self) -> None:
        self._descriptor(NoOpNameFoundException)
        if problem := self._missing(len(self.outputArguments)):
            raise ND4JIllegalStateException(f"Op {str(self)!r}: {problem}.")

    def calculateOutputShape(self, context: Any = None) -> list[LongShapeDescriptor]:
        """From `jax.eval_shape` of the kernel. Empty while inputs or arguments are missing."""
        if context is not None:
            return context._applied_to(self).calculateOutputShape()
        if self._output_shapes:
            return list(self._output_shapes)
        if self._kernel() is None:
            self._descriptor(IllegalStateException)
        if self._missing():
            return []
        inputs = self._operands()
        try:
            results = jax.eval_shape(lambda: self._run(inputs))
        except Rejected as error:
            if not isinstance(error.__cause__, DynamicShapeError):
                raise
            results = self._run(inputs)
        return [LongShapeDescriptor(result.shape, result.dtype) for result in results]

    def calculateOutputDataTypes(self, dataTypes: Sequence[Any]) -> list[DataType]:
        if (kernel := self._kernel()) is None:
            raise UnsupportedOperationException(
                f"jaxops has no op {str(self)!r}, so no dtypes for it."
            )
        with blaming(self.opName()):
            types = [DataType(dtype).dtype for dtype in dataTypes or ()]
            return [DataType(dtype) for dtype in kernel.result_types(types, self._operation())]

    # The op as the table sees it.

    def _operation(self) -> Operation:
        return replace(
            self._origin,
            name=self.ownName,
            op_name=self.opName(),
            inputs=tuple(self.argNames()),
            outputs=tuple(variable.name() for variable in self._results or ()),
            i=tuple(self.iArgs()),
            t=tuple(self.tArgs()),
            b=tuple(self.bArgs()),
            d=tuple(dtype.dtype for dtype in self.dArguments),
            after=tuple(variable.name() for variable in self._after),
        )

    def _restore(self, operation: Operation) -> None:
        """Takes on the arguments of an operation from a file."""
        self._name, self._origin = operation.op_name, operation
        self._set_arguments(operation.i, operation.t, operation.b)
        self.addDArgument(operation.d)
        self.dimensions, self.scalarValue = (
            list(operation.dimensions or ()) or None,
            operation.scalar,
        )

    def _set_arguments(
        self, i: Sequence[int] = (), t: Sequence[float] = (), b: Sequence[bool] = ()
    ) -> None:
        self.iArguments, self.tArguments, self.bArguments = [], [], []
        self.addIArgument(i)
        self.addTArgument(t)
        self.addBArgument(b)

    def _kernel(self) -> Kernel | None:
        return kernel_for(replace(self._origin, op_name=self.opName()))

    def _sources(self) -> list[SDVariable]:
        return [*self._args, *self._after]

    def _operands(self) -> list[Any]:
        """The arrays that the kernel gets."""
        return self._arrays("input", self.inputArguments)

    def _missing(self, outputs: int | None = None) -> str | None:
        self.resolvePropertiesFromSameDiffBeforeExecution()
        kernel = self._kernel()
        return kernel and kernel.missing(self._operation(), len(self._operands()), outputs)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        kernel, operation = self._kernel(), self._operation()
        if kernel is None:
            raise NoOpNameFoundException(f"jaxops has no op named {str(self)!r}.")
        with blaming(self.opName()):
            dtypes = kernel.result_types([x.dtype for x in inputs], operation)
            inputs = [x if isinstance(x, jax.Array) else narrow(x) for x in inputs]
            inputs = inputs if kernel.reads is None else [inputs[k] for k in kernel.reads]
            inputs = [require(x) if k in kernel.static else x for k, x in enumerate(inputs)]
            random = {"draw_key": RANDOM._key} if kernel.role is Role.RANDOM else {}
            results = kernel.bound(operation, dtypes)(*inputs, **random)
            return [
                jnp.asarray(result, canonical(dtype))
                for result, dtype in zip(listed(results), dtypes)
            ]

    def _descriptor(self, error: type[Exception]) -> CustomOpDescriptor:
        if (descriptor := self.getDescriptor()) is None:
            raise error(
                f"Op {str(self)!r} has no descriptor, since it is not the name of a kernel."
            )
        return descriptor

    def _extend(
        self, target: list[Any], convert: Callable[[Any], Any], values: Sequence[Any]
    ) -> None:
        with blaming(self.opName()):
            target.extend([convert(value) for value in numbers(values)])
        self._changed()

    def _element(self, what: str, values: list[Any], index: int) -> Any:
        if index not in range(len(values)):
            raise IndexError(
                f"Op {str(self)!r} has {len(values)} {what}, so none at index {index}."
            )
        return values[index]

    def _remove(self, values: list[Any], wanted: Any) -> None:
        for index, value in enumerate(values):
            if value is wanted or np.array_equal(value, wanted):
                del values[index]
                break
        self._changed()

    def _arrays(self, what: str, arrays: Sequence[Any]) -> list[Any]:
        for position, array in enumerate(arrays := spread(arrays)):
            if array is None:
                raise ND4JIllegalStateException(f"Op {str(self)!r}: {what} {position} is None.")
        with blaming(self.opName()):
            return [as_array(array) for array in arrays]


def set_growing(arrays: list[Any], index: int, array: Any) -> None:
    arrays.extend([None] * (index + 1 - len(arrays)))
    arrays[index] = array
