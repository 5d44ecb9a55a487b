"""Gaussian elimination of one larger matrix, in blocks, so that most of it is a matrix product.

The matrix is copied to scratch, and filled up to whole blocks with the identity.
"""

from collections.abc import Callable, Iterator

from jaxops._native import inline
from jaxops._native.code import Code, Variable, ceil_div, round_up
from jaxops._native.lanes import divided, eliminated, nonzero, undo_division
from jaxops._native.memory import Matrix, Pointer
from jaxops._native.products import add_tile, add_to, copy
from jaxops._native.values import Size, Vector, transpose

_WIDE_BLOCKS_FROM = 256  # the order from which halving the passes repays more work in the panels
_SHARED_FROM = 192  # the order from which one matrix can keep several threads busy


def matrices(code: Code, count: int, n: int, cycles: float) -> Iterator[Size]:
    """Each thread takes whole matrices, unless they are large and too few to go round."""
    code.expect(count * cycles)
    few = count % code.threads and count < 4 * code.threads
    if few and n >= _SHARED_FROM:
        yield from code.range(0, count)
        return
    code.threads = min(code.threads, count)
    yield from code.each(count)


class Elimination:
    """Work on matrices of order `n`, which is `size` once they are filled up."""

    def __init__(self, code: Code, n: int) -> None:
        self._code, self._n = code, n
        self._block = 32 if n >= _WIDE_BLOCKS_FROM else 16
        self.size = round_up(n, self._block)
        self._across = min(self._block // code.lanes, code.target.registers // 8)
        self._down = code.target.registers // 2 // self._across

    def load(self, source: Pointer, diagonal: float = 1.0) -> Matrix:
        code, n, a = self._code, self._n, self._code.matrix(self.size, self.size)
        for first, rows in code.cover(n, self._block, shared=True):
            copy(code, Matrix(source, n).corner(first), a.corner(first), rows, n, padded=True)
            for row in code.range(first, first + rows):
                for column in range(round_up(n, code.lanes), self.size, code.lanes):
                    a.at(row, column).store(0.0)
        for row in code.range(n, self.size):
            for column in code.range(0, self.size, code.lanes):
                a.at(row, column).store(0.0)
            a.at(row, row).store(diagonal, 1)
        return a

    def store(self, a: Matrix, to: Pointer, order: Pointer | None = None) -> None:
        """With `order`, row `k` becomes row `order[k]`."""
        code, n = self._code, self._n
        for first, rows in code.cover(n, self._block, shared=True):
            for row in code.range(first, first + rows):
                place = row if order is None else row_of(order, row, n)
                copy(code, a.corner(row), Matrix(to, n).corner(place), 1, n)

    def _transpose(self, source: Matrix, to: Matrix, rows: Size, columns: Size) -> None:
        code = self._code
        for row in code.range(0, rows, code.lanes):
            for column in code.range(0, columns, code.lanes):
                corner, target = source.corner(row, column), to.corner(column, row)
                square = transpose([corner.at(k).load() for k in range(code.lanes)])
                for k, vector in enumerate(square):
                    target.at(k).store(vector)

    def _below(self, k: Size, stop: Size) -> Iterator[tuple[Size, Callable[..., Vector]]]:
        """Each vector of places after `k`, and a `keep(new, old)` that spares its other lanes."""
        code, first = self._code, k // self._code.lanes * self._code.lanes
        yield first, (code.lane_numbers() > code.as_vector(k - first)).select
        for start in code.range(first + code.lanes, stop, code.lanes):
            yield start, lambda new, _: new

    def _subtract(self, c: Matrix, left: Matrix, right: Matrix, rows: Size, depth: Size) -> None:
        """Takes `left @ right` from a column of blocks."""
        code = self._code
        for column in code.range(0, self._block, self._across * code.lanes):
            for row in code.range(0, rows, self._down):
                corner = c.corner(row, column)
                places = [
                    [corner.at(r, v * code.lanes) for v in range(self._across)]
                    for r in range(self._down)
                ]
                tile = [[place.load() for place in line] for line in places]
                parts = left.corner(row), right.corner(0, column)
                for line, values in zip(places, add_tile(code, tile, *parts, depth, subtract=True)):
                    for place, value in zip(line, values):
                        place.store(value)

    def factor(self, a: Matrix) -> Pointer:
        """Leaves the packed factors in `a`, and gives the permutation."""
        code, block, size = self._code, self._block, self.size
        order, swaps, panel = code.scratch(size), code.scratch(block), code.matrix(block, size)
        for start in code.range(0, size, code.lanes):
            (order + start).store(code.lane_numbers() + code.as_vector(start))
        for first in code.range(0, size, block):
            rows, corner = size - first, a.corner(first, first)
            self._transpose(corner, panel, rows, block)
            self._factor_panel(panel, rows, swaps)
            self._transpose(panel, corner, block, rows)
            for k in code.range(0, block):
                _exchange(order + first + k, order + first + (swaps + k).broadcast().as_index(), 1)
            for number in code.each(first // block):
                self._swap_rows(a.corner(first, number * block), swaps)
            for number in code.each(rows // block - 1):
                strip = corner.corner(0, (number + 1) * block)
                self._swap_rows(strip, swaps)
                self._solve_strip(corner, strip)
                self._subtract(
                    strip.corner(block), corner.corner(block), strip, rows - block, block
                )
        return order

    def _swap_rows(self, strip: Matrix, swaps: Pointer) -> None:
        code = self._code
        for k in code.range(0, self._block):
            other = (swaps + k).broadcast().as_index()
            for column in range(0, self._block, code.lanes):
                _exchange(strip.at(k, column), strip.at(other, column), code.lanes)

    def _solve_strip(self, lower: Matrix, strip: Matrix) -> None:
        """Makes the block's rows of the upper factor."""
        code = self._code
        columns = range(0, self._block, code.lanes)
        for top in code.range(0, self._block, 4):
            tile = [[strip.at(top + r, column).load() for column in columns] for r in range(4)]
            tile = add_tile(code, tile, lower.corner(top), strip, top, subtract=True)
            for r in range(4):
                for k in range(r):
                    ratio = lower.at(top + r, top + k).broadcast()
                    tile[r] = [eliminated(x, ratio, y) for x, y in zip(tile[r], tile[k])]
                for column, value in zip(columns, tile[r]):
                    strip.at(top + r, column).store(value)

    def _factor_panel(self, panel: Matrix, rows: Size, swaps: Pointer) -> None:
        """The panel holds a column of the matrix in each of its rows."""
        code, block = self._code, self._block
        for k in code.range(0, block):
            best, found = Variable(code, -1.0), Variable(code, 0.0)
            for start, keep in self._below(k, rows):
                size = keep(abs(panel.at(k, start).load()), -1.0)
                larger = size > best.get()
                best.set(larger.select(size, best.get()))
                found.set(larger.select(code.as_vector(start), found.get()))
            largest = best.get().fold(lambda a, b: (a > b).select(a, b))
            places = best.get().equals(largest).select(found.get() + code.lane_numbers(), 2.0**24)
            below = places.fold(lambda a, b: (a < b).select(a, b))
            chosen = (largest > abs(panel.at(k, k).broadcast())).select(below, code.as_vector(k))
            (swaps + k).store(chosen, 1)
            other = chosen.as_index()
            for j in code.range(0, block):
                _exchange(panel.at(j, k), panel.at(j, other), 1)
            self._eliminate(panel, k, rows)

    def _eliminate(self, panel: Matrix, k: Size, rows: Size) -> None:
        code, pivot = self._code, nonzero(panel.at(k, k).broadcast())
        for start, keep in self._below(k, rows):
            entry = panel.at(k, start).load()
            ratio = divided(entry, pivot)
            panel.at(k, start).store_blend(keep(ratio, entry))
            for j in code.range(k + 1, self._block):
                entry = panel.at(j, start).load()
                changed = eliminated(entry, ratio, panel.at(j, k).broadcast())
                panel.at(j, start).store_blend(keep(changed, entry))

    def pull_back(self, packed: Matrix, change: Matrix) -> None:
        """Turns the factors' cotangent into the permuted matrix's, by undoing `factor`."""
        code, block, size = self._code, self._block, self.size
        panel, by_panel = code.matrix(block, size), code.matrix(block, size)
        upper = code.matrix(size, block)
        for done in code.range(0, size, block):
            first, rows = size - block - done, done + block
            corner, by_corner = packed.corner(first, first), change.corner(first, first)
            rest = by_corner.corner(block, block)
            self._transpose(corner.corner(0, block), upper, block, done)
            self._transpose(corner, panel, rows, block)
            for number in code.each(done // block):
                at = number * block
                # The transposes of the product that `factor` subtracts, in each of its sides.
                self._subtract(by_corner.corner(block + at), rest.corner(at), upper, block, done)
                strip = by_corner.corner(0, block + at)
                self._subtract(strip, panel.corner(0, block), rest.corner(0, at), block, done)
            self._transpose(by_corner, by_panel, rows, block)
            for back in code.range(0, block):
                self._undo_step(block - 1 - back, rows, (corner, by_corner), (panel, by_panel))
            self._transpose(by_panel, by_corner, block, rows)

    def _undo_step(
        self, k: Size, rows: Size, strips: tuple[Matrix, Matrix], panels: tuple[Matrix, Matrix]
    ) -> None:
        """Undoes step `k`'s updates of the block's own rows and columns."""
        code, block, (strip, by_strip), (panel, by_panel) = self._code, self._block, strips, panels
        unread = code.vector(0.0)

        def gathering(place: Pointer) -> Iterator[Variable]:
            total = Variable(code, 0.0)
            yield total
            add_to(place, total.get().fold(Vector.__add__), 1)

        for other in code.range(k + 1, block):
            ratio, above = panel.at(k, other).broadcast(), panel.at(other, k).broadcast()
            for total in gathering(by_panel.at(k, other)):
                for start in code.range(block, rows, code.lanes):
                    primals = unread, ratio, strip.at(k, start).load()
                    cotangent = by_strip.at(other, start).load()
                    _, by_ratio, by_above = inline.pull_back(
                        eliminated, *primals, cotangent=cotangent
                    )
                    total.set(total.get() + by_ratio)
                    add_to(by_strip.at(k, start), by_above)
            for total in gathering(by_panel.at(other, k)):
                for start, keep in self._below(k, rows):
                    primals = unread, panel.at(k, start).load(), above
                    cotangent = by_panel.at(other, start).load()
                    _, by_ratio, by_above = inline.pull_back(
                        eliminated, *primals, cotangent=cotangent
                    )
                    total.set(total.get() + keep(by_above, unread))
                    add_to(by_panel.at(k, start), keep(by_ratio, unread))
        pivot = nonzero(panel.at(k, k).broadcast())
        for total in gathering(by_panel.at(k, k)):
            for start, keep in self._below(k, rows):
                cotangent = by_panel.at(k, start).load()
                by_entry, by_pivot = undo_division(panel.at(k, start).load(), pivot, cotangent)
                by_panel.at(k, start).store_blend(keep(by_entry, cotangent))
                total.set(total.get() + keep(by_pivot, unread))


def _exchange(first: Pointer, second: Pointer, count: int) -> None:
    a, b = first.load(count), second.load(count)
    first.store(b, count)
    second.store(a, count)


def row_of(order: Pointer, k: Size, n: int) -> Size:
    """`order[k]`, kept inside the matrix, since a caller may have made the permutation up."""
    row = (order + k).broadcast()
    return ((row > -1.0) & (row < float(n))).select(row, 0.0).as_index()


def substitute(
    code: Code,
    packed: Matrix,
    order: Pointer,
    b: Matrix,
    x: Matrix,
    shape: tuple[int, int],
    transposed: bool,
) -> None:
    """The `x` of `a @ x = b` or of `a.T @ x = b`, from the factors of `a`."""
    (n, columns), factors = shape, packed.transposed if transposed else packed
    across = min(ceil_div(columns, code.lanes), code.target.registers // 8)
    for first, count in code.cover(columns, across * code.lanes, shared=True):
        work = code.matrix(n, count)
        for i in code.range(0, n):
            source = b.corner(i if transposed else row_of(order, i, n), first)
            copy(code, source, work.corner(i), 1, count, padded=True)
        for lower in True, False:
            _triangular(code, factors, work, (n, count), lower=lower, unit=lower != transposed)
        for i in code.range(0, n):
            copy(
                code,
                work.corner(i),
                x.corner(row_of(order, i, n) if transposed else i, first),
                1,
                count,
            )


def _triangular(
    code: Code, factors: Matrix, x: Matrix, shape: tuple[int, int], *, lower: bool, unit: bool
) -> None:
    n, columns = shape[0], range(0, shape[1], code.lanes)
    if not lower:  # read from the last row and column back, it is a lower triangle too
        factors = Matrix(factors.at(n - 1, n - 1), -factors.stride, -factors.step)
        x = Matrix(x.at(n - 1), -x.stride)
    for top, height in code.cover(n, 8 if len(columns) == 1 else 4):
        tile = [[x.at(top + r, column).load() for column in columns] for r in range(height)]
        tile = add_tile(code, tile, factors.corner(top), x, top, subtract=True)
        diagonal = factors.corner(top, top)
        for r in range(height):
            for k in range(r):
                ratio = diagonal.at(r, k).broadcast()
                tile[r] = [eliminated(entry, ratio, y) for entry, y in zip(tile[r], tile[k])]
            if not unit:
                tile[r] = [divided(entry, diagonal.at(r, r).broadcast()) for entry in tile[r]]
            for column, value in zip(columns, tile[r]):
                x.at(top + r, column).store(value)
