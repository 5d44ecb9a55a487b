"""A kernel's control flow, threads and scratch memory.

Loops are Python iterators: the body of `for i in code.range(n)` runs once, to write the loop.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

from jaxops._native.memory import Matrix, Pointer
from jaxops._native.target import Target
from jaxops._native.values import Flag, Index, Size, Text, Vector, least

LINE = 16  # float32 values in a cache line
_CYCLES_PER_THREAD = 60_000  # less work than this does not repay waking a thread


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return ceil_div(total, size) * size


class Variable:
    """A vector that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, code: "Code", value: Vector | float) -> None:
        self._place = Pointer(code, code.on_stack(code.floats))
        self.set(value)

    def get(self) -> Vector:
        return self._place.load()

    def set(self, value: Vector | float) -> None:
        self._place.store(value)


class Stream:
    """Memory that is needed soon. A loop that is busy computing asks for it a bit at a time."""

    def __init__(self, code: "Code", start: Pointer, elements: float, turns: int) -> None:
        self._code, self._place = code, code.on_stack("ptr")
        self._bytes = min(math.ceil(elements * start.item_bytes / turns), 2 * 4 * LINE)
        code.lines.append(f"store ptr {start}, ptr {self._place}")

    def advance(self) -> None:
        code = self._code
        here = Pointer(code, code.let("ptr", f"load ptr, ptr {self._place}"))
        for offset in range(0, self._bytes, 4 * LINE):
            (here + offset // 4).prefetch()
        following = code.let("ptr", f"getelementptr i8, ptr {here}, i64 {self._bytes}")
        code.lines.append(f"store ptr {following}, ptr {self._place}")


class _Arena:
    """Scratch memory, given out and taken back like a stack."""

    def __init__(self, start: Pointer) -> None:
        self.start, self.used, self.size = start, 0, 0

    def take(self, floats: int) -> Pointer:
        place = self.start + self.used
        self.used += round_up(floats, LINE)
        self.size = max(self.size, self.used)
        return place


class Code(Text):
    """The function `@run(table, team)`, where `table` holds the buffers' addresses.

    Attributes:
        threads: How many threads `each` would use at this point of the code.
    """

    def __init__(self, target: Target, buffers: int) -> None:
        super().__init__(target)
        self.threads, self.team_size = target.threads, 1
        self._functions: list[str] = []
        self._stack: list[str] = []
        self._labels = 0
        self._arena = _Arena(self.address(buffers))

    def address(self, slot: int, dtype: str = "float32") -> Pointer:
        entry = self.let("ptr", f"getelementptr ptr, ptr %table, i64 {slot}")
        return Pointer(self, self.let("ptr", f"load ptr, ptr {entry}"), dtype)

    def on_stack(self, kind: str) -> str:
        name = self.name("ptr")
        self._stack.append(f"{name} = alloca {kind}")
        return name

    def scratch(self, floats: int) -> Pointer:
        """Uninitialised memory. Inside `each` it is the thread's own, and lasts for one item."""
        return self._arena.take(floats)

    def matrix(self, rows: int, columns: int) -> Matrix:
        """Scratch rows of whole vectors, an odd number of lines apart to share out the cache."""
        lines = ceil_div(columns, LINE)
        stride = LINE * (lines if lines < 4 else lines | 1)
        return Matrix(self.scratch(rows * stride), stride)

    @property
    def scratch_size(self) -> int:
        return self._arena.size

    def expect(self, cycles: float) -> None:
        """Leaves out the threads that this much work would not repay, unless they are in use."""
        if self.team_size == 1:
            self.threads = max(1, min(self.threads, int(cycles / _CYCLES_PER_THREAD)))

    def _label(self) -> str:
        self._labels += 1
        return f"block{self._labels}"

    @contextmanager
    def when(self, condition: Flag | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        then, end = self._label(), self._label()
        self.lines.append(f"br i1 {str(condition).lower()}, label %{then}, label %{end}\n{then}:")
        yield
        self.lines.append(f"br label %{end}\n{end}:")

    def range(self, start: Size, stop: Size, step: int = 1) -> Iterator[Size]:
        """As Python's, for a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield from range(start, stop, step)
            return
        counter, head = self.on_stack("i64"), self._label()
        self.lines.append(f"store i64 {start}, ptr {counter}\nbr label %{head}\n{head}:")
        index = Index(self, self.let("i64", f"load i64, ptr {counter}"))
        body, end = self._label(), self._label()
        self.lines.append(f"br i1 {index < stop}, label %{body}, label %{end}\n{body}:")
        yield index
        self.lines.append(f"store i64 {index + step}, ptr {counter}\nbr label %{head}\n{end}:")

    def cover(self, total: int, size: int, *, shared: bool = False) -> Iterator[tuple[Size, int]]:
        """The start and the length of each block of `size`, and of a shorter one at the end."""
        whole, rest = divmod(total, size)
        if not (shared and self.threads > 1 and total > size):
            yield from ((start, size) for start in self.range(0, whole * size, size))
            yield from [(whole * size, rest)] * bool(rest)
            return
        for block in self.each(whole + bool(rest)):
            with self.when(not rest or block < whole):
                yield block * size, size
            if rest:
                with self.when(block > whole - 1):
                    yield whole * size, rest

    def vectors(self, total: int) -> Iterator[tuple[Size, int]]:
        return self.cover(total, self.lanes)

    def part(self, share: Size, shares: int, total: Size) -> tuple[Size, Size]:
        """Where one of some nearly equal shares starts and stops."""
        return share * total // shares, (share + 1) * total // shares

    def blocks(self, start: Size, stop: Size, size: int) -> Iterator[tuple[Size, Size]]:
        """`cover` with one copy of the body, in which the length may be known only at run time."""
        even = isinstance(start, int) and isinstance(stop, int) and (stop - start) % size == 0
        for first in self.range(start, stop, size):
            yield first, size if even else least(stop - first, size)

    def each(self, count: Size) -> Iterator[Size]:
        """`range(0, count)` on all threads, in any order. It ends when every item is done.

        A thread starts on the same part of the range each time, so it finds its data in its cache.
        """
        if self.threads == 1 or (isinstance(count, int) and count <= 1):
            used = self._arena.used
            yield from self.range(0, count)
            self._arena.used = used
            return
        threads, outer = self.threads, (self.lines, self._stack, self._arena)
        self.team_size = threads
        free = self._arena.start + self._arena.used
        first_inner = len(self.types)
        own = self.name("ptr")
        self.threads, self.lines, self._stack = 1, [], []
        arena = self._arena = _Arena(Pointer(self, own))
        yield Index(self, "%item")
        body = "\n".join(
            [
                *self._stack,
                f"%offset = mul i64 %thread, {arena.size}",
                f"{own} = getelementptr float, ptr {free}, i64 %offset",
                *self.lines,
            ]
        )
        self.threads, (self.lines, self._stack, self._arena) = threads, outer
        self._arena.size = max(self._arena.size, self._arena.used + threads * arena.size)
        self._fork(body, first_inner, count)

    def _fork(self, body: str, first_inner: int, count: Size) -> None:
        """Makes a function of the body, and passes it the outer values that it uses."""
        outer = sorted(k for k in map(int, set(re.findall(r"%v(\d+)", body))) if k < first_inner)
        record = "{" + ", ".join(self.types[k] for k in outer) + "}"
        shared, function, loads = self.on_stack(record), f"@item{len(self._functions)}", []
        for field, k in enumerate(outer):
            place = self.let("ptr", f"getelementptr {record}, ptr {shared}, i32 0, i32 {field}")
            self.lines.append(f"store {self.types[k]} %v{k}, ptr {place}")
            loads.append(f"%field{field} = getelementptr {record}, ptr %shared, i32 0, i32 {field}")
            loads.append(f"%v{k} = load {self.types[k]}, ptr %field{field}")
        signature = f"internal void {function}(ptr %shared, i64 %item, i64 %thread)"
        self._functions.append(_function(signature, [*loads, body]))
        self.lines.append(f"call void @fork(ptr %team, ptr {function}, ptr {shared}, i64 {count})")

    def finish(self) -> str:
        run = _function("void @run(ptr %table, ptr %team)", [*self._stack, *self.lines])
        return "\n".join([*self.declarations, *self._functions, run])


def _function(signature: str, lines: list[str]) -> str:
    attributes = 'noinline nounwind "min-legal-vector-width"="512"'
    return "\n".join([f"define {signature} {attributes} {{", *lines, "ret void\n}"])
