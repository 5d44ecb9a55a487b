"""Undoes a stretch of steps: runs them once, keeping what their pullbacks read, and then goes back.

The pullback is JAX's. This only chooses which of its equations run in which of the two passes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.ref import AbstractRef

from jaxops._schedules.linear_map import Arrays
from jaxops._schedules.loops.buffers import READS, InPlace
from jaxops._schedules.loops.products import Product
from jaxops._schedules.loops.sweep import load, new_stack, store
from jaxops._schedules.program import Program, Values, size, variables, zeros

_CHEAP = {
    *("add", "sub", "mul", "div", "neg", "square", "integer_pow", "one_minus_square", "max", "min"),
    *("lt", "le", "gt", "ge", "eq", "ne", "select_n", "convert_element_type", "pvary"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
}
STATES_PER_STEP = 4  # the most that a step may tape. Above it, the pullback computes it again.


class Tape:
    """Both passes of a step.

    Args:
        reverse: From a step's number, its state and the cotangents of its moving leaves and its
            outputs, to the next state and the cotangents of the weights and the earlier leaves.
        state: A state, for its types.
        last: The cotangents of the last state's moving leaves.
        outputs: Those of all the steps' outputs.
    """

    def __init__(
        self,
        reverse: Callable[..., Any],
        state: list[Any],
        last: Arrays,
        outputs: Arrays,
        gap: int,
        checkpoints: int,
    ) -> None:
        zero, self._outputs = jnp.int32(0), outputs
        program = Program.of(reverse, zero, state, (last, load(outputs, zero))).inlined().pruned()
        self._program, self._eqns = program, program.jaxpr.eqns
        self._structure = jax.tree.structure(state)
        self._number, *inputs = program.inputs
        count = self._structure.num_leaves
        self._state, self._adjoint = inputs[:count], inputs[count:]
        following, self._weights, self._earlier = program.structure.unflatten(program.jaxpr.outvars)
        self._following = jax.tree.leaves(following)
        self._varying, self._late = self._downstream(self._state), self._downstream(self._adjoint)

        producers = {var: eqn for eqn in self._eqns if eqn in self._late for var in eqn.outvars}
        products = {k: Product.giving(atom, producers) for k, atom in enumerate(self._weights)}
        self._products = {k: product for k, product in products.items() if product}
        limit = STATES_PER_STEP * size(self._state)
        self._saved = self._choose(self._is_cheap)
        if size(self._saved) > limit:
            self._saved = self._choose(lambda eqn: not self._reads_a_row(eqn))
        if size(self._saved) > limit or any(map(_must_run, self._eqns)):
            self._saved = self._state
        operands = (var for product in self._products.values() for var in product.dot.invars)
        self._operands = [var for var in dict.fromkeys(operands) if var not in self._saved]
        # The gap is longer than usual only where a step is expected to tape little.
        room = max(limit, 1) * (checkpoints // 2) // max(size(self._saved), 1)
        self.length = max(min(gap, room), 1)
        # What the products keep should be like the other memory: a few states, or a few gradients.
        if self.length * size(self._operands) > max(
            limit * checkpoints, 4 * size(variables(self._weights))
        ):
            self._products, self._operands = {}, []

    def blank(self) -> tuple[Arrays, Arrays]:
        """Room for what each of the passes keeps."""
        kept = [[zeros(var.aval) for var in names] for names in (self._saved, self._operands)]
        return new_stack(tuple(kept), self.length)

    def advance(self, number: jax.Array, state: Any) -> Any:
        return self._forward(number, state, [])[0]

    def undo(self, start: jax.Array, end: jax.Array, state: Any, adjoint: Any) -> Any:
        """The adjoint is the weights' totals, the state's cotangents and the tape's memory."""
        totals, cotangents, (tape, operands) = adjoint

        def fill(number: jax.Array, carry: Any) -> Any:
            state, saved = self._forward(number, carry[0], self._saved)
            return state, store(carry[1], number - start, saved)

        def back(carry: Any) -> Any:
            number = carry[0] - 1
            *adjoint, rows = self._backward(number, load(tape, number - start), *carry[1:3])
            return number, *adjoint, store(carry[3], number - start, rows)

        _, tape = lax.fori_loop(start, end, fill, (state, tape))
        carry = end, totals, cotangents, operands
        _, totals, cotangents, operands = lax.while_loop(lambda c: c[0] > start, back, carry)
        stacks = dict(zip(self._saved + self._operands, tape + operands))
        for k, product in self._products.items():
            totals[k] = product.add(totals[k], [stacks[v] for v in product.dot.invars], end - start)
        return totals, cotangents, (tape, operands)

    def _forward(self, number: jax.Array, state: Any, saved: list[Any]) -> tuple[Any, Arrays]:
        values = self._values(number, self._state, jax.tree.leaves(state))
        InPlace(self._needed(self._following + saved, values), values, number).run()
        following = self._structure.unflatten([values.read(atom) for atom in self._following])
        return following, [values[var] for var in saved]

    def _backward(self, number: jax.Array, saved: Arrays, totals: Arrays, after: Arrays) -> Any:
        given = saved + after + load(self._outputs, number)
        values = self._values(number, self._saved + self._adjoint, given)
        now = {k: atom for k, atom in enumerate(self._weights) if k not in self._products}
        wanted = [*now.values(), *self._earlier, *self._operands]
        step = InPlace(self._needed(wanted, values), values, number)
        step.run()
        totals = [step.add(total, now[k]) if k in now else total for k, total in enumerate(totals)]
        earlier = [values.read(atom) for atom in self._earlier]
        return totals, earlier, [values[var] for var in self._operands]

    def _values(self, number: jax.Array, names: list[Any], values: Arrays) -> Values:
        captured = zip(self._program.jaxpr.invars, self._program.captured)
        return Values([*captured, (self._number, number), *zip(names, values)])

    def _needed(self, atoms: list[Any], known: Values) -> list[JaxprEqn]:
        """The equations that lead from the known values to these."""
        wanted, eqns = set(variables(atoms)).difference(known), []
        early = self._adjoint[0] not in known
        for eqn in reversed(self._eqns):
            if early and eqn in self._late:
                continue
            if _must_run(eqn) or not wanted.isdisjoint(eqn.outvars):
                eqns.append(eqn)
                wanted.update(var for var in variables(eqn.invars) if var not in known)
        return eqns[::-1]

    def _downstream(self, sources: list[Any]) -> set[Any]:
        """The variables and equations that depend on these."""
        reached = set(sources)
        for eqn in self._eqns:
            if not reached.isdisjoint(variables(eqn.invars)):
                refs = [v for v in variables(eqn.invars) if isinstance(v.aval, AbstractRef)]
                reached.update([eqn, *eqn.outvars, *refs])
        return reached

    def _choose(self, repeats: Callable[[JaxprEqn], bool]) -> list[Any]:
        """What to tape, if the backward pass runs again the equations that `repeats` accepts."""
        wanted, saved = set(variables(self._weights + self._earlier)), []
        for eqn in reversed(self._eqns):
            if results := [var for var in eqn.outvars if var in wanted]:
                if eqn in self._late or eqn not in self._varying or repeats(eqn):
                    wanted.update(variables(eqn.invars))
                else:
                    saved += results
        return saved + [var for var in self._state if var in wanted]

    def _is_cheap(self, eqn: JaxprEqn) -> bool:
        sources = [var for var in set(variables(eqn.invars)) if var in self._varying]
        return eqn.primitive.name in _CHEAP and size(sources) <= size(eqn.outvars)

    def _reads_a_row(self, eqn: JaxprEqn) -> bool:
        buffers = variables(eqn.invars[:1]) if eqn.primitive.name in READS else []
        return not self._varying.isdisjoint(buffers)


def _must_run(eqn: JaxprEqn) -> bool:
    """Whether it has an effect. JAX also lists among those the named axes that it uses."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
