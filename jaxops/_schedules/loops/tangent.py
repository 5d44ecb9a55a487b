"""The tangent of a loop, as one linear map.

Run forwards, it is the loop of `jax.jvp(step)`. Transposed, it is a sweep of `jax.vjp(step)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules.linear_map import Arrays, Axis, Batch, LinearMap
from jaxops._schedules.loops.activity import Step, closure, linearized, select
from jaxops._schedules.loops.forward import Loop, Result
from jaxops._schedules.loops.rows import borrow_device, borrow_row, by_row, devices_of, shared
from jaxops._schedules.loops.sweep import Plan, new_stack, sweep
from jaxops._schedules.loops.tape import Tape
from jaxops._schedules.program import Program, silently
from jaxops._tracing import merge, sparse_jvp


class Point(NamedTuple):
    """Where the loop is differentiated."""

    steps: Any
    weights: Any  # the captured values that have tangents
    fixed: Any
    state: Any
    stack: Any  # only saves time: it follows from the rest


@dataclass(frozen=True, eq=False)
class Tangent(LinearMap):
    """From the tangents of the weights and the first state, to those of the last and the outputs.

    Attributes:
        loop: The loop, for its settings.
        run: Runs a loop differentiably.
        step: Gives only the outputs that have tangents.
        moving: Which leaves of the state have tangents.
        batch_axes: How many axes of each output come before that of the steps.
        by_pullback: Whether to get a step's tangent by transposing its pullback.
    """

    loop: Loop
    run: Callable[[Loop, Any, Arrays], Result]
    step: Step
    moving: tuple[bool, ...]
    plan: Plan
    batch_axes: int = 0
    by_pullback: bool = False

    def forward(self, point: Point, inputs: Arrays) -> Arrays:
        count, leaves = len(point.weights), len(point.state)

        def step(k: jax.Array, captured: Any, carry: Arrays) -> tuple[Arrays, Arrays]:
            _, weights, fixed, directions = captured
            state, tangents = carry[:leaves], (directions, carry[leaves:])
            function, primals = select(self.step, self.moving, k, weights, fixed, state)
            if self.by_pullback:
                (moved, outputs), state = self._transposed_pullback(function, primals, tangents)
            else:
                _, (moved, outputs), state = jax.jvp(function, primals, tangents, has_aux=True)
            return state + moved, outputs

        loop = self.loop._replace(
            going=lambda k, captured, _: k < captured[0], step=partial(silently, step)
        )
        captured = point.steps, point.weights, point.fixed, inputs[:count]
        result = self.run(loop, captured, point.state + inputs[count:])
        return result.state[leaves:] + [jnp.moveaxis(y, 0, self.batch_axes) for y in result.outputs]

    def from_transpose(self) -> LinearMap:
        return replace(self, by_pullback=True)

    def _transposed_pullback(self, function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
        """A step's tangent and next state, even if it has a `custom_vjp` and so no forward mode."""
        pushed = Program.of(partial(jax.jvp, function, has_aux=True), primals, tangents)
        if not pushed.uses("custom_lin"):
            return pushed(primals, tangents)[1:]
        result, pull_back, state = jax.vjp(function, *primals, has_aux=True)
        try:
            return jax.linear_transpose(pull_back, result)(tangents)[0], state
        except (NotImplementedError, AssertionError) as error:
            raise NotImplementedError(
                f"{self.loop.name}: reverse mode of reverse mode needs each `custom_vjp` in `body` "
                "to be linear in its cotangent. Take the outer derivative with `jax.jacfwd`."
            ) from error

    def transpose(self, point: Point, outputs: Arrays) -> Arrays:
        def from_start(point: Point, outputs: Arrays) -> Arrays:
            stack = new_stack(self.plan.stored(point.state), self.plan.slots)
            return self._sweep(point._replace(stack=stack), outputs, filled=1)

        # The recorded states have no tangents, so a higher derivative computes them afresh.
        with_derivative = jax.custom_jvp(lambda point, outputs, given: given)
        with_derivative.defjvp(
            lambda primals, tangents: sparse_jvp(from_start, primals[:2], tangents[:2]),
            symbolic_zeros=True,
        )
        given = self._sweep(*lax.stop_gradient((point, outputs)), filled=self.plan.recorded)
        return with_derivative(point, outputs, given)

    def _sweep(self, point: Point, cotangents: Arrays, filled: int) -> Arrays:
        if self.loop.coupled:  # Rows that each swept at their own pace would see the wrong steps.
            refusal = (
                f"{self.loop.name}: a collective or an `rbg` key ties together rows that may stop "
                "at different steps, so a derivative of a gradient must be outside their `vmap`."
            )
            point = point._replace(steps=shared(point.steps, refusal))
        count = sum(self.moving)
        last = cotangents[:count]
        outputs = [jnp.moveaxis(y, self.batch_axes, 0) for y in cotangents[count:]]

        def linearize(k: jax.Array, stored: list[Any]) -> Any:
            # No value of a leaf that is not stored matters, so the first one stands in.
            state = [first if leaf is None else leaf for leaf, first in zip(stored, point.state)]
            function, primals = select(self.step, self.moving, k, point.weights, point.fixed, state)
            _, pull_back, state = jax.vjp(function, *primals, has_aux=True)
            return self.plan.stored(state), pull_back

        def reverse(k: jax.Array, stored: list[Any], cotangents: Any) -> Any:
            following, pull_back = silently(linearize, k, stored)
            return following, *pull_back(cotangents)

        totals = [jnp.zeros_like(w, jnp.promote_types(w.dtype, jnp.float32)) for w in point.weights]
        if self.loop.length != 0 or not outputs:
            first = self.plan.stored(point.state)
            tape = Tape(reverse, first, last, outputs, self.plan.gap, self.loop.checkpoints)
            adjoint = totals, last, tape.blank()
            totals, last, _ = sweep(
                tape.advance,
                tape.undo,
                tape.length,
                self.plan,
                point.steps,
                point.stack,
                filled,
                adjoint,
            )
        return [total.astype(w.dtype) for total, w in zip(totals, point.weights)] + last

    def restricted(
        self, point: Point, wanted: Sequence[bool]
    ) -> tuple[LinearMap, Sequence[bool], Sequence[bool]]:
        count, weights = sum(self.moving), len(point.weights)
        outputs = list(wanted[count:])
        program = linearized(self.step, self.moving, point.weights, point.fixed, point.state)
        leaves = [False] * len(point.state)

        def sources(live: list[bool]) -> list[bool]:
            return program.reads(leaves + live + outputs)[len(program.inputs) - count :]

        live = closure(list(wanted[:count]), sources)

        def step(*arguments: Any) -> tuple[Arrays, Arrays]:
            state, rows = self.step(*arguments)
            return state, list(compress(rows, outputs))

        moving = tuple(merge(self.moving, live, self.moving))
        return replace(self, step=step, moving=moving), live + outputs, [True] * weights + live

    def batched(self, point: Point, axes: Point, input_axes: Any, axis: Axis) -> Batch:
        """One loop for the whole batch, so that shared weights get one gradient, not one a row."""
        if not jax.tree.leaves(axes) and not self.loop.coupled and not self.loop.axes:
            return super().batched(point, axes, input_axes, axis)
        weight_axes = [
            0 if input_axes == 0 or 0 in (own, input_axes[k]) else None
            for k, own in enumerate(axes.weights)
        ]
        ragged = axes.steps is not None
        # What the forward pass shared stays shared: `rbg` keys draw differently once batched.
        state_axes = [
            0 if ragged or moves or 0 in both else None
            for moves, *both in zip(self.moving, axes.state, axes.stack)
        ]

        def over_rows(state_axes: list[Any]) -> Step:
            return axis.map(self.step, (None, weight_axes, axes.fixed, state_axes), (state_axes, 0))

        def spread(state_axes: list[Any]) -> Point:
            stack_axes = self.plan.stored([k if k is None else 1 for k in state_axes])
            wanted = Point(axes.steps, weight_axes, axes.fixed, state_axes, stack_axes)
            return axis.map(lambda point: point, (axes,), wanted)(point)

        rows = spread(state_axes)
        if None in state_axes:
            try:
                Program.of(over_rows(state_axes), jnp.int32(0), *rows[1:4])
            except ValueError:  # a shared leaf depends on one that only the tangents batch
                state_axes = [0] * len(state_axes)
                rows = spread(state_axes)
        tangent = replace(self, step=over_rows(state_axes), batch_axes=self.batch_axes + 1)
        if ragged:
            safe = jax.tree.map(
                lambda k, leaf: leaf if k is None else borrow_row(rows.steps > 0, leaf),
                (weight_axes, axes.fixed, state_axes),
                rows[1:4],
                is_leaf=lambda k: k is None,
            )
            tangent, rows = tangent._masked(rows, safe, rows.steps.max(initial=0))
        return tangent, rows, weight_axes + [0] * sum(self.moving)

    def in_step_across_devices(self, point: Point) -> tuple["Tangent", Point]:
        """Under `shard_map` each step sums a shared weight's gradient, so all must take it."""
        axes = devices_of(point.steps)
        if not axes:
            return self, point
        safe = jax.tree.map(partial(borrow_device, point.steps > 0), point[1:4])
        return self._masked(point, safe, lax.pmax(point.steps, axes))

    def _masked(self, point: Point, safe: Any, longest: jax.Array) -> tuple["Tangent", Point]:
        """For rows that stop at different steps, as in the forward pass.

        `safe` is the weights, the fixed values and the first state, where a row that takes no step
        has those of one that does.
        """
        weights, fixed, first = point[1:4] if self.loop.coupled else safe

        def step(k: jax.Array, weights: Arrays, extras: Any, state: Arrays) -> Any:
            steps, fixed, first = extras
            given = state if self.loop.coupled else by_row(k < steps, state, first)
            following, outputs = self.step(k, weights, fixed, given)
            blanks = [jnp.zeros_like(output) for output in outputs]
            return by_row(k < steps, (following, outputs), (state, blanks))

        extras = point.steps, fixed, first
        return replace(self, step=step), point._replace(
            steps=longest, weights=weights, fixed=extras
        )
