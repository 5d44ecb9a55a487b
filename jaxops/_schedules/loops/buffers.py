"""Keeps a step that touches a few rows of a large array from costing as much as the array."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxops._schedules.program import Program, Values, apply, size, variables, zeros


class _Operands(NamedTuple):
    start: int
    rows: int


READS = {"dynamic_slice", "gather"}
_WRITES = {
    "dynamic_update_slice": _Operands(start=2, rows=1),
    "scatter": _Operands(start=1, rows=2),
    "scatter-add": _Operands(start=1, rows=2),
}
_WORTH_ORDERING = 8192  # bytes, below which a copy is as quick


def rows_per_state(step: Program, needed: Sequence[bool]) -> int:
    """How many steps touch as much as the needed leaves hold, if some are buffers used by rows."""
    step = step.inlined()
    state = list(compress(step.inputs[len(step.inputs) - len(needed) :], needed))
    sources = {var: var for var in state}  # each version of a buffer, and the leaf that it is
    touched = dict.fromkeys(state, 0)
    for eqn in step.jaxpr.eqns:
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Literal) or atom not in sources:
                continue
            name, part = eqn.primitive.name, [atom]
            if position == 0 and name in READS:
                part = eqn.outvars
            elif position == 0 and name in _WRITES:
                part, sources[eqn.outvars[0]] = [eqn.invars[_WRITES[name].rows]], sources[atom]
            touched[sources[atom]] += size(part)
    per_step = sum(min(used, size([var])) or size([var]) for var, used in touched.items())
    return size(state) // max(per_step, 1)


class InPlace:
    """The equations of step `number`, run so that XLA can update large arrays in place."""

    def __init__(self, eqns: Sequence[JaxprEqn], values: Values, number: jax.Array) -> None:
        self._eqns, self._values, self._number = eqns, values, number
        self._producers = {var: eqn for eqn in eqns for var in eqn.outvars}
        written = {eqn.invars[0] for eqn in eqns if _writes_a_buffer(eqn)}
        self._reads: dict[Any, list[JaxprEqn]] = {buffer: [] for buffer in written}
        self._done: dict[JaxprEqn, jax.Array] = {}
        for eqn in eqns:
            if eqn.primitive.name in READS and not written.isdisjoint(variables(eqn.invars[:1])):
                self._reads[eqn.invars[0]].append(eqn)

    def run(self) -> None:
        values, ordered = self._values, {eqn for reads in self._reads.values() for eqn in reads}
        for eqn in self._eqns:
            if eqn in ordered:
                self._read(eqn)
            elif _writes_a_buffer(eqn):
                self._write(eqn)
            elif eqn.primitive.name == "add_any" and any(map(self._is_sparse, eqn.invars)):
                dense, sparse = sorted(eqn.invars, key=self._is_sparse)
                values[eqn.outvars[0]] = self.add(values.read(dense), sparse)
            else:
                values.run(eqn)

    def add(self, total: jax.Array, atom: Any) -> jax.Array:
        """`total` plus a value. The cotangent of a slice is a few rows in zeros: it adds those."""
        if not self._is_sparse(atom):
            return total + lax.convert_element_type(self._values.read(atom), total.dtype)
        eqn = self._producers[atom]
        if eqn.primitive.name == "add_any":
            return self.add(self.add(total, eqn.invars[0]), eqn.invars[1])
        operands = [self._values.read(atom) for atom in eqn.invars]
        rows = lax.convert_element_type(operands[_WRITES[eqn.primitive.name].rows], total.dtype)
        if eqn.primitive.name == "scatter-add":
            if total.dtype == atom.aval.dtype:
                return apply(eqn, total, operands[1], rows)
            # The equation holds a sum in its own dtype.
            names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
            return lax.scatter_add(total, operands[1], rows, **{n: eqn.params[n] for n in names})
        rows += lax.dynamic_slice(total, operands[2:], rows.shape, allow_negative_indices=False)
        return apply(eqn, total, rows, *operands[2:])

    def _read(self, eqn: JaxprEqn) -> jax.Array:
        """Reads in a loop of one step, and gives a zero that is known only after that.

        XLA copies a buffer unless every read of it comes before the write, and it moves a plain
        read into each of its users. JAX 0.10 drops an optimization barrier before that.
        """
        if eqn not in self._done:
            buffer, index, *others = map(self._values.read, eqn.invars)

            def read(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                shifted = index + (carry[0] - self._number).astype(index.dtype)
                return self._number + 1, apply(eqn, buffer, shifted, *others)

            start = self._number, zeros(eqn.outvars[0].aval)
            end, rows = lax.while_loop(lambda carry: carry[0] <= self._number, read, start)
            self._values[eqn.outvars[0]], self._done[eqn] = rows, end - self._number - 1
        return self._done[eqn]

    def _write(self, eqn: JaxprEqn) -> None:
        operands = [self._values.read(atom) for atom in eqn.invars]
        position = _WRITES[eqn.primitive.name].start
        for read in self._reads[eqn.invars[0]]:
            if all(var in self._values for var in variables(read.invars)):
                zero = self._read(read).astype(operands[position].dtype)
                operands[position] = zero + operands[position]
        self._values[eqn.outvars[0]] = apply(eqn, *operands)

    def _is_sparse(self, atom: Any) -> bool:
        eqn = None if isinstance(atom, Literal) else self._producers.get(atom)
        if eqn is None:
            return False
        if eqn.primitive.name == "add_any":
            return all(map(self._is_sparse, eqn.invars))
        adds = eqn.primitive.name in ("dynamic_update_slice", "scatter-add")
        return adds and self._is_zero(eqn.invars[0])

    def _is_zero(self, atom: Any) -> bool:
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        eqn = self._producers.get(atom)
        if eqn is None or eqn.primitive.name not in ("broadcast_in_dim", "pvary"):
            return False
        return self._is_zero(eqn.invars[0])


def call_in_place(step: Program, number: jax.Array, *arguments: Any) -> Any:
    """Calls a program whose first argument is the step's number."""
    step = step.inlined()
    leaves = [*step.captured, number, *jax.tree.leaves(arguments)]
    values = Values(zip(step.jaxpr.invars, leaves))
    InPlace(step.jaxpr.eqns, values, number).run()
    return step.structure.unflatten([values.read(atom) for atom in step.jaxpr.outvars])


def _writes_a_buffer(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _WRITES and size(variables(eqn.invars[:1])) >= _WORTH_ORDERING
