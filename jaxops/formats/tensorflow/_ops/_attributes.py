"""Attribute values that several families read alike."""

import numpy as np

from jaxops.graph.ops._choices import choose

FLOAT32, INT32, INT64 = np.dtype("float32"), np.dtype("int32"), np.dtype("int64")
COMPLEX64 = np.dtype("complex64")

Ints = tuple[int, ...]
PartialShape = tuple[int | None, ...] | None

_CHANNEL_AXES = {"NWC": -1, "NHWC": -1, "NDHWC": -1, "NCW": 1, "NCHW": 1, "NCDHW": 1}


def channel_axis(data_format: str) -> int:
    return choose("data_format", data_format, _CHANNEL_AXES)
