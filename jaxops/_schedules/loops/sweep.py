"""Reverse mode through any number of steps, in a fixed number of stored states.

The states sit on a stack. A stretch of steps that fits on the tape is run once more, to fill it,
and then undone. A longer one is split as in Griewank and Walther's "revolve" (ACM TOMS 26, 2000):
with `s` free slots, computing each step `t` times is enough for `binomial(s + t, t)` stretches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Plan(NamedTuple):
    """Which states reverse mode stores.

    Attributes:
        needed: For each leaf of the state, whether the derivative depends on its value.
        slots: The height of the stack.
        gap: How many steps apart the forward pass stores states.
    """

    needed: tuple[bool, ...]
    slots: int
    gap: int

    @property
    def recorded(self) -> int:
        """How many slots the forward pass fills. The rest are for splitting what remains."""
        return self.slots // 2

    def stored(self, state: Sequence[Any]) -> list[Any]:
        return [leaf if needed else None for leaf, needed in zip(state, self.needed)]


def new_stack(state: Any, slots: Any) -> Any:
    """A stack with `state` in every slot."""
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (slots,)), state)


def load(stack: Any, slot: jax.Array) -> Any:
    return jax.tree.map(
        lambda rows: lax.dynamic_index_in_dim(
            rows, slot, keepdims=False, allow_negative_indices=False
        ),
        stack,
    )


def store(stack: Any, slot: jax.Array, state: Any) -> Any:
    return jax.tree.map(
        lambda rows, row: lax.dynamic_update_index_in_dim(
            rows, row, slot, 0, allow_negative_indices=False
        ),
        stack,
        state,
    )


def sweep(
    advance: Callable[[jax.Array, Any], Any],
    undo: Callable[[jax.Array, jax.Array, Any, Any], Any],
    longest: int,
    plan: Plan,
    steps: jax.Array,
    stack: Any,
    filled: int,
    adjoint: Any,
) -> Any:
    """Undoes `steps` steps.

    Args:
        advance: From a step's number and state to the next state.
        undo: From the start and end of a stretch, its first state and the adjoint after it, to the
            adjoint before it.
        longest: The most steps that `undo` takes at once.
        filled: Up to how many slots of `stack` hold the states of the forward pass.
    """

    def undo_last_stretch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        end, top, starts, stack, adjoint = carry

        def split(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            top, starts, stack = carry
            stretches = (end - starts[top] - 1) // longest + 1
            stop = starts[top] + longest * _first_part(stretches, plan.slots - 1 - top)
            state = lax.fori_loop(starts[top], stop, advance, load(stack, top))
            return top + 1, starts.at[top + 1].set(stop), store(stack, top + 1, state)

        top, starts, stack = lax.while_loop(
            lambda c: end - c[1][c[0]] > longest, split, (top, starts, stack)
        )
        adjoint = undo(starts[top], end, load(stack, top), adjoint)
        return starts[top], top - 1, starts, stack, adjoint

    top = jnp.minimum((steps - 1) // plan.gap, filled - 1)
    carry = (steps, top, plan.gap * jnp.arange(plan.slots, dtype=steps.dtype), stack, adjoint)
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
