"""Loops whose number of steps depends on values, and that can still be differentiated."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._checks import Check
from jaxops._schedules.loops.body import describe, run_body

__all__ = ["Collected", "scan_while", "while_loop"]

_State = TypeVar("_State")


def while_loop(
    cond: Callable[[_State], ArrayLike],
    body: Callable[[_State], _State],
    init: _State,
    *,
    max_steps: int | jax.Array | None = None,
    checkpoints: int = 64,
) -> _State:
    """Applies `body` while `cond` holds, as `lax.while_loop` does, but differentiably.

    Forward mode, reverse mode, higher derivatives and `vmap` all work with no bound on the steps,
    also in the values that `body` closes over. Otherwise it is `lax.while_loop` or a kernel.

    Args:
        cond: From a state to a boolean scalar.
        body: From a state to the next, of the same structure, shapes and dtypes.
        init: The first state: any pytree of arrays.
        max_steps: Stops the loop after this many steps, even if `cond` still holds.
        checkpoints: How many states reverse mode stores. Up to `(checkpoints / 2) ** 2` steps it
            runs each step once more; beyond that, the number of times grows very slowly.

    Examples:
        >>> def double_up(x):
        ...     return while_loop(lambda x: x < 100, lambda x: 2 * x, x)
        >>> [float(result) for result in jax.value_and_grad(double_up)(1.0)]
        [128.0, 128.0]
    """
    check = Check("while_loop")
    checkpoints = check.count("checkpoints", checkpoints, least=2)
    if isinstance(max_steps, jax.Array):
        check.shape("max_steps", check.dtype("max_steps", max_steps, "an integer", jnp.integer), "")
    elif max_steps is not None and not jax.export.is_symbolic_dim(max_steps):
        max_steps = min(check.count("max_steps", max_steps, least=0), jnp.iinfo(jnp.int32).max)
        checkpoints = min(checkpoints, 2 * max_steps + 2)
    return run_body(check, cond, lambda state: (body(state), None), init, max_steps, checkpoints)[0]


class Collected(NamedTuple, Generic[_State]):
    """What `scan_while` gives.

    Attributes:
        state: The last state.
        outputs: Each step's output along a leading axis of `max_steps`, zero from `steps` on.
        steps: How many steps were taken.
    """

    state: _State
    outputs: Any
    steps: jax.Array


def scan_while(
    cond: Callable[[_State], ArrayLike],
    body: Callable[[_State], tuple[_State, Any]],
    init: _State,
    *,
    max_steps: int,
    checkpoints: int = 64,
) -> Collected[_State]:
    """A `while_loop` that also collects an output from each step, as a decoder does.

    Args:
        cond: From a state to a boolean scalar.
        body: From a state to the next state and that step's output, which may be any pytree.
        init: The first state.
        max_steps: The most steps to take, and the length of the outputs.
        checkpoints: How many states reverse mode stores, as for `while_loop`.

    Examples:
        >>> result = scan_while(lambda n: n < 20, lambda n: (3 * n, n), 1, max_steps=5)
        >>> result.outputs.tolist(), int(result.steps)
        ([1, 3, 9, 0, 0], 3)
    """
    check = Check("scan_while")
    checkpoints = check.count("checkpoints", checkpoints, least=2)
    if not jax.export.is_symbolic_dim(max_steps):
        max_steps = check.count("max_steps", max_steps, least=0)
        checkpoints = min(checkpoints, 2 * max_steps + 2)

    def step(state: _State) -> tuple[_State, Any]:
        result = body(state)
        if not isinstance(result, tuple) or len(result) != 2:
            check.fail("body", "a function that returns (state, output)", describe(result))
        return result

    return Collected(*run_body(check, cond, step, init, max_steps, checkpoints))
