"""A graph file, binary or text: telling which message it holds, and changing its constants."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.message import DecodeError

from jaxops.formats._wire import Buffer, Payloads, raw_bytes
from jaxops.formats.tensorflow._attributes import decode_dtype, decode_tensor
from jaxops.formats.tensorflow._functions import constant_name
from jaxops.formats.tensorflow._messages import Message, message_class
from jaxops.formats.tensorflow._table import TABLE_MAGIC
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits, check_bytes

# Each kind of message, and the fields that one in text may start with.
_FIRST_FIELDS = {
    "GraphDef": {b"node", b"library", b"versions", b"version", b"debug_info"},
    "SavedModel": {b"saved_model_schema_version", b"meta_graphs"},
    "MetaGraphDef": {b"meta_info_def", b"graph_def"},
}
_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#.*+)*+(\w+)\s*[:{<]")
_TEXT_TOKEN = re.compile(rb""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|#.*|(\w+)|([{<])|([}>])""")
_LONG_LIST = 2**12  # so many values are saved as raw bytes, which take less memory to write
_TEXT_CHUNK = 2**16  # bytes that are escaped at a time
_LFS_POINTER = b"version https://git-lfs"


def read_file(path: Path, limits: Limits) -> bytes:
    if not path.is_file():
        raise ModelError(f"The model needs the file {str(path)!r}, which is missing.")
    check_bytes(limits, [path.stat().st_size], np.uint8, f"The file {str(path)!r}")
    data = path.read_bytes()
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{str(path)!r} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return data


def parse_text(data: bytes, kind: str, path: Path) -> Message:
    try:
        text = data.decode("utf-8-sig")
        return text_format.Parse(text, message_class(kind)(), allow_unknown_field=True)
    except (text_format.Error, ValueError, RecursionError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else str(error)[:200]
        raise ModelError(f"{str(path)!r} is not a whole {kind} in text: {cause!r}.") from None


def _graphs(message: Message) -> list[Message]:
    if message.DESCRIPTOR.name == "SavedModel":
        return [meta_graph.graph_def for meta_graph in message.meta_graphs]
    return [message.graph_def if message.DESCRIPTOR.name == "MetaGraphDef" else message]


def _has_nodes(message: Message) -> bool:
    # One message's bytes may well parse as another's, but then no node has an op's name.
    return any(re.match(r"\w", node.op) for graph in _graphs(message) for node in graph.node[:1])


def _binary_readings(data: bytes) -> Iterator[Message]:
    for kind in _FIRST_FIELDS:
        try:
            yield message_class(kind).FromString(data)
        except DecodeError:
            continue


def _constants(message: Message) -> Iterator[tuple[str, tuple[bytes, int], Message]]:
    """Each Const's stored name, its field's name and rank among such fields, and its tensor."""
    seen: Counter[bytes] = Counter()
    for graph in _graphs(message):
        bodies = [(f.signature.name, b"node_def", f.node_def) for f in graph.library.function]
        for function, field, nodes in [(None, b"node", graph.node), *bodies]:
            for node in nodes:
                seen[field] += 1
                if node.op == "Const" and "value" in node.attr:
                    name, tensor = constant_name(function, node.name), node.attr["value"].tensor
                    yield name, (field, seen[field]), tensor


def _tensor_spans(text: bytes) -> Iterator[tuple[tuple[bytes, int], slice]]:
    """Where the inside of each node's tensor attribute lies, placed as `_constants` has it."""
    seen: Counter[bytes] = Counter()
    path: list[bytes] = []
    field, start = b"", 0
    for token in _TEXT_TOKEN.finditer(text):
        word, opening, closing = token.groups()
        if word:
            field = word
        elif opening:
            path.append(field)
            seen[field] += 1
            start = token.end() if field == b"tensor" else start
        elif closing:
            if path[-3:] == [b"attr", b"value", b"tensor"] and len(path) > 3:
                yield (path[-4], seen[path[-4]]), slice(start, token.start())
            field = path.pop()


@dataclass(frozen=True)
class GraphFile:
    """A GraphDef, MetaGraphDef or SavedModel, with its source if that is text."""

    message: Message
    text: bytes | None
    limits: Limits

    @classmethod
    def read(cls, path: Path, limits: Limits) -> Self:
        data = read_file(path, limits)
        if data.endswith(TABLE_MAGIC):
            raise ModelError(
                f"{str(path)!r} holds weights but no graph: it is a checkpoint's index, or a "
                "checkpoint in TensorFlow's oldest format. Export a SavedModel or a frozen graph."
            )
        start = _TEXT_START.match(data)
        kinds = [kind for kind, fields in _FIRST_FIELDS.items() if start and start[1] in fields]
        readings = [parse_text(data, kinds[0], path)] if kinds else _binary_readings(data)
        for message in filter(_has_nodes, readings):
            return cls(message, data if kinds else None, limits)
        raise ModelError(
            f"{str(path)!r} is not a TensorFlow graph that has nodes: the file is truncated, "
            "damaged or of another kind."
        )

    @property
    def kind(self) -> str:
        return self.message.DESCRIPTOR.name

    def pieces(self, values: Mapping[str, np.ndarray]) -> Iterable[Buffer]:
        """The file's contents, with the Const nodes of these stored names holding `values`."""
        if self.text is not None:
            return self._patched_text(self.text, values)
        payloads = Payloads()
        return payloads.fill(self._outline(values, payloads))

    def _outline(self, values: Mapping[str, np.ndarray], payloads: Payloads) -> bytes:
        copy = type(self.message)()
        copy.CopyFrom(self.message)
        for (name, _, old), (_, _, tensor) in zip(_constants(self.message), _constants(copy)):
            if name in values and _fits(values[name], old):
                tensor.CopyFrom(_emptied(old))
                tensor.tensor_content = payloads.token(partial(raw_bytes, values[name]))
            elif len(old.float_val) + len(old.double_val) + len(old.half_val) >= _LONG_LIST:
                tensor.CopyFrom(_emptied(old))
                tensor.tensor_content = payloads.token(partial(self._packed, old))
            elif old.tensor_content:
                tensor.tensor_content = payloads.token(partial(getattr, old, "tensor_content"))
        return copy.SerializeToString(deterministic=True)

    def _packed(self, tensor: Message) -> Buffer:
        return raw_bytes(decode_tensor(tensor, self.limits))

    def _patched_text(self, text: bytes, values: Mapping[str, np.ndarray]) -> Iterator[Buffer]:
        """Printing the message again would lose comments and undeclared fields."""
        changed = {
            place: (tensor, raw_bytes(values[name]))
            for name, place, tensor in _constants(self.message)
            if name in values and _fits(values[name], tensor)
        }
        end = 0
        for place, span in _tensor_spans(text):
            if place in changed:
                tensor, data = changed[place]
                head = text_format.MessageToString(_emptied(tensor), as_one_line=True)
                yield memoryview(text)[end : span.start]
                yield f' {head} tensor_content: "'.encode()
                for start in range(0, len(data), _TEXT_CHUNK):
                    chunk = bytes(data[start : start + _TEXT_CHUNK])
                    yield text_encoding.CEscape(chunk, False).encode()
                yield b'" '
                end = span.stop
        yield memoryview(text)[end:]


def _emptied(tensor: Message) -> Message:
    return type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)


def _fits(value: np.ndarray, tensor: Message) -> bool:
    """Another graph of the same SavedModel may use a constant's name for something else."""
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    return shape == value.shape and decode_dtype(tensor.dtype) == value.dtype
