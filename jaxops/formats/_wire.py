"""Protobuf's encoding, as far as is needed to write a message without copying its tensors."""

import secrets
from collections.abc import Callable

import numpy as np

Buffer = bytes | memoryview

_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}


def read_varint(data: Buffer, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, position


def varint(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def raw_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order, without a copy if it lies so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Payloads:
    """Large `bytes` fields, kept out of a message until it is written.

    Setting a field copies it, and serialising copies the whole message up to three times more. So
    the message holds a short token for each, and its serialised form is called an outline.
    """

    def __init__(self) -> None:
        self._mark = secrets.token_bytes(16)
        self._readers: dict[bytes, Callable[[], Buffer]] = {}

    def token(self, read: Callable[[], Buffer]) -> bytes:
        """What to put in a field whose real contents `read` gives."""
        token = self._mark + varint(len(self._readers))
        self._readers[token] = read
        return token

    def fill(self, outline: bytes) -> list[Buffer]:
        """The pieces of the message with the real contents in place of the tokens."""
        return self._fill(outline, 0, len(outline))

    def _fill(self, outline: bytes, start: int, end: int) -> list[Buffer]:
        if outline.startswith(self._mark, start, end):
            return [self._readers[outline[start:end]]()]
        view, position = memoryview(outline), start
        pieces: list[Buffer] = []
        while position < end:
            tag, position = read_varint(outline, position)
            if tag & 7 == _VARINT:
                position = read_varint(outline, position)[1]
            elif tag & 7 != _DELIMITED:
                position += _FIXED_SIZES.get(tag & 7, 0)
            else:
                length, inside = read_varint(outline, position)
                if outline.find(self._mark, inside, inside + length) >= 0:
                    inner = self._fill(outline, inside, inside + length)
                    pieces += [view[start:position], varint(sum(map(len, inner))), *inner]
                    start = inside + length
                position = inside + length
        return [*pieces, view[start:end]]
