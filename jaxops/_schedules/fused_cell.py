"""Brings a recurrent step into the form that its kernel takes.

A kernel knows only floating-point numbers and booleans. Counters, keys, random draws and look-ups
rarely depend on those parts of the state, so a small scan of their own makes them beforehand.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._native.target import Target, Unsupported
from jaxops._schedules.cell import Arrays, Layout, Operands, Product, Step, equation_of
from jaxops._schedules.choice import require
from jaxops._schedules.program import example, variables
from jaxops._sharding import varying_like

Twin = Callable[[Step, Operands, Layout, bool], tuple[Arrays, Arrays]]

_FREE = ("broadcast_in_dim", "convert_element_type")  # in a kernel, and costly to stack


def _floating(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _foreign(atom: Any) -> bool:
    return not _floating(atom) and atom.aval.dtype != bool


def _made_aside(step: Step) -> tuple[set[Any], set[Any]]:
    """The values that the small scan should make, and those that it cannot."""
    carried = {v for v in step.state if _floating(v)}
    bulky = carried | {v for v in step.inputs if _floating(v)}
    aside = {v for v in step.state if not _floating(v)} | {v for v in step.inputs if _foreign(v)}
    for item in step.work:
        equation = equation_of(item)
        operands = set(variables(equation.invars))
        if isinstance(item, Product) or operands & carried:
            carried.update(equation.outvars)
        elif any(map(_foreign, (*equation.invars, *equation.outvars))) or (
            operands & aside and not operands & bulky and equation.primitive.name not in _FREE
        ):
            aside.update(equation.outvars)
        if operands & (bulky | carried):
            bulky.update(equation.outvars)
    return aside, carried


def fuse(
    target: Target, step: Step, operands: Operands, layout: Layout, reverse: bool, twin: Twin
) -> tuple[Arrays, Arrays]:
    """The last state, and the outputs with time first. Raises `Unsupported` if it cannot."""
    (aside, carried), count = _made_aside(step), len(step.state)
    inside = [_floating(atom) for atom in step.results]
    others = [atom for atom, floating in zip(step.results, inside) if not floating]
    if carried.intersection(variables(others)):
        raise Unsupported("the cell computes integers or booleans from its state")
    made = [v for item in step.work for v in equation_of(item).outvars if v in aside]
    main = step.giving(
        [v for v in step.state if _floating(v)],
        [atom for atom in step.results if _floating(atom)],
        [*(v for v in step.state if v in aside), *made],
    )
    values = dict(zip([*step.inputs, *step.state, *step.captured], jax.tree.leaves(operands[:3])))
    stacked = [v for v in main.inputs if v not in step.inputs]
    side = step.giving([v for v in step.state if not _floating(v)], [*others, *stacked])
    read = {v for item in main.work for v in variables(equation_of(item).invars)}
    main = main._replace(
        captured=[v for v in step.captured if v in read or v in variables(main.results)]
    )
    weights = [operands.weights[product.number] for product in main.products]
    length = operands.inputs[0].shape[0]
    require([jax.ShapeDtypeStruct((length,), bool)], ["bool"])
    if not main.inputs or not main.results:
        raise Unsupported("the cell reads no input, or gives no floating-point result")
    work = FusedStep(main, weights, layout, reverse)

    state, captured = ([values[v] for v in part] for part in (main.state, main.captured))
    last_aside, outputs_aside = [], []
    if side.results:
        run = partial(side, _no_product, operands.captured)
        first, rows = ([values[v] for v in part] for part in (side.state, side.inputs))
        last_aside, outputs_aside = lax.scan(run, first, rows, length, reverse)
        values |= zip(stacked, outputs_aside[len(others) - len(side.state) :])
    given = Operands([values[v] for v in main.inputs], state, captured, weights)
    last, outputs = work.run(target, given, twin)
    sources = iter([*last_aside, *outputs_aside]), iter([*last, *outputs])
    results = [next(sources[floating]) for floating in inside]
    return results[:count], results[count:]


def _no_product(k: int, x: Any) -> jax.Array:
    raise AssertionError("every product is in the kernel")


class FusedStep:
    """The kernel for a step, whose operands each have their features along one axis."""

    def __init__(self, step: Step, weights: Arrays, layout: Layout, reverse: bool) -> None:
        # The code generator takes a while to import, and a program on a GPU never needs it.
        from jaxops._native.recurrent.kernel import Cell, Recurrent

        types = [
            [example(v.aval) for v in part] for part in (step.inputs, step.state, step.captured)
        ]
        require([*jax.tree.leaves(types), *weights], ("float32", "bfloat16", "bool"))
        if layout.batch is not None and any(x.shape[:1] != (layout.batch,) for x in types[1]):
            raise Unsupported("part of the state has no batch axis")
        numbered = iter(range(len(weights)))
        work = [
            item._replace(number=next(numbered)) if isinstance(item, Product) else item
            for item in step.work
        ]
        self._step, self._layout, self._reverse = step._replace(work=work), layout, reverse
        self._cell = Cell(
            step,
            [product.function() for product in step.products],
            types[0],
            types[1],
            types[2],
            [example(jax.typeof(weight)) for weight in weights],
            layout.batch or 1,
            layout.time_axis == 0 and layout.batch not in (None, 1),
        )
        self._kernel = Recurrent.of(self._cell, reverse)

    def _flat(self, x: jax.Array, kind: str) -> jax.Array:
        cell = self._cell
        # The kernel converts what it reads once. Sums over the batch are kept in float32.
        x = x if kind in ("step", "state") and x.dtype != bool else x.astype(jnp.float32)
        if kind != "step":
            return x if kind == "weight" else x.reshape(*[cell.batch] * (kind != "shared"), -1)
        x = x.reshape(len(x), cell.batch if cell.has_rows(x.shape[1:]) else 1, -1)
        x = jnp.broadcast_to(x, (len(x), cell.batch, x.shape[2]))
        return x if cell.time_major else x.swapaxes(0, 1)

    def _shaped(self, x: jax.Array, kind: str, like: Any) -> jax.Array:
        """Undoes `_flat`."""
        if kind != "step":
            return x.reshape(like.shape).astype(like.dtype)
        x = x if self._cell.time_major else x.swapaxes(0, 1)
        x = x if self._cell.has_rows(like.shape) else x[:, 0]
        return x.reshape(len(x), *like.shape).astype(like.dtype)

    def run(self, target: Target, operands: Operands, twin: Twin) -> tuple[Arrays, Arrays]:
        from jaxops._native.call import call

        cell, structure, count = self._cell, jax.tree.structure(operands), len(operands.state)
        types = [atom.aval for atom in (*self._step.results[count:], *self._step.results[:count])]
        kinds = ["step"] * (len(types) - count) + ["state"] * count

        def flat_twin(*flat: jax.Array) -> Arrays:
            given = structure.unflatten(list(map(self._shaped, flat, cell.kinds, cell.operands)))
            state, outputs = twin(self._step, given, self._layout, self._reverse)
            return varying_like(list(map(self._flat, [*outputs, *state], kinds)), flat)

        flat = map(self._flat, jax.tree.leaves(operands), cell.kinds)
        results = list(
            map(self._shaped, call(self._kernel, target, flat_twin, *flat), kinds, types)
        )
        return results[len(types) - count :], results[: len(types) - count]

    def repeat(self, target: Target, operands: Operands, steps: jax.Array) -> Arrays:
        """The state after some steps of a cell that has neither inputs nor outputs."""
        from jaxops._native.call import call

        cell, structure = self._cell, jax.tree.structure(operands)
        kinds = ["state"] * len(operands.state)

        def twin(*flat: jax.Array) -> Arrays:
            given = structure.unflatten(list(map(self._shaped, flat, cell.kinds, cell.operands)))
            step = partial(
                self._step, lambda k, x: cell.products[k](x, given.weights[k]), given.captured
            )
            last = lax.fori_loop(0, flat[-1][0], lambda _, state: step(state, [])[0], given.state)
            return list(map(self._flat, last, kinds))

        flat = map(self._flat, jax.tree.leaves(operands), cell.kinds)
        last = call(self._kernel.counted(), target, twin, *flat, steps[None])
        return list(map(self._shaped, last, kinds, cell.state))
