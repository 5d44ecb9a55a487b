"""A kernel as a JAX primitive. Its twin in plain JAX gives every rule that the kernel lacks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._native import lowering
from jaxops._native.kernel import Kernel
from jaxops._native.lowering import Arrays, Level
from jaxops._native.target import Target
from jaxops._sharding import varying_like
from jaxops._tracing import merge

Marks = tuple[bool, ...]


def call(
    kernel: Kernel, target: Target, twin: Callable[..., Sequence[jax.Array]], *operands: jax.Array
) -> Arrays:
    """`twin(*operands)`, computed by the kernel. No operand or result may be empty."""
    count = len(kernel.results(lowering.specs(kernel, (), operands)))
    return _call_p.bind(*varying_like(operands), call=_Call(kernel, target, twin, count))


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    """The twin gives the first `count` results. Any others are kept for the backward kernel."""

    kernel: Kernel
    target: Target
    twin: Callable[..., Sequence[jax.Array]]
    count: int
    levels: tuple[Level, ...] = ()

    def __repr__(self) -> str:
        return self.kernel.label

    @property
    def key(self) -> tuple[Kernel, Target, int, tuple[Level, ...]]:
        """Equal for calls that compute the same, though their derivatives may differ."""
        return self.kernel, self.target, self.count, self.levels


def _pick(items: Sequence[Any], marks: Sequence[bool]) -> list[Any]:
    return [item for item, marked in zip(items, marks) if marked]


def _varied(function: Callable[..., Any], operands: Sequence[Any], marks: Marks) -> Any:
    """The function of only the marked operands."""
    return lambda *moving: list(function(*merge(marks, moving, operands)))


def _moving(tangents: Sequence[Any]) -> Marks:
    return tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)


def _no_tangent(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp_of(function: Callable[..., Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    marks = _moving(tangents)
    varied = _varied(function, operands, marks)
    results, changes = jax.jvp(varied, _pick(operands, marks), _pick(tangents, marks))
    floats = _floats(results)
    return results, merge(floats, _pick(changes, floats), list(map(_no_tangent, results)))


def _floats(arrays: Sequence[Any]) -> Marks:
    return tuple(jnp.issubdtype(x.dtype, jnp.floating) for x in arrays)


def _types(*operands: Any, call: _Call) -> list[Any]:
    """On an explicit mesh, a mapped axis is split in the results as it is in the operands."""
    model, axes = next((x for x in operands if any(x.sharding.spec)), operands[0]), []
    for depth, level in enumerate(call.levels):
        places = (
            sum(outer.operands[k] for outer in call.levels[:depth]) for k in range(len(operands))
        )
        names = (
            x.sharding.spec[k] for x, k, mapped in zip(operands, places, level.operands) if mapped
        )
        axes.append((level.size, next(filter(None, names), None)))
    types = []
    for k, y in enumerate(call.kernel.results(lowering.specs(call.kernel, call.levels, operands))):
        own = _pick(axes, [level.results[k] for level in call.levels])
        shape = (*(size for size, _ in own), *y.shape)
        types.append(lowering.typed_like(model, shape, y.dtype, [name for _, name in own]))
    return types


def _by_twin(call: _Call, *operands: jax.Array) -> Arrays:
    unread = _types(*map(jax.typeof, operands), call=call)[call.count :]
    return [*call.twin(*operands), *(jnp.full(y.shape, jnp.nan, y.dtype) for y in unread)]


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    devices = lowering.automatic_devices(context)
    by_kernel = partial(lowering.run, call.kernel, call.target, call.levels, devices)
    if any(any(x.sharding.spec) for x in context.avals_in):
        specs = [y.sharding.spec for y in context.avals_out]
        by_kernel = jax.sharding.auto_axes(lambda *x, run=by_kernel: run(*x), out_sharding=specs)
    native = lowering.runs_here(context) and all(level.size for level in call.levels)
    function = by_kernel if native else partial(_by_twin, call)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _run_now(*operands: Any, call: _Call) -> Arrays:
    if not all(device.platform == "cpu" for x in operands for device in jnp.asarray(x).devices()):
        return _by_twin(call, *operands)
    with jax.disable_jit(False):
        return _compiled(*call.key)(*operands)


@functools.lru_cache(maxsize=256)
def _compiled(kernel: Kernel, target: Target, count: int, levels: tuple[Level, ...]) -> Any:
    """Equal kernels share a program, whatever their twins, since it only ever runs the kernel."""
    return jax.jit(partial(_call_p.bind, call=_Call(kernel, target, list, count, levels)))


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: _Call) -> tuple[Arrays, Any]:
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    mapped = tuple(axis is not None for axis in axes)
    level = Level(_pick(operands, mapped)[0].shape[0], mapped, ())
    count = _count(operands, replace(call, levels=(level, *call.levels)))
    batched = replace(
        call,
        twin=jax.vmap(call.twin, tuple(0 if marked else None for marked in mapped)),
        levels=(level._replace(results=(True,) * count), *call.levels),
    )
    return _call_p.bind(*operands, call=batched), [0] * count


@dataclass(frozen=True, eq=False)
class _Tangent:
    """The derivative of a call, whose operands are the call's, the kept results and the tangents.

    Run forwards it is the twin's. Transposed, it is the backward kernel.
    """

    call: _Call
    wanted: Marks
    kept: tuple[int, ...]
    floats: Marks

    def by_twin(self, *arguments: jax.Array) -> Arrays:
        operands, tangents = arguments[: len(self.wanted)], arguments[self.first_tangent :]
        varied = _varied(lambda *x: _pick(self.call.twin(*x), self.floats), operands, self.wanted)
        return jax.linearize(varied, *_pick(operands, self.wanted))[1](*tangents)

    @property
    def first_tangent(self) -> int:
        return len(self.wanted) + len(self.kept)


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Arrays, Any]:
    wanted = _moving(tangents)
    floats = _floats(_types(*map(jax.typeof, operands), call=call)[: call.count])
    if call.kernel.backward(wanted, floats) is None:
        if _count(operands, call) == call.count:
            return _jvp_of(call.twin, operands, tangents)
        results = _call_p.bind(*operands, call=call)
        changes = _jvp_of(call.twin, operands, tangents)[1]
        return results, [*changes, *map(_no_tangent, results[call.count :])]
    keeping, kept = call.kernel.keeping()
    total = _count(operands, replace(call, kernel=keeping))
    levels = tuple(level._replace(results=(True,) * total) for level in call.levels)
    results = _call_p.bind(*operands, call=replace(call, kernel=keeping, levels=levels))
    changes = _tangent_p.bind(
        *operands,
        *(results[k] for k in kept),
        *_pick(tangents, wanted),
        tangent=_Tangent(call, wanted, kept, floats),
    )
    results = results[: _count(operands, call)]
    marks = (*floats, *[False] * (len(results) - call.count))
    return results, merge(marks, changes, list(map(_no_tangent, results)))


def _count(operands: Sequence[Any], call: _Call) -> int:
    return len(call.kernel.results(lowering.specs(call.kernel, call.levels, operands)))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call) -> list[Any]:
    """For `jax.linear_transpose` of a linear op, whose derivative is the same everywhere."""
    unknown = tuple(map(ad.is_undefined_primal, operands))
    varied = _varied(partial(_call_p.bind, call=call), operands, unknown)
    zeros = [ad.zeros_like_aval(x.aval) for x in _pick(operands, unknown)]
    pulled = jax.vjp(varied, *zeros)[1]([ad.instantiate_zeros(y) for y in cotangents])
    return merge(unknown, pulled, [None] * len(operands))


def _tangent_types(*arguments: Any, tangent: _Tangent) -> list[Any]:
    return _pick(_types(*arguments[: len(tangent.wanted)], call=tangent.call), tangent.floats)


def _transpose_tangent(cotangents: Sequence[Any], *arguments: Any, tangent: _Tangent) -> list[Any]:
    call, wanted, known = tangent.call, tangent.wanted, arguments[: tangent.first_tangent]
    given = tuple(merge(tangent.floats, _moving(cotangents), tangent.floats))
    if not any(given):
        return [None] * len(arguments)

    def twin(*arguments: jax.Array) -> Sequence[jax.Array]:
        operands = arguments[: len(wanted)]
        varied = _varied(lambda *x: _pick(call.twin(*x), given), operands, wanted)
        return jax.vjp(varied, *_pick(operands, wanted))[1](list(arguments[len(known) :]))

    operands = (*known, *_pick(cotangents, _moving(cotangents)))
    levels = tuple(
        Level(
            size, (*mapped, *[True] * (len(operands) - len(mapped))), tuple(_pick(mapped, wanted))
        )
        for size, mapped, _ in call.levels
    )
    if kernel := call.kernel.backward(wanted, given):
        pulled = _call_p.bind(*operands, call=_Call(kernel, call.target, twin, sum(wanted), levels))
    else:
        pulled = twin(*operands)
    unknown = map(ad.is_undefined_primal, arguments[len(known) :])
    return [None] * len(known) + [x if needed else None for x, needed in zip(pulled, unknown)]


def _run_tangent(*arguments: Any, tangent: _Tangent) -> Arrays:
    return tangent.by_twin(*arguments)


def _batch_tangent(arguments: Any, axes: Any, *, tangent: _Tangent) -> tuple[Arrays, Any]:
    changes = jax.vmap(tangent.by_twin, tuple(axes))(*arguments)
    return changes, [0] * len(changes)


_call_p = Primitive("jaxops_kernel")
_call_p.multiple_results = True
_call_p.def_impl(_run_now)
_call_p.def_abstract_eval(_types)
mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batch

_tangent_p = Primitive("jaxops_kernel_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_run_tangent)
_tangent_p.def_abstract_eval(_tangent_types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_run_tangent, multiple_results=True))
ad.primitive_jvps[_tangent_p] = lambda *given, tangent: _jvp_of(tangent.by_twin, *given)
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.primitive_batchers[_tangent_p] = _batch_tangent
