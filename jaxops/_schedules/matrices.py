"""Linear algebra by kernels where there are any, and otherwise by their twins."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._native.target import LARGEST_IN_LANES, Target, Unsupported
from jaxops._schedules import choice, elimination
from jaxops._schedules import determinant as plain
from jaxops._schedules.elimination import Factors
from jaxops._sharding import on_any_mesh

_choose = partial(choice.choose, dtypes=("float32",))


def _call(
    target: Target,
    name: str,
    twin: Callable[..., Any],
    operands: Sequence[jax.Array],
    *options: Any,
) -> Any:
    """Runs the named kernel over the leading axes of the first operand, which holds matrices."""
    # The code generator takes a while to import, and a program on a GPU never needs it.
    from jaxops._native import matrices
    from jaxops._native.call import call

    batch = operands[0].shape[:-2]
    flat = [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in operands]
    results = call(
        getattr(matrices, name)(*options), target, lambda *x: jax.tree.leaves(twin(*x)), *flat
    )
    return [y.reshape((*batch, *y.shape[1:])) for y in results]


def _small(*arrays: jax.Array) -> bool:
    return all(max(x.shape[-2:]) <= LARGEST_IN_LANES for x in arrays)


def _factor(target: Target, a: jax.Array) -> Factors:
    if a.shape[-1] != a.shape[-2]:
        raise Unsupported("the matrix is not square")
    packed, permutation = _call(target, "Factor", elimination.factor, [a])
    return packed, permutation


def factor(a: jax.Array) -> Factors:
    """The packed factors and the permutation."""
    return _choose("lu", [a], lambda target: _factor(target, a), lambda: elimination.factor(a))


def _product(target: Target, a: jax.Array, x: jax.Array) -> jax.Array:
    if not _small(a, x):
        return elimination.product(a, x)
    return _call(target, "Product", elimination.product, [a, x])[0]


def _sharing(method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`method(*matrices, b)`, in which a `vmap` over `b` alone makes more columns."""
    shared = jax.custom_batching.custom_vmap(method)

    @on_any_mesh  # the mapped axis may be sharded
    def over(size: int, mapped: Sequence[bool], *operands: jax.Array) -> jax.Array:
        if any(mapped[:-1]):
            full = (x if has else lax.broadcast(x, (size,)) for x, has in zip(operands, mapped))
            return _unless_empty(shared, *full)
        b = jnp.moveaxis(operands[-1], 0, -1)
        x = _unless_empty(shared, *operands[:-1], b.reshape(*b.shape[:-2], b.shape[-2] * size))
        return jnp.moveaxis(x.reshape(b.shape), -1, 0)

    shared.def_vmap(lambda *given: (over(*given), True))
    return shared


def _unless_empty(method: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    return operands[-1] if operands[-1].size == 0 else method(*operands)


def _substitute(target: Target, transposed: bool, *operands: jax.Array) -> jax.Array:
    twin = elimination.substitute_transposed if transposed else elimination.substitute
    return _call(target, "Substitute", twin, operands, transposed)[0]


def _solve(target: Target, transposed: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    if not isinstance(b.shape[-1], int) or not _small(b):
        return _substitute(target, transposed, *_factor(target, a), b)
    twin = elimination.substitute_transposed if transposed else elimination.substitute
    return _call(target, "Solve", lambda a, b: twin(*elimination.factor(a), b), [a, b], transposed)[
        0
    ]


def _linear_solve(
    product: Callable[[jax.Array], jax.Array],
    method: Callable[..., jax.Array],
    known: Any,
    b: jax.Array,
) -> jax.Array:
    """JAX's rule for linear solves gives every derivative, and the kernels serve them all."""
    known = lax.stop_gradient(known)

    def solver(transposed: bool) -> Callable[..., jax.Array]:
        return lambda _, b: _sharing(partial(method, transposed))(*known, b)

    return lax.custom_linear_solve(product, b, solver(False), solver(True))


def solve(a: jax.Array, b: jax.Array) -> jax.Array:
    """The `x` of `a @ x = b`."""

    def by_kernel(target: Target) -> jax.Array:
        product = partial(_product, target, a)
        if _small(a, b):
            return _linear_solve(product, partial(_solve, target), (a,), b)
        return _linear_solve(
            product, partial(_substitute, target), _factor(target, lax.stop_gradient(a)), b
        )

    return _choose("solve", [a, b], by_kernel, lambda: elimination.solve(a, b))


def substitute(packed: jax.Array, permutation: jax.Array, b: jax.Array) -> jax.Array:
    """The `x` of `a @ x = b`, from the factors of `a`."""

    def by_kernel(target: Target) -> jax.Array:
        n, order = packed.shape[-1], permutation.astype(jnp.int32)
        lower = jnp.where(
            jnp.broadcast_to(jnp.eye(n, dtype=bool), packed.shape), 1, jnp.tril(packed)
        )

        def product(x: jax.Array) -> jax.Array:
            for matrix in jnp.triu(packed), lower, jax.nn.one_hot(order, n, dtype=x.dtype).mT:
                x = _product(target, matrix, x)
            return x

        return _linear_solve(product, partial(_substitute, target), (packed, order), b)

    return _choose(
        "lu_solve", [packed, b], by_kernel, lambda: elimination.substitute(packed, permutation, b)
    )


def determinant(a: jax.Array) -> jax.Array:
    def by_kernel(target: Target) -> jax.Array:
        if a.shape[-1] <= 2:
            raise Unsupported("a formula is faster at this size")
        if not _small(a):
            return plain.determinant(a, partial(_factor, target))
        return _call(target, "Determinant", plain.determinant, [a], False)[0]

    return _choose("det", [a], by_kernel, lambda: plain.determinant(a))


def log_determinant(a: jax.Array) -> Sequence[jax.Array]:
    """The sign, and the log of the magnitude."""

    def by_kernel(target: Target) -> Sequence[jax.Array]:
        if _small(a):
            return _call(target, "Determinant", jnp.linalg.slogdet, [a], True)
        packed, permutation = _factor(target, a)
        pivots = plain.pivots(packed)
        sign = jnp.sign(pivots).prod(-1) * plain.parity(permutation).astype(a.dtype)
        return sign, jnp.log(jnp.abs(pivots)).sum(-1)

    return _choose("slogdet", [a], by_kernel, lambda: jnp.linalg.slogdet(a))
