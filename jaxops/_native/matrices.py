"""The kernels of linear algebra, on `(batch, n, n)`: in lanes if small, and else in blocks."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp

from jaxops._native import blocked, inline, lanes, maths
from jaxops._native.code import Code, Variable
from jaxops._native.kernel import Kernel, Spec
from jaxops._native.lanes import Matrices
from jaxops._native.memory import Buffer, Matrix
from jaxops._native.products import copy
from jaxops._native.target import LARGEST_IN_LANES
from jaxops._native.values import Size, Vector


class _OnMatrices(Kernel):
    arity = 1

    @property
    def axes(self) -> tuple[int | None, ...]:
        return (0,) * self.arity


def _in_lanes(code: Code, a: Buffer) -> bool:
    """Lanes that stay empty cost as much as full ones, which only the smaller orders can afford."""
    count, n, _ = a.shape
    return n <= LARGEST_IN_LANES // 2 or (n <= LARGEST_IN_LANES and 2 * count >= code.lanes)


def _groups(code: Code, a: Buffer, columns: int = 0) -> Iterator[lanes.Group]:
    count, n, _ = a.shape
    return lanes.groups(code, count, n * (n + columns) * (8 + 2 * n))


def _one_by_one(code: Code, a: Buffer, steps: float) -> Iterator[Size]:
    count, n, _ = a.shape
    return blocked.matrices(code, count, n, n * n * (1 + steps / code.lanes))


@dataclass(frozen=True)
class Factor(_OnMatrices):
    """Gives the packed factors and the permutation."""

    label = "lu"

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[0], Spec(operands[0].shape[:2], "int32", 0)]

    def keeping(self) -> tuple[Kernel, tuple[int, ...]]:
        return self, (0, 1)

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel:
        return FactorBackward()

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (a,), (packed, permutation), n = operands, results, operands[0].shape[1]
        if _in_lanes(code, a):
            for group in _groups(code, a):
                matrices = group.load(a)
                group.store(lanes.permutation(lanes.factor(matrices)), permutation)
                group.store(matrices, packed)
            return
        for k in _one_by_one(code, a, n / 3):
            elimination = blocked.Elimination(code, n)
            matrix = elimination.load(a.at(k))
            copy(code, Matrix(elimination.factor(matrix), n), Matrix(permutation.at(k), n), 1, n)
            elimination.store(matrix, packed.at(k))


@dataclass(frozen=True)
class FactorBackward(_OnMatrices):
    label, arity = "lu_backward", 4

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[0]]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (a, packed, permutation, given), n = operands, operands[0].shape[1]
        if _in_lanes(code, a):
            for group in _groups(code, a, n):
                change = group.load(given)
                lanes.pull_back(group.load(packed), change)
                group.store(
                    lanes.permuted(change, group.load(permutation), inverse=True), results[0]
                )
            return
        for k in _one_by_one(code, a, n):
            elimination = blocked.Elimination(code, n)
            change = elimination.load(given.at(k), diagonal=0.0)
            elimination.pull_back(elimination.load(packed.at(k)), change)
            elimination.store(change, results[0].at(k), permutation.at(k))


@dataclass(frozen=True)
class Substitute(_OnMatrices):
    """Takes the packed factors, the permutation and the columns."""

    label, arity = "lu_solve", 3
    transposed: bool

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[-1]]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (packed, permutation, b), (x,), (_, n, columns) = operands, results, results[0].shape
        if _in_lanes(code, packed) and columns <= LARGEST_IN_LANES:
            for group in _groups(code, packed, columns):
                loaded = [group.load(buffer) for buffer in operands]
                group.store(lanes.substitute(loaded[0], loaded[1], loaded[2], self.transposed), x)
            return
        for k in _one_by_one(code, packed, columns):
            sides = Matrix(b.at(k), columns), Matrix(x.at(k), columns)
            factors = Matrix(packed.at(k), n), permutation.at(k)
            blocked.substitute(code, *factors, *sides, (n, columns), self.transposed)


@dataclass(frozen=True)
class Solve(_OnMatrices):
    """Factors small matrices and substitutes, which is faster than storing the factors."""

    label, arity = "solve", 2
    transposed: bool

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[-1]]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        a, b = operands
        for group in _groups(code, a, b.shape[-1]):
            packed = group.load(a)
            order = lanes.permutation(lanes.factor(packed))
            group.store(lanes.substitute(packed, order, group.load(b), self.transposed), results[0])


@dataclass(frozen=True)
class Product(_OnMatrices):
    """`a @ x` for small matrices, either of which may come transposed."""

    label, arity = "small_product", 2
    transposed: tuple[bool, bool] = (False, False)

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        (a, x), (first, second) = operands, self.transposed
        return [a._replace(shape=(a.shape[0], a.shape[1 + first], x.shape[2 - second]))]

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel | None:
        return None if any(self.transposed) else ProductBackward(wanted)

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (count, rows, columns), a = results[0].shape, operands[0]
        for group in lanes.groups(code, count, 8 * (a.size // count) * (1 + columns)):
            loaded = zip(map(group.load, operands), self.transposed)
            left, right = (m.transposed if transposed else m for m, transposed in loaded)
            product = group.empty(rows, columns)
            for band in product.bands(0, columns):
                for i in product.span(0, rows):
                    sums = [Variable(code, 0.0) for _ in band]
                    for k in left.span(0, left.columns):
                        for j, total in zip(band, sums):
                            total.set(total.get() + left[i, k] * right[k, j])
                    for j, total in zip(band, sums):
                        product[i, j] = total.get()
            group.store(product, results[0])


@dataclass(frozen=True)
class ProductBackward(_OnMatrices):
    """The product's transposes."""

    label, arity = "small_product_backward", 3
    wanted: tuple[bool, ...]

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [spec for spec, wanted in zip(operands, self.wanted) if wanted]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        a, x, cotangent = operands
        if self.wanted[0]:
            Product((False, True)).write(code, [cotangent, x], results[:1])
        if self.wanted[1]:
            Product((True, False)).write(code, [a, cotangent], results[-1:])


def _log_magnitude(pivot: jnp.ndarray) -> jnp.ndarray:
    return jnp.log(jnp.abs(pivot))


class _Pivots:
    """The determinant as `mantissa * 2 ** exponent`, so that no partial product overflows."""

    def __init__(self, packed: Matrices, swaps: Matrices) -> None:
        code, self._packed = packed.code, packed
        sign, mantissa, exponent = (Variable(code, start) for start in (1.0, 1.0, 0.0))
        self._before = Matrices(code, packed.rows, 1)
        for k, number in packed.numbered(0, packed.rows):
            part, power = maths.split_exponent(packed[k, k])
            self._before[k, 0] = mantissa.get()
            mantissa.set(mantissa.get() * part)
            exponent.set(exponent.get() + power)
            for column in range(swaps.columns):
                sign.set(swaps[k, column].equals(number).select(sign.get(), -sign.get()))
        self._sign, self.exponent = sign.get(), exponent.get()
        self.mantissa = mantissa.get() * self._sign

    def pull_back(self, cotangent: Vector, change: Matrices) -> None:
        """Writes the determinant's cotangent in each pivot on the diagonal of `change`."""
        packed = self._packed
        running = Variable(packed.code, self._sign)
        for k in packed.backwards(0, packed.rows):
            part, power = maths.split_exponent(packed[k, k])
            earlier, by_part = inline.pull_back(
                operator.mul, self._before[k, 0], part, cotangent=running.get()
            )
            running.set(earlier)
            change[k, k] = _scaled(by_part, self.exponent - power) * cotangent


def _scaled(mantissa: Vector, exponent: Vector) -> Vector:
    part, power = maths.split_exponent(mantissa)
    return maths.scale(part, exponent + power)


@dataclass(frozen=True)
class Determinant(_OnMatrices):
    """Of small matrices: itself, or if `logarithmic` its sign and the log of its magnitude."""

    label = "det"
    logarithmic: bool

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[0]._replace(shape=operands[0].shape[:1])] * (1 + self.logarithmic)

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel | None:
        return DeterminantBackward(self.logarithmic, sum(given)) if given[-1] else None

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        for group in _groups(code, operands[0]):
            packed = group.load(operands[0])
            pivots = _Pivots(packed, lanes.factor(packed))
            mantissa, exponent = pivots.mantissa, pivots.exponent
            values = [_scaled(mantissa, exponent)]
            if self.logarithmic:
                part, power = maths.split_exponent(abs(mantissa))
                sign = inline.apply(("sign",), mantissa + 0.0)
                values = [sign, maths.log(part) + (exponent + power) * math.log(2)]
            for value, buffer in zip(values, results):
                single = group.empty(1, 1)
                single[0, 0] = value
                group.store(single, buffer)


@dataclass(frozen=True)
class DeterminantBackward(Kernel):
    """Complete pivoting leaves any zero pivots for last, so this holds at singular matrices."""

    label = "det_backward"
    logarithmic: bool
    cotangents: int

    @property
    def axes(self) -> tuple[int | None, ...]:
        return (0,) * (1 + self.cotangents)

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [operands[0]]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        a, n = operands[0], operands[0].shape[1]
        for group in _groups(code, a, 2 * n):
            packed, cotangent, change = (
                group.load(a),
                group.load(operands[-1])[0, 0],
                group.empty(n, n),
            )
            swaps = lanes.factor(packed, complete=not self.logarithmic)
            for k in code.range(0, n * n):
                change[0, k] = 0.0
            if self.logarithmic:
                for k in packed.span(0, n):
                    change[k, k] = inline.pull_back(
                        _log_magnitude, packed[k, k], cotangent=cotangent
                    )[0]
            else:
                _Pivots(packed, swaps).pull_back(cotangent, change)
            lanes.pull_back(packed, change)
            lanes.undo_swaps(change, swaps)
            group.store(change, results[0])
