"""The values of a kernel. Arithmetic on them writes LLVM instructions."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jaxops._native.target import Target


class Text:
    """The instructions written so far, and the declarations that they need."""

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.floats, self.ints, self.bits = (
            f"<{self.lanes} x {kind}>" for kind in ("float", "i32", "i1")
        )
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.types: list[str] = []  # of each value, by its number

    def name(self, kind: str) -> str:
        self.types.append(kind)
        return f"%v{len(self.types) - 1}"

    def let(self, kind: str, expression: str) -> str:
        name = self.name(kind)
        self.lines.append(f"{name} = {expression}")
        return name

    def call(self, kind: str, function: str, *arguments: tuple[str, Any]) -> str:
        self.declarations[f"declare {kind} @{function}({', '.join(k for k, _ in arguments)})"] = (
            None
        )
        text = f"call {kind} @{function}({', '.join(f'{k} {v}' for k, v in arguments)})"
        if kind != "void":
            return self.let(kind, text)
        self.lines.append(text)
        return ""

    def constants(self, kind: str, items: Sequence[Any]) -> str:
        return "<" + ", ".join(f"{kind} {item}" for item in items) + ">"

    def integers(self, value: int) -> str:
        return f"splat (i32 {value})"

    def vector(self, value: "Vector | float") -> "Vector":
        if isinstance(value, Vector):
            return value
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value))
        return Vector(self, f"splat (float 0x{struct.pack('>d', rounded).hex()})")

    def index(self, size: "Size") -> "Index":
        return size if isinstance(size, Index) else Index(self, str(size))

    def spread(self, scalar: str, kind: str = "float") -> str:
        wide = f"<{self.lanes} x {kind}>"
        one = self.let(wide, f"insertelement {wide} poison, {kind} {scalar}, i32 0")
        return self.let(
            wide, f"shufflevector {wide} {one}, {wide} poison, {self.ints} zeroinitializer"
        )

    def as_vector(self, index: "Size") -> "Vector":
        return Vector(self, self.spread(self.let("float", f"sitofp i64 {index} to float")))

    def lane_numbers(self) -> "Vector":
        return Vector(self, self.constants("float", [f"{k}.0" for k in range(self.lanes)]))


class Value:
    def __init__(self, text: Text, name: str) -> None:
        self.text, self.name = text, name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written")

    @property
    def kind(self) -> str:
        raise NotImplementedError

    def _let(self, expression: str) -> Self:
        return type(self)(self.text, self.text.let(self.kind, expression))


class Flag(Value):
    """One truth value."""

    @property
    def kind(self) -> str:
        return "i1"

    def __and__(self, other: Self) -> Self:
        return self._let(f"and {self.kind} {self}, {other}")

    def __or__(self, other: Self) -> Self:
        return self._let(f"or {self.kind} {self}, {other}")

    def __invert__(self) -> "Flag":
        return self._let(f"xor i1 {self}, true")

    def select(self, chosen: "Vector | float", other: "Vector | float") -> "Vector":
        a, b = self.text.vector(chosen), self.text.vector(other)
        return a._let(f"select {self.kind} {self}, {a.kind} {a}, {a.kind} {b}")


class Index(Value):
    """A signed 64-bit integer. Only those that are not negative may be divided."""

    @property
    def kind(self) -> str:
        return "i64"

    def __add__(self, other: "Size") -> "Index":
        return self if _is(other, 0) else self._let(f"add nsw i64 {self}, {other}")

    def __mul__(self, other: "Size") -> "Index":
        return self if _is(other, 1) else self._let(f"mul nsw i64 {self}, {other}")

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Size") -> "Index":
        return self._let(f"sub nsw i64 {self}, {other}")

    def __rsub__(self, other: int) -> "Index":
        return self._let(f"sub nsw i64 {other}, {self}")

    def __floordiv__(self, other: "Size") -> "Index":
        return self._let(f"udiv i64 {self}, {other}")

    def __mod__(self, other: "Size") -> "Index":
        return self._let(f"urem i64 {self}, {other}")

    def _compare(self, how: str, other: "Size") -> Flag:
        return Flag(self.text, self.text.let("i1", f"icmp {how} i64 {self}, {other}"))

    def __lt__(self, other: "Size") -> Flag:
        return self._compare("slt", other)

    def __gt__(self, other: "Size") -> Flag:
        return self._compare("sgt", other)

    def equals(self, other: "Size") -> Flag:
        return self._compare("eq", other)

    def within(self, stop: "Size") -> Flag:
        """Whether `0 <= self < stop`."""
        return self._compare("ult", stop)


Size = int | Index


def _is(size: Size, number: int) -> bool:
    return isinstance(size, int) and size == number


def least(a: Size, b: Size) -> Size:
    if isinstance(a, Index):
        return Index(a.text, a.text.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b)))
    return min(a, b) if isinstance(b, int) else least(b, a)


class Mask(Flag):
    """A truth value in each lane."""

    @property
    def kind(self) -> str:
        return self.text.bits


class Vector(Value):
    """A float32 in each lane."""

    @property
    def kind(self) -> str:
        return self.text.floats

    def _apply(self, op: str, a: "Vector | float", b: "Vector | float") -> "Vector":
        return self._let(f"{op} {self.kind} {self.text.vector(a)}, {self.text.vector(b)}")

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._apply("fadd contract", self, other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._apply("fmul contract", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._apply("fsub contract", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._apply("fsub contract", other, self)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._apply("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._apply("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return self._let(f"fneg {self.kind} {self}")

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        arguments = [(self.kind, self.text.vector(x)) for x in (self, *others)]
        function = f"llvm.{name}.v{self.text.lanes}f32"
        return Vector(self.text, self.text.call(self.kind, function, *arguments))

    def compare(self, how: str, other: "Vector | float") -> Mask:
        expression = f"fcmp {how} {self.kind} {self}, {self.text.vector(other)}"
        return Mask(self.text, self.text.let(self.text.bits, expression))

    def __lt__(self, other: "Vector | float") -> Mask:
        return self.compare("olt", other)

    def __gt__(self, other: "Vector | float") -> Mask:
        return self.compare("ogt", other)

    def equals(self, other: "Vector | float") -> Mask:
        return self.compare("oeq", other)

    def _bits(self) -> str:
        return self.text.let(self.text.ints, f"bitcast {self.kind} {self} to {self.text.ints}")

    def on_bits(self, *steps: "tuple[str, int | Vector]") -> "Vector":
        """The result of some integer instructions, such as `("shl", 23)`, on each lane's bits."""
        text, bits = self.text, self._bits()
        for op, operand in steps:
            other = text.integers(operand) if isinstance(operand, int) else operand._bits()
            bits = text.let(text.ints, f"{op} {text.ints} {bits}, {other}")
        return self._let(f"bitcast {text.ints} {bits} to {self.kind}")

    def add_pairs(self, a: "Vector", b: "Vector") -> "Vector":
        """Adds two products in each lane, where a lane of `a` or `b` is two bfloat16 values."""
        text, halves = self.text, f"<{2 * self.text.lanes} x bfloat>"
        pairs = [(halves, text.let(halves, f"bitcast {x.kind} {x} to {halves}")) for x in (a, b)]
        function = "llvm.x86.avx512bf16.dpbf16ps.512"
        return Vector(text, text.call(self.kind, function, (self.kind, self), *pairs))

    def shuffle(self, other: "Vector", lanes: Sequence[int]) -> "Vector":
        """Picks from this vector's lanes followed by the other's."""
        picks = f"{self.text.ints} {self.text.constants('i32', lanes)}"
        return self._let(f"shufflevector {self.kind} {self}, {self.kind} {other}, {picks}")

    def fold(self, combine: Any) -> "Vector":
        """All the lanes combined, in every lane."""
        lanes, total = self.text.lanes, self
        for bit in reversed(range(int(math.log2(lanes)))):
            total = combine(total, total.shuffle(total, [k ^ (1 << bit) for k in range(lanes)]))
        return total

    def first_lanes(self, count: int, fill: float) -> "Vector":
        lanes = self.text.lanes
        if count == lanes:
            return self
        picks = [k if k < count else lanes + k for k in range(lanes)]
        return self.shuffle(self.text.vector(fill), picks)

    def as_index(self) -> Index:
        """The first lane, which must hold a whole number."""
        first = self.text.let("float", f"extractelement {self.kind} {self}, i32 0")
        return Index(self.text, self.text.let("i64", f"fptosi float {first} to i64"))


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square of vectors.

    Every shuffle either stays within groups of four lanes or moves whole groups, as the cheap
    instructions do.
    """
    lanes, rows = len(rows), list(rows)
    groups = range(0, lanes, 4)

    def exchange(distance: int, picks: Sequence[int], shift: int) -> None:
        for k in (k for k in range(lanes) if not k & distance):
            a, b = rows[k], rows[k + distance]
            rows[k] = a.shuffle(b, picks)
            rows[k + distance] = a.shuffle(b, [pick + shift for pick in picks])

    exchange(2, [group + k for group in groups for k in (0, lanes, 1, lanes + 1)], 2)
    exchange(1, [group + k for group in groups for k in (0, lanes, 1, lanes + 1)], 2)
    for distance in itertools.takewhile(lambda distance: distance < lanes, (4, 8)):
        exchange(distance, [group + k for group in range(0, 2 * lanes, 8) for k in range(4)], 4)
    return rows
