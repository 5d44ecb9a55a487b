"""An unbounded loop that every transformation applies to.

Its tangent is one linear map. Run forwards, that is the loop of `jax.jvp(step)`. Transposed, it
is a checkpointed sweep of `jax.vjp(step)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from jaxops._schedules.linear_map import Arrays, Batch, LinearMap
from jaxops._schedules.sweep import new_stack, record, spacing, sweep
from jaxops._tracing import Partition, perturbed, sparse_jvp


class Loop(NamedTuple):
    """Both functions take the step number, all that the loop closes over, and the state."""

    going: Callable[[jax.Array, Any, Any], jax.Array]
    step: Callable[[jax.Array, Any, Any], Any]
    checkpoints: int


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(loop: Loop, captured: Any, state: Any) -> Any:
    """The loop's last state."""
    return lax.while_loop(
        lambda carry: loop.going(carry[0], captured, carry[1]),
        lambda carry: (carry[0] + 1, loop.step(carry[0], captured, carry[1])),
        (jnp.int32(0), state),
    )[1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_and_record(loop: Loop, captured: Any, state: Any) -> tuple[jax.Array, Any, Any]:
    return record(
        lambda k, state: loop.going(k, captured, state),
        lambda k, state: loop.step(k, captured, state),
        state,
        loop.checkpoints,
    )


def _recorded_jvp(loop: Loop, primals: Any, tangents: Any) -> tuple[Any, Any]:
    captured, state = primals
    steps, last, stack = _run_and_record(loop, captured, state)
    moving, floats = Partition(tangents[0], perturbed), Partition(state, _is_inexact)

    def step(k: jax.Array, weights: Arrays, fixed: Any, state: _State) -> _State:
        return floats.split(loop.step(k, moving.join(weights, fixed), floats.join(*state)))

    point = _Point(steps, *moving.split(captured), floats.split(state), floats.split(stack))
    directions = [
        t if perturbed(t) else jnp.zeros(t.shape, t.dtype) for t in floats.split(tangents[1])[0]
    ]
    directions = _Tangent(step, loop.checkpoints)(point, moving.split(tangents[0])[0] + directions)
    zeros = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), (steps, last, stack))
    return (steps, last, stack), (
        zeros[0],
        floats.join(directions, floats.split(zeros[1])[1]),
        zeros[2],
    )


def _jvp(loop: Loop, primals: Any, tangents: Any) -> tuple[Any, Any]:
    results, directions = _recorded_jvp(loop, primals, tangents)
    return results[1], directions[1]


run.defjvp(_jvp, symbolic_zeros=True)
_run_and_record.defjvp(_recorded_jvp, symbolic_zeros=True)


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


_State = tuple[Arrays, Arrays]  # the leaves that can have tangents, and the others


class _Point(NamedTuple):
    steps: Any
    weights: Any  # the captured values that have tangents
    fixed: Any
    state: Any
    stack: Any  # only saves time: it follows from the rest


@dataclass(frozen=True, eq=False)
class _Tangent(LinearMap):
    """From the tangents of the weights and of the first state, to that of the last state."""

    step: Callable[[jax.Array, Arrays, Any, _State], _State]
    checkpoints: int

    def forward(self, point: _Point, inputs: Arrays) -> Arrays:
        def step(k: jax.Array, captured: Any, carry: Any) -> Any:
            (_, weights, fixed, weight_tangents), ((floats, others), tangents) = captured, carry
            floats, tangents, others = jax.jvp(
                lambda weights, floats: self.step(k, weights, fixed, (floats, others)),
                (weights, floats),
                (weight_tangents, tangents),
                has_aux=True,
            )
            return (floats, others), tangents

        count = len(point.weights)
        loop = Loop(lambda k, captured, _: k < captured[0], step, self.checkpoints)
        captured = point.steps, point.weights, point.fixed, inputs[:count]
        return run(loop, captured, (point.state, inputs[count:]))[1]

    def transpose(self, point: _Point, outputs: Arrays) -> Arrays:
        @jax.custom_jvp
        def from_stack(point: _Point, outputs: Arrays) -> Arrays:
            return self._sweep(point, outputs, stored=spacing(self.checkpoints))

        def from_start(point: _Point, outputs: Arrays) -> Arrays:
            stack = new_stack(point.state, self.checkpoints)
            return self._sweep(point._replace(stack=stack), outputs, stored=1)

        # The recorded states have no tangents, so a higher derivative computes them afresh.
        from_stack.defjvp(partial(sparse_jvp, from_start), symbolic_zeros=True)
        return from_stack(point, outputs)

    def _sweep(self, point: _Point, outputs: Arrays, stored: int) -> Arrays:
        def advance(k: jax.Array, state: _State) -> _State:
            return self.step(k, point.weights, point.fixed, state)

        def undo(k: jax.Array, state: _State, adjoint: tuple[Arrays, Arrays]) -> Any:
            _, pull_back = jax.vjp(
                lambda weights, floats: self.step(k, weights, point.fixed, (floats, state[1]))[0],
                point.weights,
                state[0],
            )
            weights, floats = pull_back(adjoint[1])
            return [total + part for total, part in zip(adjoint[0], weights)], floats

        totals = [jnp.zeros_like(w, jnp.promote_types(w.dtype, jnp.float32)) for w in point.weights]
        totals, floats = sweep(
            advance, undo, point.steps, point.stack, (totals, outputs), self.checkpoints, stored
        )
        return [total.astype(w.dtype) for total, w in zip(totals, point.weights)] + floats

    def batched(self, point: _Point, axes: _Point, input_axes: Any, size: int) -> Batch:
        """One loop for the whole batch, so that shared weights get one gradient, not one a row.

        A finished row repeats its first step, which is known to be finite, and drops the result.
        A row with no steps repeats that of the longest row.
        """
        if not jax.tree.leaves(axes):
            return super().batched(point, axes, input_axes, size)
        weight_axes = [
            0 if input_axes == 0 or 0 in (axis, input_axes[k]) else None
            for k, axis in enumerate(axes.weights)
        ]
        wanted = _Point(0, weight_axes, axes.fixed, *jax.tree.map(lambda _: 0, point[3:]))
        steps, weights, fixed, state, stack = jax.vmap(
            lambda p: p, (axes,), wanted, axis_size=size
        )(point)

        positions = jnp.arange(size)
        longest = positions == jnp.where(steps == steps.max(initial=0), positions, size).min(
            initial=size
        )

        def borrow(axis: int | None, rows: jax.Array) -> jax.Array:
            if axis is None or jnp.issubdtype(rows.dtype, jax.dtypes.prng_key):
                return rows
            # A sum, where indexing would gather a sharded batch.
            row = _by_row(longest, rows, jnp.zeros_like(rows)).sum(0, keepdims=True)
            return _by_row(steps > 0, rows, row.astype(rows.dtype))

        weights, fixed, first = jax.tree.map(
            borrow, wanted[1:4], (weights, fixed, state), is_leaf=lambda axis: axis is None
        )

        def step(k: jax.Array, weights: Arrays, extras: Any, state: _State) -> _State:
            steps, fixed, first = extras
            select = partial(jax.tree.map, partial(_by_row, k < steps))
            following = jax.vmap(self.step, (0, weight_axes, axes.fixed, 0))(
                jnp.where(k < steps, k, 0), weights, fixed, select(state, first)
            )
            return select(following, state)

        stack = jax.tree.map(lambda rows: jnp.moveaxis(rows, 0, 1), stack)
        point = _Point(steps.max(initial=0), weights, (steps, fixed, first), state, stack)
        return _Tangent(step, self.checkpoints), point, weight_axes + [0] * len(state[0])


def _by_row(chosen: jax.Array, if_true: jax.Array, if_false: jax.Array) -> jax.Array:
    return jnp.where(chosen.reshape(-1, *[1] * (if_true.ndim - 1)), if_true, if_false)
