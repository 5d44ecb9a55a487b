"""Reductions, distances and running totals."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.formats.samediff._ops.kernel import (
    EVERY_AXIS,
    Counts,
    Family,
    Kernel,
    Rule,
    always,
    as_floating,
    chosen,
    like,
    padded,
)
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops._elementwise import absolute, cast
from jaxops.graph.ops._reductions import arg_reduce, cumulative, reduce, root
from jaxops.graph.ops._shapes import axis_index, integer, integers

Axes = tuple[int, ...] | None
Function = Callable[..., Tensor]


def _axes(given: Tensor | None, axes: Axes) -> Axes:
    """An input overrides the arguments, and if it is empty nothing is reduced."""
    if given is None:
        return axes
    return None if EVERY_AXIS in integers(given) else integers(given)


def _same(x: Tensor) -> Tensor:
    return x


def _reduction(
    family: Family, number: int, kind: str, before: Function = _same, after: Function = _same
) -> Kernel:
    def apply(
        x: Tensor, given: Tensor | None = None, *, axes: Axes, keepdims: bool, dtype: Any
    ) -> Tensor:
        x = cast(x, dtype) if family is Family.REDUCE_FLOAT else x
        return after(reduce(kind, before(x), _axes(given, axes), keepdims))

    rule: Rule = {
        Family.REDUCE_FLOAT: as_floating,
        Family.REDUCE_SAME: like(0),
        Family.REDUCE_LONG: always(np.int64),
        Family.REDUCE_BOOL: always(np.bool_),
    }[family]
    return Kernel(apply, dtypes=rule, static=(1,), legacy=(family, number))


def _position(kind: str, before: Function = _same, number: int | None = None) -> Kernel:
    """Over several axes, the position counts through them in row-major order."""

    def apply(x: Tensor, given: Tensor | None = None, *, axes: Axes, keepdims: bool) -> Tensor:
        axes = tuple(sorted({axis_index(k, x.ndim) for k in _axes(given, axes) or range(x.ndim)}))
        kept = [k for k in range(x.ndim) if k not in axes]
        size = math.prod(x.shape[k] for k in axes)
        rows = before(x).transpose((*kept, *axes)).reshape((*(x.shape[k] for k in kept), size))
        found = arg_reduce(kind, rows, -1)
        return (
            found.reshape([1 if k in axes else n for k, n in enumerate(x.shape)])
            if keepdims
            else found
        )

    legacy = None if number is None else (Family.INDEX_REDUCE, number)
    return Kernel(apply, dtypes=chosen(np.int64), static=(1,), legacy=legacy)


def _distance(number: int, function: Function) -> Kernel:
    """`function` takes the operands, and a function that sums over the axes."""

    def apply(
        x: Tensor, y: Tensor, given: Tensor | None = None, *, axes: Axes, keepdims: bool, dtype: Any
    ) -> Tensor:
        axes = _axes(given, axes)
        return function(cast(x, dtype), cast(y, dtype), lambda z: reduce("sum", z, axes, keepdims))

    return Kernel(apply, Counts(2), as_floating, static=(2,), legacy=(Family.REDUCE_3, number))


def _cosine(x: Tensor, y: Tensor, total: Function) -> Tensor:
    return total(x * y) / (root(total(x * x)) * root(total(y * y)))


def _spread(number: int, function: Function) -> Kernel:
    def apply(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Axes,
        keepdims: bool,
        properties: Mapping[str, Any],
    ) -> Tensor:
        corrected = bool(properties.get("biasCorrected", True))
        return function(x, _axes(given, axes), keepdims=keepdims, ddof=int(corrected))

    return Kernel(apply, dtypes=as_floating, static=(1,), legacy=(Family.SUMMARYSTATS, number))


def _custom_spread(function: Function) -> Kernel:
    def apply(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Axes,
        b: tuple[Any, ...] = (),
        t: tuple[Any, ...] = (),
    ) -> Tensor:
        keepdims, corrected = map(bool, padded(b or t, False, False))
        return function(x, _axes(given, axes), keepdims=keepdims, ddof=int(corrected))

    return Kernel(apply, dtypes=as_floating, static=(1,))


def _log_sum_exp(
    x: Tensor, given: Tensor | None = None, *, axes: Axes, t: tuple[float, ...] = ()
) -> Tensor:
    return jax.nn.logsumexp(x, _axes(given, axes), keepdims=bool(padded(t, 0)[0]))


def _moments(
    x: Tensor, given: Tensor | None = None, *, axes: Axes, keepdims: bool, t: tuple[float, ...] = ()
) -> tuple[Tensor, Tensor]:
    axes, keepdims = _axes(given, axes) or None, keepdims or bool(padded(t, 0)[0])
    return jnp.mean(x, axes, keepdims=keepdims), jnp.var(x, axes, keepdims=keepdims)


def _running(kind: str) -> Kernel:
    def apply(x: Tensor, given: Tensor | None = None, *, i: tuple[int, ...]) -> Tensor:
        options = {"exclusive": bool(i[0]), "reverse": bool(i[1])}
        if given is None and len(i) == 2:
            return cumulative(kind, x.reshape(-1), 0, **options).reshape(x.shape)
        return cumulative(kind, x, integer(i[2:] if given is None else given), **options)

    return Kernel(apply, Counts(i=2), static=(1,))


def _clip_by_norm(x: Tensor, *, axes: Axes, t: tuple[float, ...]) -> Tensor:
    squares = reduce("sum", x * x, axes, keepdims=True)
    return x * t[0] * jax.lax.rsqrt(jnp.maximum(squares, t[0] ** 2))


_FLOAT, _SAME = Family.REDUCE_FLOAT, Family.REDUCE_SAME

KERNELS: dict[str, Kernel] = {
    "reduce_mean": _reduction(_FLOAT, 0, "mean"),
    "amean": _reduction(_FLOAT, 1, "mean", absolute),
    "reduce_norm1": _reduction(_FLOAT, 2, "sum", absolute),
    "reduce_norm2": _reduction(_FLOAT, 3, "sum", jnp.square, root),
    "reduce_normmax": _reduction(_FLOAT, 4, "max", absolute),
    "reduce_sqnorm": _reduction(_FLOAT, 7, "sum", jnp.square),
    "reduce_sum": _reduction(_SAME, 0, "sum"),
    "reduce_max": _reduction(_SAME, 1, "max"),
    "reduce_min": _reduction(_SAME, 2, "min"),
    "reduce_prod": _reduction(_SAME, 3, "prod"),
    "asum": _reduction(_SAME, 4, "sum", absolute),
    "amax": _reduction(_SAME, 5, "max", absolute),
    "amin": _reduction(_SAME, 6, "min", absolute),
    "countNonZero": _reduction(Family.REDUCE_LONG, 0, "sum", lambda x: cast(x != 0, np.int64)),
    "countZero": _reduction(Family.REDUCE_LONG, 1, "sum", lambda x: cast(x == 0, np.int64)),
    "any": _reduction(Family.REDUCE_BOOL, 0, "any"),
    "all": _reduction(Family.REDUCE_BOOL, 1, "all"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "argamax": _position("max", absolute),
    "argamin": _position("min", absolute),
    "imax": _position("max", number=0),
    "imin": _position("min", number=1),
    "iamax": _position("max", absolute, 2),
    "iamin": _position("min", absolute, 3),
    "manhattan": _distance(0, lambda x, y, total: total(absolute(x - y))),
    "euclidean": _distance(1, lambda x, y, total: root(total(jnp.square(x - y)))),
    "cosinesimilarity": _distance(2, _cosine),
    "dot": _distance(3, lambda x, y, total: total(x * y)),
    "cosinedistance": _distance(5, lambda x, y, total: 1 - _cosine(x, y, total)),
    "var": _spread(0, jnp.var),
    "std": _spread(1, jnp.std),
    "reduce_variance": _custom_spread(jnp.var),
    "reduce_stdev": _custom_spread(jnp.std),
    "reduce_logsumexp": Kernel(_log_sum_exp, dtypes=as_floating, static=(1,)),
    "moments": Kernel(_moments, Counts(outputs=2), as_floating, static=(1,)),
    "cumsum": _running("sum"),
    "cumprod": _running("prod"),
    "clipbynorm": Kernel(_clip_by_norm, Counts(t=1), inplace=True),
}
