"""Keeps one loop going for rows that stop at different steps.

The rows are those of a `vmap`, or the devices of a `shard_map`. JAX's own batched loop selects
between copies of all that it carries, stacks and outputs too, at every step. With these
primitives the loop's predicate is never batched. Without `vmap` they cost nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def devices_of(value: Any) -> tuple[str, ...]:
    """The axes of a `shard_map` along which the value may differ."""
    return tuple(sorted(jax.typeof(value).manual_axis_type.varying, key=str))


def vary(tree: Any, axes: Sequence[str]) -> Any:
    """The arrays, typed as differing along these axes too."""

    def widen(leaf: Any) -> Any:
        missing = tuple(axis for axis in axes if axis not in devices_of(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(widen, tree)


def any_row(live: jax.Array) -> jax.Array:
    """Whether a boolean scalar holds for any row of any `vmap`."""
    return _any_p.bind(live)[0]


def if_live(live: jax.Array, tree: Any, otherwise: Any) -> Any:
    """`tree` for the rows that are live, given that some row is."""
    if devices_of(live):
        return by_row(live, tree, otherwise)
    return jax.tree.map(lambda new, old: _if_live_p.bind(live, new, old)[0], tree, otherwise)


def borrowed(live: jax.Array, tree: Any) -> Any:
    """`tree`, with a live row's values in the rows of a `vmap` that are not live."""
    return jax.tree.map(lambda leaf: _borrow_p.bind(live, leaf)[0], tree)


def shared(value: jax.Array, refusal: str) -> jax.Array:
    """The value, which a `vmap` may not batch: that raises `refusal`."""
    return _shared_p.bind(value, refusal=refusal)[0]


def by_row(chosen: jax.Array, if_true: Any, if_false: Any) -> Any:
    """Chooses between two pytrees along their leading axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(lax.expand_dims(chosen, range(chosen.ndim, jnp.ndim(a))), a, b)

    return jax.tree.map(choose, if_true, if_false)


def borrow_row(live: jax.Array, rows: jax.Array) -> jax.Array:
    """The rows, with the first live one in place of those that are not."""
    positions = jnp.arange(live.shape[0])
    leads = positions == jnp.where(live, positions, live.shape[0]).min(initial=2**31 - 1)
    # A sum, where indexing would gather a sharded batch.
    return _borrow(live, leads, rows, lambda x: x.sum(0, keepdims=True))


def borrow_device(live: jax.Array, value: jax.Array) -> jax.Array:
    """The value, with that of the first live device on the devices that are not."""
    axes = devices_of(live)
    if not set(axes) & set(devices_of(value)):
        return value
    position = lax.axis_index(axes)
    leads = position == lax.pmin(jnp.where(live, position, 2**31 - 1), axes)
    return _borrow(live, leads, value, lambda x: lax.psum(x, axes))


def _borrow(
    live: jax.Array, leads: jax.Array, rows: jax.Array, total: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    if jnp.issubdtype(rows.dtype, jax.dtypes.prng_key):
        return rows
    lent = total(by_row(leads, rows, jnp.zeros_like(rows))).astype(rows.dtype)
    return by_row(live, rows, lent)


def _identity(name: str, position: int, batch: Callable[..., Any]) -> Primitive:
    """A primitive that gives one of its operands, until it is batched."""
    primitive = Primitive(f"jaxops_{name}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, **_: [operands[position]])
    primitive.def_abstract_eval(lambda *types, **_: [types[position]])
    mlir.register_lowering(primitive, lambda context, *operands, **_: [operands[position]])
    batching.primitive_batchers[primitive] = batch
    return primitive


def _batch_any(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [any_row(operands[0].any(axes[0]))], [None]


def _batch_if_live(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    if axes[0] is not None:
        return [jax.vmap(by_row, tuple(axes))(*operands)], [0]
    leading = jax.vmap(lambda *both: both, tuple(axes[1:]))(*operands[1:])
    return [if_live(operands[0], *leading)], [0]


def _batch_borrow(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    live, rows = operands
    if axes[0] is not None:
        if axes[1] is not None:
            rows = jnp.moveaxis(borrow_row(live, jnp.moveaxis(rows, axes[1], 0)), 0, axes[1])
        live = live.any()
    return [borrowed(live, rows)], [axes[1]]


def _refuse(*_: Any, refusal: str) -> NoReturn:
    raise NotImplementedError(refusal)


_shared_p = _identity("shared", 0, _refuse)
_any_p = _identity("any_row", 0, _batch_any)
_if_live_p = _identity("if_live", 1, _batch_if_live)
_borrow_p = _identity("borrowed", 1, _batch_borrow)
