"""The recurrent ops. Each takes a `SameDiff` first in graph mode, and arrays otherwise."""

from collections.abc import Sequence
from typing import Any

from jaxops.formats.samediff._graph import Operation
from jaxops.nd4j._errors import IllegalArgumentException, UnsupportedOperationException
from jaxops.nd4j._java import present
from jaxops.nd4j.ops._importing import tensorflow_attributes
from jaxops.nd4j.ops._named_op import NamedOp
from jaxops.nd4j.ops._recurrent_config import (
    LSTMActivations,
    LSTMConfiguration,
    LSTMDataFormat,
    LSTMDirectionMode,
    LSTMLayerConfig,
    RnnDataFormat,
    RNNWeights,
)


class _Recurrent(NamedOp):
    def _with_weights(self, weights: Any, *inputs: Any) -> Sequence[Any]:
        if not present([weights, *inputs]):
            return []
        if not isinstance(weights, RNNWeights):
            raise IllegalArgumentException(
                f"{type(self).__name__}: `weights` must be a weights class; "
                f"got {type(weights).__name__}."
            )
        self._weights = weights
        return weights.argsWithInputs(list(inputs))

    def getWeights(self) -> Any:
        return vars(self).get("_weights")


class _Block(_Recurrent):
    _config_field, _config_class = "configuration", LSTMConfiguration
    _has_data_format = False

    def _configure(self, configuration: LSTMConfiguration | None) -> None:
        self.configuration = configuration
        self._refresh_arguments()

    def initFromTensorFlow(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        """An attribute that the node leaves out has TensorFlow's default, which is not ND4J's."""
        given = tensorflow_attributes(node, attributes)
        if getattr(node, "op", None) == "BlockLSTMV2":
            raise UnsupportedOperationException("BlockLSTMV2 orders its gates unlike lstmBlock.")
        peephole, forget_bias = given.get("use_peephole", False), given.get("forget_bias", 1.0)
        self._configure(
            LSTMConfiguration(peephole, RnnDataFormat.TNS, forget_bias, given.get("cell_clip", 3.0))
        )

    def _refresh_arguments(self) -> None:
        if self.configuration is not None:
            self._set_arguments(
                self.configuration.iArgs(self._has_data_format), self.configuration.tArgs()
            )

    def _config_properties(self, config: Any) -> dict[str, Any]:
        return config.toProperties(self._has_data_format)

    def _config_from_arguments(self, operation: Operation) -> Any:
        layout = RnnDataFormat.valueOf(operation.i[1] if self._has_data_format else 0)
        return LSTMConfiguration(bool(operation.i[0]), layout, *operation.t[:2])


class LSTMBlockCell(_Block):
    """One LSTM step, from `([sameDiff,] x, cLast, yLast, LSTMWeights, LSTMConfiguration)`.

    The outputs are i, c, f, o, z, h and y: see `LSTMCellOutputs`.
    """

    _op_name, _tensorflow_names = "lstmBlockCell", ("LSTMBlockCell",)

    def __init__(self, *arguments: Any) -> None:
        graph, *inputs, weights, config = self._unpack(
            arguments, "x cLast yLast weights configuration"
        )
        self._start(graph, self._with_weights(weights, *inputs))
        self._configure(config)


class LSTMBlock(_Block):
    """`LSTMBlockCell` at every step. As in ND4J, the value of `maxTSLength` is not read.

    Built from `(sameDiff, maxTSLength, x, cLast, yLast, weights, configuration)`, or from
    `(x, cLast, yLast, maxTSLength, weights, configuration)` over arrays.
    """

    _op_name, _tensorflow_names = "lstmBlock", ("BlockLSTM",)
    _has_data_format = True

    def __init__(self, *arguments: Any) -> None:
        graph, *inputs, weights, config = self._unpack(
            arguments, "maxTSLength x cLast yLast weights configuration"
        )
        if graph is None:
            inputs = [inputs[3], *inputs[:3]]
        if inputs[0] is None and inputs[1] is not None:
            inputs[0] = 0 if graph is None else graph.constant(0)
        self._start(graph, self._with_weights(weights, *inputs))
        self._configure(config)


class LSTMLayer(_Recurrent):
    """An LSTM over a sequence, in one direction or both.

    Built from `([sameDiff,] x, cLast, yLast, maxTSLength, LSTMLayerWeights, LSTMLayerConfig)`.
    `cLast`, `yLast` and `maxTSLength`, which holds each row's length, may be `None`.
    """

    _op_name = "lstmLayer"
    _config_field, _config_class = "configuration", LSTMLayerConfig

    def __init__(self, *arguments: Any) -> None:
        names = "x cLast yLast maxTSLength weights configuration"
        graph, x, cell, hidden, lengths, weights, config = self._unpack(arguments, names)
        self._start(graph, self._with_weights(weights, x, lengths, hidden, cell))
        self.configuration = config
        if config is not None:
            given = [value is not None for value in (lengths, hidden, cell)]
            self._set_arguments(
                [
                    config.lstmdataformat,
                    config.directionMode,
                    config.gateAct,
                    config.cellAct,
                    config.outAct,
                ],
                [config.cellClip, *config._coefficients().values()],
                [
                    weights.hasBias(),
                    *given,
                    weights.hasPH(),
                    config.retFullSequence,
                    config.retLastH,
                    config.retLastC,
                ],
            )

    def getNumOutputs(self) -> int:
        return sum(self.bArguments[5:8]) or -1

    def _config_from_arguments(self, operation: Operation) -> Any:
        enums = (LSTMDataFormat, LSTMDirectionMode, *[LSTMActivations] * 3)
        fields: list[Any] = [kind.valueOf(ordinal) for kind, ordinal in zip(enums, operation.i)]
        config = LSTMLayerConfig(*fields, *operation.b[5:8])
        vars(config).update(zip(["cellClip", *config._coefficients()], operation.t))
        return config


class GRUCell(_Recurrent):
    """One GRU step, from `([sameDiff,] x, hLast, GRUWeights)`. The outputs are r, u, c and h."""

    _op_name, _tensorflow_names, _onnx_name = "gruCell", ("GRUBlockCell",), "GRU"

    def __init__(self, *arguments: Any) -> None:
        graph, x, hidden, weights = self._unpack(arguments, "x hLast weights")
        self._start(graph, self._with_weights(weights, x, hidden))


class GRU(NamedOp):
    """A GRU that resets after the product, from `([sameDiff,] x[T, B, I], hI, Wx, Wh, biases)`."""

    _op_name = "gru"

    def __init__(self, *arguments: Any) -> None:
        graph, *inputs = self._unpack(arguments, "x hI Wx Wh biases")
        self._start(graph, inputs)


class SRUCell(_Recurrent):
    """One SRU step, from `([sameDiff,] x, cLast, SRUWeights)`. The outputs are h and c."""

    _op_name = "sruCell"

    def __init__(self, *arguments: Any) -> None:
        graph, x, cell, weights = self._unpack(arguments, "x cLast weights")
        self._start(graph, self._with_weights(weights, x, cell))


class SRU(_Recurrent):
    """An SRU over `x[B, I, T]`, from `([sameDiff,] x, initialC, [mask,] SRUWeights)`."""

    _op_name = "sru"

    def __init__(self, *arguments: Any) -> None:
        graph, x, cell, mask, weights = self._unpack(
            arguments, "x initialC mask weights", weights=None
        )
        if weights is None:
            mask, weights = None, mask
        self._start(graph, [*self._with_weights(weights, x), cell, mask])
