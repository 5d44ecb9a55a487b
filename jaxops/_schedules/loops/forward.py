"""Runs a loop forwards, and can store states on the way for reverse mode."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._native.target import Target, Unsupported
from jaxops._schedules.choice import choose
from jaxops._schedules.linear_map import Arrays
from jaxops._schedules.loops.buffers import call_in_place
from jaxops._schedules.loops.counted import run_counted
from jaxops._schedules.loops.rows import any_row, borrowed, devices_of, if_live, vary
from jaxops._schedules.loops.sweep import Plan, new_stack, store
from jaxops._schedules.program import Program, zeros


class Loop(NamedTuple):
    """A loop whose functions take the step number, all that they close over, and the state.

    Attributes:
        name: The public function, for errors.
        going: Whether to take this step.
        step: The next state, and this step's outputs.
        length: How many outputs there is room for.
        checkpoints: How many states reverse mode may store.
        coupled: Whether a step's result in one row depends on the other rows.
        axes: The name and size of each mapped axis that the functions use.
    """

    name: str
    going: Callable[[jax.Array, Any, Arrays], jax.Array]
    step: Callable[[jax.Array, Any, Arrays], tuple[Arrays, Arrays]]
    length: Any
    checkpoints: int
    coupled: bool
    axes: tuple[tuple[Any, int], ...]


class Result(NamedTuple):
    steps: Any
    state: Any
    outputs: Any


class _Carry(NamedTuple):
    number: jax.Array  # the same in every row
    live: jax.Array
    result: Result


def iterate(loop: Loop, captured: Any, state: Arrays) -> Result:
    def by_kernel(target: Target) -> Result:
        if loop.coupled or loop.axes or not jax.sharding.get_abstract_mesh().empty:
            raise Unsupported("the loop runs under a mesh or a named axis")
        step = Program.of(lambda k, state: loop.step(k, captured, state), jnp.int32(0), state)
        if step.types[1]:
            raise Unsupported("the loop collects outputs")
        return Result(
            *run_counted(target, lambda k, x: loop.going(k, captured, x), step, state), []
        )

    def plainly() -> Result:
        start, advance = _prepare(loop, captured, state)
        return lax.while_loop(partial(_any_live, loop), advance, start).result

    return choose("loop", [], by_kernel, plainly)


def record(loop: Loop, plan: Plan, captured: Any, state: Arrays) -> tuple[Result, list[Any]]:
    """Also gives the stack of states that `sweep` starts from."""
    step = Program.of(loop.step, jnp.int32(0), captured, state)
    start, advance = _prepare(loop._replace(step=partial(call_in_place, step)), captured, state)

    def stretch(both: tuple[_Carry, Any]) -> tuple[_Carry, Any]:
        carry, stack = both
        # States past the last slot land in the next one, which `sweep` takes to be free.
        slot = jnp.minimum(carry.number // plan.gap, plan.recorded)
        stack = store(stack, slot, plan.stored(carry.result.state))
        end = carry.number + plan.gap
        return lax.while_loop(
            lambda c: _any_live(loop, c) & (c.number < end), advance, carry
        ), stack

    stack = new_stack(plan.stored(state), plan.slots)
    carry, stack = lax.while_loop(lambda both: _any_live(loop, both[0]), stretch, (start, stack))
    return carry.result, stack


def _any_live(loop: Loop, carry: _Carry) -> jax.Array:
    if loop.coupled and (devices := devices_of(carry.live)):  # all must join each collective
        return lax.pmax(any_row(carry.live).astype(jnp.int32), devices) > 0
    return any_row(carry.live)


def _prepare(loop: Loop, captured: Any, state: Arrays) -> tuple[_Carry, Callable[[_Carry], _Carry]]:
    zero = jnp.int32(0)
    starts = loop.going(zero, captured, state)
    devices = devices_of(starts)
    step = Program.of(loop.step, zero, captured, state)
    # A finished row repeats its first step, which is known to be harmless, and drops the result.
    # Coupled rows see each other, so there it stays at its last state, as in `lax.while_loop`.
    safe, first = (captured, state) if loop.coupled else borrowed(starts, (captured, state))
    blanks = vary([zeros(aval) for aval in step.types[1]], devices)

    def advance(carry: _Carry) -> _Carry:
        number, live, (steps, state, outputs) = carry
        following, rows = step(number, safe, state if loop.coupled else if_live(live, state, first))
        steps, state, rows = if_live(live, (steps + 1, following, rows), (steps, state, blanks))
        if loop.length != 0:
            outputs = store(outputs, number, rows)
        live = if_live(live, loop.going(number + 1, captured, state), live)
        return _Carry(number + 1, live, Result(steps, state, outputs))

    result = Result(vary(zero, devices), state, new_stack(blanks, loop.length))
    return _Carry(zero, starts, result), advance
