"""Linear algebra over the last two axes. Each op takes a `SameDiff` first in graph mode."""

from typing import Any, ClassVar

from jaxops.formats.samediff._graph import Operation
from jaxops.nd4j._errors import IllegalArgumentException
from jaxops.nd4j._types import DataType
from jaxops.nd4j.ops._importing import tensorflow_attributes
from jaxops.nd4j.ops._named_op import NamedOp


class _MatrixOp(NamedOp):
    """Takes `_inputs`, and then `_settings`: each has a default, whose type picks its list."""

    _inputs: ClassVar[str] = "input"
    _settings: ClassVar[dict[str, Any]] = {}
    _tensorflow_settings: ClassVar[dict[str, tuple[str, Any]]] = {}  # the attribute and its default

    def __init__(self, *arguments: Any) -> None:
        count = len(self._inputs.split())
        graph, *values = self._unpack(
            arguments, " ".join([self._inputs, *self._settings]), **self._settings
        )
        self._start(graph, values[:count])
        vars(self).update(zip(self._settings, values[count:]))
        if arguments:
            self._refresh_arguments()

    def initFromTensorFlow(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        given = tensorflow_attributes(node, attributes)
        for field, (attribute, default) in self._tensorflow_settings.items():
            self.setValueFor(field, given.get(attribute, default))
        self._refresh_arguments()

    def _refresh_arguments(self) -> None:
        def of(kind: type) -> list[Any]:
            return [
                getattr(self, name)
                for name, default in self._settings.items()
                if type(default) is kind
            ]

        self._set_arguments(of(int), of(float), of(bool))

    def _restore(self, operation: Operation) -> None:
        super()._restore(operation)
        for kind, values in ((int, operation.i), (float, operation.t), (bool, operation.b)):
            vars(self).update(
                zip([n for n, default in self._settings.items() if type(default) is kind], values)
            )


class Lu(_MatrixOp):
    """Factors square matrices, from `([sameDiff,] input)`.

    The outputs are L and U packed in one matrix, and the permutation p with `input[p] = L @ U`.
    """

    _op_name, _tensorflow_names = "lu", ("Lu",)
    _tensorflow_settings: ClassVar = {"indexDataType": ("output_idx_type", DataType.INT)}

    def __init__(self, *arguments: Any) -> None:
        self.indexDataType = DataType.INT
        super().__init__(*arguments)

    def _refresh_arguments(self) -> None:
        if self.indexDataType not in (DataType.INT, DataType.LONG):
            raise IllegalArgumentException(
                f"Lu: `indexDataType` must be INT or LONG; got {self.indexDataType}."
            )
        self._set_arguments(
            [] if self.indexDataType is DataType.INT else [self.indexDataType.toInt()]
        )


class Cholesky(_MatrixOp):
    """The lower factor of positive definite matrices."""

    _op_name, _tensorflow_names = "cholesky", ("Cholesky",)


class Qr(_MatrixOp):
    """Q and R, from `([sameDiff,] input[, fullMatrices])`."""

    _op_name = "qr"
    _settings: ClassVar = {"fullMatrices": False}


class Svd(_MatrixOp):
    """s, u and v, or s alone, from `([sameDiff,] input, fullUV, computeUV[, switchNum])`."""

    _op_name, _tensorflow_names = "svd", ("Svd",)
    _settings: ClassVar = {"fullUV": 0, "computeUV": 1, "switchNum": 16}
    _tensorflow_settings: ClassVar = {
        "fullUV": ("full_matrices", False),
        "computeUV": ("compute_uv", True),
    }

    def getNumOutputs(self) -> int:
        return 3 if self.computeUV else 1


class LinearSolve(_MatrixOp):
    """x with `a @ x = b`, from `([sameDiff,] a, b[, adjoint])`."""

    _op_name, _tensorflow_names, _inputs = "solve", ("MatrixSolve",), "a b"
    _settings: ClassVar = {"adjoint": False}
    _tensorflow_settings: ClassVar = {"adjoint": ("adjoint", False)}


class TriangularSolve(_MatrixOp):
    """The same for one triangle of `a`, from `([sameDiff,] a, b, lower, adjoint)`."""

    _op_name, _tensorflow_names, _inputs = "triangular_solve", ("MatrixTriangularSolve",), "a b"
    _settings: ClassVar = {"lower": True, "adjoint": False}
    _tensorflow_settings: ClassVar = {"lower": ("lower", True), "adjoint": ("adjoint", False)}


class Lstsq(_MatrixOp):
    """Least squares, from `([sameDiff,] a, b, l2[, fast])`. Only a `fast` one uses `l2`."""

    _op_name, _inputs = "lstsq", "a b"
    _settings: ClassVar = {"l2": 0.0, "fast": True}


class Logdet(_MatrixOp):
    """The logarithm of the determinant of positive definite matrices."""

    _op_name = "logdet"


class MatrixBandPart(_MatrixOp):
    """Keeps only a band, from `([sameDiff,] input, minLower, maxUpper)`. -1 keeps a triangle."""

    _op_name, _tensorflow_names = "matrix_band_part", ("MatrixBandPart",)

    def __init__(self, *arguments: Any) -> None:
        graph, matrix, *bounds = self._unpack(arguments, "input minLower maxUpper")
        fixed = all(isinstance(bound, int) for bound in bounds)
        self._start(graph, [matrix] if fixed else [matrix, *bounds])
        self.addIArgument(bounds if fixed else None)


class MatrixInverse(_MatrixOp):
    """The inverse of square matrices."""

    _op_name, _tensorflow_names = "matrix_inverse", ("MatrixInverse", "BatchMatrixInverse")


class MatrixDeterminant(_MatrixOp):
    """The determinant of square matrices."""

    _op_name, _tensorflow_names = (
        "matrix_determinant",
        ("MatrixDeterminant", "BatchMatrixDeterminant"),
    )
