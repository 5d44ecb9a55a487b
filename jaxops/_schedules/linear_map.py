"""A primitive for a linear map whose transpose JAX could not derive from its forward code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._tracing import Partition, Traced, trace

Arrays = list[jax.Array]
Batch = tuple["LinearMap", Any, Any]


class LinearMap:
    """A map that is linear in `inputs`, and depends in any way on the pytree `point`.

    JAX must be able to differentiate `forward` in every mode, but `transpose` only forwards.
    """

    def forward(self, point: Any, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def transpose(self, point: Any, outputs: Arrays) -> Arrays:
        raise NotImplementedError

    def batched(self, point: Any, axes: Any, input_axes: Any, size: int) -> Batch:
        """The map over a leading batch axis, its point, and the axes that its inputs must have.

        Each of the axes is 0 or `None`. `input_axes` may be one 0 for all the inputs.
        """
        return _Batched(self, axes, input_axes, size), point, input_axes

    def __call__(self, point: Any, inputs: Arrays, *, transposed: bool = False) -> Arrays:
        traced = trace(self.transpose if transposed else self.forward, point, inputs)
        leaves, structure = jax.tree.flatten(point)
        return _linear_p.bind(*leaves, *inputs, call=_Call(self, transposed, structure, traced))


@dataclass(frozen=True, eq=False)
class _Batched(LinearMap):
    inner: LinearMap
    axes: Any
    input_axes: Any
    size: int

    def forward(self, point: Any, inputs: Arrays) -> Arrays:
        axes = self.axes, self.input_axes
        return jax.vmap(self.inner.forward, axes, axis_size=self.size)(point, inputs)

    def transpose(self, point: Any, outputs: Arrays) -> Arrays:
        rows = jax.vmap(self.inner.transpose, (self.axes, 0), axis_size=self.size)(point, outputs)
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
        result, pull_back = jax.vjp(
            lambda moving: self.inner.forward(self.moving.join(moving, still), inputs), moving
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
    point: Any  # the pytree structure of the leading operands
    traced: Traced

    def __repr__(self) -> str:
        return type(self.linear).__name__ + ".T" * self.transposed

    def unpack(self, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        count = self.point.num_leaves
        return self.point.unflatten(operands[:count]), list(operands[count:])


def _run(*operands: Any, call: _Call) -> Arrays:
    return call.traced.call(call.traced.captured, *operands)


def _types(*_: Any, call: _Call) -> tuple[Any, Any]:
    return call.traced.program.out_avals, call.traced.program.effects


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Arrays, Arrays]:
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
    return _linear_p.bind(*operands, call=call), tangent


@dataclass(frozen=True)
class _Opaque:
    """Keeps a symbolic zero, which is an empty pytree, in its place among the leaves."""

    value: Any


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call) -> list[Any]:
    point, inputs = call.unpack(operands)
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    results = call.linear(point, cotangents, transposed=not call.transposed)
    wanted = [result if ad.is_undefined_primal(x) else None for result, x in zip(results, inputs)]
    return [None] * call.point.num_leaves + wanted


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, call: _Call
) -> tuple[Arrays, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    leading = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    point, inputs = call.unpack(leading)
    point_axes, input_axes = call.unpack([None if axis is None else 0 for axis in axes])
    linear, point, wanted = call.linear.batched(
        point, point_axes, 0 if call.transposed else input_axes, size
    )
    spread = jax.vmap(
        lambda inputs: inputs, (input_axes,), 0 if call.transposed else wanted, axis_size=size
    )
    inputs = spread(inputs)
    results = linear(point, inputs, transposed=call.transposed)
    return results, [0] * len(results)


_linear_p = Primitive("jaxops_linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
