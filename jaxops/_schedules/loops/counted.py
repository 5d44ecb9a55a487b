"""Runs a loop as a recurrent kernel, if its number of steps does not depend on its matrices.

A small loop of its own counts the steps first. Only the undifferentiated pass comes here.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._native.target import Target, Unsupported
from jaxops._schedules.cell import Arrays, Layout, Operands, take_apart
from jaxops._schedules.fused_cell import FusedStep
from jaxops._schedules.program import Program
from jaxops._tracing import merge


def run_counted(
    target: Target, going: Callable[[jax.Array, Arrays], jax.Array], step: Program, state: Arrays
) -> tuple[jax.Array, Arrays]:
    """The number of steps and the last state, where `step` takes the step's number and a state."""
    zero = jnp.int32(0)
    large = [jnp.issubdtype(x.dtype, jnp.floating) and x.ndim > 0 for x in state]
    small = [not marked for marked in large]
    test = Program.of(going, zero, state)
    if step.jaxpr.effects or test.jaxpr.effects or test.types.shape:
        raise Unsupported("the loop has side effects, or rows that stop at different steps")
    for program, results in (test, [True]), (step, small):
        if any(compress(program.reads(results)[1:], large)):
            raise Unsupported("the loop's condition or its counters depend on its arrays")
    if not any(large) or any(compress(step.reads(large), [True, *small])):
        raise Unsupported("the loop has no arrays, or they depend on its counters")

    def of_part(part: list[bool], number: jax.Array, values: Arrays) -> Arrays:
        needed = Program.of(lambda *given: list(compress(step(*given)[0], part)), number, state)
        return needed.pruned()(number, merge(part, values, state))

    arrays = list(compress(state, large))
    apart, captured, weights = take_apart(
        Program.of(lambda x: of_part(large, zero, x), arrays), len(arrays)
    )
    if not weights:
        raise Unsupported("the loop has no product, and XLA fuses the rest")
    layout = Layout(arrays[0].shape[0] if arrays[0].ndim > 1 else None, 0)
    fused = FusedStep(apart, weights, layout, reverse=False)

    def counting(carry: Any) -> jax.Array:
        return test(carry[0], merge(small, carry[1], state))

    start = zero, list(compress(state, small))
    steps, counters = lax.while_loop(counting, lambda c: (c[0] + 1, of_part(small, *c)), start)
    arrays = fused.repeat(target, Operands([], arrays, captured, weights), steps)
    return steps, merge(large, arrays, merge(small, counters, state))
