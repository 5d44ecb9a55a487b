"""ND4J's dtype codes, and its FlatArray table to and from NumPy."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from jaxops.formats._wire import raw_bytes
from jaxops.formats.samediff._flatbuffer import Record
from jaxops.graph.ir._limits import Limits, check_bytes

TEXT = np.dtype(object)  # an array of `bytes`

_EMPTY, _UNSIGNED = 8, 1 << 23
# For each code, the dtype and the flags that repeat it in an array's shape-info.
_TYPES = {
    1: (np.bool_, 1 << 19),
    3: (np.float16, 1 << 12),
    5: (np.float32, 1 << 13),
    6: (np.float64, 1 << 14),
    7: (np.int8, 1 << 15),
    8: (np.int16, 1 << 16),
    9: (np.int32, 1 << 17),
    10: (np.int64, 1 << 18),
    11: (np.uint8, 1 << 15 | _UNSIGNED),
    12: (np.uint16, 1 << 16 | _UNSIGNED),
    13: (np.uint32, 1 << 17 | _UNSIGNED),
    14: (np.uint64, 1 << 18 | _UNSIGNED),
    17: (jnp.bfloat16, 1 << 11),
    50: (TEXT, 1 << 20),
}
_CODES = {np.dtype(dtype): code for code, (dtype, _) in _TYPES.items()}


def dtype_of(code: int) -> np.dtype:
    if code not in _TYPES:
        raise ValueError(f"{code} is not the code of a dtype that ND4J can load")
    return np.dtype(_TYPES[code][0])


def code_of(dtype: np.dtype) -> int:
    if dtype not in _CODES:
        raise ValueError(f"ND4J has no dtype like {dtype}")
    return _CODES[dtype]


def read_array(record: Record, limits: Limits, dtype: np.dtype | None = None) -> np.ndarray:
    """The array, in `dtype` if its variable declares one. Raises `ValueError` if it is damaged."""
    info = record.get("shape", [])
    if not info or len(info) != 2 * info[0] + 4 or min(info[: 1 + info[0]], default=-1) < 0:
        raise ValueError(f"{info[:12]} does not describe an array's shape")
    shape, flags, order = tuple(info[1 : 1 + info[0]]), info[-3], "F" if info[-1] == 102 else "C"
    if flags & _EMPTY or 0 in shape:
        if shape and 0 not in shape:
            raise ValueError(f"an array of shape {shape} is marked as empty")
        return np.zeros(shape or (0,), dtype_of(record["dtype"]) if dtype is None else dtype)

    stored, buffer = dtype_of(record["dtype"]), record.get("buffer", np.zeros(0, np.uint8))
    check_bytes(limits, shape, stored, f"An array of shape {shape}")
    count = math.prod(shape)
    if len(buffer) < count * stored.itemsize:
        raise ValueError(f"{len(buffer)} bytes are too few for {stored} of shape {shape}")
    if dtype is not None and (dtype == TEXT) != (stored == TEXT):
        raise ValueError(f"an array of {stored} is declared as {dtype}")
    if stored == TEXT:
        return np.array(_read_strings(buffer, count), TEXT).reshape(shape)
    if stored == np.bool_:
        values = buffer[:count] == 1
    else:
        bits = np.frombuffer(
            buffer, f"{'>' if record.get('byteOrder') else '<'}u{stored.itemsize}", count
        )
        values = bits.astype(f"u{stored.itemsize}").view(stored)
    with np.errstate(all="ignore"):
        return np.asarray(values.reshape(shape, order=order), dtype, order="C")


def _read_strings(buffer: np.ndarray, count: int) -> list[bytes]:
    early = bool(buffer[:8].any())  # that layout starts with the count, and is big-endian
    offsets = np.frombuffer(buffer, ">i8" if early else "<i8", count + 1, 8 * early).tolist()
    text = buffer[8 * (early + count + 1) :].tobytes()
    if offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(text):
        raise ValueError("the offsets of an array's strings lie outside it")
    return [text[start:end] for start, end in itertools.pairwise(offsets)]


def write_array(value: np.ndarray) -> Record:
    """Little-endian, the one byte order that ND4J reads correctly for every dtype."""
    value = np.asarray(value)
    code = code_of(value.dtype)
    flags = _TYPES[code][1] | (0 if value.size else _EMPTY)
    strides = [math.prod(value.shape[k + 1 :]) for k in range(value.ndim)]
    record = {"shape": [value.ndim, *value.shape, *strides, flags, 1, ord("c")], "dtype": code}
    if value.size == 0:
        return record
    if value.dtype == TEXT:
        offsets = np.cumsum([0, *map(len, value.flat)]).astype("<i8")
        data = offsets.tobytes() + b"".join(value.flat)
    else:
        width = value.dtype.itemsize
        data = raw_bytes(value.view(f"u{width}").astype(f"<u{width}", copy=False))
    return {**record, "buffer": np.frombuffer(data, np.uint8)}
