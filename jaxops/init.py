"""ND4J's weight schemes as JAX initialisers: each is called as `(key, shape, dtype)`.

Normal draws are not truncated. The fans come from the shape as in `jax.nn.initializers`: the last
two axes are inputs and outputs, and any others are a window. ND4J takes them from the caller, and
so does each scheme here if given `fan_in=` and `fan_out=`.

Examples:
    >>> weights = xavier_uniform(jax.random.key(0), (30, 20))
    >>> bool(abs(weights).max() <= (6 / 50) ** 0.5)
    True
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax.nn.initializers import constant, ones, zeros
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import Check

__all__ = [
    "constant",
    "distribution",
    "identity",
    "lecun_uniform",
    "ones",
    "relu",
    "relu_uniform",
    "sigmoid_uniform",
    "supplied",
    "uniform",
    "var_scaling_normal_fan_avg",
    "var_scaling_normal_fan_in",
    "var_scaling_normal_fan_out",
    "var_scaling_uniform_fan_avg",
    "var_scaling_uniform_fan_in",
    "var_scaling_uniform_fan_out",
    "xavier",
    "xavier_fan_in",
    "xavier_uniform",
    "zeros",
]

_Initializer = Callable[..., jax.Array]


@dataclass(frozen=True)
class _Scaled:
    """Draws whose variance (if normal) or squared limit (if uniform) is `scale / fan`."""

    name: str
    law: Literal["normal", "uniform"]
    scale: float
    fan: Literal["in", "out", "avg"]

    def __call__(
        self,
        key: jax.Array,
        shape: Sequence[int],
        dtype: DTypeLike = float,
        *,
        fan_in: float | None = None,
        fan_out: float | None = None,
    ) -> jax.Array:
        check = Check(self.name)
        if not jnp.issubdtype(dtype, jnp.floating):
            check.fail("dtype", "floating point", jnp.dtype(dtype))
        fans = []
        for side, given, axis in (("in", fan_in, -2), ("out", fan_out, -1)):
            if self.fan not in (side, "avg"):
                continue
            if given is None and len(shape) < 2:
                check.fail(
                    "shape", f"of two axes or more, unless `fan_{side}` is given", tuple(shape)
                )
            if given is not None and given <= 0:
                check.fail(f"fan_{side}", "positive", given)
            fans.append(given or max(1, math.prod(shape[:-2]) * shape[axis]))
        spread = math.sqrt(self.scale * len(fans) / sum(fans))
        if self.law == "normal":
            return spread * jax.random.normal(key, shape, dtype)
        return jax.random.uniform(key, shape, dtype, -spread, spread)


uniform = _Scaled("uniform", "uniform", 1, "in")
"""Uniform within ±1/√fan_in."""
xavier = _Scaled("xavier", "normal", 1, "avg")
"""Normal, with variance 2/(fan_in + fan_out)."""
xavier_uniform = _Scaled("xavier_uniform", "uniform", 3, "avg")
"""Uniform within ±√(6/(fan_in + fan_out))."""
xavier_fan_in = _Scaled("xavier_fan_in", "normal", 1, "in")
"""Normal, with variance 1/fan_in."""
relu = _Scaled("relu", "normal", 2, "in")
"""Normal, with variance 2/fan_in."""
relu_uniform = _Scaled("relu_uniform", "uniform", 6, "in")
"""Uniform within ±√(6/fan_in)."""
sigmoid_uniform = _Scaled("sigmoid_uniform", "uniform", 48, "avg")
"""Uniform within ±4√(6/(fan_in + fan_out))."""
lecun_uniform = _Scaled("lecun_uniform", "uniform", 9, "in")
"""Uniform within ±3/√fan_in, which is √3 times as wide as JAX's and Keras's of that name."""
var_scaling_normal_fan_in = _Scaled("var_scaling_normal_fan_in", "normal", 1, "in")
"""Normal, with variance 1/fan_in."""
var_scaling_normal_fan_out = _Scaled("var_scaling_normal_fan_out", "normal", 1, "out")
"""Normal, with variance 1/fan_out."""
var_scaling_normal_fan_avg = _Scaled("var_scaling_normal_fan_avg", "normal", 1, "avg")
"""Normal, with variance 2/(fan_in + fan_out)."""
var_scaling_uniform_fan_in = _Scaled("var_scaling_uniform_fan_in", "uniform", 9, "in")
"""Uniform within ±3/√fan_in."""
var_scaling_uniform_fan_out = _Scaled("var_scaling_uniform_fan_out", "uniform", 9, "out")
"""Uniform within ±3/√fan_out."""
var_scaling_uniform_fan_avg = _Scaled("var_scaling_uniform_fan_avg", "uniform", 9, "avg")
"""Uniform within ±3√(2/(fan_in + fan_out))."""


def identity(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = float) -> jax.Array:
    """The identity matrix, for a square shape."""
    if len(shape) != 2 or shape[0] != shape[1]:
        Check("identity").fail("shape", "square", tuple(shape))
    return jnp.eye(shape[0], dtype=dtype)


def distribution(sample: Callable[[jax.Array, Sequence[int]], jax.Array]) -> _Initializer:
    """The initialiser that draws `sample(key, shape)`, such as `jax.random.laplace`."""
    return lambda key, shape, dtype=float: jnp.asarray(sample(key, shape), dtype)


def supplied(array: ArrayLike) -> _Initializer:
    """The initialiser that gives `array`, which must have the shape asked for."""

    def initialise(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = float) -> jax.Array:
        return Check("supplied").shape("array", jnp.asarray(array, dtype), "*shape", *shape)

    return initialise
