"""Which parts of a loop's state a derivative touches.

As in `lax.scan`, the others are left alone: they may have no derivative, or an infinite one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._schedules.linear_map import Arrays
from jaxops._schedules.program import Program
from jaxops._tracing import merge, perturbed

# (step number, weights, fixed values, state) -> the next state and the outputs
Step = Callable[[jax.Array, Arrays, Any, Arrays], tuple[Arrays, Arrays]]


def closure(mask: list[bool], reached: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """The smallest mask that holds this one and all that it reaches."""
    while (wider := [a or b for a, b in zip(mask, reached(mask))]) != mask:
        mask = wider
    return mask


def select(
    step: Step, moving: Sequence[bool], k: jax.Array, weights: Arrays, fixed: Any, state: Arrays
) -> tuple[Callable[..., Any], tuple[Arrays, Arrays]]:
    """The step as a function of what has tangents, with the whole next state as its `aux`."""

    def function(weights: Arrays, leaves: Arrays) -> Any:
        following, outputs = step(k, weights, fixed, merge(moving, leaves, state))
        return (list(compress(following, moving)), outputs), following

    return function, (weights, list(compress(state, moving)))


def linearized(
    step: Step, moving: Sequence[bool], weights: Arrays, fixed: Any, state: Arrays
) -> Program:
    """A step that takes the tangents of the weights and moving leaves last, and gives its own."""

    def both(k: jax.Array, weights: Arrays, fixed: Any, state: Arrays, tangents: Any) -> Any:
        function, primals = select(step, moving, k, weights, fixed, state)
        _, push, following = jax.linearize(function, *primals, has_aux=True)
        return following, push(*tangents)

    tangents = weights, list(compress(state, moving))
    return Program.of(both, jnp.int32(0), weights, fixed, state, tangents).silenced()


def spread(
    step: Step, moving: list[bool], weights: Arrays, fixed: Any, state: Arrays
) -> tuple[list[bool], list[bool], Program]:
    """Follows tangents from the weights and the moving leaves, through any number of steps.

    Gives the leaves and the outputs that they reach, and the step as derivatives see it: with each
    custom rule's own forward pass in place of its function.
    """
    reached: list[bool] = []
    programs: list[Program] = []

    @jax.custom_jvp
    def watch(leaves: Arrays) -> Arrays:
        return leaves

    @partial(watch.defjvp, symbolic_zeros=True)
    def note(primals: Any, tangents: Any) -> Any:
        reached[:] = map(perturbed, tangents[0])
        return primals[0], tangents[0]

    def primal(moving: list[bool], k: jax.Array, weights: Arrays, fixed: Any, state: Arrays) -> Any:
        def function(weights: Arrays, leaves: Arrays) -> Any:
            following, outputs = step(k, weights, fixed, merge(moving, leaves, state))
            reached[:] = [False] * len(following + outputs)
            watch(following + outputs)
            return None, (following, outputs)

        return jax.linearize(function, weights, list(compress(state, moving)), has_aux=True)[2]

    def one_step(moving: list[bool]) -> list[bool]:
        programs.append(Program.of(partial(primal, moving), jnp.int32(0), weights, fixed, state))
        return reached

    moving = closure(moving, one_step)
    return moving, reached[len(state) :], programs[-1].silenced().pruned()
