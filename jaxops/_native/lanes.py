"""Small matrices, one in each lane of a vector, and Gaussian elimination on them.

No lane branches: a pivot row is chosen by blending. A matrix's every entry is a vector in scratch.
"""

import copy
from collections.abc import Iterable, Iterator

from jaxops._native import inline
from jaxops._native.code import Code, Variable, ceil_div
from jaxops._native.memory import Buffer, Pointer
from jaxops._native.values import Size, Vector, least, transpose

_UNROLLED = 4
_BAND = 4
_ITEM_CYCLES = 20_000


def eliminated(entry: Vector, ratio: Vector, above: Vector) -> Vector:
    """The one update that elimination and substitution make. It is traced by JAX too."""
    return entry - ratio * above


def divided(entry: Vector, pivot: Vector) -> Vector:
    return entry / pivot


def nonzero(pivot: Vector) -> Vector:
    """Under a zero pivot all is zero already, and stays so, as in LAPACK."""
    return pivot.equals(0.0).select(1.0, pivot)


def groups(code: Code, count: int, cycles: int) -> Iterator["Group"]:
    """Vectors of matrices. The last overlaps the one before it, on the same thread."""
    total = ceil_div(count, code.lanes)
    code.expect(total * cycles)
    size = ceil_div(_ITEM_CYCLES, cycles)
    items = max(1, count // code.lanes // size)
    for item in code.each(items):
        start, stop = code.part(item, items, count // code.lanes)
        stop = stop + (total - count // code.lanes) * ((item + 1) // items)
        for number in code.range(start, stop):
            first = least(number * code.lanes, max(count - code.lanes, 0))
            yield Group(code, first, min(count, code.lanes))


class Group:
    """`count` rows of the batch, from `first` on. Spare lanes repeat the last."""

    def __init__(self, code: Code, first: Size, count: int) -> None:
        self.code, self._first, self._count = code, first, count

    def empty(self, rows: int, columns: int) -> "Matrices":
        return Matrices(self.code, rows, columns)

    def load(self, buffer: Buffer) -> "Matrices":
        code, (rows, columns) = self.code, (*buffer.shape[1:], 1, 1)[:2]
        matrices, size, start = self.empty(rows, columns), rows * columns, buffer.at(self._first)
        if size == 1:
            matrices[0, 0] = start.load(self._count)
            return matrices
        for offset, count in code.vectors(size):
            corner = start + offset
            lanes = (min(lane, self._count - 1) for lane in range(code.lanes))
            square = transpose([(corner + lane * size).load(count) for lane in lanes])
            for k in range(count):
                matrices[0, offset + k] = square[k]
        return matrices

    def store(self, matrices: "Matrices", buffer: Buffer) -> None:
        code, size, start = self.code, matrices.rows * matrices.columns, buffer.at(self._first)
        if size == 1:
            start.store(matrices[0, 0], self._count)
            return
        for offset, count in code.vectors(size):
            square = [matrices[0, offset + k] for k in range(count)]
            square += [Vector(code, "poison")] * (code.lanes - count)
            corner = start + offset
            for lane, vector in enumerate(transpose(square)[: self._count]):
                (corner + lane * size).store(vector, count)


class Matrices:
    def __init__(self, code: Code, rows: int, columns: int) -> None:
        self.code, self.rows, self.columns = code, rows, columns
        self._tiny, self._strides = max(rows, columns) <= _UNROLLED, (columns, 1)
        # On the stack and never indexed at run time, tiny matrices stay in registers.
        self._start = (
            Pointer(code, code.on_stack(f"[{rows * columns} x {code.floats}]"))
            if self._tiny
            else code.scratch(rows * columns * code.lanes)
        )

    def __getitem__(self, place: tuple[Size, Size]) -> Vector:
        return self._at(*place).load()

    def __setitem__(self, place: tuple[Size, Size], value: Vector | float) -> None:
        self._at(*place).store(value)

    def _at(self, row: Size, column: Size) -> Pointer:
        return self._start + (row * self._strides[0] + column * self._strides[1]) * self.code.lanes

    @property
    def transposed(self) -> "Matrices":
        """The same memory."""
        view = copy.copy(self)
        view.rows, view.columns, view._strides = self.columns, self.rows, self._strides[::-1]
        return view

    def span(self, start: Size, stop: Size) -> Iterable[Size]:
        """A range, which is unrolled if the matrices are tiny."""
        if self._tiny and isinstance(start, int) and isinstance(stop, int):
            return range(start, stop)
        return self.code.range(start, stop)

    def backwards(self, start: Size, stop: Size) -> Iterator[Size]:
        return (start + stop - 1 - k for k in self.span(start, stop))

    def bands(self, start: Size, stop: int) -> Iterator[list[Size]]:
        """The columns from `start` on, a few at a time, so that one loop over rows serves them."""
        if isinstance(start, int):
            yield from (
                [first + start + k for k in range(size)]
                for first, size in self.code.cover(max(stop - start, 0), _BAND)
            )
            return
        whole = stop - (stop - start) % _BAND
        for first in self.code.range(start, whole, _BAND):
            yield [first + k for k in range(_BAND)]
        yield from ([column] for column in self.code.range(whole, stop))

    def number(self, index: Size) -> Vector:
        code = self.code
        return code.vector(float(index)) if isinstance(index, int) else code.as_vector(index)

    def numbered(self, start: Size, stop: Size) -> Iterator[tuple[Size, Vector]]:
        """`span`, with each index in every lane too."""
        counter = Variable(self.code, self.number(start))
        for index in self.span(start, stop):
            number = counter.get()
            yield index, number
            counter.set(number + 1.0)

    def swap_rows(self, k: Size, other: Vector, start: Size = 0) -> None:
        """Exchanges row `k` with the row, at or below it, that each lane of `other` names."""
        for band in self.bands(start, self.columns):
            old = [self[k, j] for j in band]
            new = [Variable(self.code, value) for value in old]
            for i, number in self.numbered(k + 1, self.rows):
                chosen = other.equals(number)
                for j, upper, found in zip(band, old, new):
                    lower = self[i, j]
                    found.set(chosen.select(lower, found.get()))
                    place = self._at(i, j)
                    (place.store if self._tiny else place.store_blend)(chosen.select(upper, lower))
            for j, found in zip(band, new):
                self[k, j] = found.get()


def factor(a: Matrices, *, complete: bool = False) -> Matrices:
    """Leaves the packed factors in `a`, and gives the row that each step exchanged with its own.

    With `complete` pivoting, the second column holds the column that it exchanged.
    """
    code, n = a.code, a.rows
    swaps = Matrices(code, n, 1 + complete)
    for column in range(swaps.columns):
        swaps[n - 1, column] = float(n - 1)
    for k in a.span(0, n - 1):
        best = Variable(code, abs(a[k, k]))
        row, column = Variable(code, a.number(k)), Variable(code, a.number(k))
        for i, down in a.numbered(k if complete else k + 1, n):
            for j, across in a.numbered(k, n) if complete else [(k, column.get())]:
                size = abs(a[i, j])
                larger = size > best.get()
                for variable, value in (best, size), (row, down), (column, across):
                    variable.set(larger.select(value, variable.get()))
        swaps[k, 0] = row.get()
        a.swap_rows(k, row.get())
        if complete:
            swaps[k, 1] = column.get()
            a.transposed.swap_rows(k, column.get())
        pivot = nonzero(a[k, k])
        for i in a.span(k + 1, n):
            a[i, k] = divided(a[i, k], pivot)
        for band in a.bands(k + 1, n):
            above = [a[k, j] for j in band]
            for i in a.span(k + 1, n):
                ratio = a[i, k]
                for j, value in zip(band, above):
                    a[i, j] = eliminated(a[i, j], ratio, value)
    return swaps


def pull_back(packed: Matrices, change: Matrices) -> None:
    """Turns the factors' cotangent into the permuted matrix's, undoing one update at a time."""
    code, n, unread = packed.code, packed.rows, packed.code.vector(0.0)
    for k in packed.backwards(0, n - 1):
        for band in packed.bands(k + 1, n):
            above = [(j, packed[k, j], Variable(code, change[k, j])) for j in band]
            for i in packed.span(k + 1, n):
                ratio, total = packed[i, k], change[i, k]
                for j, value, upper in above:
                    _, by_ratio, by_above = inline.pull_back(
                        eliminated, unread, ratio, value, cotangent=change[i, j]
                    )
                    total = total + by_ratio
                    upper.set(upper.get() + by_above)
                change[i, k] = total
            for j, _, upper in above:
                change[k, j] = upper.get()
        pivot, total = nonzero(packed[k, k]), Variable(code, change[k, k])
        for i in packed.span(k + 1, n):
            change[i, k], by_pivot = undo_division(packed[i, k], pivot, change[i, k])
            total.set(total.get() + by_pivot)
        change[k, k] = total.get()


def undo_swaps(a: Matrices, swaps: Matrices) -> None:
    for column, matrices in zip(range(swaps.columns), (a, a.transposed)):
        for k in a.backwards(0, a.rows - 1):
            matrices.swap_rows(k, swaps[k, column])


def undo_division(ratio: Vector, pivot: Vector, cotangent: Vector) -> list[Vector]:
    """The cotangents of the entry and of the pivot that gave this ratio.

    They are taken at a pivot scaled to 1, whose square can neither overflow nor vanish.
    """
    return inline.pull_back(divided, ratio, ratio.text.vector(1.0), cotangent=cotangent / pivot)


def permutation(swaps: Matrices) -> Matrices:
    order = Matrices(swaps.code, swaps.rows, 1)
    for i, number in order.numbered(0, order.rows):
        order[i, 0] = number
    for k in order.span(0, order.rows - 1):
        order.swap_rows(k, swaps[k, 0])
    return order


def permuted(b: Matrices, order: Matrices, *, inverse: bool = False) -> Matrices:
    """`b[order]`, or the `x` of `x[order] = b`."""
    result = Matrices(b.code, b.rows, b.columns)
    for band in b.bands(0, b.columns):
        for i, wanted in order.numbered(0, b.rows):
            found, source = [Variable(b.code, float("nan")) for _ in band], order[i, 0]
            for k, number in order.numbered(0, b.rows):
                chosen = order[k, 0].equals(wanted) if inverse else source.equals(number)
                for j, variable in zip(band, found):
                    variable.set(chosen.select(b[k, j], variable.get()))
            for j, variable in zip(band, found):
                result[i, j] = variable.get()
    return result


def substitute(packed: Matrices, order: Matrices, b: Matrices, transposed: bool) -> Matrices:
    """The `x` of `a @ x = b` or of `a.T @ x = b`, from the factors of `a`."""
    n, x = packed.rows, b if transposed else permuted(b, order)
    factors = packed.transposed if transposed else packed
    for band in x.bands(0, x.columns):
        for lower in True, False:
            for k in packed.span(0, n) if lower else packed.backwards(0, n):
                known = [x[k, j] for j in band]
                if lower == transposed:
                    known = [divided(value, factors[k, k]) for value in known]
                    for j, value in zip(band, known):
                        x[k, j] = value
                for i in packed.span(k + 1, n) if lower else packed.span(0, k):
                    for j, value in zip(band, known):
                        x[i, j] = eliminated(x[i, j], factors[i, k], value)
    return permuted(x, order, inverse=True) if transposed else x
