"""Lays a kernel's operands out for XLA, under any `vmap` and on any number of devices.

All that jaxops reads from JAX's lowering context is read here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops._native import compiler
from jaxops._native.kernel import Kernel, Launch, Spec, write
from jaxops._native.target import Target

Arrays = list[jax.Array]


class Level(NamedTuple):
    """One `vmap`. Mapped arrays have its axis; a result that lacks it is the sum along it."""

    size: int
    operands: tuple[bool, ...]
    results: tuple[bool, ...]


def typed_like(model: Any, shape: Sequence[int], dtype: Any, split: Sequence[Any] = ()) -> Any:
    """An abstract array that varies like the model, with its leading axes `split` on that mesh."""
    spec = jax.sharding.PartitionSpec(*split, *[None] * (len(shape) - len(split)))
    sharding = model.sharding.update(spec=spec)
    return model.update(
        shape=tuple(shape), dtype=jnp.dtype(dtype), sharding=sharding, weak_type=False
    )


def runs_here(context: Any) -> bool:
    """Whether the program being lowered will run in this process, on its CPU."""
    module = context.module_context
    on_cpu = tuple(context.platforms or module.platforms) == ("cpu",)
    return on_cpu and not module.lowering_parameters.for_export


def automatic_devices(context: Any) -> int:
    """How many devices the compiler may split an array over."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1)


def specs(kernel: Kernel, levels: Sequence[Level], operands: Sequence[Any]) -> tuple[Spec, ...]:
    """The operands as one member of every level sees them."""
    return tuple(
        Spec(x.shape[sum(level.operands[k] for level in levels) :], str(x.dtype), axis)
        for k, (x, axis) in enumerate(zip(operands, kernel.axes, strict=True))
    )


def run(
    kernel: Kernel, target: Target, levels: Sequence[Level], devices: int, *operands: jax.Array
) -> Arrays:
    """A level joins the batch if it can. The others make the kernel run once for each member."""
    inner = specs(kernel, levels, operands)
    results = kernel.results(inner)

    def joins(level: Level) -> bool:
        marked = zip((*inner, *results), (*level.operands, *level.results))
        return not any(mapped for spec, mapped in marked if spec.axis is None)

    apart = [k for k, level in enumerate(levels) if not joins(level)]
    joined = [k for k, level in enumerate(levels) if joins(level)]
    order, sizes = (*apart, *joined), [level.size for level in levels]
    members, copies = (math.prod(sizes[k] for k in group) for group in (apart, joined))

    def gathered(number: int, x: jax.Array) -> jax.Array:
        """With one axis for the members, which has size 1 if they share the operand."""
        shape, _, axis = inner[number]
        present = [level.operands[number] for level in levels]
        wanted = apart * any(present[k] for k in apart) + joined * (axis is not None)
        x = jnp.expand_dims(x, [k for k, has in enumerate(present) if not has])
        x = jnp.broadcast_to(x, (*(n if k in wanted else 1 for k, n in enumerate(sizes)), *shape))
        x = jnp.moveaxis(x, order, range(len(order)))
        x = x.reshape(-1, 1 if axis is None else copies, *shape)
        return x[:, 0] if axis is None else _merge(x, 1, axis + 1)

    def scattered(number: int, y: jax.Array) -> jax.Array:
        shape, _, axis = results[number]
        y = y if axis is None else _split(y, axis + 1, copies, 1)
        y = y.reshape(*(1 if k in joined and axis is None else sizes[k] for k in order), *shape)
        y = jnp.moveaxis(y, range(len(order)), order)
        summed = [k for k, level in enumerate(levels) if not level.results[number]]
        return y.sum(summed) if summed else y

    launch = functools.partial(_launch, kernel, target, members, devices)
    return [scattered(*y) for y in enumerate(launch([gathered(*x) for x in enumerate(operands)]))]


def _split(x: jax.Array, axis: int, parts: int, to: int) -> jax.Array:
    """Cuts an axis into parts, which are numbered along a new axis `to`."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], parts, -1, *x.shape[axis + 1 :]), axis, to)


def _merge(x: jax.Array, parts: int, axis: int) -> jax.Array:
    """Undoes `_split`."""
    x = jnp.moveaxis(x, parts, axis)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def _launch(kernel: Kernel, target: Target, members: int, devices: int, operands: Arrays) -> Arrays:
    """XLA splits a call only along leading axes that all its buffers have.

    So the members and the batch are each cut into shards, and what is shared is repeated for each.
    A device holds only its own shards, so nothing is gathered and no copy is made.
    """
    axes = kernel.axes
    rows = next(x.shape[axis + 1] for x, axis in zip(operands, axes) if axis is not None)
    shards = math.gcd(members, devices), math.gcd(rows, devices)
    mapped = tuple(len(x) > 1 for x in operands)

    def cut(x: jax.Array, axis: int | None) -> jax.Array:
        x = _split(x, 0, shards[0], 0) if len(x) > 1 else x[None]
        x = x[:, None] if axis is None else _split(x, axis + 2, shards[1], 1)
        return jnp.broadcast_to(x, (*shards, *x.shape[2:]))

    parts = [cut(x, axis) for x, axis in zip(operands, axes)]
    inner = tuple(Spec(x.shape[3:], str(x.dtype), axis) for x, axis in zip(parts, axes))
    launch = Launch(kernel, target, inner, members // shards[0], mapped, shards != (1, 1))
    results = _foreign_p.bind(*parts, launch=launch)
    return [
        _merge(y.sum(1) if spec.axis is None else _merge(y, 1, spec.axis + 2), 0, 0)
        for y, spec in zip(results, kernel.results(inner))
    ]


@functools.lru_cache(maxsize=1024)
def compiled(launch: Launch) -> tuple[str, int]:
    """The handler's name, and the size of its scratch memory."""
    program = write(launch)
    return compiler.load(launch.kernel.label, program.text, launch.target), program.scratch_size


def _foreign_types(first: Any, *_: Any, launch: Launch) -> list[Any]:
    shards, results = first.shape[:2], launch.kernel.results(launch.operands)
    types = [typed_like(first, (*shards, launch.members, *y.shape), y.dtype) for y in results]
    return [*types, typed_like(first, (*shards, compiled(launch)[1]), "float32")]


def _lower_foreign(context: Any, *operands: Any, launch: Launch) -> Any:
    attributes = _partitioning(context.avals_in, context.avals_out) if launch.sharded else {}
    rule: Callable[..., Any] = jax.ffi.ffi_lowering(
        compiled(launch)[0], extra_attributes=attributes
    )
    return rule(context, *operands)


def _partitioning(operands: Sequence[Any], results: Sequence[Any]) -> dict[str, Any]:
    """Tells both of XLA's partitioners that the two leading axes may be split."""
    sizes = list(operands[0].shape[:2])

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(array: Any) -> str:
        own = range(len(sizes), len(sizes) + array.ndim - 2)
        sizes.extend(array.shape[2:])
        return f"[{', '.join(map(name, (0, 1, *own)))}]"

    sides = "->".join(f"({', '.join(map(factors, side))})" for side in (operands, results))
    listed = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return {
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<{sides} {{{listed}}}, custom>"
        ),
        "mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": ir.StringAttr.get("2")}),
    }


_foreign_p = Primitive("jaxops_foreign_call")
_foreign_p.multiple_results = True
_foreign_p.def_abstract_eval(_foreign_types)
mlir.register_lowering(_foreign_p, _lower_foreign)
