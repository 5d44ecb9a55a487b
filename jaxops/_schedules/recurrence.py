"""Scans whose steps multiply by weights.

Differentiated as it stands, such a scan adds a full-size gradient of each weight at every step.
Here the products' tangents are formed for all steps at once, outside the scan, so that each
weight's gradient transposes to one large product.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxops._arrays import add_bias
from jaxops._tracing import Partition, perturbed

Multiply = Callable[[int, Any], jax.Array]  # (k, x) -> the product of x and weight k


class Recurrence(NamedTuple):
    """A scan's body. Nothing in it may close over a traced value.

    Attributes:
        step: `(multiply, captured, carry, row) -> (carry, output)`. It uses each product once.
        products: For each weight, the function `(x, weight)` that multiplies by it.
    """

    step: Callable[[Multiply, Any, Any, Any], tuple[Any, Any]]
    products: tuple[Callable[[Any, jax.Array], jax.Array], ...]
    length: int
    reverse: bool = False


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def scan(recurrence: Recurrence, weights: Any, captured: Any, carry: Any, rows: Any) -> Any:
    """The last carry and the stacked outputs, as from `lax.scan`."""

    def multiply(k: int, x: jax.Array) -> jax.Array:
        return recurrence.products[k](x, weights[k])

    step = partial(recurrence.step, multiply, captured)
    return lax.scan(step, carry, rows, recurrence.length, recurrence.reverse)


def _scan_jvp(recurrence: Recurrence, primals: Any, tangents: Any) -> tuple[Any, Any]:
    weights, directions = primals[0], tangents[0]
    results = jax.eval_shape(partial(_nudged_scan, recurrence, {}), *primals)[1]
    # Stacking a product's results pays only while they are not much larger than its weight.
    hoisted = [
        k
        for k, (_, result) in results.items()
        if perturbed(directions[k]) and math.prod(result.shape[1:]) <= 2 * weights[k].size
    ]
    inside = [SymbolicZero(jax.typeof(d)) if k in hoisted else d for k, d in enumerate(directions)]
    tangents = (inside, *tangents[1:])
    parts = Partition(tangents, perturbed)
    varied, fixed = parts.split((list(weights), *primals[1:]))
    outputs, linear, seen = jax.linearize(
        lambda nudges, varied: _nudged_scan(recurrence, nudges, *parts.join(varied, fixed)),
        {k: jnp.zeros_like(results[k][1]) for k in hoisted},
        varied,
        has_aux=True,
    )
    nudges = {}
    for k in hoisted:
        all_steps = partial(jax.vmap(recurrence.products[k], (0, None)), seen[k][0])
        nudges[k] = jax.jvp(all_steps, (weights[k],), (directions[k],))[1]
    return outputs, linear(nudges, parts.split(tangents)[0])


def _nudged_scan(
    recurrence: Recurrence,
    nudges: dict[int, jax.Array],
    weights: Any,
    captured: Any,
    carry: Any,
    rows: Any,
) -> tuple[Any, dict[int, tuple[jax.Array, jax.Array]]]:
    """The scan with `nudges` added to products, and every product's operands and results."""

    def step(carry: Any, row: Any) -> Any:
        (row, nudges), seen = row, {}

        def multiply(k: int, x: jax.Array) -> jax.Array:
            seen[k] = x, recurrence.products[k](x, weights[k])
            return seen[k][1] + nudges[k] if k in nudges else seen[k][1]

        carry, output = recurrence.step(multiply, captured, carry, row)
        return carry, (output, seen)

    carry, (outputs, seen) = lax.scan(
        step, carry, (rows, nudges), recurrence.length, recurrence.reverse
    )
    return (carry, outputs), seen


scan.defjvp(_scan_jvp, symbolic_zeros=True)


def run_layer(
    step: Callable[..., tuple[Any, Any]],
    x: jax.Array,
    projection: jax.Array,
    bias: jax.Array | None,
    recurrent: tuple[jax.Array, ...],
    extras: Any,
    state: Any,
    marks: Any,
    reverse: bool,
    checkpoint: bool,
    precision: lax.PrecisionLike,
) -> tuple[Any, Any]:
    """Scans `step(multiply, extras, state, x @ projection + bias, marks)` over the first axis."""
    product = partial(jnp.matmul, precision=precision)

    def run(state: Any, rows: Any) -> tuple[Any, Any]:
        x, marks = rows
        recurrence = Recurrence(
            lambda *a: step(*a[:-1], *a[-1]), (product,) * len(recurrent), len(x), reverse
        )
        return scan(
            recurrence, recurrent, extras, state, (add_bias(product(x, projection), bias), marks)
        )

    if not checkpoint or len(x) < 4:
        return run(state, (x, marks))
    return _in_blocks(jax.checkpoint(run), state, (x, marks), len(x), reverse)


def _in_blocks(run: Callable[..., Any], state: Any, rows: Any, length: int, reverse: bool) -> Any:
    """Scans about √length blocks of as many steps, and then the steps that are left over."""
    size = math.isqrt(length)
    count, spare = divmod(length, size)
    whole, rest = (
        (slice(spare, None), slice(spare))
        if reverse
        else (slice(count * size), slice(count * size, None))
    )
    blocks = jax.tree.map(lambda leaf: leaf[whole].reshape(count, size, *leaf.shape[1:]), rows)
    state, outputs = lax.scan(run, state, blocks, reverse=reverse)
    outputs = jax.tree.map(lambda leaf: leaf.reshape(count * size, *leaf.shape[2:]), outputs)
    if spare:
        state, last = run(state, jax.tree.map(lambda leaf: leaf[rest], rows))
        parts = (last, outputs) if reverse else (outputs, last)
        outputs = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
    return state, outputs
