"""Matrix products, in tiles that stay in registers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxops._native.code import Code, Variable, ceil_div, round_up
from jaxops._native.memory import Buffer, Matrix, Pointer
from jaxops._native.values import Flag, Index, Size, Vector, transpose

TALLEST = 6  # rows in a tile. With four vectors across, that is 24 sums in 32 registers.
_BLOCK = 8192  # values that a thread fills or adds up at a time

Tile = list[list[Vector]]
Place = Callable[[Size, Size, int], Vector | float]  # (row, column, lanes) -> a vector there
Finish = Callable[[Size, Size, int, Vector], None]


def panel_width(code: Code, shape: tuple[int, int], *, shared: bool = False) -> int:
    """The columns in a tile, for a result of this shape. Each sum and operand needs a register."""
    height, vectors = (
        ceil_div(shape[0], ceil_div(shape[0], TALLEST)),
        ceil_div(shape[1], code.lanes),
    )
    threads = code.threads if shared else 1

    def cycles(across: int) -> int:
        """For the busiest thread. A narrow tile waits for its own sums."""
        widths = [min(across, vectors - first) for first in range(0, vectors, across)]
        return sum(max(n * height, 8) + 1 for n in widths[: ceil_div(len(widths), threads)])

    most = min((code.target.registers - 1) // (height + 1), vectors, 8)
    return code.lanes * min(range(most, 0, -1), key=cycles)


def add_tile(
    code: Code, tile: Tile, left: Matrix, right: Matrix, depth: Size, *, subtract: bool = False
) -> Tile:
    """`tile + left @ right`. Whole vectors are read from `right`."""
    sums = [[Variable(code, value) for value in row] for row in tile]
    for k in code.range(0, depth):
        row, column = right.at(k), left.at(0, k)
        across = [(row + v * code.lanes).load() for v in range(len(sums[0]))]
        for r, totals in enumerate(sums):
            x = (column + r * left.stride).broadcast()
            for total, y in zip(totals, across):
                total.set(total.get() - x * y if subtract else total.get() + x * y)
    return [[total.get() for total in row] for row in sums]


class Panels(NamedTuple):
    """The right side of a product, in panels of `width` columns.

    The panel that starts at column `c` is `matrix` from the address `c * spacing` on.
    """

    matrix: Matrix
    width: int
    spacing: int = 1

    def at(self, column: Size) -> Matrix:
        return self.matrix._replace(start=self.matrix.start + column * self.spacing)


def pack(code: Code, source: Matrix, depth: int, columns: int, width: int) -> Panels:
    """A copy in which each panel is in one piece, and is read in order."""
    panels = Panels(Matrix(code.scratch(round_up(columns, width) * depth), width), width, depth)
    for first, size in code.cover(columns, width, shared=True):
        if source.step == 1:
            copy(code, source.corner(0, first), panels.at(first), depth, size, padded=True)
        else:
            part = source.transposed.corner(first)
            copy_transposed(code, part, panels.at(first), size, depth)
    return panels


def copy(
    code: Code, source: Matrix, to: Matrix, rows: Size, columns: int, *, padded: bool = False
) -> None:
    """With `padded`, the copy's rows are filled up to whole vectors with zeros."""
    for row in code.range(0, rows):
        for column, count in code.vectors(columns):
            to.at(row, column).store(source.at(row, column).load(count), None if padded else count)


def copy_transposed(code: Code, source: Matrix, to: Matrix, rows: int, columns: int) -> None:
    """The copy's rows are filled up to whole vectors with zeros."""
    for row, height in code.vectors(rows):
        for column, count in code.vectors(columns):
            corner, target = source.corner(row, column), to.corner(column, row)
            square = [corner.at(r).load(count) for r in range(height)]
            square += [code.vector(0.0)] * (code.lanes - height)
            for k, vector in enumerate(transpose(square)[:count]):
                target.at(k).store(vector)


def fill(code: Code, start: Pointer, size: int, value: float = 0.0) -> None:
    for offset, count in code.vectors(size):
        (start + offset).store(value, count)


class Term(NamedTuple):
    left: Matrix
    right: Panels
    depth: Size


def multiply(
    code: Code,
    term: Term,
    shape: tuple[int, int],
    start: Place,
    finish: Finish,
    *,
    rows: Size | None = None,
    shared: bool = False,
) -> None:
    """Hands each vector of `start + left @ right` to `finish`.

    Args:
        shape: The rows and the columns of the result.
        rows: How many of the rows are wanted, if that is known only at run time. The others may
            still be read from `left` and `start`.
        shared: Whether the threads share out the panels.
    """
    lanes, left, right = code.lanes, term.left, term.right
    for first, size in code.cover(shape[1], right.width, shared=shared):
        panel = right.at(first)
        across = [(first + c, min(lanes, size - c)) for c in range(0, size, lanes)]
        for top, height in _row_tiles(code, shape[0]):
            with code.when(_wanted(top, rows)):
                down = [top + r for r in range(height)]
                tile = [[code.vector(start(row, *place)) for place in across] for row in down]
                tile = add_tile(code, tile, left.corner(top), panel, term.depth)
                for row, vectors in zip(down, tile):
                    with code.when(_wanted(row, rows)):
                        for place, vector in zip(across, vectors):
                            finish(row, *place, vector)


def _wanted(row: Size, rows: Size | None) -> Flag | bool:
    return rows > row if isinstance(rows, Index) else rows is None or row < rows


def _row_tiles(code: Code, rows: int) -> Iterator[tuple[Size, int]]:
    """Tiles of nearly equal height, since a flat one cannot keep the processor busy."""
    short, taller = divmod(rows, ceil_div(rows, TALLEST))
    boundary = taller * (short + 1)
    yield from ((top, short + 1) for top in code.range(0, boundary, short + 1))
    yield from ((top, short) for top in code.range(boundary, rows, short))


class Total:
    """A float32 result that is a sum over the batch.

    Each share of the work adds to a copy of its own, so that the order of the additions, and with
    it every bit of the result, is the same on each call.
    """

    def __init__(self, code: Code, result: Buffer, shares: int) -> None:
        self._code, self._result, self._shares = code, result.start, shares
        self._columns = result.shape[-1]
        self._size = result.size
        self._spacing = round_up(self._size, 32)
        self._copies = code.scratch((shares - 1) * self._spacing)
        if shares == 1 and self._size > _BLOCK:
            for first, size in code.cover(self._size, _BLOCK, shared=True):
                fill(code, self._result + first, size)
        else:
            for share in code.each(shares) if self._size > _BLOCK else code.range(0, shares):
                fill(code, self.of(share).start, self._size)

    def of(self, share: Size) -> Matrix:
        if isinstance(share, int):
            start = self._copies + (share - 1) * self._spacing if share else self._result
        else:
            start = (self._copies + (share - 1) * self._spacing).unless(share < 1, self._result)
        return Matrix(start, self._columns)

    def add_outer(
        self, share: Size, left: Matrix, right: Matrix, rows: Size, *, shared: bool = False
    ) -> None:
        """Adds `left.T @ right`, the transpose of a product in its right side."""
        code, sums, height = self._code, self.of(share), self._size // self._columns
        shape = height, self._columns
        multiply(
            code,
            Term(left.transposed, Panels(right, panel_width(code, shape, shared=shared)), rows),
            shape,
            lambda row, column, count: sums.at(row, column).load(count),
            lambda row, column, count, value: sums.at(row, column).store(value, count),
            shared=shared,
        )

    def close(self) -> None:
        code = self._code
        for first, size in code.cover(self._size, _BLOCK, shared=True) if self._shares > 1 else ():
            for share in code.range(0, self._shares - 1):
                other = self._copies + share * self._spacing + first
                for offset, count in code.vectors(size):
                    add_to(self._result + first + offset, (other + offset).load(count), count)


def add_to(place: Pointer, value: Vector, count: int | None = None) -> None:
    place.store(place.load(count) + value, count)
