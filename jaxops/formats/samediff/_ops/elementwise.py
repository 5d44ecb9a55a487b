"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from jaxops.formats.samediff._arrays import dtype_of
from jaxops.formats.samediff._ops.kernel import (
    Counts,
    Family,
    Kernel,
    Rule,
    always,
    as_floating,
    common,
    constant,
    like,
    padded,
)
from jaxops.graph.ir._nodes import Role
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops import _elementwise as shared
from jaxops.graph.ops._elementwise import binary, cast, unary

Function = Callable[..., Tensor]

_BOOL = always(np.bool_)
_subtract = binary("subtract")


def hard_sigmoid(x: Tensor) -> Tensor:
    return jnp.clip(0.2 * x + 0.5, 0, 1)


def _round(x: Tensor) -> Tensor:
    return x if shared.is_integer(x) else jax.lax.round(x)  # halves go away from zero, as in C


def _rational_tanh(x: Tensor) -> Tensor:
    y = x * (2 / 3)
    return 1.7159 * jnp.sign(y) * (1 - 1 / (1 + jnp.abs(y) + y**2 + 1.41645 * y**4))


def _precise_gelu(x: Tensor) -> Tensor:
    # ND4J cubes the coefficient along with x, unlike the usual approximation.
    return x / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + (0.044715 * x) ** 3)))


def _relu(x: Tensor, cutoff: Tensor) -> Tensor:
    return jnp.where(x <= cutoff, cutoff, x)


def _flipped(function: Function) -> Function:
    return lambda x, y: function(y, x)


def _transforms(
    family: Family, rule: Rule, rows: dict[str, tuple[int, Function]]
) -> dict[str, Kernel]:
    def kernel(number: int, function: Function) -> Kernel:
        def apply(x: Tensor, *, dtype: np.dtype) -> Tensor:
            return function(cast(x, dtype) if rule is as_floating and x.dtype != dtype else x)

        return Kernel(apply, dtypes=rule, legacy=(family, number), inplace=True)

    return {name: kernel(*row) for name, row in rows.items()}


def _scalars(
    family: Family, rule: Rule, rows: dict[str, tuple[int, Function]]
) -> dict[str, Kernel]:
    def kernel(number: int, function: Function) -> Kernel:
        def apply(x: Tensor, operand: Tensor = None, *, scalar: Any = 0) -> Tensor:
            return function(
                x, constant(scalar, x.dtype) if operand is None else cast(operand, x.dtype)
            )

        return Kernel(apply, dtypes=rule, legacy=(family, number), inplace=True)

    return {name: kernel(*row) for name, row in rows.items()}


def _pairwise(function: Function, rule: Rule = common, role: Role | None = None) -> Kernel:
    def apply(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype != y.dtype:
            dtype = common([x.dtype, y.dtype])
            x, y = cast(x, dtype), cast(y, dtype)
        return function(x, y)

    return Kernel(apply, Counts(2), rule, role=role, inplace=True)


def _real_divide(x: Tensor, y: Tensor, *, dtype: np.dtype) -> Tensor:
    return shared.divide(cast(x, dtype), cast(y, dtype))


def _clip(x: Tensor, *bounds: Tensor, t: tuple[float, ...] = ()) -> Tensor:
    low, high = bounds or (constant(bound, x.dtype) for bound in t)
    return shared.clip(x, low, high)


def _merge_max(*terms: Tensor) -> Tensor:
    return jnp.max(jnp.stack(terms), axis=0)


KERNELS: dict[str, Kernel] = {
    **_transforms(
        Family.TRANSFORM_FLOAT,
        as_floating,
        {"sqrt": (1, unary("sqrt")), "rsqrt": (3, jax.lax.rsqrt)},
    ),
    **_transforms(
        Family.TRANSFORM_SAME,
        like(0),
        {
            "abs": (0, shared.absolute),
            "sign": (1, unary("sign")),
            "neg": (3, unary("negative")),
            "round": (4, _round),
            "timesoneminus": (5, lambda x: x * (1 - x)),
            "cube": (6, lambda x: x * x * x),
            "oneminus": (7, lambda x: 1 - x),
            "Reciprocal": (11, lambda x: shared.divide(np.ones((), x.dtype), x)),
            "square": (12, unary("square")),
            "ceil": (17, unary("ceil")),
            "floor": (18, unary("floor")),
        },
    ),
    **_transforms(
        Family.TRANSFORM_BOOL,
        _BOOL,
        {
            "isinf": (1, unary("isinf")),
            "isnan": (2, unary("isnan")),
            "isfinite": (3, unary("isfinite")),
            "bool_not": (7, unary("logical_not")),
        },
    ),
    **_transforms(
        Family.TRANSFORM_STRICT,
        as_floating,
        {
            "cos": (22, jnp.cos),
            "exp": (23, jnp.exp),
            "log": (24, jnp.log),
            "sigmoid": (26, jax.nn.sigmoid),
            "sin": (27, jnp.sin),
            "softplus": (28, jax.nn.softplus),
            "tanh": (29, jnp.tanh),
            "acos": (30, jnp.arccos),
            "asin": (31, jnp.arcsin),
            "atan": (32, jnp.arctan),
            "hardtanh": (33, jax.nn.hard_tanh),
            "softsign": (34, jax.nn.soft_sign),
            "hard_sigmoid": (36, hard_sigmoid),
            "rational_tanh": (37, _rational_tanh),
            "rectified_tanh": (38, lambda x: jax.nn.relu(jnp.tanh(x))),
            "sinh": (39, jnp.sinh),
            "cosh": (40, jnp.cosh),
            "tan": (41, jnp.tan),
            "selu": (42, jax.nn.selu),
            "swish": (43, jax.nn.silu),
            "log1p": (44, jnp.log1p),
            "erf": (45, jax.scipy.special.erf),
            "acosh": (46, jnp.arccosh),
            "asinh": (47, jnp.arcsinh),
            "rint": (48, jnp.rint),
            "logsigmoid": (49, jax.nn.log_sigmoid),
            "erfc": (50, jax.scipy.special.erfc),
            "expm1": (51, jnp.expm1),
            "atanh": (52, jnp.arctanh),
            "gelu": (53, lambda x: x * jax.nn.sigmoid(1.702 * x)),
            "precise_gelu": (55, _precise_gelu),
            "mish": (57, jax.nn.mish),
        },
    ),
    **_scalars(
        Family.SCALAR,
        like(0),
        {
            "add_scalar": (0, binary("add")),
            "sub_scalar": (1, _subtract),
            "mul_scalar": (2, binary("multiply")),
            "div_scalar": (3, shared.divide),
            "rdiv_scalar": (4, _flipped(shared.divide)),
            "rsub_scalar": (5, _flipped(_subtract)),
            "max_scalar": (6, shared.maximum),
            "scalar_min": (13, shared.minimum),
            "remainder_scalar": (17, lambda x, s: x - s * jnp.rint(x / s).astype(x.dtype)),
            "fmod_scalar": (18, binary("fmod")),
            "pow": (31, shared.power),
            "leakyrelu": (35, shared.leaky_relu),
            "replace_nans": (37, lambda x, s: jnp.where(jnp.isnan(x), s, x)),
            "relu": (39, _relu),
            "relu6": (40, lambda x, s: jnp.where(x >= 6, 6, _relu(x, s))),
            "step": (41, binary("greater")),
        },
    ),
    **_scalars(
        Family.SCALAR_BOOL,
        _BOOL,
        {
            "equals_scalar": (0, binary("equal")),
            "greaterthan_scalar": (1, binary("greater")),
            "lessthan_scalar": (2, binary("less")),
            "greaterthanorequal_scalar": (4, binary("greater_equal")),
            "notequals_scalar": (6, binary("not_equal")),
            "lessthanorequal_scalar": (11, binary("less_equal")),
        },
    ),
    "add": _pairwise(binary("add")),
    "subtract": _pairwise(_subtract),
    "multiply": _pairwise(binary("multiply")),
    "divide": _pairwise(shared.divide),
    "realdiv": Kernel(_real_divide, Counts(2), common),
    "reversesubtract": _pairwise(_flipped(_subtract)),
    "reversedivide": _pairwise(_flipped(shared.divide)),
    "divide_no_nan": _pairwise(shared.divide_no_nan),
    "truncatediv": _pairwise(shared.truncate_divide),
    "floordiv": _pairwise(binary("floor_divide")),
    "floormod": _pairwise(binary("mod")),
    "squaredsubtract": _pairwise(lambda x, y: unary("square")(_subtract(x, y))),
    "Pow": _pairwise(shared.power),
    "tf_atan2": _pairwise(jnp.arctan2),
    "maximum": _pairwise(shared.maximum),
    "minimum": _pairwise(shared.minimum),
    "equals": _pairwise(binary("equal"), _BOOL),
    "not_equals": _pairwise(binary("not_equal"), _BOOL),
    "less": _pairwise(binary("less"), _BOOL),
    "less_equal": _pairwise(binary("less_equal"), _BOOL),
    "greater": _pairwise(binary("greater"), _BOOL),
    "greater_equal": _pairwise(binary("greater_equal"), _BOOL),
    "boolean_and": _pairwise(binary("logical_and"), _BOOL, Role.AND),
    "boolean_or": _pairwise(binary("logical_or"), _BOOL),
    "boolean_xor": _pairwise(binary("logical_xor"), _BOOL),
    "boolean_not": Kernel(unary("logical_not"), dtypes=_BOOL),
    "bitwise_and": _pairwise(binary("bitwise_and")),
    "bitwise_or": _pairwise(binary("bitwise_or")),
    "bitwise_xor": _pairwise(binary("bitwise_xor")),
    "shift_bits": _pairwise(binary("left_shift"), like(0)),
    "rshift_bits": _pairwise(binary("right_shift"), like(0)),
    "mergeadd": Kernel(shared.add_n, Counts(-1)),
    "mergeavg": Kernel(lambda *terms: shared.add_n(*terms) / len(terms), Counts(-1), as_floating),
    "mergemax": Kernel(_merge_max, Counts(-1)),
    "clipbyvalue": Kernel(_clip, inplace=True),
    "select": Kernel(shared.select, Counts(3), like(1)),
    "cast": Kernel(lambda x: x, Counts(i=1), lambda _, operation: dtype_of(operation.i[0])),
    "elu": Kernel(lambda x, *, t=(): jax.nn.elu(x, *padded(t, 1.0)), inplace=True),
    "lrelu": Kernel(lambda x, *, t=(): shared.leaky_relu(x, *padded(t, 0.01)), inplace=True),
    "thresholdedrelu": Kernel(lambda x, *, t=(): jnp.where(x > padded(t, 1.0)[0], x, 0)),
}
