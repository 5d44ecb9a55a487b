"""TensorFlow's checkpoint files: an index, which is a LevelDB table, and shards of raw tensors."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from jaxops.formats.tensorflow._attributes import decode_dtype, from_bytes, full_shape
from jaxops.formats.tensorflow._messages import Message, message_class
from jaxops.formats.tensorflow._parsing import TABLE_MAGIC, read_file
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits

_FOOTER_SIZE = 48
_LONGEST_KEY = 4096  # keys share prefixes, so a small index could otherwise hold gigabytes of them


def checksum(*parts: bytes) -> int:
    """CRC-32C, masked as LevelDB does."""
    crc = 0
    for part in parts:
        crc = google_crc32c.extend(crc, part)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    values = []
    for _ in range(count):
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        values.append(value)
    return values, position


def _rows(table: bytes, block: slice) -> Iterator[tuple[bytes, slice]]:
    """The keys of one block, and where their values lie in the table."""
    (expected,) = struct.unpack_from("<I", table, block.stop + 1)
    if checksum(table[block.start : block.stop + 1]) != expected:
        raise ModelError("its checksum does not match")
    if table[block.stop] != 0:
        raise ModelError("it is compressed, which TensorFlow's are not")
    (restarts,) = struct.unpack_from("<I", table, block.stop - 4)
    position, key = block.start, b""
    while position < block.stop - 4 * (restarts + 1):
        (shared, own, size), position = _varints(table, position, 3)
        if shared + own > _LONGEST_KEY or position + own + size > block.stop:
            raise ModelError("an entry is too long")
        key = key[:shared] + table[position : position + own]
        position += own + size
        yield key, slice(position - size, position)


def _block_at(table: bytes, position: int) -> tuple[slice, int]:
    (start, size), position = _varints(table, position, 2)
    return slice(start, start + size), position


class _Entry(NamedTuple):
    message: Message
    place: slice
    block: slice


def _entries(table: bytes) -> Iterator[tuple[bytes, _Entry]]:
    if len(table) < _FOOTER_SIZE or not table.endswith(TABLE_MAGIC):
        raise ModelError("it is cut short, or is no index at all")
    _, position = _block_at(table, len(table) - _FOOTER_SIZE)
    end = 0
    for _, handle in _rows(table, _block_at(table, position)[0]):
        block, _ = _block_at(table, handle.start)
        if block.start < end:
            raise ModelError("its blocks overlap")
        end = block.stop
        for key, place in _rows(table, block):
            kind = message_class("BundleEntryProto" if key else "BundleHeaderProto")
            yield key, _Entry(kind.FromString(table[place]), place, block)


def _ordered(value: int) -> bytes:
    """A signed integer in TensorFlow's order-preserving code."""
    size = (value if value >= 0 else ~value).bit_length() // 7 + 1
    header = (2**size - 1) << 7 * size
    return (value % 256**size ^ header).to_bytes(size)


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of a part of a tensor, given each axis's start and length (-1 for all of it)."""
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + name + b"\0\1\1" + bytes([len(extents) % 256]) + numbers


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{subject} is damaged: {error}.") from None
    except (IndexError, OverflowError, struct.error, DecodeError):
        raise ModelError(f"{subject} is damaged: it is cut short or garbled.") from None


class Bundle:
    """A checkpoint, held in memory so that it outlives its files being saved over."""

    def __init__(self, prefix: Path, limits: Limits) -> None:
        self._prefix, self._limits = prefix, limits
        index = Path(f"{prefix}.index")
        self._table = read_file(index, limits)
        with _blaming(f"The checkpoint index {str(index)!r}"):
            self._entries = dict(_entries(self._table))
            header = self._entries.pop(b"", None)
            if header is None or header.message.num_shards < 1 or header.message.endianness:
                raise ModelError("it lacks the header of a little-endian checkpoint")
        count = header.message.num_shards
        suffixes = (f".data-{shard:05}-of-{count:05}" for shard in range(count))
        self._shards = {suffix: read_file(Path(f"{prefix}{suffix}"), limits) for suffix in suffixes}
        self._suffixes = list(self._shards)

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def _stored(self, entry: Message) -> memoryview:
        if min(entry.shard_id, entry.offset, entry.size) < 0:
            raise ModelError("it has a negative position")
        shard = memoryview(self._shards[self._suffixes[entry.shard_id]])
        if entry.offset + entry.size > len(shard):
            raise ModelError("its data file is cut short")
        return shard[entry.offset : entry.offset + entry.size]

    def tensor(self, key: bytes, name: str) -> np.ndarray:
        entry = self._entries[key].message
        with _blaming(f"The variable {name!r} in {str(self._prefix)!r}"):
            dtype, data = decode_dtype(entry.dtype), self._stored(entry)
            if checksum(bytes(data)) != entry.crc32c:
                raise ModelError("its checksum does not match")
            return from_bytes(data, full_shape(entry.shape, dtype, self._limits), dtype)

    def message(self, key: bytes, kind: str) -> Message:
        """The message that a scalar string holds, which is stored behind its length."""
        entry = self._entries[key].message
        with _blaming(f"The entry {key.decode()!r} in {str(self._prefix)!r}"):
            data = bytes(self._stored(entry))
            (length,), start = _varints(data, 0, 1)
            if checksum(struct.pack("<I", length), data[start:]) != entry.crc32c:
                raise ModelError("its checksum does not match")
            return message_class(kind).FromString(data[start + 4 :])

    def files(self, replaced: Mapping[bytes, np.ndarray]) -> dict[str, bytearray]:
        """The checkpoint's files by suffix. No size changes, so tensors are replaced in place."""
        table = bytearray(self._table)
        shards = {suffix: bytearray(data) for suffix, data in self._shards.items()}
        blocks = {}
        for key, value in replaced.items():
            old, place, block = self._entries[key]
            data, entry = value.tobytes(), type(old).FromString(self._table[place])
            entry.crc32c = checksum(data)
            # A memoryview refuses contents of another length.
            shard = memoryview(shards[self._suffixes[entry.shard_id]])
            shard[entry.offset : entry.offset + entry.size] = data
            memoryview(table)[place] = entry.SerializeToString()
            blocks[block.start] = block.stop + 1
        for start, end in blocks.items():
            struct.pack_into("<I", table, end, checksum(bytes(table[start:end])))
        return {**shards, ".index": table}
