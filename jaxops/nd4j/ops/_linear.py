"""The modules of 2018: ops that own their weights."""

from typing import Any

import numpy as np

from jaxops.formats.samediff._ops.kernel import UnlistedOperation
from jaxops.formats.samediff._ops.layers import LINEAR
from jaxops.nd4j._errors import IllegalArgumentException, UnsupportedOperationException
from jaxops.nd4j._java import Builder, spread
from jaxops.nd4j._types import DataType, as_array
from jaxops.nd4j.ops._executioner import Nd4j
from jaxops.nd4j.ops._importing import onnx_attributes, stored_input
from jaxops.nd4j.ops._named_op import NamedOp


class BaseModule(NamedOp):
    """An op with child modules, which it leaves to a subclass to run."""

    def addModule(self, module: "BaseModule") -> None:
        vars(self).setdefault("_modules", []).append(module)

    def subModules(self) -> list["BaseModule"]:
        return list(vars(self).get("_modules", ()))

    def exec(self, *inputs: Any) -> None:
        """Runs on arrays. The result is output argument 0."""
        raise UnsupportedOperationException(f"{type(self).__name__} must override exec.")

    def execSameDiff(self, *inputs: Any) -> None:
        """Adds the module to its graph. The result is `outputVariable()`."""
        raise UnsupportedOperationException(f"{type(self).__name__} must override execSameDiff.")


_SETTINGS = ("nIn", "nOut", "weightInitScheme", "biasWeightInitScheme")


class Linear(BaseModule):
    """`x @ W.T + b`, from `([sameDiff,] nIn, nOut, weightInitScheme, biasWeightInitScheme)`.

    The input arguments are `W[nOut, nIn]` and, unless its scheme is `None`, `b[nOut, 1]`. In a
    graph they are variables, which the first `execSameDiff` creates.
    """

    _op_name, _has_descriptor = "linear", False

    def __init__(self, *arguments: Any) -> None:
        names = " ".join(_SETTINGS)
        graph, n_in, n_out, *schemes = self._unpack(arguments, names, biasWeightInitScheme=None)
        if arguments and (min(n_in or 0, n_out or 0) < 1 or schemes[0] is None):
            raise IllegalArgumentException(
                f"Linear needs a positive `nIn` and `nOut` and a `weightInitScheme`; "
                f"got {n_in}, {n_out} and {schemes[0]}."
            )
        self._start(graph, [])
        self._origin = UnlistedOperation("", "", kernel=LINEAR)
        self._input: list[Any] = []
        self.nIn, self.nOut = n_in or 0, n_out or 0
        self.weightInitScheme, self.biasWeightInitScheme = schemes
        if arguments and graph is None:
            self.addInputArgument(self._draw(DataType.FLOAT))

    @staticmethod
    def execBuilder() -> Any:
        """A builder with `nIn`, `nOut`, `weightInitScheme` and `biasWeightInitScheme`."""
        return Builder(_SETTINGS, lambda **given: Linear(*map(given.get, _SETTINGS)))

    @staticmethod
    def sameDiffBuilder() -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The same with `sameDiff` too."""
        names = ("sameDiff", *_SETTINGS)
        return Builder(names, lambda **given: Linear(*map(given.get, names)))

    def exec(self, *inputs: Any) -> None:
        self._input = [as_array(self._only(inputs))]
        if not self.inputArguments and self.weightInitScheme is not None:
            self.inputArguments.extend(
                [v._value for v in self._args[1:]] or self._draw(DataType.FLOAT)
            )
        self.outputArguments.clear()
        Nd4j.exec(self)

    def execSameDiff(self, *inputs: Any) -> None:
        """A further call shares the weights, and `outputVariable()` is then that call's result."""
        x = self._only(inputs)
        graph = x.sameDiff if self.sameDiff is None else self.sameDiff
        weights = self._args[1:]
        if self._results is not None:  # the earlier use lives on as an op of its own
            earlier = graph._ops[self.ownName] = self.dup()
            earlier._results, self._results = self._results, None
            for variable in earlier._results:
                variable._producer = earlier
        self._join(graph, [x])
        if not weights:
            arrays = self.inputArguments or self._draw(x.dataType())
            weights = [
                graph.var(graph._fresh(f"{self.ownName}/{n}"), a) for n, a in zip("Wb", arrays)
            ]
        self._join(graph, [x, *weights])
        self.outputVariables()

    def updateInputsFromSameDiff(self) -> None:
        super().updateInputsFromSameDiff()
        self._input, self.inputArguments[:] = self.inputArguments[:1], self.inputArguments[1:]

    def initFromOnnx(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        """Takes the weights of a `Gemm` from the graph or the SameDiff, where they are stored."""
        given = onnx_attributes(node, attributes)
        if node.op_type != "Gemm" or given.get("transA"):
            raise UnsupportedOperationException(
                "Linear stands only for an ONNX Gemm without `transA`."
            )
        weights, bias = (stored_input(node, position, sameDiff, graph) for position in (1, 2))
        if weights is None:
            weights, bias = self.getInputArgument(0), self.getInputArgument(1)
        elif not given.get("transB"):
            weights = weights.T
        if weights is not None:
            self.nOut, self.nIn = weights.shape
            self.inputArguments[:] = [weights * given.get("alpha", 1.0)]
        if bias is not None:
            column = np.broadcast_to(np.reshape(bias, (-1, 1)), (self.nOut, 1))
            self.addInputArgument(column * given.get("beta", 1.0))

    def _operands(self) -> list[Any]:
        return [*self._input, *super()._operands()] if self._input else []

    def _draw(self, dtype: DataType) -> list[Any]:
        schemes = ((self.weightInitScheme, self.nIn), (self.biasWeightInitScheme, 1))
        return [scheme.create(dtype, self.nOut, n) for scheme, n in schemes if scheme is not None]

    def _only(self, inputs: Any) -> Any:
        if len(inputs := spread(inputs)) != 1:
            raise IllegalArgumentException(f"Linear takes exactly one input; got {len(inputs)}.")
        return inputs[0]
