"""LevelDB's table file, which a checkpoint's index is: sorted keys and values, in blocks."""

import struct
from collections.abc import Iterable, Iterator

import cramjam
import google_crc32c

from jaxops.formats._wire import Buffer, read_varint, varint
from jaxops.graph.ir._errors import ModelError

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

_FOOTER_SIZE = 48
_BLOCK_SIZE = 2**18
_PLAIN, _SNAPPY = 0, 1
# Snappy cannot expand data by more, nor can keys that share prefixes, as TensorFlow writes them.
_MAX_EXPANSION = 32
_CHUNK = 2**20

Row = tuple[bytes, bytes]


class Damaged(ModelError):
    """Says what is wrong, for a caller that knows with which file."""


def checksum(*parts: Buffer) -> int:
    """CRC-32C, masked as LevelDB does."""
    crc = 0
    for part in parts:
        for start in range(0, len(part), _CHUNK):  # the library may take only `bytes`, so it copies
            crc = google_crc32c.extend(crc, bytes(part[start : start + _CHUNK]))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(table: bytes) -> Iterator[Row]:
    if len(table) < _FOOTER_SIZE or not table.endswith(TABLE_MAGIC):
        raise Damaged("it is cut short, or is no index at all")
    _, position = _handle(table, len(table) - _FOOTER_SIZE)
    end = 0
    for _, handle in _rows(_block(table, _handle(table, position)[0])):
        place, _ = _handle(handle, 0)
        if place.start < end:
            raise Damaged("its blocks overlap")
        end = place.stop
        yield from _rows(_block(table, place))


def _handle(data: bytes, position: int) -> tuple[slice, int]:
    """Where a block lies, and the position after the numbers that say so."""
    start, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return slice(start, start + size), position


def _block(table: bytes, place: slice) -> bytes:
    compression, expected = struct.unpack_from("<BI", table, place.stop)
    if checksum(table[place.start : place.stop + 1]) != expected:
        raise Damaged("its checksum does not match")
    block = table[place]
    if compression == _PLAIN:
        return block
    if compression != _SNAPPY:
        raise ModelError(f"it uses compression method {compression}, and jaxops knows only Snappy")
    if read_varint(block, 0)[0] > _MAX_EXPANSION * len(block):
        raise Damaged("a compressed block claims more than it can hold")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError:
        raise Damaged("a compressed block is garbled") from None


def _rows(block: bytes) -> Iterator[Row]:
    (restarts,) = struct.unpack("<I", block[-4:])
    position, key, budget = 0, b"", _MAX_EXPANSION * len(block)
    while position < len(block) - 4 * (restarts + 1):
        shared, position = read_varint(block, position)
        own, position = read_varint(block, position)
        size, position = read_varint(block, position)
        budget -= shared + own
        if budget < 0 or position + own + size > len(block):
            raise Damaged("an entry is too long")
        key = key[:shared] + block[position : position + own]
        position += own + size
        yield key, block[position - size : position]


def write_table(rows: Iterable[Row]) -> bytes:
    """The file for rows that are sorted by key. Like TensorFlow today, it does not compress."""
    table, index, pending, size = bytearray(), [], [], 0
    for row in rows:
        if size >= _BLOCK_SIZE:
            index.append((pending[-1][0], _append_block(table, pending)))
            pending, size = [], 0
        pending.append(row)
        size += sum(map(len, row))
    index.append((pending[-1][0], _append_block(table, pending)))
    handles = _append_block(table, []) + _append_block(table, index)  # the first is for metadata
    return bytes(table) + handles.ljust(_FOOTER_SIZE - len(TABLE_MAGIC), b"\0") + TABLE_MAGIC


def _append_block(table: bytearray, rows: Iterable[Row]) -> bytes:
    """Gives the block's handle. No key shares a prefix, so a search may restart at any."""
    block, restarts = bytearray(), []
    for key, value in rows:
        restarts.append(len(block))
        block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
    restarts = restarts or [0]
    block += struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), _PLAIN)
    handle = varint(len(table)) + varint(len(block) - 1)
    table += block + struct.pack("<I", checksum(bytes(block)))
    return handle
