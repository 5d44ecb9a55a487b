"""A primitive for a linear map whose transpose JAX could not derive from its forward code."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._schedules.eager import run_compiled
from jaxops._schedules.program import Program
from jaxops._tracing import Partition

Arrays = list[jax.Array]
Batch = tuple["LinearMap", Any, Any]


class Axis(NamedTuple):
    """The axis of a `vmap`."""

    size: Any
    name: Hashable = None
    spmd_name: Any = None

    def map(
        self, function: Callable[..., Any], in_axes: Any, out_axes: Any = 0
    ) -> Callable[..., Any]:
        return jax.vmap(function, in_axes, out_axes, self.name, self.size, self.spmd_name)


class LinearMap:
    """A map that is linear in `inputs`, and depends in any way on the pytree `point`.

    JAX must be able to differentiate `forward` in every mode, but `transpose` only forwards.
    """

    def forward(self, point: Any, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def transpose(self, point: Any, outputs: Arrays) -> Arrays:
        raise NotImplementedError

    def restricted(
        self, point: Any, wanted: Sequence[bool]
    ) -> tuple["LinearMap", Sequence[bool], Sequence[bool] | None]:
        """A map that gives at least the wanted outputs, which it gives, and which inputs it takes.

        A zero cotangent times an infinite slope is NaN, so unwanted outputs are best left out.
        """
        return self, [True] * len(wanted), None

    def from_transpose(self) -> "LinearMap":
        """The same map, with a `forward` that runs wherever `transpose` does."""
        return self

    def batched(self, point: Any, axes: Any, input_axes: Any, axis: Axis) -> Batch:
        """The map over a leading batch axis, its point, and the axes that its inputs must have.

        Each of the axes is 0 or `None`. `input_axes` may be one 0 for all the inputs.
        """
        return _Batched(self, axes, input_axes, axis), point, input_axes

    def __call__(self, point: Any, inputs: Arrays, *, transposed: bool = False) -> Arrays:
        program = Program.of(self.transpose if transposed else self.forward, point, inputs)
        if program.uses("check"):  # of a custom rule: `checkify` cannot see into a primitive
            return program(point, inputs)
        leaves, structure = jax.tree.flatten(point)
        call = _Call(self, transposed, len(program.captured), structure)
        return _linear_p.bind(*program.captured, *leaves, *inputs, call=call, program=program.jaxpr)


@dataclass(frozen=True, eq=False)
class _Batched(LinearMap):
    inner: LinearMap
    axes: Any
    input_axes: Any
    axis: Axis

    def forward(self, point: Any, inputs: Arrays) -> Arrays:
        return self.axis.map(self.inner.forward, (self.axes, self.input_axes))(point, inputs)

    def from_transpose(self) -> LinearMap:
        return replace(self, inner=self.inner.from_transpose())

    def transpose(self, point: Any, outputs: Arrays) -> Arrays:
        rows = self.axis.map(self.inner.transpose, (self.axes, 0))(point, outputs)
        if self.input_axes == 0:
            return rows
        return [row.sum(0) if axis is None else row for row, axis in zip(rows, self.input_axes)]


@dataclass(frozen=True, eq=False)
class _DerivativeOfTranspose(LinearMap):
    """Its transpose is the forward-mode derivative of `inner.transpose` at a point and outputs.

    Its forward is then a reverse-mode derivative of `inner.forward`, because
    `<inputs, transpose(point, outputs)>` equals `<forward(point, inputs), outputs>`.
    """

    inner: LinearMap
    moving: Partition

    def forward(self, point: Any, inputs: Arrays) -> Arrays:
        moving, still, outputs = point
        inner = self.inner.from_transpose()
        result, pull_back = jax.vjp(
            lambda moving: inner.forward(self.moving.join(moving, still), inputs), moving
        )
        return [*pull_back(outputs)[0], *result]

    def transpose(self, point: Any, outputs: Arrays) -> Arrays:
        moving, still, at = point
        return jax.jvp(
            lambda moving, at: self.inner.transpose(self.moving.join(moving, still), at),
            (moving, at),
            (outputs[: len(moving)], outputs[len(moving) :]),
        )[1]


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    linear: LinearMap
    transposed: bool
    captured: int  # how many leading operands the map's methods close over
    point: Any  # the pytree structure of the next operands

    def __repr__(self) -> str:
        return type(self.linear).__name__ + ".T" * self.transposed

    def unpack(self, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        operands, count = operands[self.captured :], self.point.num_leaves
        return self.point.unflatten(operands[:count]), list(operands[count:])


def _run(*operands: Any, call: _Call, program: Jaxpr) -> Arrays:
    return jax.core.eval_jaxpr(program, [], *operands)


def _types(*_: Any, call: _Call, program: Jaxpr) -> tuple[Any, Any]:
    # Refs that the program makes for itself are no one else's concern, and lowering removes them.
    effects = {e for e in program.effects if type(e).__name__ != "InternalMutableArrayEffect"}
    return [var.aval for var in program.outvars], effects


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: _Call, program: Jaxpr
) -> tuple[Arrays, Arrays]:
    point, inputs = call.unpack(operands)
    point_tangents, input_tangents = call.unpack([_Opaque(tangent) for tangent in tangents])
    parts = Partition(point_tangents, lambda boxed: not isinstance(boxed.value, ad.Zero))
    moving, still = parts.split(point)
    directions = [boxed.value for boxed in parts.split(point_tangents)[0]]
    input_tangents = [ad.instantiate_zeros(boxed.value) for boxed in input_tangents]
    if not moving:
        tangent = call.linear(point, input_tangents, transposed=call.transposed)
    elif call.transposed:
        derivative = _DerivativeOfTranspose(call.linear, parts)
        tangent = derivative((moving, still, inputs), directions + input_tangents, transposed=True)
    else:
        tangent = jax.jvp(
            lambda moving, inputs: call.linear.forward(parts.join(moving, still), inputs),
            (moving, inputs),
            (directions, input_tangents),
        )[1]
    return _linear_p.bind(*operands, call=call, program=program), tangent


@dataclass(frozen=True)
class _Opaque:
    """Keeps a symbolic zero, which is an empty pytree, in its place among the leaves."""

    value: Any


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call, program: Jaxpr) -> list[Any]:
    point, inputs = call.unpack(operands)
    wanted = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(wanted):
        return [None] * len(operands)
    linear, given, taken = call.linear, [True] * len(wanted), None
    if not call.transposed and not all(wanted):
        linear, given, taken = linear.restricted(point, wanted)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in compress(cotangents, given)]
    # `checkify` cannot see into a primitive, but it reports a NaN that a product gives.
    parts = (part * 1 for part in linear(point, cotangents, transposed=not call.transposed))
    results = [next(parts) if takes else None for takes in taken or [True] * len(inputs)]
    results = [result if ad.is_undefined_primal(x) else None for result, x in zip(results, inputs)]
    return [None] * (len(operands) - len(inputs)) + results


def _batch(
    data: Any, operands: Sequence[Any], axes: Sequence[Any], *, call: _Call, program: Jaxpr
) -> tuple[Arrays, list[Any]]:
    named = any(getattr(effect, "name", None) == data.name for effect in program.effects)
    if not named and all(axis is None for axis in axes):
        return _linear_p.bind(*operands, call=call, program=program), [None] * len(program.outvars)
    axis = Axis(data.size, data.name, data.spmd_name)
    leading = [x if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(operands, axes)]
    point, inputs = call.unpack(leading)
    point_axes, input_axes = call.unpack([None if k is None else 0 for k in axes])
    linear, batched_point, wanted = call.linear.batched(
        point, point_axes, 0 if call.transposed else input_axes, axis
    )
    # The point comes along for its sharding, which the inputs that are spread must take.
    spread = axis.map(lambda _, x: x, (point_axes, input_axes), 0 if call.transposed else wanted)
    results = linear(batched_point, spread(point, inputs), transposed=call.transposed)
    return results, [0] * len(results)


_linear_p = Primitive("jaxops_linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(lambda *operands, call, program: run_compiled(program, *operands))
_linear_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
