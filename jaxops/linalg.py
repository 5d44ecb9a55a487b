"""The linear layer, LU factorisation, and what is built on it. All take any leading batch axes.

Integer matrices are promoted to floating point. float16 and bfloat16 keep their dtype and are
computed in float32.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim
from jax.typing import ArrayLike

from jaxops._arrays import add_bias, widen
from jaxops._checks import Check
from jaxops._schedules import matrices as _matrices
from jaxops._sharding import on_any_mesh, varying_like

__all__ = [
    "LU",
    "SignAndLog",
    "det",
    "inv",
    "linear",
    "lu",
    "lu_solve",
    "slogdet",
    "solve",
    "triangular_solve",
]


@partial(jax.jit, static_argnames="precision")
def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`x @ weight + bias`.

    Args:
        x: `(*batch, n_in)`.
        weight: `(n_in, n_out)`. PyTorch and ND4J store its transpose.
        bias: `(n_out,)`.
        precision: `"highest"` keeps full float32 on GPUs that default to TF32.

    Examples:
        >>> linear(jnp.array([[1.0, 2.0, 3.0]]), jnp.ones((3, 2)), jnp.array([0.0, 1.0])).tolist()
        [[6.0, 7.0]]
    """
    check = Check("linear")
    x = check.floating("x", x)
    if x.ndim == 0:
        check.fail("x", "of shape (*batch, n_in)", x.shape)
    weight = check.shaped("weight", weight, "n_in, n_out", x.shape[-1], None)
    bias = check.optional("bias", bias, "n_out,", weight.shape[1])
    dtype = jnp.result_type(*jax.tree.leaves((x, weight, bias)))
    wide = jnp.promote_types(dtype, jnp.float32)
    y = jnp.matmul(x, weight, precision=precision, preferred_element_type=wide)
    return add_bias(y, None if bias is None else bias.astype(wide)).astype(dtype)


class LU(NamedTuple):
    """The factors of `a[permutation] = lower @ upper`.

    Attributes:
        lu: Both triangles packed in one matrix: `upper` on and above the diagonal, and `lower`
            below it, without its diagonal of ones.
        permutation: `(*batch, rows)`. Row `k` of the product is row `permutation[k]` of `a`.
    """

    lu: jax.Array
    permutation: jax.Array

    @property
    def lower(self) -> jax.Array:
        """The lower factor, `(*batch, rows, min(rows, columns))`, with ones on its diagonal."""
        return jnp.where(self._identity, 1, jnp.tril(self.lu))[..., : self._rank]

    @property
    def upper(self) -> jax.Array:
        """The upper factor, `(*batch, min(rows, columns), columns)`."""
        return jnp.triu(self.lu)[..., : self._rank, :]

    @property
    def _rank(self) -> int:
        return min_dim(*self.lu.shape[-2:])

    @property
    def _identity(self) -> jax.Array:
        return jnp.broadcast_to(jnp.eye(*self.lu.shape[-2:], dtype=bool), self.lu.shape)

    def unpack(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Three matrices `p, l, u` with `a = p @ l @ u`, as SciPy gives them."""
        rows = jax.nn.one_hot(self.permutation, self.lu.shape[-2], dtype=self.lu.dtype)
        return rows.mT, self.lower, self.upper


def _numbers(check: Check, name: str, value: ArrayLike) -> jax.Array:
    array = check.dtype(name, value, "numbers", jnp.number)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def _square(check: Check, name: str, value: ArrayLike) -> jax.Array:
    array = _numbers(check, name, value)
    if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
        check.fail(name, "square, of shape (*batch, n, n)", array.shape)
    return array


def _solving(
    check: Check, method: Callable[..., jax.Array], a: jax.Array, b: ArrayLike, vectors: bool | None
) -> jax.Array:
    """Applies `method(a, columns)` to a right side in any of the shapes that `solve` takes."""
    b = _numbers(check, "b", b)
    n = a.shape[-1]
    check.choice("vectors", vectors, (None, True, False))
    if vectors is None:
        vectors = b.ndim == 1 or (
            b.ndim == a.ndim - 1 and b.shape[-1] == n and _broadcasts(a.shape[:-2], b.shape[:-1])
        )
    columns = b[..., None] if vectors else b
    if (
        columns.ndim < 2
        or columns.shape[-2] != n
        or not _broadcasts(a.shape[:-2], columns.shape[:-2])
    ):
        check.fail(
            "b", f"of shape (*batch, n) or (*batch, n, k), for matrices of {a.shape}", b.shape
        )
    (a, columns), dtype = widen(varying_like((a, columns)))
    if a.ndim == 2 and columns.ndim > 2:  # one factorisation serves every right side
        moved = jnp.moveaxis(columns, -2, 0)
        x = method(a, moved.reshape(n, math.prod(moved.shape[1:])))
        x = jnp.moveaxis(x.reshape(moved.shape), 0, -2)
    else:
        batch = jnp.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
        x = method(*(jnp.broadcast_to(m, (*batch, *m.shape[-2:])) for m in (a, columns)))
    return (x[..., 0] if vectors else x).astype(dtype)


def _broadcasts(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(first), reversed(second)))


@jax.jit
@on_any_mesh
def lu(a: ArrayLike) -> LU:
    """Factors `(*batch, rows, columns)` with partial pivoting, as TensorFlow's and ND4J's `Lu` do.

    The pivot is the first entry of largest magnitude. A singular matrix gives finite factors.

    Examples:
        >>> a = jnp.array([[5.0, 3.0, 2.0], [1.0, 2.0, 0.0], [3.0, 0.0, 4.0]])
        >>> factors = lu(a)
        >>> factors.permutation.tolist()
        [0, 2, 1]
        >>> bool(jnp.allclose(factors.lower @ factors.upper, a[factors.permutation], atol=1e-6))
        True
    """
    check = Check("lu")
    matrices, dtype = widen(_numbers(check, "a", a))
    if matrices.ndim < 2:
        check.fail("a", "of shape (*batch, rows, columns)", matrices.shape)
    packed, permutation = _matrices.factor(matrices)
    return LU(packed.astype(dtype), permutation)


@partial(jax.jit, static_argnames="vectors")
@on_any_mesh
def lu_solve(factors: LU, b: ArrayLike, *, vectors: bool | None = None) -> jax.Array:
    """`solve(a, b)` from `factors = lu(a)`, so that one factorisation serves many solves."""
    check = Check("lu_solve")
    if not isinstance(factors, (tuple, list)) or len(factors) != 2:
        check.fail("factors", "the result of `lu`", type(factors).__name__)
    packed = _square(check, "factors.lu", factors[0])
    permutation = check.dtype("factors.permutation", factors[1], "integers", jnp.integer)
    check.shape("factors.permutation", permutation, "*batch, n", *packed.shape[:-1])

    def substitute(packed: jax.Array, columns: jax.Array) -> jax.Array:
        return _matrices.substitute(
            packed, jnp.broadcast_to(permutation, packed.shape[:-1]), columns
        )

    return _solving(check, substitute, packed, b, vectors)


@partial(jax.jit, static_argnames="vectors")
@on_any_mesh
def solve(a: ArrayLike, b: ArrayLike, *, vectors: bool | None = None) -> jax.Array:
    """The `x` of `a @ x = b`. A singular `a` gives inf or NaN.

    Args:
        a: `(*batch, n, n)`.
        b: Vectors `(*batch, n)` or columns `(*batch, n, k)`. The batch axes broadcast.
        vectors: Which of the two `b` is. By default it is vectors if it has one axis, or if it has
            one axis fewer than `a` and fits as vectors. So `eye(3)` is vectors beside a batch of 1
            or 3 matrices, and columns beside any other: say which where that can happen.

    Examples:
        >>> solve(jnp.array([[0.0, 2.0], [4.0, 0.0]]), jnp.array([2.0, 2.0])).tolist()
        [0.5, 1.0]
    """
    check = Check("solve")
    return _solving(check, _matrices.solve, _square(check, "a", a), b, vectors)


@partial(jax.jit, static_argnames=("lower", "adjoint", "vectors"))
@on_any_mesh
def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    lower: bool = True,
    adjoint: bool = False,
    vectors: bool | None = None,
) -> jax.Array:
    """`solve` that reads one triangle of `a`, as TensorFlow's and ND4J's op does.

    Args:
        lower: Which triangle of `a` to read, before any `adjoint`.
        adjoint: Whether to solve with that triangle's conjugate transpose.
        vectors: As for `solve`.
    """
    check = Check("triangular_solve")
    method = partial(
        lax.linalg.triangular_solve,
        left_side=True,
        lower=lower,
        transpose_a=adjoint,
        conjugate_a=adjoint,
    )
    return _solving(check, method, _square(check, "a", a), b, vectors)


@jax.jit
@on_any_mesh
def inv(a: ArrayLike) -> jax.Array:
    """The inverse. A singular matrix gives inf or NaN.

    Examples:
        >>> inv(2 * jnp.eye(2, dtype=jnp.bfloat16))
        Array([[0.5, 0],
               [0, 0.5]], dtype=bfloat16)
    """
    a = _square(Check("inv"), "a", a)
    return solve(a, jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape), vectors=False)


@jax.jit
@on_any_mesh
def det(a: ArrayLike) -> jax.Array:
    """The determinant. Its first and second derivatives are right at singular matrices too.

    Examples:
        >>> jax.grad(det)(jnp.array([[0.0, 1.0], [0.0, 3.0]])).tolist()
        [[3.0, 0.0], [-1.0, 0.0]]
    """
    matrices, dtype = widen(_square(Check("det"), "a", a))
    return _matrices.determinant(matrices).astype(dtype)


class SignAndLog(NamedTuple):
    """A determinant as `sign * exp(logabsdet)`. A singular matrix has 0 and -inf."""

    sign: jax.Array
    logabsdet: jax.Array


@jax.jit
@on_any_mesh
def slogdet(a: ArrayLike) -> SignAndLog:
    """The determinant's sign and the log of its magnitude, which do not overflow."""
    matrices, dtype = widen(_square(Check("slogdet"), "a", a))
    sign, magnitude = _matrices.log_determinant(matrices)
    return SignAndLog(sign.astype(dtype), magnitude.astype(jnp.finfo(dtype).dtype))
