"""Fourier transforms. A complex number is a last axis of size 2."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.formats.onnx._ops._table import Table
from jaxops.formats.onnx._tensors import element_dtype
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import Integers, Tensor, array_module, check_result
from jaxops.graph.ops._indexing import gather
from jaxops.graph.ops._layers import widen
from jaxops.graph.ops._shapes import axis_index, integer, sizes


def dft(
    x: Tensor,
    length: Integers | None = None,
    axis: Integers = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = axis_index(axis, x.ndim)
    if length is not None:
        (length,) = sizes(length)
        check_result([*x.shape[:axis], length, *x.shape[axis + 1 :]])
    if x.shape[-1] not in ((1,) if onesided and not inverse else (1, 2)):
        raise ValueError(f"a signal of shape {x.shape} does not fit this kind of transform")
    wide = widen(x)
    signal = wide[..., 0] if x.shape[-1] == 1 else lax.complex(wide[..., 0], wide[..., 1])
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, axis)[..., None].astype(x.dtype)
    if inverse or x.shape[-1] == 2:
        y = (jnp.fft.ifft if inverse else jnp.fft.fft)(signal, length, axis)
    else:
        y = jnp.fft.rfft(signal, length, axis)
        if not onesided:  # the upper half mirrors the lower
            mirrored = np.arange(((length or x.shape[axis]) - 1) // 2, 0, -1)
            y = jnp.concatenate([y, gather(y, mirrored, axis).conj()], axis)
    return jnp.stack([y.real, y.imag], -1).astype(x.dtype)


def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Integers | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch exports a real signal
    default = x.shape[1] if window is None else len(window)
    size = default if length is None else integer(length)
    starts = np.arange(0, x.shape[1] - size + 1, integer(step), dtype=np.int32)
    xp = array_module(shape=sizes([max(len(starts), 1), size]))
    frames = gather(x, starts[:, None] + xp.arange(size, dtype=np.int32), 1)
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


def mel_weight_matrix(
    bands: Integers,
    length: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are whole bins, spaced evenly on the mel scale."""
    bins, bands = sizes([integer(length) // 2 + 1, integer(bands)])
    check_result([bins, bands + 2])
    mels = np.linspace(
        np.log1p(low.item() / 700), np.log1p(high.item() / 700), bands + 2, endpoint=False
    )
    corners = (integer(length) + 1) * 700 * np.expm1(mels) // integer(rate)
    left, peak, right, at = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
    rising, falling = (
        (at - left) / np.maximum(peak - left, 1),
        (right - at) / np.maximum(right - peak, 1),
    )
    weights = np.where(at == peak, 1, np.maximum(np.minimum(rising, falling), 0))
    return weights.astype(element_dtype(output_datatype))


OPS: Table = {
    "DFT": {17: Op(partial(dft, axis=1), static=(1,)), 20: Op(dft, static=(1, 2))},
    "MelWeightMatrix": Op(mel_weight_matrix, static=(0, 1, 2, 3, 4)),
    "STFT": Op(stft, static=(1, 3)),
}
