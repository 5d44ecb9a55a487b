"""The geometry that convolutions and pools share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxops.formats.onnx._ops._table import check_result
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops._choices import choose

Ints = Sequence[int]

_DATA_FORMATS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def pad_first(auto_pad: str) -> bool | None:
    """Whether an odd amount of automatic padding goes first, or `None` without any."""
    sides = {"": None, "NOTSET": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}
    return choose("auto_pad", auto_pad, sides)


def halves(total: int, *, larger_first: bool) -> tuple[int, int]:
    small = total // 2
    return (total - small, small) if larger_first else (small, total - small)


@dataclass(frozen=True)
class Window:
    """A window that slides over the spatial axes, which follow the batch and the channels."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls,
        sizes: Ints,
        shape: Ints,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        auto_pad: str = "NOTSET",
    ) -> Self:
        """From a node's attributes, for an input whose spatial axes have `sizes`."""
        rank = len(sizes)
        ones = (1,) * rank
        shape, strides, dilations = tuple(shape), tuple(strides or ones), tuple(dilations or ones)
        pads = pads or (0, 0) * rank
        fits = len(shape) == len(strides) == len(dilations) == rank == len(pads) / 2
        if not fits or min(*shape, *strides, *dilations) < 1 or min(pads) < 0:
            raise ValueError(
                f"a window of {shape} with strides {strides}, dilations {dilations} and pads "
                f"{pads} does not fit the spatial sizes {tuple(sizes)}"
            )
        pairs = tuple(zip(pads[:rank], pads[rank:]))
        if (first := pad_first(auto_pad)) is not None:
            pairs = tuple(
                halves(max((k - 1) * d - (size - 1) % s, 0), larger_first=first)
                for size, k, s, d in zip(sizes, shape, strides, dilations)
            )
        check_result([size + sum(pair) for size, pair in zip(sizes, pairs)])
        return cls(shape, strides, dilations, pairs)

    @property
    def spans(self) -> list[int]:
        """How far the window reaches along each axis, with its gaps."""
        return [(k - 1) * d + 1 for k, d in zip(self.shape, self.dilations)]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `jaxops.conv`."""
        if len(self.shape) not in _DATA_FORMATS:
            raise ValueError(f"{len(self.shape)} spatial axes are not supported, only 1 to 3")
        return {
            "strides": self.strides,
            "padding": self.pads,
            "dilation": self.dilations,
            "data_format": _DATA_FORMATS[len(self.shape)],
        }

    def counts(self, sizes: Ints) -> list[int]:
        """How many times the window fits along each axis."""
        each = zip(sizes, self.pads, self.spans, self.strides)
        return [(size + sum(pair) - span) // stride + 1 for size, pair, span, stride in each]

    def coordinates(self, sizes: Ints) -> Tensor:
        """Where each tap of each window lies in the input, as `[axis, tap, window]`."""
        rank, counts = len(sizes), self.counts(sizes)
        check_result([2 * rank, *self.shape, *counts])
        taps = np.indices(self.shape).reshape(rank, -1, 1)
        windows = np.indices(counts).reshape(rank, 1, math.prod(counts))
        strides, dilations, before = (
            np.reshape(values, (rank, 1, 1))
            for values in (self.strides, self.dilations, [pair[0] for pair in self.pads])
        )
        return (windows * strides + taps * dilations - before).astype(np.int32)


def inside(coordinates: np.ndarray, sizes: Ints) -> np.ndarray:
    """Which of `Window.coordinates` miss the padding, as `[tap, window]`."""
    return np.all((coordinates >= 0) & (coordinates < np.reshape(sizes, (-1, 1, 1))), axis=0)
