"""The fields of an op's Java class, which ND4J's loader sets from a node's properties.

They repeat the arguments, from which they are derived here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops.formats.samediff._graph import Operation
from jaxops.formats.samediff._ops import kernel_for, primary_name
from jaxops.formats.samediff._ops.kernel import Family, keywords_of, padded
from jaxops.formats.samediff._ops.losses import REDUCTIONS
from jaxops.formats.samediff._ops.recurrent import ACTIVATIONS, DATA_FORMATS, DIRECTIONS

Properties = dict[str, Any]


def properties(operation: Operation) -> Properties:
    """Values are `bool`, `int` for a long, `np.int32`, `float`, `str`, or lists of those."""
    kernel, name = kernel_for(operation), primary_name(operation.op_name)
    fields = {} if operation.saved else dict(operation.properties)
    if kernel is None or kernel.missing(operation, len(operation.inputs)):
        return fields
    if kernel.legacy and Family(kernel.legacy[0]).reduces:
        fields["keepDims"] = keywords_of(operation)["keepdims"]
        if kernel.legacy[0] == Family.SUMMARYSTATS:
            fields["biasCorrected"] = bool(operation.properties.get("biasCorrected", True))
    return fields | _FIELDS[name](operation) if name in _FIELDS else fields


def _named(names: Sequence[str], ordinal: int) -> str:
    return names[ordinal] if 0 <= ordinal < len(names) else str(ordinal)


def _window(operation: Operation, axes: str) -> tuple[Properties, tuple[int, ...]]:
    """Kernel, stride, padding and dilation by axis and the SAME flag; and the iArgs after them."""
    names = [part + axis for part in "kspd" for axis in axes]
    same, *rest = operation.i[len(names) :]
    return {**dict(zip(names, operation.i)), "isSameMode": bool(same)}, padded(rest, 0, 0)


def _conv2d(operation: Operation) -> Properties:
    fields, (channels_last, _) = _window(operation, "HW")
    return fields | {"dataFormat": "NHWC" if channels_last else "NCHW"}


def _conv3d(operation: Operation) -> Properties:
    fields, (channels_last, _) = _window(operation, "DHW")
    data_format = "NDHWC" if channels_last else "NCDHW"
    return fields | {"dataFormat": data_format, "biasUsed": len(operation.inputs) > 2}


def _pool2d(operation: Operation) -> Properties:
    fields, (extra, channels_last) = _window(operation, "HW")
    kind = operation.op_name[:3].upper()
    return fields | {"extra": float(extra), "isNHWC": bool(channels_last), "type": kind}


def _pool3d(operation: Operation) -> Properties:
    return _window(operation, "DHW")[0] | {"type": operation.op_name[:3].upper()}


def _lstm_layer(operation: Operation) -> Properties:
    data_format, direction, gate, cell, output = operation.i[:5]
    return {
        "lstmdataformat": _named(DATA_FORMATS, data_format),
        "directionMode": _named(DIRECTIONS, direction),
        "gateAct": _named(list(ACTIVATIONS), gate),
        # ND4J rebuilds the iArgs from these two in each other's place, which swapping them undoes.
        "outAct": _named(list(ACTIVATIONS), cell),
        "cellAct": _named(list(ACTIVATIONS), output),
        **dict(zip(("retFullSequence", "retLastH", "retLastC"), operation.b[5:])),
        "cellClip": operation.t[0],
    }


def _matmul(operation: Operation) -> Properties:
    flags = map(bool, padded(operation.i, 0, 0, 0))
    return dict(zip(("transposeA", "transposeB", "transposeResult"), flags))


def _loss(*t_names: str) -> Callable[[Operation], Properties]:
    return lambda op: {"lossReduce": _named(REDUCTIONS, op.i[0]), **dict(zip(t_names, op.t))}


_FIELDS: dict[str, Callable[[Operation], Properties]] = {
    **dict.fromkeys(("conv2d", "sconv2d", "depthwise_conv2d", "deconv2d"), _conv2d),
    **dict.fromkeys(("maxpool2d", "avgpool2d"), _pool2d),
    **dict.fromkeys(("maxpool3dnew", "avgpool3dnew"), _pool3d),
    **dict.fromkeys(("absolute_difference_loss", "mean_sqerr_loss", "hinge_loss"), _loss()),
    **dict.fromkeys(("cosine_distance_loss", "log_poisson_loss"), _loss()),
    "log_loss": _loss("epsilon"),
    "huber_loss": _loss("delta"),
    "softmax_cross_entropy_loss": _loss("labelSmoothing"),
    "sigm_cross_entropy_loss": _loss("labelSmoothing"),
    "conv3dnew": _conv3d,
    "lstmLayer": _lstm_layer,
    "matmul": _matmul,
    "softmax": lambda op: {"dimension": np.int64(padded(op.i, -1)[0]).astype(np.int32)},
}
