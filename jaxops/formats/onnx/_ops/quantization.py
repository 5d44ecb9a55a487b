"""Linear quantisation, and products of quantised tensors."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._ops.convolution import CONV
from jaxops.formats.onnx._ops.elementwise import convert
from jaxops.formats.onnx._tensors import element_dtype
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops._elementwise import cast, is_integer, true_quotient
from jaxops.graph.ops._layers import along


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points: one for all of `x`, for each slice along `axis`, or for each block."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return jnp.take(values, np.arange(x.shape[axis]) // block_size, axis)
    return along(values, axis, x.ndim) if values.ndim == 1 else values


def _centre(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = np.int32 if is_integer(x) else np.float32
    x = jnp.asarray(x).astype(wide)
    return x if zero is None else x - _spread(zero.astype(wide), x, axis, block_size)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else element_dtype(output_dtype or 2)  # 2 is uint8
    working = element_dtype(precision) if precision else scale.dtype
    working = working if working.itemsize > 1 else np.float32
    y = true_quotient(cast(x, working), _spread(cast(scale, working), x, axis, block_size))
    y = y.astype(np.float32)
    shift = 0 if zero is None else _spread(zero.astype(np.float32), x, axis, block_size)
    if not jnp.issubdtype(dtype, jnp.integer):
        return convert(y + shift, dtype, saturate)
    return jnp.clip(jnp.rint(y) + shift, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max).astype(dtype)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = _centre(x, zero, axis, block_size) * _spread(scale.astype(np.float32), x, axis, block_size)
    return cast(y, element_dtype(output_dtype) if output_dtype else scale.dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = jnp.min(x, initial=0), jnp.max(x, initial=0)
    scale = jnp.where(high == low, 1, true_quotient(high - low, 255))
    zero = jnp.clip(jnp.rint(-low / scale), 0, 255).astype(np.uint8)
    return quantize(x, scale, zero), scale, zero


def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centre(a, a_zero, -2) @ _centre(b, b_zero, -1)


def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    # Exact while a sum stays under 2**24, and far faster than XLA's integer convolution.
    x, w = _centre(x, x_zero, 1).astype(np.float32), _centre(w, w_zero, 0).astype(np.float32)
    return jnp.rint(CONV.function(x, w, **attrs)).astype(np.int32)


def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a_scale, b_scale, y_scale = (s.astype(np.float32) for s in (a_scale, b_scale, y_scale))
    scale = _spread(a_scale, a, -2) * _spread(b_scale, b, -1)
    return quantize(matmul_integer(a, b, a_zero, b_zero) * scale, y_scale, y_zero)


def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:
    y = conv_integer(x, w, x_zero, w_zero, **attrs)
    y = y if bias is None else y + along(bias, 1, y.ndim)
    return quantize(y * _spread(x_scale * w_scale, y, 1), y_scale, y_zero)


OPS: Table = {
    "ConvInteger": Op(conv_integer),
    "DequantizeLinear": Op(dequantize),
    "DynamicQuantizeLinear": Op(dynamic_quantize),
    "MatMulInteger": Op(matmul_integer),
    "QLinearConv": Op(qlinear_conv),
    "QLinearMatMul": Op(qlinear_matmul),
    "QuantizeLinear": Op(quantize),
}
