"""Reverse mode through any number of steps, in a fixed number of stored states.

The states sit on a stack. A stretch of steps that fits on it is stored whole and then undone. A
longer one is split as in Griewank and Walther's "revolve" (ACM TOMS 26, 2000): with `s` free slots,
computing each step `t` times is enough for `binomial(s + t, t)` steps.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Advance = Callable[[jax.Array, Any], Any]  # (step number, state) -> the next state
Undo = Callable[[jax.Array, Any, Any], Any]  # (step number, state before it, adjoint) -> adjoint


def new_stack(state: Any, slots: int) -> Any:
    """A stack with `state` in its first slot."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (slots, *leaf.shape)), state)


def _load(stack: Any, slot: jax.Array) -> Any:
    return jax.tree.map(
        lambda rows: lax.dynamic_index_in_dim(
            rows, slot, keepdims=False, allow_negative_indices=False
        ),
        stack,
    )


def _store(stack: Any, slot: jax.Array, state: Any) -> Any:
    return jax.tree.map(
        lambda rows, row: lax.dynamic_update_index_in_dim(
            rows, row, slot, 0, allow_negative_indices=False
        ),
        stack,
        state,
    )


def spacing(slots: int) -> int:
    """How many steps apart `record` stores states, and how many it stores.

    Half of the stack holds those, and the other half the steps between two of them.
    """
    return slots // 2


def record(
    going: Callable[[jax.Array, Any], jax.Array], advance: Advance, state: Any, slots: int
) -> tuple[jax.Array, Any, Any]:
    """Runs a loop, and gives its number of steps, its last state and a stack for `sweep`."""
    gap = spacing(slots)

    def stretch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        start, state, _, stack = carry
        # States past the last slot land in the next one, which `sweep` takes to be free.
        stack = _store(stack, jnp.minimum(start // gap, gap), state)
        return *lax.while_loop(lambda c: c[2] & (c[0] < start + gap), step, carry[:3]), stack

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, state = carry[0] + 1, advance(carry[0], carry[1])
        return count, state, going(count, state)

    start = (jnp.int32(0), state, going(jnp.int32(0), state), new_stack(state, slots))
    steps, state, _, stack = lax.while_loop(lambda carry: carry[2], stretch, start)
    return steps, state, stack


def sweep(
    advance: Advance,
    undo: Undo,
    steps: jax.Array,
    stack: Any,
    adjoint: Any,
    slots: int,
    stored: int,
) -> Any:
    """Undoes `steps` steps, from a stack that begins with up to `stored` states from `record`."""

    def undo_last_stretch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        end, top, starts, stack, adjoint = carry

        def split(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            top, starts, stack = carry
            stop = starts[top] + _first_part(end - starts[top], slots - 1 - top)
            state = lax.fori_loop(starts[top], stop, advance, _load(stack, top))
            return top + 1, starts.at[top + 1].set(stop), _store(stack, top + 1, state)

        top, starts, stack = lax.while_loop(
            lambda c: end - c[1][c[0]] > slots - c[0], split, (top, starts, stack)
        )
        start = starts[top]
        offset = top - start

        def fill(step: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            state = advance(step, carry[0])
            return state, _store(carry[1], offset + step + 1, state)

        def back(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            step = carry[0] - 1
            return step, undo(step, _load(stack, offset + step), carry[1])

        _, stack = lax.fori_loop(start, end - 1, fill, (_load(stack, top), stack))
        _, adjoint = lax.while_loop(lambda c: c[0] > start, back, (end, adjoint))
        return start, top - 1, starts, stack, adjoint

    gap = spacing(slots)
    top = jnp.minimum((steps - 1) // gap, stored - 1)
    carry = (steps, top, gap * jnp.arange(slots, dtype=steps.dtype), stack, adjoint)
    return lax.while_loop(lambda carry: carry[0] > 0, undo_last_stretch, carry)[-1]


def _first_part(length: jax.Array, free: jax.Array) -> jax.Array:
    """How far to run before storing a state, for a stretch of `length` and `free` slots."""
    slots, needed = free.astype(jnp.float32), length.astype(jnp.float32)

    def grow(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        repeats, _, reach = carry
        return repeats + 1, reach, reach * (slots + repeats + 1) / (repeats + 1)

    start = (jnp.float32(0), jnp.float32(1), jnp.float32(1))
    _, part, _ = lax.while_loop(lambda c: (free > 1) & (c[2] < needed), grow, start)
    part = jnp.clip(jnp.round(part).astype(length.dtype), 1, length - 1)
    return jnp.where(free > 1, part, length - 1)
