"""Depthwise convolution, then any pointwise product, bias and activation, as one kernel.

The depthwise result exists only a chunk at a time, in cache. The backward kernel makes it again.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxops._native import inline
from jaxops._native.code import Code, ceil_div
from jaxops._native.depthwise import Axis, Images, Run, Slide
from jaxops._native.kernel import Kernel, Spec
from jaxops._native.memory import Buffer, Matrix
from jaxops._native.products import (
    TALLEST,
    Panels,
    Span,
    Term,
    Total,
    accumulate,
    add_to,
    copy,
    multiply,
    pack,
    panel_width,
)
from jaxops._native.values import Size, Vector, least

_CHUNK_PIXELS = 80  # enough to repay reading the pointwise weights
_GROUP_BYTES = 2**19  # of the depthwise result's cotangent, for each thread, between its two uses


@dataclass(frozen=True)
class Separable(Kernel):
    """Takes `x`, the kernel as `(taps, channels)`, and any pointwise matrix and bias.

    With an activation it has no backward kernel.
    """

    label = "separable"
    window: tuple[Axis, Axis]
    pointwise: bool
    bias: bool
    activation: inline.Formula | None = None

    @property
    def axes(self) -> tuple[int | None, ...]:
        return (0, *[None] * (1 + self.pointwise + self.bias))

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        x, (down, across) = operands[0], self.window
        return [
            Spec((x.shape[0], down.outputs, across.outputs, operands[-1].shape[-1]), x.dtype, 0)
        ]

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Kernel | None:
        return None if self.activation else SeparableBackward(self, wanted)

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (x, kernel, *_), (y,) = operands, results
        channels, out = x.shape[-1], y.shape[-1]
        code.expect(self.cycles(code, x, y))
        slide = Slide(code, self.window, Images.of(x), (y.shape[1], y.shape[2]), channels)
        taps, pixels = Matrix(kernel.start, channels), Matrix(y.start, out)
        bias = operands[-1].start if self.bias else None
        runs, size = x.shape[0] * slide.runs_in_image, _runs_in_chunk(slide)

        def store(pixel: Size, channel: Size, count: int, value: Vector) -> None:
            value = inline.compute(self.activation, value)[0] if self.activation else value
            pixels.at(pixel, channel).store(value, count)

        if not self.pointwise:
            for run in _shared_runs(code, slide, x.shape[0]):
                slide.convolve(run, taps, lambda p, *at, r=run: store(r.pixel + p, *at), bias)
            return
        most = size * slide.length
        weights = pack(
            code,
            Matrix(operands[2].start, out),
            channels,
            out,
            panel_width(code, (most, out)),
            _pairs(code, x),
        )
        for number in code.each(ceil_div(runs, size)):
            chunk = _Chunk(code, slide, number * size, least((number + 1) * size, runs), most)
            multiply(
                code,
                Term(
                    chunk.depthwise(taps, channels, weights.paired),
                    weights,
                    (most, channels, out),
                    chunk.pixels,
                ),
                lambda _, column, count: 0.0 if bias is None else (bias + column).load(count),
                lambda row, *at, chunk=chunk: store(chunk.pixel + row, *at),
                soon=[chunk.next_of(x, self.window[0]), chunk.next_of(y)],
            )

    def cycles(self, code: Code, x: Buffer, y: Buffer) -> float:
        taps = self.window[0].taps * self.window[1].taps
        vectors = y.size // y.shape[-1] * ceil_div(x.shape[-1], code.lanes)
        return vectors * (4 + taps + self.pointwise * y.shape[-1])


def _pairs(code: Code, x: Buffer) -> bool:
    """Whether the pointwise product takes bfloat16 as it is. The weights then came as that too."""
    return x.start.dtype == "bfloat16" and code.target.has_bfloat16


def _runs_in_chunk(slide: Slide) -> int:
    """Of the first few counts that are large enough, the one that wastes least of a tile."""
    fewest = ceil_div(_CHUNK_PIXELS, slide.length)
    return min(range(fewest, fewest + 3), key=lambda runs: -runs * slide.length % TALLEST)


class _Chunk:
    """Some runs in a row. They hold `pixels` pixels, and at `most` that many, from `pixel` on."""

    def __init__(self, code: Code, slide: Slide, first: Size, stop: Size, most: int) -> None:
        self._code, self._slide, self._first, self._stop, self._most = (
            code,
            slide,
            first,
            stop,
            most,
        )
        self.pixel = slide.run(first).pixel
        self.pixels = slide.run(stop).pixel - self.pixel

    def runs(self) -> Iterator[Run]:
        return map(self._slide.run, self._code.range(self._first, self._stop))

    def next_of(self, images: Buffer, down: Axis | None = None) -> Span:
        """Roughly what the next chunk reads or writes first. An input is read `down` a window."""
        _, height, width, channels = images.shape
        area, lead = self._slide.height * self._slide.width, 0
        if down is not None:
            lead = ((down.taps - 1) * down.dilation - down.before + (down.stride > 1)) * width
        pixel = (self.pixel + self._most) * (height * width) // area + lead
        return images.start + pixel * channels, self._most * height * width / area * channels

    def depthwise(self, taps: Matrix, channels: int, halves: bool = False) -> Matrix:
        middle = self._code.matrix(self._most, channels)
        for run in self.runs():
            part = (middle.in_halves if halves else middle).corner(run.pixel - self.pixel)
            self._slide.convolve(run, taps, lambda p, c, _, y, part=part: part.at(p, c).store(y))
        return middle


@dataclass(frozen=True)
class SeparableBackward(Kernel):
    """The transposes of the convolution in each of its operands.

    It takes a few images at a time: first all that goes by output pixel, and then the inputs.
    """

    label = "separable_backward"
    forward: Separable
    wanted: tuple[bool, ...]

    @property
    def axes(self) -> tuple[int | None, ...]:
        return (*self.forward.axes, 0)

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        return [spec for spec, wanted in zip(operands, self.wanted) if wanted]

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        forward = self.forward
        code.expect(3 * forward.cycles(code, operands[0], operands[-1]))
        names = ["x", "kernel", *["pointwise"] * forward.pointwise, *["bias"] * forward.bias]
        wanted = dict(zip(itertools.compress(names, self.wanted), results))
        _Transposes(code, forward, operands, wanted).write()


class _Transposes:
    def __init__(
        self, code: Code, forward: Separable, operands: Sequence[Buffer], wanted: dict[str, Buffer]
    ) -> None:
        (x, kernel, *_, d_y), shares = operands, code.threads
        (images, height, width, out), channels = d_y.shape, x.shape[-1]
        self._code, self._window, self._x, self._d_y = code, forward.window, x, d_y
        self._taps, self._d_x, self._area = (
            Matrix(kernel.start, channels),
            wanted.get("x"),
            height * width,
        )
        self._totals = {name: Total(code, wanted[name], shares) for name in wanted if name != "x"}
        self._slide = Slide(code, forward.window, Images.of(x), (height, width), channels)
        self._most = _runs_in_chunk(self._slide) * self._slide.length
        self._group = min(images, max(1, _GROUP_BYTES // (4 * self._area * channels) * shares))
        # The depthwise result's cotangent for a group of images, and the weights that give it.
        self._through: tuple[Matrix, Panels] | None = None
        if forward.pointwise and not {"x", "kernel"}.isdisjoint(wanted):
            weights = Matrix(operands[2].start, out).transposed
            across = panel_width(code, (self._most, channels))
            # A run's last places may lie past the end, and are read though they count for nothing.
            self._through = (
                code.matrix(self._group * self._area + self._slide.length, channels),
                pack(code, weights, out, channels, across, _pairs(code, x)),
            )

    def write(self) -> None:
        code, slide, shares = self._code, self._slide, self._code.threads
        for image, count in code.blocks(0, self._x.shape[0], self._group):
            for share in code.each(shares):
                start, stop = code.part(share, shares, count * slide.runs_in_image)
                offset = image * slide.runs_in_image
                for first, runs in code.blocks(
                    offset + start, offset + stop, _runs_in_chunk(slide)
                ):
                    self._by_output(
                        _Chunk(code, slide, first, first + runs, self._most), share, image
                    )
            if self._d_x is not None:
                self._by_input(self._d_x, image, count)
        for total in self._totals.values():
            total.close()

    def _by_output(self, chunk: _Chunk, share: Size, image: Size) -> None:
        code, totals, most = self._code, self._totals, self._most
        channels, out = self._x.shape[-1], self._d_y.shape[-1]
        given = Matrix(self._d_y.start, out).corner(chunk.pixel)
        staged = changes = code.matrix(most + self._slide.length, out)
        copy(code, given, staged, chunk.pixels, out, padded=True)
        if "bias" in totals:
            sums = totals["bias"].of(share)
            for row in code.range(0, chunk.pixels):
                for column, count in code.vectors(out):
                    add_to(sums.at(0, column), staged.at(row, column).load(), count)
        if "pointwise" in totals:
            middle, soon = (
                chunk.depthwise(self._taps, channels),
                chunk.next_of(self._x, self._window[0]),
            )
            totals["pointwise"].add_outer(share, middle, staged, (chunk.pixels, most), soon=[soon])
        if self._through is not None:
            d_middle, weights = self._through
            changes = d_middle.corner(chunk.pixel - image * self._area)
            if weights.paired:
                staged = code.matrix(most, out)
                copy(code, given, staged.in_halves, chunk.pixels, out, padded=True)
            term = Term(staged, weights, (most, out, channels), chunk.pixels)
            accumulate(code, term, changes, fresh=True, soon=[chunk.next_of(self._d_y)])
        if "kernel" in totals:
            for run in chunk.runs():
                part = changes.corner(run.pixel - chunk.pixel)
                self._slide.add_to_kernel(run, part, totals["kernel"].of(share))

    def _by_input(self, d_x: Buffer, image: Size, images: Size) -> None:
        code, (_, height, width, channels) = self._code, d_x.shape
        changes = self._through[0] if self._through else Matrix(self._d_y.at(image), channels)
        source = Images(changes, self._slide.height, self._slide.width)
        slide = Slide(code, self._window, source, (height, width), channels, transposed=True)
        pixels = Matrix(d_x.at(image), channels)
        for run in _shared_runs(code, slide, images):
            part = pixels.corner(run.pixel)
            slide.convolve(run, self._taps, lambda p, c, n, y, part=part: part.at(p, c).store(y, n))


def _shared_runs(code: Code, slide: Slide, images: Size) -> Iterator[Run]:
    runs, size = images * slide.runs_in_image, _runs_in_chunk(slide)
    for chunk in code.each((runs + (size - 1)) // size):
        yield from map(slide.run, code.range(chunk * size, least((chunk + 1) * size, runs)))
