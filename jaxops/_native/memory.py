"""Loads and stores. Whatever a buffer holds, a kernel sees float32."""

import math
from typing import NamedTuple

from jaxops._native.values import Flag, Index, Size, Text, Vector

# dtype -> how LLVM names an element, in a type and in an intrinsic, and its size
_ELEMENTS = {
    "float32": ("float", "f32", 4),
    "bfloat16": ("i16", "i16", 2),
    "int32": ("i32", "i32", 4),
}


class Pointer:
    """A place in a buffer. `count` lanes are read or written there, and nothing past them."""

    def __init__(self, text: Text, name: str, dtype: str = "float32") -> None:
        self.text, self.name, self.dtype = text, name, dtype
        self._element, self._suffix, self.item_bytes = _ELEMENTS[dtype]

    def __str__(self) -> str:
        return self.name

    def _at(self, expression: str) -> "Pointer":
        return Pointer(self.text, self.text.let("ptr", expression), self.dtype)

    def __add__(self, offset: Size) -> "Pointer":
        if isinstance(offset, int) and offset == 0:
            return self
        return self._at(f"getelementptr {self._element}, ptr {self}, i64 {offset}")

    def unless(self, condition: Flag, other: "Pointer") -> "Pointer":
        return self._at(f"select i1 {condition}, ptr {other}, ptr {self}")

    def prefetch(self) -> None:
        """Asks for the cache line. This is no access: any address will do."""
        self.text.call(
            "void", "llvm.prefetch.p0", ("ptr", self), ("i32", 0), ("i32", 2), ("i32", 1)
        )

    def broadcast(self) -> Vector:
        text = self.text
        scalar = text.let(self._element, f"load {self._element}, ptr {self}")
        return self._widened(text.spread(scalar, self._element))

    def integer(self) -> Index:
        """The int32 that is here."""
        text = self.text
        return Index(
            text, text.let("i64", f"sext i32 {text.let('i32', f'load i32, ptr {self}')} to i64")
        )

    def load(self, count: int | None = None) -> Vector:
        """Lanes past `count` are zero."""
        text, wide, count = self.text, self._kind(), count or self.text.lanes
        if self._needs_mask(count):
            function = f"llvm.masked.load.v{text.lanes}{self._suffix}.p0"
            loaded = text.call(wide, function, *self._masked(count), (wide, "zeroinitializer"))
            return self._widened(loaded)
        part = self._kind(count)
        loaded = text.let(part, f"load {part}, ptr {self}, align {self.item_bytes}")
        return self._widened(self._resized(loaded, count, text.lanes))

    def store(self, value: Vector | float, count: int | None = None) -> None:
        text, count = self.text, count or self.text.lanes
        narrowed = self._narrowed(text.vector(value))
        if self._needs_mask(count):
            function = f"llvm.masked.store.v{text.lanes}{self._suffix}.p0"
            text.call("void", function, (self._kind(), narrowed), *self._masked(count))
        else:
            part = self._resized(narrowed, text.lanes, count)
            text.lines.append(
                f"store {self._kind(count)} {part}, ptr {self}, align {self.item_bytes}"
            )

    def store_blend(self, value: Vector) -> None:
        """Stores a blend with what is there, which LLVM would make AVX2's slow masked store."""
        keyword = "volatile" * (self.text.target.name == "avx2")
        self.text.lines.append(f"store {keyword} {value.kind} {value}, ptr {self}, align 4")

    def _kind(self, count: int | None = None) -> str:
        return f"<{count or self.text.lanes} x {self._element}>"

    def _needs_mask(self, count: int) -> bool:
        # Without AVX-512, a few narrower accesses are faster than a masked one.
        return self.text.target.name == "avx512" and count.bit_count() > 1

    def _masked(self, count: int) -> list[tuple[str, object]]:
        mask = self.text.constants("i1", [int(k < count) for k in range(self.text.lanes)])
        return [("ptr", self), ("i32", self.item_bytes), (self.text.bits, mask)]

    def _resized(self, value: str, had: int, wanted: int) -> str:
        if had == wanted:
            return value
        picks = self.text.constants("i32", [min(k, had) for k in range(wanted)])
        old = self._kind(had)
        shuffle = f"shufflevector {old} {value}, {old} zeroinitializer, <{wanted} x i32> {picks}"
        return self.text.let(self._kind(wanted), shuffle)

    def _widened(self, value: str) -> Vector:
        text = self.text
        if self.dtype == "int32":
            value = text.let(text.floats, f"sitofp {text.ints} {value} to {text.floats}")
        elif self.dtype == "bfloat16":
            value = text.let(text.ints, f"zext {self._kind()} {value} to {text.ints}")
            value = text.let(text.ints, f"shl {text.ints} {value}, {text.integers(16)}")
            value = text.let(text.floats, f"bitcast {text.ints} {value} to {text.floats}")
        return Vector(text, value)

    def _narrowed(self, value: Vector) -> str:
        text, kind = self.text, self._kind()
        if self.dtype == "int32":
            return text.let(kind, f"fptosi {text.floats} {value} to {kind}")
        if self.dtype == "float32":
            return value.name
        if text.target.has_bfloat16:
            halves = f"<{text.lanes} x bfloat>"
            rounded = text.call(
                halves, "llvm.x86.avx512bf16.cvtneps2bf16.512", (text.floats, value)
            )
            return text.let(kind, f"bitcast {halves} {rounded} to {kind}")
        high = round_to_bfloat16(value).on_bits(("lshr", 16))
        bits = text.let(text.ints, f"bitcast {text.floats} {high} to {text.ints}")
        return text.let(kind, f"trunc {text.ints} {bits} to {kind}")


def round_to_bfloat16(x: Vector) -> Vector:
    """To the nearest, and on a tie to the even one."""
    odd = x.on_bits(("and", 0x10000), ("or", 0x3F800000)) > 1.0
    rounded = odd.select(x.on_bits(("add", 0x8000)), x.on_bits(("add", 0x7FFF)))
    return x.equals(x).select(rounded, math.nan).on_bits(("and", -0x10000))


class Buffer(NamedTuple):
    """An operand or a result, in row-major order."""

    start: Pointer
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, *indices: Size) -> Pointer:
        """The place of these leading indices."""
        offsets = (index * math.prod(self.shape[k + 1 :]) for k, index in enumerate(indices))
        return self.start + sum(offsets, 0)


class Matrix(NamedTuple):
    """Element `(row, column)` is at `row * stride + column * step`."""

    start: Pointer
    stride: int
    step: int = 1

    def at(self, row: Size, column: Size = 0) -> Pointer:
        return self.start + row * self.stride + column * self.step

    def corner(self, row: Size, column: Size = 0) -> "Matrix":
        """The part from that element on."""
        return self._replace(start=self.at(row, column))

    @property
    def in_halves(self) -> "Matrix":
        """The same rows of memory, holding bfloat16."""
        return Matrix(Pointer(self.start.text, self.start.name, "bfloat16"), 2 * self.stride)

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.step, self.stride)
