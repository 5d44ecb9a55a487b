"""What a kernel is, and how it becomes a program for some shapes."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from jaxops._native import runtime
from jaxops._native.code import LINE, Code
from jaxops._native.memory import Buffer, Pointer
from jaxops._native.target import Target
from jaxops._native.values import Index, Size


class Spec(NamedTuple):
    """An operand or a result.

    Attributes:
        axis: Its batch axis. An operand without one serves every row of the batch, and a result
            without one is a sum over the batch.
    """

    shape: tuple[int, ...]
    dtype: str
    axis: int | None = None


class Kernel:
    """Work on a batch of independent rows, of any size above 0. Equal kernels write equal code."""

    label: ClassVar[str]

    @property
    def axes(self) -> tuple[int | None, ...]:
        """Each operand's batch axis."""
        raise NotImplementedError

    def results(self, operands: Sequence[Spec]) -> list[Spec]:
        raise NotImplementedError

    def write(self, code: Code, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        raise NotImplementedError

    def keeping(self) -> "tuple[Kernel, tuple[int, ...]]":
        """This kernel with any further results that `backward` reads, and which ones it reads."""
        return self, ()

    def backward(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> "Kernel | None":
        """A kernel for the cotangents of the `wanted` operands, if there is one.

        It takes the operands, the kept results, and the cotangents of the `given` results.
        """
        return None


class Launch(NamedTuple):
    """A kernel at some shapes.

    Attributes:
        members: How many times it runs. Results, and `mapped` operands, have that leading axis.
        sharded: Whether every buffer has two more leading axes, which XLA may split over devices.
    """

    kernel: Kernel
    target: Target
    operands: tuple[Spec, ...]
    members: int
    mapped: tuple[bool, ...]
    sharded: bool


class Program(NamedTuple):
    """LLVM's text. Its last result is scratch memory of `scratch_size` float32 values."""

    text: str
    scratch_size: int
    threads: int


def write(launch: Launch) -> Program:
    kernel, target, operands, members, mapped, sharded = launch
    specs = [*operands, *kernel.results(operands)]
    mapped = (*mapped, *[True] * (len(specs) - len(operands)))
    code = Code(target, len(specs))
    starts = [code.address(slot, spec.dtype) for slot, spec in enumerate(specs)]

    def run(shard: Size, member: Size) -> None:
        buffers = [
            Buffer(start + (shard * members + member if own else shard) * math.prod(shape), shape)
            for start, (shape, _, _), own in zip(starts, specs, mapped)
        ]
        kernel.write(code, buffers[: len(operands)], buffers[len(operands) :])

    # Whole members are the cheapest work to share, if they go round evenly enough.
    share_members = members % code.threads == 0 or members >= 4 * code.threads
    for shard in code.range(0, _shards(code, code.address(len(specs) + 1)) if sharded else 1):
        for member in code.each(members) if share_members else code.range(0, members):
            run(shard, member)
    sizes = [
        members * math.prod(y.shape) * jnp.dtype(y.dtype).itemsize for y in specs[len(operands) :]
    ]
    around = runtime.around(target, len(operands), [*sizes, 4 * code.scratch_size], code.team_size)
    return Program(code.finish() + around, max(code.scratch_size, LINE), code.team_size)


def _shards(code: Code, sizes: Pointer) -> Any:
    """How many shards XLA has left on this device."""
    pair = code.let("{i64, i64}", f"load {{i64, i64}}, ptr {sizes}")
    first, second = (code.let("i64", f"extractvalue {{i64, i64}} {pair}, {k}") for k in range(2))
    return Index(code, first) * Index(code, second)
