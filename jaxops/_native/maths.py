"""Elementary functions on vectors, each within a few units in float32's last place."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxops._native.values import Vector

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the lowest bits
_ONE = 0x3F800000


@functools.cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list:
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fitted.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _near(
    x: Vector, function: Callable[[float], float], low: float, high: float, degree: int
) -> Vector:
    """A polynomial that is close to `function` between `low` and `high`."""
    *lower, highest = _coefficients(function, low, high, degree)
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), x.text.vector(highest))


def clamp(x: Vector, low: float, high: float) -> Vector:
    """NaN stays NaN."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def _curvature(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(14))


def _reduced(x: Vector, shift: int) -> tuple[Vector, Vector]:
    """`2 ** (n + shift)` and `exp(r) - 1`, for `x = n * log(2) + r`."""
    offset = _ROUNDER + 127 + shift
    rounded = x * (1 / math.log(2)) + offset
    n = rounded - offset
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return rounded.on_bits(("shl", 23)), _near(r, _curvature, -0.35, 0.35, 4) * (r * r) + r


def exp(x: Vector) -> Vector:
    # Half the power is finite even where the whole is not.
    half, growth = _reduced(clamp(x, -87.5, 89.0), -1)
    return (growth * 2.0 + 2.0) * half


def expm1(x: Vector) -> Vector:
    half, growth = _reduced(clamp(x, -30.0, 89.0), -1)
    return (abs(x) < 0.3).select(growth, (half * growth + (half - 0.5)) * 2.0)


def logistic(x: Vector) -> Vector:
    power, growth = _reduced(clamp(-x, -30.0, 88.0), 0)
    return 1.0 / (power * growth + (power + 1.0))


def tanh(x: Vector) -> Vector:
    power, growth = _reduced(clamp(x + x, -20.0, 20.0), 0)
    grown = power * growth + (power - 1.0)
    return grown / (grown + 2.0)


def split_exponent(x: Vector) -> tuple[Vector, Vector]:
    """`m` and `e` with `x = m * 2 ** e`. `abs(m)` is in [1, 2), unless `x` is 0, inf or NaN."""
    exponent = abs(x).on_bits(("lshr", 23), ("or", 0x4B000000)) - (2.0**23 + 127)
    ordinary = abs(exponent - 0.5) < 127.0
    mantissa = x.on_bits(("and", -0x7F800001), ("or", _ONE))
    return ordinary.select(mantissa, x), ordinary.select(exponent, 0.0)


def scale(x: Vector, exponent: Vector) -> Vector:
    """`x * 2 ** exponent`, for a whole exponent and an `x` that is not far from 1."""
    exponent = clamp(exponent, -250.0, 250.0)
    half = (exponent * 0.5).intrinsic("floor")
    for part in half, exponent - half:
        x = x * (part + (_ROUNDER + 127)).on_bits(("shl", 23))
    return x


def log(x: Vector) -> Vector:
    mantissa, exponent = split_exponent(x)
    high = mantissa > math.sqrt(2)
    mantissa, exponent = (
        high.select(mantissa * 0.5, mantissa),
        high.select(exponent + 1.0, exponent),
    )
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0
    value = exponent * _LN2_HIGH + (ratio * series + exponent * _LN2_LOW)
    value = x.equals(0.0).select(-math.inf, x.equals(math.inf).select(x, value))
    return (x < 0.0).select(math.nan, value)


def log1p(x: Vector) -> Vector:
    # The ratio makes up for what the sum rounded away.
    total = x + 1.0
    return (total.equals(1.0) | x.equals(math.inf)).select(x, log(total) * (x / (total - 1.0)))


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _scaled_erfc(centred: float) -> float:
    t = centred + 0.5
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def erfc(x: Vector) -> Vector:
    size = clamp(abs(x), 0.0, 10.0)
    t = 2.0 / (size + 2.0)
    tail = _near(t - 0.5, _scaled_erfc, 1 / 6 - 0.5, 0.5, 9) * t * exp(-(size * size))
    return (x < 0.0).select(2.0 - tail, tail)


def erf(x: Vector) -> Vector:
    small = x * _near(x * x, _erf_over_x, 0.0, 1.0, 6)
    return (abs(x) < 1.0).select(small, (1.0 - erfc(abs(x))).intrinsic("copysign", x))
