"""Matrix products, diagonals, factorisations and solvers."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import linalg
from jaxops.formats.tensorflow._ops._attributes import INT32
from jaxops.graph.ir._nodes import Op, Role
from jaxops.graph.ir._values import Integers, Tensor, array_module
from jaxops.graph.ops import _matrices as matrices
from jaxops.graph.ops import _shapes as shapes
from jaxops.graph.ops._choices import choose
from jaxops.graph.ops._elementwise import cast
from jaxops.graph.ops._layers import matmul, widen
from jaxops.graph.ops._shapes import integer, integers
from jaxops.graph.ops._tables import Row

# Whether short diagonals above, and below, the main one are packed to the left.
_ALIGNMENTS = {
    "LEFT_LEFT": (True, True),
    "LEFT_RIGHT": (True, False),
    "RIGHT_LEFT": (False, True),
    "RIGHT_RIGHT": (False, False),
}


def _batch_matmul(
    a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, Tout: np.dtype | None = None
) -> Tensor:
    a, b = (a, b) if Tout is None else (cast(a, Tout), cast(b, Tout))
    return matmul(matrices.adjoint(a, adj_x), matrices.adjoint(b, adj_y))


def _widening_matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
) -> Tensor:
    """The matrices are dense, whatever the hints say, and may be in bfloat16."""
    return matmul(widen(a), widen(b), transpose_a=transpose_a, transpose_b=transpose_b)


def _tridiagonal_solve(
    bands: Tensor, b: Tensor, *, partial_pivoting: bool = True, perturb_singular: bool = False
) -> Tensor:
    """Pivoting changes only the rounding, so it is left to JAX."""
    if perturb_singular:
        raise ValueError("perturb_singular is not supported")
    above, main, below = jnp.unstack(bands, axis=-2)
    return lax.linalg.tridiagonal_solve(
        below.at[..., 0].set(0), main, above.at[..., -1].set(0), jnp.asarray(b)
    )


def _band(rows: int, columns: int, k: Integers, align: str) -> tuple[np.ndarray, ...]:
    """Where the diagonals `k` lie: the row and column of each packed entry, and if it is real."""
    low, high = integers(k)[0], integers(k)[-1]
    if low > high or not (-rows < low or low == 0) or not (high < columns or high == 0):
        raise ValueError(f"a {rows} by {columns} matrix has no diagonals {low} to {high}")
    left_above, left_below = choose("align", align, _ALIGNMENTS)
    diagonal = np.arange(high, low - 1, -1)[:, None]
    length = np.minimum(rows + np.minimum(diagonal, 0), columns - np.maximum(diagonal, 0))
    left = (diagonal >= 0) & left_above | (diagonal <= 0) & left_below
    step = np.arange(length.max()) - np.where(left, 0, length.max() - length)
    grids = (
        step - np.minimum(diagonal, 0),
        step + np.maximum(diagonal, 0),
        (step >= 0) & (step < length),
    )
    return tuple(grid[0] if low == high else grid for grid in grids)


def _diag_part(x: Tensor, k: Integers, padding: Tensor, *, align: str = "RIGHT_LEFT") -> Tensor:
    row, column, real = _band(x.shape[-2], x.shape[-1], k, align)
    return jnp.where(real, x[..., row * real, column * real], padding)


def _set_diag(x: Tensor, diagonals: Tensor, k: Integers, *, align: str = "RIGHT_LEFT") -> Tensor:
    row, column, real = _band(x.shape[-2], x.shape[-1], k, align)
    return jnp.asarray(x).at[..., row[real], column[real]].set(diagonals[..., real])


def _diag(
    diagonals: Tensor,
    k: Integers,
    rows: Integers,
    columns: Integers,
    padding: Tensor,
    *,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """A size of -1 is the least that fits; if both are, the matrix is square."""
    low, high, length = integers(k)[0], integers(k)[-1], diagonals.shape[-1]
    least = length - min(high, 0), length + max(low, 0)
    size = integer(rows), integer(columns)
    if size == (-1, -1):
        size = max(least), max(least)
    size = [fits if given == -1 else given for given, fits in zip(size, least)]
    batch = diagonals.shape[: -1 if low == high else -2]
    return _set_diag(shapes.broadcast_to(padding, (*batch, *size)), diagonals, k, align=align)


def _tensor_diag(x: Tensor) -> Tensor:
    return array_module(x, shape=x.shape * 2).diag(x.ravel()).reshape(x.shape * 2)


def _from_lower(a: Tensor) -> Tensor:
    """The Hermitian matrix that has the lower triangle of `a`."""
    return jnp.tril(a) + matrices.adjoint(jnp.tril(a, -1))


def _lu(a: Tensor, *, output_idx_type: np.dtype = INT32) -> tuple[Tensor, Tensor]:
    factors = linalg.lu(a)
    return factors.lu, cast(factors.permutation, output_idx_type)


def _eigh(a: Tensor, *, compute_v: bool = True) -> tuple[Tensor, Tensor]:
    values, vectors = jnp.linalg.eigh(_from_lower(a))
    return values.astype(a.dtype), vectors if compute_v else np.zeros(0, a.dtype)


def _svd(a: Tensor, *, compute_uv: bool = True, full_matrices: bool = False) -> tuple[Tensor, ...]:
    if not compute_uv:
        nothing = np.zeros(0, a.dtype)
        return jnp.linalg.svdvals(a).astype(a.dtype), nothing, nothing
    return matrices.svd(a, full_matrices)


def _qr(a: Tensor, *, full_matrices: bool = False) -> tuple[Tensor, ...]:
    return tuple(lax.linalg.qr(a, full_matrices=full_matrices))


def _triangular_solve(a: Tensor, b: Tensor, *, lower: bool = True, adjoint: bool = False) -> Tensor:
    b = b.reshape((1,) * (a.ndim - b.ndim) + b.shape)  # or it could pass for a batch of vectors
    return linalg.triangular_solve(a, b, lower=lower, adjoint=adjoint)


OPS = {
    "BatchMatMul": Op(_batch_matmul, role=Role.PRODUCT),
    "BatchMatMulV2": Op(_batch_matmul, role=Role.PRODUCT),
    "BatchMatMulV3": Op(_batch_matmul, role=Role.PRODUCT),
    "Cross": Op(lambda a, b: jnp.cross(a, b)),
    "Einsum": Row("einsum"),
    "MatMul": Row("matmul"),
    "SparseMatMul": Op(_widening_matmul, role=Role.PRODUCT),
    # Diagonals
    "Diag": Op(_tensor_diag),
    "DiagPart": Op(matrices.tensor_diagonal),
    "MatrixBandPart": Op(matrices.band_part),
    "MatrixDiag": Op(lambda x: _diag(x, 0, -1, -1, np.zeros((), x.dtype))),
    "MatrixDiagPart": Op(lambda x: jnp.diagonal(x, axis1=-2, axis2=-1)),
    "MatrixDiagPartV2": Op(partial(_diag_part, align="LEFT_LEFT"), static=(1,)),
    "MatrixDiagPartV3": Op(_diag_part, static=(1,)),
    "MatrixDiagV2": Op(partial(_diag, align="LEFT_LEFT"), static=(1, 2, 3)),
    "MatrixDiagV3": Op(_diag, static=(1, 2, 3)),
    "MatrixSetDiag": Op(lambda x, diagonal: _set_diag(x, diagonal, 0)),
    "MatrixSetDiagV2": Op(partial(_set_diag, align="LEFT_LEFT"), static=(2,)),
    "MatrixSetDiagV3": Op(_set_diag, static=(2,)),
    # Factorisations and solvers
    "Cholesky": Op(lambda a: jnp.linalg.cholesky(_from_lower(a))),
    "LogMatrixDeterminant": Op(lambda a: tuple(x.astype(a.dtype) for x in linalg.slogdet(a))),
    "Lu": Op(_lu),
    "MatrixDeterminant": Op(lambda a: linalg.det(a)),
    "MatrixInverse": Op(lambda a, *, adjoint=False: linalg.inv(matrices.adjoint(a, adjoint))),
    "MatrixSolve": Op(lambda a, b, *, adjoint=False: linalg.solve(matrices.adjoint(a, adjoint), b)),
    "MatrixSolveLs": Op(partial(matrices.least_squares, fast=True)),
    "MatrixTriangularSolve": Op(_triangular_solve),
    "Qr": Op(_qr),
    "SelfAdjointEigV2": Op(_eigh),
    "Svd": Op(_svd),
    "TridiagonalSolve": Op(_tridiagonal_solve),
}
