"""The ops of a loop's frame and of a branch. The graph compiler turns them into JAX's own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxops.formats.samediff._graph import Operation
from jaxops.nd4j._errors import NullPointerException, UnsupportedOperationException
from jaxops.nd4j._java import listed, take
from jaxops.nd4j._types import LongShapeDescriptor, OpType
from jaxops.nd4j.ops._importing import PropertyMapping, tensorflow_attributes
from jaxops.nd4j.ops._named_op import NamedOp
from jaxops.nd4j.samediff._store import GraphStore
from jaxops.nd4j.samediff._variable import SDVariable


class BaseCompatOp(NamedOp):
    """A control-flow op, built from `([sameDiff,] inputs...)`.

    Attributes:
        frameName: The loop that the op belongs to. Only `Enter` needs one.
    """

    OP_NAME: ClassVar[str]
    OP_NUM: ClassVar[int]

    def __init__(self, *arguments: Any) -> None:
        self.frameName: str | None = None
        rest = list(arguments)
        graph = take(rest, GraphStore)
        self._start(graph, [item for argument in rest for item in listed(argument)])

    def setFrameName(self, frameName: str) -> None:
        if frameName is None:
            raise NullPointerException(f"Op {str(self)!r}: `frameName` cannot be None.")
        self.frameName = frameName
        self._changed()

    def opType(self) -> OpType:
        return OpType.LOGIC

    def getNumOutputs(self) -> int:
        return 1

    def calculateOutputShape(self, context: Any = None) -> list[LongShapeDescriptor]:
        """From the input arrays. Without any there is none: it may differ between iterations."""
        if context is None and not self.inputArguments:
            raise UnsupportedOperationException(
                f"Op {str(self)!r} has no shape until it holds an array."
            )
        return super().calculateOutputShape(context)

    def tensorflowName(self) -> str:
        return type(self).__name__

    def mappingsForFunction(self) -> dict[str, dict[str, Any]]:
        return {self.tensorflowName(): {"frameName": PropertyMapping(["frameName"], "frame_name")}}

    def initFromTensorFlow(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        given = tensorflow_attributes(node, attributes)
        for field, mapping in self.mappingsForFunction()[self.tensorflowName()].items():
            if mapping.tfAttrName in given:
                self.setValueFor(field, given[mapping.tfAttrName])


class Enter(BaseCompatOp):
    """Passes a value into a loop's first iteration or, if it `isConstant`, into every one.

    Built from `(sameDiff, frameName, x[, isConstant])`, where the default is `x.isConstant()`.
    """

    _op_name = OP_NAME = "enter"
    OP_NUM = 100

    def __init__(self, *arguments: Any) -> None:
        rest = list(arguments)
        graph, frame = take(rest, GraphStore), take(rest, str)
        inputs, *flag = rest or [None]
        super().__init__(*listed(graph), inputs)
        self.frameName = frame
        self.isConstant: Any = (
            flag[0] if flag else isinstance(inputs, SDVariable) and inputs.isConstant()
        )

    def mappingsForFunction(self) -> dict[str, dict[str, Any]]:
        mappings = super().mappingsForFunction()
        mappings["Enter"]["isConstant"] = PropertyMapping(["isConstant"], "is_constant")
        return mappings

    def _operation(self) -> Operation:
        frame = {} if self.frameName is None else {"frameName": self.frameName}
        return replace(
            super()._operation(), properties={**frame, "isConstant": bool(self.isConstant)}
        )

    def _restore(self, operation: Operation) -> None:
        super()._restore(operation)
        self.frameName = operation.properties.get("frameName")
        self.isConstant = bool(operation.properties.get("isConstant"))


class Exit(BaseCompatOp):
    """Passes a value out of a loop."""

    _op_name = OP_NAME = "exit"
    OP_NUM = 90
    _has_descriptor = False


class NextIteration(BaseCompatOp):
    """Passes a value to a loop's next iteration, by way of a `Merge`."""

    _op_name = OP_NAME = "next_iteration"
    OP_NUM = 80
    _has_descriptor = False


class LoopCond(BaseCompatOp):
    """Marks a loop's predicate, as graphs from TensorFlow do. A loop needs none."""

    _op_name = OP_NAME = "loop_cond"
    OP_NUM = 70
    _has_descriptor = False

    def opType(self) -> OpType:
        return OpType.LOOP_COND


class Merge(BaseCompatOp):
    """Whichever of two inputs has a value. `replaceArg(1, ...)` closes a loop."""

    _op_name = OP_NAME = "merge"
    OP_NUM = 60

    def opHash(self) -> int:
        return self.OP_NUM


class Switch(BaseCompatOp):
    """From `(x, predicate)`, `x` as output 0 if the predicate is false, and else as output 1."""

    _op_name = OP_NAME = "switch"
    OP_NUM = 30

    def getNumOutputs(self) -> int:
        return 2

    def calculateOutputShape(self, context: Any = None) -> list[LongShapeDescriptor]:
        inputs = self.inputArguments if context is None else context.getInputArrays()
        return BaseCompatOp.calculateOutputShape(Exit(inputs[:1])) * 2

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        self.calculateOutputDataTypes([x.dtype for x in inputs])
        x, predicate = map(jnp.asarray, inputs)
        return [None, x] if predicate else [x, None]
