"""Loops whose number of steps depends on values, and that can still be differentiated."""

import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._checks import Check
from jaxops._schedules import loop as _schedule
from jaxops._sharding import varying_like
from jaxops._tracing import Traced, trace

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
    also in the values that `body` closes over. Undifferentiated, it is a plain `lax.while_loop`.

    Args:
        cond: From a state to a boolean scalar.
        body: From a state to the next, of the same structure, shapes and dtypes.
        init: The first state: any pytree of arrays.
        max_steps: Stops the loop after this many steps, even if `cond` still holds.
        checkpoints: How many states reverse mode stores. Up to `(checkpoints / 2) ** 2` steps it
            recomputes each step twice; beyond that, the number of times grows very slowly.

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
    elif max_steps is not None:
        max_steps = min(check.count("max_steps", max_steps, least=0), jnp.iinfo(jnp.int32).max)
        checkpoints = min(checkpoints, 2 * max_steps + 2)
    state, step = _trace_body(check, body, init, lambda result: result)
    test = _trace_cond(check, cond, state)

    def going(count: jax.Array, captured: Any, state: _State) -> jax.Array:
        holds = test.call(captured[0], state)
        return holds if captured[2] is None else holds & (count < captured[2])

    def advance(_: jax.Array, captured: Any, state: _State) -> _State:
        return _strong(step.call(captured[1], state))

    captured = jax.tree.map(jnp.asarray, (test.captured, step.captured, max_steps))
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((captured, state)))
    if not traced and max_steps is None:
        return lax.while_loop(cond, body, init)  # which keeps its compiled code between calls
    return _schedule.run(_schedule.Loop(going, advance, checkpoints), captured, _strong(state))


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
) -> Collected[_State]:
    """A `while_loop` that also collects an output from each step, as a decoder does.

    Args:
        cond: From a state to a boolean scalar.
        body: From a state to the next state and that step's output, which may be any pytree.
        init: The first state.
        max_steps: The most steps to take, and the length of the outputs.

    Examples:
        >>> result = scan_while(lambda n: n < 20, lambda n: (3 * n, n), 1, max_steps=5)
        >>> result.outputs.tolist(), int(result.steps)
        ([1, 3, 9, 0, 0], 3)
    """
    check = Check("scan_while")
    max_steps = check.count("max_steps", max_steps, least=0)

    def state_of(result: Any) -> Any:
        if not isinstance(result, tuple) or len(result) != 2:
            check.fail("body", "a function that returns (state, output)", _types(result))
        return result[0]

    state, step = _trace_body(check, body, init, state_of)
    test = _trace_cond(check, cond, state)

    def advance(carry: tuple[jax.Array, _State]) -> Any:
        state, output = _strong(step.call(step.captured, carry[1]))
        return varying_like(((carry[0] + 1, state), output), carry)

    def repeat(
        work: Callable[[Any], Any], times: int, lengths: tuple[int, ...]
    ) -> Callable[..., Any]:
        def skip(carry: Any) -> Any:
            zeros = jax.tree.map(lambda y: jnp.zeros((*lengths, *y.shape), y.dtype), step.result[1])
            return varying_like((carry, zeros))

        @jax.checkpoint
        def attempt(carry: tuple[jax.Array, _State], _: None) -> Any:
            return lax.cond(
                test.call(test.captured, carry[1]) & (carry[0] < max_steps), work, skip, carry
            )

        return lambda carry: lax.scan(attempt, carry, length=times)

    # In two levels, a loop that stops early skips whole blocks of steps.
    block = math.isqrt(max_steps) + 1
    run = repeat(repeat(advance, block, ()), block, (block,))
    (steps, state), outputs = run(
        varying_like((jnp.int32(0), _strong(state)), test.captured, step.captured)
    )
    outputs = jax.tree.map(lambda y: y.reshape(block * block, *y.shape[2:])[:max_steps], outputs)
    return Collected(state, outputs, steps)


def _strong(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jax.typeof(leaf).dtype), tree)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _trace_body(
    check: Check, body: Callable[..., Any], init: Any, state_of: Callable[[Any], Any]
) -> tuple[Any, Traced]:
    """The first state and the body. Python numbers take the dtypes that the body gives them."""
    state = jax.tree.map(lambda leaf: check.dtype("init", leaf, "arrays", jnp.generic), init)
    step = trace(body, state)
    following = state_of(step.result)
    alike = jax.tree.structure(following) == jax.tree.structure(state)
    if alike and _types(following) != _types(state):
        state = jax.tree.map(_promote_if_weak, state, following)
        step = trace(body, state)
        following = state_of(step.result)
    if jax.tree.flatten(_types(following)) != jax.tree.flatten(_types(state)):
        check.fail(
            "body", f"a function that gives a state like `init`, {_types(state)}", _types(following)
        )
    return state, step


def _promote_if_weak(value: jax.Array, like: Any) -> jax.Array:
    return (
        value.astype(jnp.result_type(value, like.dtype)) if jax.typeof(value).weak_type else value
    )


def _trace_cond(check: Check, cond: Callable[..., Any], state: Any) -> Traced:
    test = trace(cond, state)
    if _types(test.result) != "bool[]":
        check.fail("cond", "a function that gives a boolean scalar", _types(test.result))
    return test
