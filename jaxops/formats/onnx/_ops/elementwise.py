"""Arithmetic, logic, casts and activations."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._tensors import element_dtype
from jaxops.graph.ir._nodes import IDENTITY, Op, Role
from jaxops.graph.ir._values import Tensor, is_floating
from jaxops.graph.ops import _elementwise as elementwise
from jaxops.graph.ops._choices import choose
from jaxops.graph.ops._elementwise import binary, unary
from jaxops.graph.ops._layers import widen

# Under these names in NumPy and `jax.numpy` alike.
_UNARY = {
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}


def convert(x: Tensor, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """A cast, with ONNX's rules for the 8-bit floats."""
    if not dtype.name.startswith("float8") or dtype == x.dtype:
        return elementwise.cast(x, dtype)
    x, limits = jnp.asarray(x).astype(np.float32), jnp.finfo(dtype)
    if limits.nmant:
        return (jnp.clip(x, float(limits.min), float(limits.max)) if saturate else x).astype(dtype)
    # Only an exponent is kept, and rounding is a carry into it. The largest one means NaN.
    carry = choose("round_mode", round_mode, {"up": 2**23 - 1, "nearest": 2**22, "down": 0})
    exponent = (jnp.abs(x).view(np.uint32) + carry) >> 23
    exponent = jnp.where(jnp.isnan(x), 255, jnp.minimum(exponent, 254 if saturate else 255))
    return exponent.astype(np.uint8).view(dtype)


def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, element_dtype(to), saturate, round_mode)


def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_dtype(to)
    if np.bool_ in (x.dtype, dtype):
        return x.view(dtype)
    return elementwise.bitcast(x, dtype)


def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return choose("direction", direction, {"LEFT": jnp.left_shift, "RIGHT": jnp.right_shift})(x, y)


def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    low, high = (np.asarray(b, x.dtype) if isinstance(b, float) else b for b in (min, max))
    return elementwise.clip(x, low, high)


def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return jnp.isinf(x) & jnp.where(x < 0, bool(detect_negative), bool(detect_positive))


def mod(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return binary("fmod" if fmod else "remainder")(x, y)


def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = widen(jnp.asarray(x))
    if choose("approximate", approximate, {"none": True, "tanh": False}):
        return jax.nn.gelu(wide, approximate=False).astype(x.dtype)
    # A sigmoid is (1 + tanh) / 2 without the cancellation.
    gate = jax.nn.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return (wide * gate).astype(x.dtype)


def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jax.nn.elu(x, alpha)


def selu(
    x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Tensor:
    return gamma * jax.nn.elu(x, alpha)


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return jnp.clip(alpha * jnp.asarray(x) + beta, 0, 1)


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise.leaky_relu(jnp.asarray(x), alpha)


def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return jnp.where(x > alpha, x, 0)


def _prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    """Before broadcasting came to ONNX, a vector of slopes ran along the channels."""
    per_channel = slope.ndim == 1 and x.ndim > 2
    return elementwise.leaky_relu(
        x, slope.reshape(-1, *[1] * (x.ndim - 2)) if per_channel else slope
    )


def _erf(x: Tensor) -> Tensor:
    return lax.erf(x) if is_floating(x) else lax.erf(x.astype(np.float32)).astype(x.dtype)


OPS: Table = {
    **{op_type: Op(unary(name)) for op_type, name in _UNARY.items()},
    **{op_type: Op(binary(name)) for op_type, name in _BINARY.items()},
    "Abs": Op(elementwise.absolute),
    "And": Op(binary("logical_and"), role=Role.AND),
    "BitCast": Op(bit_cast),
    "BitShift": Op(bit_shift),
    "Cast": {6: Op(cast)},
    "CastLike": Op(cast_like),
    "Clip": Op(clip),
    "Div": Op(elementwise.divide),
    "Erf": Op(_erf),
    "Identity": IDENTITY,
    "IsInf": Op(is_inf),
    "Max": Op(lambda *terms: functools.reduce(elementwise.maximum, terms)),
    "Mean": Op(lambda *terms: jnp.divide(elementwise.add_n(*terms), len(terms))),
    "Min": Op(lambda *terms: functools.reduce(elementwise.minimum, terms)),
    "Mod": Op(mod),
    "Pow": Op(elementwise.power),
    "Sum": Op(elementwise.add_n),
    "Where": Op(elementwise.select),
    # Most of these have function bodies, but those give NaN gradients where they overflow.
    "Celu": Op(lambda x, *, alpha=1.0: jax.nn.celu(x, alpha)),
    "Elu": Op(elu),
    "Gelu": Op(gelu),
    "HardSigmoid": Op(hard_sigmoid),
    "HardSwish": Op(lambda x: x * hard_sigmoid(x, alpha=1 / 6)),
    "LeakyRelu": Op(leaky_relu),
    "Mish": Op(lambda x: jax.nn.mish(x)),
    "PRelu": {1: Op(_prelu_by_channel), 7: Op(elementwise.leaky_relu)},
    "Relu": Op(lambda x: jax.nn.relu(x)),
    "Selu": {1: Op(functools.partial(selu, alpha=1.6732, gamma=1.0507)), 6: Op(selu)},
    "Sigmoid": Op(lambda x: jax.nn.sigmoid(x)),
    "Softplus": Op(lambda x: jax.nn.softplus(x)),
    "Softsign": Op(lambda x: jax.nn.soft_sign(x)),
    "ThresholdedRelu": Op(thresholded_relu),
}
