"""ONNX Runtime's own ops, which its optimisers and quantisers leave in the files that they save."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.formats.onnx._ops import quantization
from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._ops.layers import gemm, layer_normalization, rms_normalization
from jaxops.graph.ir._nodes import Op, Role
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops._activations import gelu
from jaxops.graph.ops._elementwise import add_n
from jaxops.graph.ops._indexing import gather
from jaxops.graph.ops._shapes import split
from jaxops.graph.ops._tables import Row, arguments


def _sum(*terms: Tensor | None) -> Tensor:
    return add_n(*(term for term in terms if term is not None))


def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a = jnp.moveaxis(a, 0, -2) if transBatchA else a
    b = jnp.moveaxis(b, 0, -2) if transBatchB else b
    return gemm(a, b, alpha=alpha, transA=transA, transB=transB)


def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _sum(x, skip, bias)
    return *layer_normalization(total, scale, offset, epsilon=epsilon), total


def skip_rms_normalization(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = _sum(x, skip, bias)
    return rms_normalization(total, scale, epsilon=epsilon), None, None, total


def embed_layer_normalization(
    tokens: Tensor,
    segments: Tensor,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor,
    scale: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    del mask_index_type  # only says whether the lengths are used
    positions = np.arange(tokens.shape[1]) if positions is None else positions
    lookups = (token_table, tokens), (position_table, positions), (segment_table, segments)
    total = _sum(*(gather(table, ids) for table, ids in lookups if ids is not None))
    lengths = np.zeros(len(tokens), np.int32) if mask is None else mask.sum(1, dtype=np.int32)
    return layer_normalization(total, scale, offset, epsilon=epsilon)[0], lengths, total


def self_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Tensor:
    batch, length, _ = x.shape
    if past is not None or (mask is not None and (mask.ndim > 3 or len(mask) != batch)):
        raise ValueError("`past`, and masks other than lengths or flags, are not implemented")
    parts = split(_sum(jnp.matmul(x, weight), bias), qkv_hidden_sizes or 3, -1)
    query, key, value = (part.reshape(batch, length, num_heads, -1) for part in parts)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    if mask is not None:
        seen = np.arange(length) < mask[:, None] if mask.ndim == 1 else mask > 0
        scores += jnp.where(seen.reshape(batch, 1, -1, length), 0, mask_filter_value)
    causal = jnp.tri(length, dtype=bool) if unidirectional else None
    attention = jax.nn.softmax(_sum(scores, score_bias), where=causal)
    return jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(batch, length, -1)


def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = quantization.matmul_integer(a, b, a_zero, b_zero)
    return _sum(product.astype(b_scale.dtype) * (a_scale * b_scale), bias)


def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    a, a_scale, a_zero = quantization.dynamic_quantize(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpack(packed: Tensor, bits: int, rows: int) -> Tensor:
    """The fields of each byte, lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (jnp.reshape(packed, (rows, -1, 1)) >> shifts & 2**bits - 1).reshape(rows, -1)


def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    del accuracy_level  # allows less precision, and never asks for more
    if bits not in (2, 4, 8) or groups is not None:
        raise ValueError("only 2, 4 or 8 bits without `g_idx` are implemented")
    blocks = _unpack(b, bits, N).reshape(N, -1, block_size).astype(a.dtype)
    if zeros is None:
        zeros = np.full((N, 1), 2 ** (bits - 1))
    elif zeros.dtype == np.uint8:
        zeros = _unpack(zeros, bits, N)[:, : blocks.shape[1]]
    weight = (blocks - zeros.reshape(N, -1, 1).astype(a.dtype)) * scales.reshape(N, -1, 1)
    return _sum(jnp.matmul(a, weight.reshape(N, -1)[:, :K].T), bias)


OPS: Table = {
    "Attention": Op(self_attention),
    "BiasGelu": Op(lambda x, bias: gelu(x + bias)),
    "DequantizeLinear": Op(quantization.dequantize),
    "DynamicQuantizeMatMul": Op(dynamic_quantize_matmul),
    "EmbedLayerNormalization": Op(embed_layer_normalization),
    "FastGelu": Op(lambda x, bias=None: gelu(_sum(x, bias), approximate=True)),
    "FusedMatMul": Op(fused_matmul, role=Role.PRODUCT),
    "Gelu": Row("gelu", lambda x: arguments(x)),
    "MatMulIntegerToFloat": Op(matmul_integer_to_float),
    "MatMulNBits": Op(matmul_n_bits),
    "QuantizeLinear": Op(quantization.quantize),
    "QuickGelu": Op(lambda x, *, alpha=1.702: x * jax.nn.sigmoid(alpha * x)),
    "SkipLayerNormalization": Op(skip_layer_normalization),
    "SkipSimplifiedLayerNormalization": Op(skip_rms_normalization),
}
