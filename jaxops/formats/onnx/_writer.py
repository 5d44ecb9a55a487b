"""Saving a loaded model with other weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from jaxops.formats._files import staged
from jaxops.formats.onnx._tensors import Holder, TensorStore, dense_parts, holders, overwrite
from jaxops.graph.ir._errors import ModelError

_ALIGNMENT = 64  # lets a runtime map a tensor straight from the file


def write(
    model: ModelProto,
    store: TensorStore,
    stored: Mapping[str, Holder],
    path: Path,
    changed: Mapping[str, np.ndarray],
) -> None:
    """Tensors that were external stay so, all in one file: `path` with `.data` added."""
    copy = ModelProto()
    copy.CopyFrom(model)
    values = {id(stored[name]): value for name, value in changed.items()}
    external = []
    for original, holder in zip(holders(model), holders(copy)):
        external += filter(_is_external, dense_parts(holder))
        if id(original) in values:
            overwrite(holder, values[id(original)])
    with staged(path) as target:
        if external:
            _write_external(external, store, target.with_name(f"{target.name}.data"))
        target.write_bytes(copy.SerializeToString())


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _write_external(tensors: Sequence[TensorProto], store: TensorStore, file: Path) -> None:
    with file.open("wb") as stream:
        for tensor in tensors:
            try:
                data = store.external_bytes(tensor) if _is_external(tensor) else tensor.raw_data
            except ModelError as error:
                raise ModelError(f"Cannot copy the tensor {tensor.name!r}: {error}") from error
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            entries = {"location": file.name, "offset": stream.tell(), "length": len(data)}
            stream.write(data)
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
