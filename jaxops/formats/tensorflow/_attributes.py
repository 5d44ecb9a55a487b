"""Types, shapes, tensors and attributes, from their messages to Python values."""

import math
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.formats.tensorflow._messages import DATA_TYPES, REFERENCE_OFFSET, Message
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits, check_bytes

_TYPE_NAMES = dict(enumerate(DATA_TYPES))
_MAX_RANK = 64  # NumPy's

# Where a tensor lists its values, and what they are a list of.
_VALUE_FIELDS = {
    "float32": ("float_val", np.float32),
    "float64": ("double_val", np.float64),
    "float16": ("half_val", np.uint16),
    "bfloat16": ("half_val", np.uint16),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
    "bool": ("bool_val", np.bool_),
}

# Attributes that restate the types or the number of the inputs, tune TensorFlow's kernels, or seed
# what `key` seeds instead. The exceptions, in the look-ahead, change a result.
_REDUNDANT = re.compile(
    r"(?!Truncate$|Tout$|Targmax$|Tcomplex$|Treal$)T\w*|[NRSU]|Index|SrcT|Rtype|index_type"
    r"|shape_d?type|num_(args|host_args|side_inputs)|use_cudnn_on_gpu|use_locking|grad_[abxy]"
    r"|parallel_iterations|validate_indices|sparse_gradient|seed2?"
)


def decode_dtype(code: int) -> np.dtype:
    name = _TYPE_NAMES.get(code % REFERENCE_OFFSET if code > 0 else code, str(code))
    if DATA_TYPES.get(name) is None:
        raise ModelError(f"the data type DT_{name} is not supported")
    return np.dtype(DATA_TYPES[name])


def is_inexact(code: int) -> bool:
    dtype = DATA_TYPES.get(_TYPE_NAMES.get(code, ""))
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def decode_shape(shape: Message) -> tuple[int | None, ...] | None:
    if shape.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def full_shape(shape: Message, dtype: np.dtype, limits: Limits) -> tuple[int, ...]:
    """The shape of a tensor that the file holds, once it is known to be safe to allocate."""
    sizes = tuple(dim.size for dim in shape.dim)
    if len(sizes) > _MAX_RANK or any(size < 0 for size in sizes):
        raise ModelError(f"a stored tensor has the impossible shape {sizes[:_MAX_RANK]}")
    check_bytes(limits, [size or 1 for size in sizes], dtype, f"a tensor of shape {sizes}")
    return sizes


def from_bytes(data: bytes | memoryview, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject or len(data) != math.prod(shape) * dtype.itemsize:
        raise ModelError(f"{len(data):,} bytes do not make a {dtype} tensor of shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape)


def decode_tensor(tensor: Message, limits: Limits) -> np.ndarray:
    """A TensorProto's value. Strings come as an object array of `bytes`."""
    dtype = decode_dtype(tensor.dtype)
    shape = full_shape(tensor.tensor_shape, dtype, limits)
    if content := tensor.tensor_content:
        return from_bytes(content, shape, dtype)
    values, size = _listed_values(tensor, dtype), math.prod(shape)
    if values.size >= size:
        return values[:size].reshape(shape)
    # The last value stands for all that follow it.
    if values.size > 1:
        return np.pad(values, (0, size - values.size), mode="edge").reshape(shape)
    blank = np.array(b"" if dtype.hasobject else 0, dtype)
    return np.broadcast_to(values.reshape(()) if values.size else blank, shape)


def _listed_values(tensor: Message, dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        return np.array(list(tensor.string_val), dtype)
    if dtype.name.startswith("float8"):
        return np.frombuffer(tensor.float8_val, dtype)
    field, listed_as = _VALUE_FIELDS.get(dtype.name, ("int_val", dtype))
    values = getattr(tensor, field)
    if dtype.kind == "c" and len(values) % 2:
        raise ModelError("a complex tensor has a real part without an imaginary one")
    if field in ("int_val", "half_val"):  # 32 bits each, of which a narrower type keeps the lowest
        return np.array(values[:], np.int32).astype(listed_as).view(dtype)
    return np.array(values[:], listed_as).view(dtype)


def _decode_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def decode_attribute(value: Message, limits: Limits = Limits()) -> Any:  # noqa: B008 (frozen)
    """An AttrValue as a Python value. It may be TensorFlow's own message, or jaxops' copy."""
    for field, content in value.ListFields():
        if field.name != "list":
            return _decode(field.name, content, limits)
        lists = content.ListFields()
        return tuple(_decode(kind.name, item, limits) for kind, items in lists for item in items)
    raise ModelError("an attribute has no value")


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": _decode_text,
    "type": decode_dtype,
    "shape": decode_shape,
    "func": lambda function: function.name,
}


def _decode(kind: str, content: Any, limits: Limits) -> Any:
    if kind == "tensor":
        return decode_tensor(content, limits)
    return _DECODERS[kind](content) if kind in _DECODERS else content


def decode_attributes(
    attributes: Mapping[str, Message],
    wanted: Container[str] = (),
    limits: Limits = Limits(),  # noqa: B008 (frozen)
) -> dict[str, Any]:
    """A NodeDef's `attr` as keywords, less those that carry no meaning and are not `wanted`."""
    return {
        name: decode_attribute(attributes[name], limits)
        for name in attributes
        if name in wanted or not (name.startswith("_") or _REDUNDANT.fullmatch(name))
    }
