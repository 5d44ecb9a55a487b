"""Attribute values that several families read alike."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

T = TypeVar("T")

FLOAT32, INT32, INT64 = np.dtype("float32"), np.dtype("int32"), np.dtype("int64")
COMPLEX64 = np.dtype("complex64")

Integers = tuple[int, ...]
PartialShape = tuple[int | None, ...] | None

_CHANNEL_AXES = {"NHWC": -1, "NDHWC": -1, "NCHW": 1, "NCDHW": 1}


def choose(attribute: str, value: str, choices: Mapping[str, T]) -> T:
    """What `value` stands for. One that is not handled is an error."""
    if value not in choices:
        raise ValueError(f"{attribute} is {value!r}, but jaxops handles only {list(choices)}")
    return choices[value]


def channel_axis(data_format: str) -> int:
    return choose("data_format", data_format, _CHANNEL_AXES)
