"""Gives a loop its derivative."""

from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jax.extend.core import set_current_trace, take_current_trace

from jaxops._schedules.eager import compiled_once, staging
from jaxops._schedules.linear_map import Arrays
from jaxops._schedules.loops.activity import closure, linearized, spread
from jaxops._schedules.loops.buffers import rows_per_state
from jaxops._schedules.loops.forward import Loop, Result, iterate, record
from jaxops._schedules.loops.sweep import Plan
from jaxops._schedules.loops.tangent import Point, Tangent
from jaxops._schedules.loops.tape import STATES_PER_STEP
from jaxops._schedules.program import Program, zeros
from jaxops._tracing import Partition, merge, perturbed


def run(loop: Loop, captured: Any, state: Arrays, *, has_effects: bool = False) -> Result:
    """Runs the loop, so that every transformation applies to it."""
    if not has_effects and not staging():
        return _with_derivative(loop, captured, state, None)
    # Side effects happen in this pass alone, which is outside the custom rule so that `checkify`
    # keeps its errors under `grad`. Without any, a derivative leaves it unused.
    result = compiled_once(partial(iterate, loop), *lax.stop_gradient((captured, state)))
    return _with_derivative(loop, captured, state, result)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(loop: Loop, captured: Any, state: Arrays, result: Result | None) -> Result:
    return compiled_once(partial(iterate, loop), captured, state) if result is None else result


@partial(_with_derivative.defjvp, symbolic_zeros=True)
def _jvp(loop: Loop, primals: Any, tangents: Any) -> tuple[Result, Result]:
    result, _, directions = _with_axes(loop, None, primals[:2], tangents[:2])
    return result, directions


def _record(loop: Loop, plan: Plan, captured: Any, state: Arrays) -> tuple[Result, Any]:
    recorded = compiled_once(partial(record, loop, plan), *lax.stop_gradient((captured, state)))
    return _with_next_derivative(loop, plan, captured, state, recorded)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_next_derivative(loop: Loop, plan: Plan, captured: Any, state: Arrays, given: Any) -> Any:
    return given


@partial(_with_next_derivative.defjvp, symbolic_zeros=True)
def _next_jvp(loop: Loop, plan: Plan, primals: Any, tangents: Any) -> tuple[Any, Any]:
    result, stack, directions = _with_axes(loop, plan, primals[:2], tangents[:2])
    return (result, plan.stored(stack)), (directions, _zeros(plan.stored(stack)))


def _with_axes(loop: Loop, *arguments: Any) -> tuple[Result, Any, Result]:
    """Differentiates where the loop's axes have their names, though their `vmap` has returned."""
    if not loop.axes:
        return _differentiate(loop, *arguments)
    results = []
    with take_current_trace() as current:

        def within() -> None:
            with set_current_trace(current):
                results.append(_differentiate(loop, *arguments))

        jax.make_jaxpr(within, axis_env=loop.axes)()  # JAX's one public way to declare an axis
    return results.pop()


def _differentiate(
    loop: Loop, outer: Plan | None, primals: Any, tangents: Any
) -> tuple[Result, Any, Result]:
    """The result, a stack with at least what `outer` stores, and the result's tangent."""
    captured, state = primals
    parts = Partition(tangents[0], perturbed)
    weights, fixed = parts.split(captured)
    zero = jnp.int32(0)
    going = Program.of(loop.going, zero, captured, state).silenced()
    silent = Program.of(loop.step, zero, captured, state).silenced()
    if going.uses("io_callback") or silent.uses("io_callback"):
        raise NotImplementedError(
            f"{loop.name}: a derivative runs steps again, so the loop cannot use the result of an "
            "`io_callback`. Use `jax.pure_callback`, or compute the values before the loop."
        )

    def whole_step(k: jax.Array, weights: Arrays, fixed: Any, state: Arrays) -> Any:
        return silent(k, parts.join(weights, fixed), state)

    starts = [perturbed(tangent) for tangent in tangents[1]]
    moving, moving_outputs, primal = spread(whole_step, starts, weights, fixed, state)

    def step(*arguments: Any) -> tuple[Arrays, Arrays]:
        following, outputs = whole_step(*arguments)
        return following, list(compress(outputs, moving_outputs))

    plan = _plan(loop, outer, linearized(step, moving, weights, fixed, state), primal, len(state))
    extra, primal = primal.captured, primal._replace(captured=[])
    again = loop._replace(
        going=lambda k, captured, state: going(k, captured[1], state),
        step=lambda k, captured, state: primal.call(
            captured[0], k, *parts.split(captured[1]), state
        ),
    )
    result, stack = _record(again, plan, (extra, captured), state)
    still = _zeros(result)
    if not any(moving + moving_outputs):
        return result, stack, still

    tangent, point = Tangent(loop, run, step, tuple(moving), plan).in_step_across_devices(
        Point(result.steps, weights, fixed, state, stack)
    )
    directions = [
        given if perturbed(given) else zeros(jax.typeof(leaf))
        for given, leaf in compress(zip(tangents[1], state), moving)
    ]
    moved = iter(tangent(point, parts.split(tangents[0])[0] + directions))
    last = merge(moving, moved, still.state)
    return result, stack, Result(still.steps, last, merge(moving_outputs, moved, still.outputs))


def _plan(loop: Loop, outer: Plan | None, linear: Program, primal: Program, leaves: int) -> Plan:
    """Stores only the leaves that the tangents depend on, and so no buffer that is only written."""
    start = len(primal.inputs) - leaves
    tangents = [True] * (len(linear.jaxpr.outvars) - leaves)
    needed = closure(
        list(outer.needed) if outer else [False] * leaves,
        lambda needed: linear.reads(needed + tangents)[start : start + leaves],
    )
    if outer:
        return outer._replace(needed=tuple(needed))
    # A state that is mostly buffers is slow to store, but a step's few rows are quick to tape.
    usual = loop.checkpoints // 2
    rows = rows_per_state(primal, needed)
    gap = max(usual, STATES_PER_STEP * rows) if rows > usual // 4 + 1 else usual
    slots = min(loop.checkpoints, max(8, loop.checkpoints * usual // gap))
    return Plan(tuple(needed), slots, gap)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), tree)
