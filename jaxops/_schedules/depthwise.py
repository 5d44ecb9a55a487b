"""Depthwise convolution on a CPU, channels last, as sums of shifted slices.

XLA fuses such a sum into one vectorised loop, which is tens of times faster than its grouped
convolution. Its transpose would not fuse, so the tangent uses two other forms of the same
convolution, each chosen so that *its* transpose is again such a sum.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules.window import Window
from jaxops._sharding import varying_like
from jaxops._tracing import perturbed

MOST_TAPS = 128  # compile time grows with the number of slices
_FEW_TAPS = 9  # the most whose gradients are formed side by side, each in memory of its own
_BANDS = 8
_LARGE_BYTES = 16 * 2**20


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _times(x: jax.Array, weights: jax.Array) -> jax.Array:
    return x * lax.broadcast_to_rank(weights, x.ndim)


def _pad(x: jax.Array, widths: Iterable[tuple[int, int]]) -> jax.Array:
    spatial = ((before, after, 0) for before, after in widths)
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])


def _gathering(
    window: Window, x: jax.Array, kernel: jax.Array, times: Callable[..., jax.Array] = _times
) -> jax.Array:
    """Each output gathers its inputs."""
    # A padded copy of a large input costs more than a strided convolution of it.
    large = isinstance(x.size, int) and x.size * x.dtype.itemsize > _LARGE_BYTES
    if large and max(window.strides) > 1 and math.prod(window.size) <= _FEW_TAPS:
        views = window.clipped_taps(x)
        return _total(_pad(times(part, kernel[tap]), missed) for tap, part, missed in views)
    # XLA stores what is padded, so there is always some padding. Otherwise whatever made `x` would
    # be fused in once for each tap, and the loop would no longer be vectorised.
    (before, after), *others = window.padding
    padded = _pad(x, [(before, after + (not any(map(sum, window.padding)))), *others])
    rows = window.output_size(x.shape[1:-1])[0]
    return _total(times(part[:, :rows], kernel[tap]) for tap, part in window.taps(padded))


def _scattering(window: Window, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each input scatters to its outputs. Transposed in `x`, each input gathers.

    With a stride, a tap sees only the positions of one phase, so the phases are taken apart first.
    """
    outputs = window.output_size(x.shape[1:-1])
    reach = [(span - 1) // stride for span, stride in zip(window.spans, window.strides)]
    axes = zip(window.padding, x.shape[1:], outputs, reach, window.strides)
    widths = [
        (pads[0], (size + extra) * stride - pads[0] - n) for pads, n, size, extra, stride in axes
    ]
    phases = {(): _pad(x, widths)}
    for axis, stride in enumerate(window.strides, 1):
        phases = {
            (*phase, k): part
            for phase, array in phases.items()
            for k, part in enumerate(_phases(array, axis, stride))
        }
    terms = []
    for tap in itertools.product(*map(range, window.size)):
        shifts, phase = zip(
            *(divmod(k * d, s) for k, d, s in zip(tap, window.dilation, window.strides))
        )
        widths = [(extra - shift, shift) for extra, shift in zip(reach, shifts)]
        terms.append(_pad(_times(phases[phase], kernel[tap]), widths))
    return _total(terms)[:, *(slice(extra, extra + size) for extra, size in zip(reach, outputs))]


def _phases(array: jax.Array, axis: int, stride: int) -> list[jax.Array]:
    """`array[k::stride]` along `axis` for each k, in a form that transposes to one join."""
    if stride == 1:
        return [array]
    split = array.reshape(*array.shape[:axis], -1, stride, *array.shape[axis + 1 :])
    return [part.squeeze(axis + 1) for part in jnp.split(split, stride, axis + 1)]


def _by_bands(part: jax.Array, weights: jax.Array) -> jax.Array:
    """`part * weights`, in bands of rows that share one broadcast of the weights.

    Transposed in the weights, a fused loop adds up the bands' products, and only that sum is stored
    and reduced. XLA's reduction would otherwise store a copy of both its operands for every tap.
    """
    height = part.shape[1]
    rows = max(1, height // _BANDS)
    # Rounding to the full precision changes nothing, but keeps the reduction out of that loop.
    precision = jnp.finfo(weights.dtype)
    spread = jnp.broadcast_to(weights, (part.shape[0], rows, *part.shape[2:]))
    spread = lax.reduce_precision(spread, precision.nexp, precision.nmant)
    bands = [part[:, start : start + rows] for start in range(0, height, rows)]
    return jnp.concatenate([band * spread[:, : band.shape[1]] for band in bands] or [part], axis=1)


def _by_taps(window: Window, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`_gathering` in bands. The rows of a large kernel take turns, and so share their memory."""
    if math.prod(window.size) <= _FEW_TAPS:
        return _gathering(window, x, kernel, _by_bands)
    outputs, unpadded = window.output_size(x.shape[1:-1]), [(0, 0)] * len(window.size)
    x = _pad(x, [window.padding[0], *unpadded[1:]])
    row = window._replace(size=(1, *window.size[1:]), padding=((0, 0), *window.padding[1:]))

    @jax.checkpoint
    def add_row(total: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        start, weights = step
        seen = lax.dynamic_slice_in_dim(x, start, (outputs[0] - 1) * window.strides[0] + 1, axis=1)
        return total + _gathering(row, seen, weights[None], _by_bands), None

    zeros = varying_like(jnp.zeros((x.shape[0], *outputs, x.shape[-1]), x.dtype), x, kernel)
    return lax.scan(add_row, zeros, (window.dilation[0] * jnp.arange(len(kernel)), kernel))[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def convolve(window: Window, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves each channel of `x` with its own column of `kernel`, `(*window, channels)`."""
    return _gathering(window, x, kernel)


def _convolve_jvp(window: Window, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), terms = primals, []
    if perturbed(tangents[0]):
        terms.append(_scattering(window, tangents[0], kernel))
    if perturbed(tangents[1]):
        # The checkpoint keeps `x` itself for the backward pass, in place of every slice of it.
        terms.append(jax.checkpoint(partial(_by_taps, window), prevent_cse=False)(x, tangents[1]))
    return convolve(window, x, kernel), _total(terms)


convolve.defjvp(_convolve_jvp, symbolic_zeros=True)
