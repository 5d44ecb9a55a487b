"""A recurrent layer: one large product for the inputs of many steps, then a scan."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._schedules.recurrence import Recurrence, as_rows, scan

_CACHE_BYTES = 2**20
_FEWEST_ROWS = 256  # for the large products to run at full speed


def run_layer(
    step: Callable[..., tuple[Any, Any]],
    x: jax.Array,
    projection: jax.Array,
    bias: jax.Array | None,
    recurrent: tuple[jax.Array, ...],
    extras: Any,
    state: Any,
    marks: Any,
    *,
    additive: bool,
    reverse: bool,
    checkpoint: bool,
    precision: lax.PrecisionLike,
) -> tuple[Any, Any]:
    """Scans `step(multiply, extras, state, (x @ projection + bias, marks))` over the first axis.

    If the layer is `additive`, the projected input comes as part of product 0, and 0 in its place.
    """
    product = partial(jnp.matmul, precision=precision)
    if bias is not None:  # as one more input, the bias needs no pass of its own over the result
        projection = jnp.concatenate([projection, bias[None]])

    def run(state: Any, rows: Any) -> tuple[Any, Any]:
        x, marks = rows
        if bias is not None:
            x = jnp.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        projected = product(as_rows(x), projection).reshape(*x.shape[:2], projection.shape[1])
        offsets, rows = ({0: projected}, (None, marks)) if additive else ({}, (projected, marks))
        recurrence = Recurrence(step, (product,) * len(recurrent), len(x), reverse)
        return scan(recurrence, offsets, recurrent, extras, state, rows)

    if checkpoint:
        return _in_blocks(jax.checkpoint(run), state, (x, marks), math.isqrt(len(x)), reverse)
    if jax.default_backend() != "cpu" or x.size == 0:
        return run(state, (x, marks))
    # Projected a block at a time, the inputs are still in cache when their steps come.
    rows = max(_FEWEST_ROWS, _CACHE_BYTES // (projection.shape[1] * x.dtype.itemsize))
    size = -(-rows // x.shape[1])
    size = next((n for n in range(size, 2 * size) if len(x) % n == 0), size)
    return _in_blocks(run, state, (x, marks), size, reverse)


def _in_blocks(run: Callable[..., Any], state: Any, rows: Any, size: int, reverse: bool) -> Any:
    """Scans blocks of `size` steps, and then the steps that are left over."""
    count, spare = divmod(len(rows[0]), max(size, 1))
    if count < 2:
        return run(state, rows)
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
