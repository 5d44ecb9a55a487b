"""The configurations, weights and outputs of the recurrent ops. None of them checks its fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxops.formats.samediff._ops.recurrent import ACTIVATIONS
from jaxops.nd4j._errors import IllegalArgumentException, IllegalStateException
from jaxops.nd4j._java import Accessors, Bean, JavaEnum, present, spread


class RnnDataFormat(JavaEnum):
    """`LSTMBlock`'s order of time (T), batch (N) and features (S)."""

    TNS, NST, NTS = range(3)


class LSTMDataFormat(JavaEnum):
    """`LSTMLayer`'s order of time (T), batch (N) and features (S)."""

    TNS, NTS, NST, T2NS = range(4)


class LSTMDirectionMode(JavaEnum):
    """Which way `LSTMLayer` runs, and how two directions are joined."""

    FWD, BWD, BIDIR_SUM, BIDIR_CONCAT, BIDIR_EXTRA_DIM = range(5)


class LSTMActivations(JavaEnum):
    """`LSTMLayer`'s activations, in ND4J's spelling."""

    TANH, RELU, SIGMOID, AFFINE, LEAKY_RELU, THRESHHOLD_RELU = range(6)
    SCALED_TAHN, HARD_SIGMOID, ELU, SOFTSIGN, SOFTPLUS = range(6, 11)


def _with_names(properties: dict[str, Any]) -> dict[str, Any]:
    return {key: v.name if isinstance(v, JavaEnum) else v for key, v in properties.items()}


@dataclass
class LSTMConfiguration(Bean):
    """For `LSTMBlockCell` and `LSTMBlock`. A `clippingCellValue` of 0 does not clip."""

    peepHole: bool = False
    dataFormat: RnnDataFormat = RnnDataFormat.TNS
    forgetBias: float = 0.0
    clippingCellValue: float = 0.0

    def iArgs(self, includeDataFormat: bool = False) -> list[int]:
        return [int(self.peepHole), int(self.dataFormat)][: 1 + includeDataFormat]

    def tArgs(self) -> list[float]:
        return [float(self.forgetBias), float(self.clippingCellValue)]

    def toProperties(self, includeDataFormat: bool = False) -> dict[str, Any]:
        names = ["peepHole", "clippingCellValue", "forgetBias", "dataFormat"][
            : 3 + includeDataFormat
        ]
        return _with_names({name: getattr(self, name) for name in names})


@dataclass
class LSTMLayerConfig(Bean):
    """For `LSTMLayer`. The alphas and betas, which ND4J's class lacks, default as in ONNX."""

    lstmdataformat: LSTMDataFormat = LSTMDataFormat.TNS
    directionMode: LSTMDirectionMode = LSTMDirectionMode.FWD
    gateAct: LSTMActivations = LSTMActivations.SIGMOID
    cellAct: LSTMActivations = LSTMActivations.TANH
    outAct: LSTMActivations = LSTMActivations.TANH
    retFullSequence: bool = True
    retLastH: bool = False
    retLastC: bool = False
    cellClip: float = 0.0
    gateAlpha: float | None = None
    gateBeta: float | None = None
    cellAlpha: float | None = None
    cellBeta: float | None = None
    outAlpha: float | None = None
    outBeta: float | None = None

    def toProperties(
        self, includeFormat: bool = True, includeDirection: bool = True
    ) -> dict[str, Any]:
        left_out = {"lstmdataformat": not includeFormat, "directionMode": not includeDirection}
        fields = self._fields().items()
        return _with_names({k: v for k, v in fields if v is not None and not left_out.get(k)})

    def _coefficients(self) -> dict[str, float]:
        """The alphas and betas that the activations take, by field, in the order of the tArgs."""
        coefficients = {}
        for role in ("gate", "cell", "out"):
            name = getattr(self, f"{role}Act").name
            defaults = {
                "Alpha": 0.01 if name == "LEAKY_RELU" else 1.0,
                "Beta": float(name != "AFFINE"),
            }
            for suffix, default in list(defaults.items())[: ACTIVATIONS[name][1]]:
                given = getattr(self, role + suffix)
                coefficients[role + suffix] = default if given is None else given
        return coefficients


class RNNWeights(Bean):
    """Weights whose fields come in pairs: one for a variable, and a twin for an array."""

    def args(self) -> list[Any]:
        return present(list(vars(self).values())[::2])

    def arrayArgs(self) -> list[Any]:
        return present(list(vars(self).values())[1::2])

    def argsWithInputs(self, *inputs: Any) -> list[Any]:
        return present([*spread(inputs), *self._members()])

    def _members(self) -> list[Any]:
        values = list(vars(self).values())
        return [twin if own is None else own for own, twin in zip(values[::2], values[1::2])]


@dataclass(eq=False, kw_only=True)
class LSTMWeights(RNNWeights):
    """`weights` is [I+U, 4U] in blocks input, candidate, forget, output. All five are needed."""

    weights: Any = None
    iWeights: Any = None
    inputPeepholeWeights: Any = None
    iInputPeepholeWeights: Any = None
    forgetPeepholeWeights: Any = None
    iForgetPeepholeWeights: Any = None
    outputPeepholeWeights: Any = None
    iOutputPeepholeWeights: Any = None
    bias: Any = None
    iBias: Any = None


@dataclass(eq=False, kw_only=True)
class LSTMLayerWeights(RNNWeights):
    """`weights` is [I, 4U] and `rWeights` [U, 4U], in blocks input, forget, candidate, output."""

    weights: Any = None
    iWeights: Any = None
    rWeights: Any = None
    irWeights: Any = None
    peepholeWeights: Any = None
    iPeepholeWeights: Any = None
    bias: Any = None
    iBias: Any = None

    def hasBias(self) -> bool:
        return self._members()[3] is not None

    def hasPH(self) -> bool:
        return self._members()[2] is not None

    def argsWithInputs(self, *inputs: Any) -> list[Any]:
        """The kernel's inputs, from x, the lengths, the first output and the first cell."""
        if len(given := spread(inputs)) != 4:
            raise IllegalArgumentException(
                f"argsWithInputs takes exactly 4 inputs; got {len(given)}."
            )
        weights, recurrent, peephole, bias = self._members()
        return present([given[0], weights, recurrent, bias, *given[1:], peephole])


@dataclass(eq=False, kw_only=True)
class GRUWeights(RNNWeights):
    """For `GRUCell`: `ruWeight` is [I+U, 2U] and `cWeight` [I+U, U]."""

    ruWeight: Any = None
    iRuWeights: Any = None
    cWeight: Any = None
    iCWeight: Any = None
    ruBias: Any = None
    iRUBias: Any = None
    cBias: Any = None
    iCBias: Any = None


@dataclass(eq=False, kw_only=True)
class SRUWeights(RNNWeights):
    """`weights` is [I, 3I] for `SRUCell`, and [3I, I] for `SRU`."""

    weights: Any = None
    iWeights: Any = None
    bias: Any = None
    iBias: Any = None


class LSTMCellOutputs(Accessors):
    """The seven outputs of `LSTMBlockCell`. `h` is tanh(c), and the recurrent output is `y`."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        if len(outputs) != 7:
            raise IllegalArgumentException(f"LSTMCellOutputs takes 7 outputs; got {len(outputs)}.")
        self.i, self.c, self.f, self.o, self.z, self.h, self.y = outputs

    def getOutput(self) -> Any:
        return self.y

    def getState(self) -> Any:
        return self.c

    def getAllOutputs(self) -> list[Any]:
        return list(vars(self).values())


class LSTMLayerOutputs:
    """The outputs of `LSTMLayer`, told apart by its configuration."""

    def __init__(self, outputs: Sequence[Any], config: LSTMLayerConfig) -> None:
        asked = [
            flag for flag in ("retFullSequence", "retLastH", "retLastC") if getattr(config, flag)
        ]
        if len(outputs) != len(asked) or not asked:
            raise IllegalArgumentException(
                f"LSTMLayerOutputs needs an output for each of {asked}; got {len(outputs)}."
            )
        self._outputs = dict(zip(asked, outputs))

    def getOutput(self) -> Any:
        return self._get("retFullSequence")

    def getLastOutput(self) -> Any:
        return self._get("retLastH")

    def getLastState(self) -> Any:
        return self._get("retLastC")

    def _get(self, flag: str) -> Any:
        if flag not in self._outputs:
            raise IllegalStateException(f"lstmLayer gives that output only if `{flag}` is true.")
        return self._outputs[flag]
