"""The geometry of a window that slides over an array's spatial axes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim


class Window(NamedTuple):
    """The tuples have one entry for each spatial axis. `mode` is `jnp.pad`'s."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    channels_first: bool
    mode: str = "constant"

    @property
    def spans(self) -> tuple[int, ...]:
        """How far the window reaches, with its dilation."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation))

    @property
    def channel_axis(self) -> int:
        return 1 if self.channels_first else len(self.size) + 1

    def spatial(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[2:] if self.channels_first else shape[1:-1]

    def full(self, batch: object, spatial: tuple, channels: object) -> tuple:
        """One entry for each axis of the array."""
        return (batch, channels, *spatial) if self.channels_first else (batch, *spatial, channels)

    def output_size(self, spatial: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(spatial, self.padding, self.spans, self.strides)
        sizes = ((n + sum(pads) - span) // stride + 1 for n, pads, span, stride in axes)
        return tuple(max_dim(size, 0) for size in sizes)

    def pad(self, x: jax.Array, value: jax.typing.ArrayLike) -> jax.Array:
        widths = tuple((before, after, 0) for before, after in self.padding)
        return lax.pad(x, jnp.asarray(value, x.dtype), self.full((0, 0, 0), widths, (0, 0, 0)))

    def taps(self, padded: jax.Array) -> Iterator[tuple[tuple[int, ...], jax.Array]]:
        """Each position in the window, with what it sees of `padded` as the window slides."""
        ends = [n - span + 1 for n, span in zip(self.spatial(padded.shape), self.spans)]
        for tap in itertools.product(*map(range, self.size)):
            starts = tuple(k * d for k, d in zip(tap, self.dilation))
            stops = tuple(start + end for start, end in zip(starts, ends))
            yield tap, self._slice(padded, starts, stops)

    def clipped_taps(self, x: jax.Array) -> Iterator[tuple[tuple[int, ...], jax.Array, tuple]]:
        """`taps` of `x` unpadded, with how many outputs each misses at each end of each axis."""
        axes, sizes = [], self.spatial(x.shape)
        for n, outputs, size, stride, dilation, pads in zip(
            sizes, self.output_size(sizes), *self[:4]
        ):
            axes.append([])
            for k in range(size):
                offset = k * dilation - pads[0]
                first = min(outputs, max(0, -(offset // stride)))
                count = max(0, min(outputs, -((offset - n) // stride)) - first)
                start = min(n, max(0, offset + first * stride))
                stop = start + max(0, (count - 1) * stride + 1)
                axes[-1].append((k, start, stop, (first, outputs - first - count)))
        for combination in itertools.product(*axes):
            tap, starts, stops, missed = zip(*combination)
            yield tap, self._slice(x, starts, stops), missed

    def _slice(self, x: jax.Array, starts: tuple[int, ...], stops: tuple[int, ...]) -> jax.Array:
        stops = self.full(x.shape[0], stops, x.shape[self.channel_axis])
        return lax.slice(x, self.full(0, starts, 0), stops, self.full(1, self.strides, 1))
