"""A traced function as data, to be pruned, searched or run an equation at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, subjaxprs
from jax.interpreters import partial_eval

from jaxops._tracing import trace

_SIDE_EFFECTS = {"check", "debug_callback", "debug_print", "io_callback"}


class Program(NamedTuple):
    """A jaxpr whose first inputs stand for `captured`, and the pytree structure of its result."""

    jaxpr: Jaxpr
    captured: list[Any]
    structure: Any

    @classmethod
    def of(cls, function: Callable[..., Any], *arguments: Any) -> "Program":
        traced = trace(function, *arguments)
        jaxpr = traced.program.jaxpr
        jaxpr = jaxpr.replace(
            constvars=[],
            invars=[*jaxpr.constvars, *jaxpr.invars],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        return cls(jaxpr, traced.captured, jax.tree.structure(traced.result))

    def call(self, captured: Sequence[Any], *arguments: Any) -> Any:
        leaves = jax.core.eval_jaxpr(self.jaxpr, [], *captured, *jax.tree.leaves(arguments))
        return self.structure.unflatten(leaves)

    def __call__(self, *arguments: Any) -> Any:
        return self.call(self.captured, *arguments)

    @property
    def inputs(self) -> list[Any]:
        """The variables of the arguments' leaves."""
        return list(self.jaxpr.invars[len(self.captured) :])

    @property
    def types(self) -> Any:
        """The result's abstract values."""
        return self.structure.unflatten([var.aval for var in self.jaxpr.outvars])

    def reads(self, wanted: Sequence[bool]) -> list[bool]:
        """Which leaves of the arguments the wanted leaves of the result depend on."""
        return partial_eval.dce_jaxpr(self.jaxpr, list(wanted))[1][len(self.captured) :]

    def pruned(self) -> "Program":
        """Without the work that no result needs."""
        return self._replace(jaxpr=partial_eval.dce_jaxpr(self.jaxpr, True, instantiate=True)[0])

    def silenced(self) -> "Program":
        """Without its prints, checks and callbacks, unless their results are used."""
        return self._replace(jaxpr=_silenced(self.jaxpr))

    def inlined(self) -> "Program":
        """With the equations of its jitted functions in place of their calls."""
        if not any(map(_is_plain_call, self.jaxpr.eqns)):
            return self
        types = [var.aval for var in self.jaxpr.invars]
        flat = Program.of(lambda *leaves: _inline(self.jaxpr, leaves), *map(example, types))
        return Program(flat.jaxpr, flat.captured + self.captured, self.structure)

    def equations(self) -> Iterator[JaxprEqn]:
        """All of them, at any depth."""
        pending = [self.jaxpr]
        while pending:
            jaxpr = pending.pop()
            yield from jaxpr.eqns
            pending.extend(subjaxprs(jaxpr))

    def uses(self, *primitives: str) -> bool:
        return any(eqn.primitive.name in primitives for eqn in self.equations())


def example(aval: Any) -> jax.ShapeDtypeStruct:
    """What tracing takes for an argument of this abstract value."""
    return jax.ShapeDtypeStruct(
        aval.shape,
        aval.dtype,
        sharding=None if aval.sharding.mesh.empty else aval.sharding,
        weak_type=aval.weak_type,
        manual_axis_type=aval.manual_axis_type,
    )


def zeros(aval: Any) -> jax.Array:
    """Zeros of this abstract value."""
    sharding = aval.sharding if any(aval.sharding.spec) else None
    array = lax.full(aval.shape, 0, aval.dtype, sharding=sharding)
    axes = tuple(aval.manual_axis_type.varying)
    return lax.pcast(array, axes, to="varying") if axes else array


def size(atoms: Sequence[Any]) -> int:
    """Their bytes, with a guess for each symbolic dimension."""
    return sum(
        math.prod(n if isinstance(n, int) else 16 for n in atom.aval.shape)
        * atom.aval.dtype.itemsize
        for atom in atoms
    )


def silently(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function whose side effects have already happened."""
    return Program.of(function, *arguments).silenced().pruned()(*arguments)


class Values(dict[Any, Any]):
    """The values of a jaxpr's variables, as far as it has been run."""

    def read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self[atom]

    def run(self, eqn: JaxprEqn) -> None:
        results = apply(eqn, *map(self.read, eqn.invars))
        self.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]))


def apply(eqn: JaxprEqn, *operands: Any) -> Any:
    with eqn.ctx.manager:
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _is_plain_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or eqn.effects:
        return False
    called = eqn.params["jaxpr"]
    return not called.consts and called.out_avals == [var.aval for var in eqn.outvars]


def _inline(jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    values = Values(zip(jaxpr.invars, arguments))
    for eqn in jaxpr.eqns:
        if _is_plain_call(eqn):
            operands = [values.read(atom) for atom in eqn.invars]
            values.update(zip(eqn.outvars, _inline(eqn.params["jaxpr"].jaxpr, operands)))
        else:
            values.run(eqn)
    return [values.read(atom) for atom in jaxpr.outvars]


def _silenced(jaxpr: Jaxpr) -> Jaxpr:
    if not jaxpr.effects:
        return jaxpr
    used, kept = set(variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name in _SIDE_EFFECTS and used.isdisjoint(eqn.outvars):
            continue
        if eqn.effects:
            params = {name: _silenced_within(value) for name, value in eqn.params.items()}
            gone = _effects(_held(eqn.params)) - _effects(_held(params))
            eqn = eqn.replace(params=params, effects=set(eqn.effects) - gone)
        kept.append(eqn)
        used.update(variables(eqn.invars))
    gone = _effects(jaxpr.eqns) - _effects(kept)
    return jaxpr.replace(eqns=kept[::-1], effects=set(jaxpr.effects) - gone)


def _silenced_within(param: Any) -> Any:
    if isinstance(param, Jaxpr):
        return _silenced(param)
    if isinstance(param, ClosedJaxpr):
        return ClosedJaxpr(_silenced(param.jaxpr), param.consts)
    return tuple(map(_silenced_within, param)) if type(param) is tuple else param


def _held(params: dict[str, Any]) -> list[Any]:
    values = [v for p in params.values() for v in (p if type(p) is tuple else [p])]
    return [value for value in values if isinstance(value, (Jaxpr, ClosedJaxpr))]


def _effects(holders: Sequence[Any]) -> set[Any]:
    return {effect for holder in holders for effect in holder.effects}
