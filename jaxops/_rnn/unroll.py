"""Any cell over a batch of sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._checks import Check
from jaxops._schedules.layer import Layout, run_layer, trace_cell
from jaxops._schedules.program import Program
from jaxops._sharding import on_any_mesh, varying_like

Cell = Callable[[Any, Any], tuple[Any, Any]]


def unroll(
    cell: Cell,
    x: Any,
    state: Any,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint: bool = False,
) -> tuple[Any, Any]:
    """Runs a recurrent cell of your own over a batch of sequences. See `lstm` for the options.

    On a CPU, a cell made of products with fixed weights, elementwise maths, splits, joins and
    reductions along the features becomes one kernel, and its gradient another. Any other cell runs
    as a scan, and `jaxops.kernels.explain` says why.

    Args:
        cell: `(x_step, state) -> (output, state)` on whole batches. It closes over its weights, or
            is a module.
        x: An array or a pytree of them, each `(batch, time, ...)`. If all are floating-point
            matrices and no part of the state has two axes, they are one sequence, `(time, inputs)`,
            and the cell sees no batch axis.
        state: An array or a pytree of them, each `(batch, ...)`. A part of shape `(units,)` is
            shared by the batch.

    Returns:
        Every step's output, laid out like `x`, and the last state.

    Examples:
        >>> decay = lambda x, h: (2 * h, 0.5 * h + x)
        >>> outputs, last = unroll(decay, jnp.ones((1, 3, 1)), jnp.zeros((1, 1)))
        >>> outputs.ravel().tolist(), last.item()
        ([0.0, 2.0, 3.0], 1.75)
    """
    check = Check("unroll")
    check.functions(cell=cell)

    @on_any_mesh
    def run(x: Any, state: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
        x, state = jax.tree.map(jnp.asarray, (x, state))
        steps = read_marks(check, x, _leading(check, x, state), lengths, resets, time_major)
        checked = _checked(check, cell)
        return steps.run(checked, _settled(check, checked, steps, state), reverse, checkpoint)

    return run(x, state, lengths, resets)


def _leading(check: Check, x: Any, state: Any) -> tuple[int, ...]:
    """The sizes of the batch and of time, in their order, or of time alone."""
    leaves = jax.tree.leaves(x)
    shapes = [leaf.shape for leaf in leaves]
    matrices = all(leaf.ndim == 2 and jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves)
    alone = matrices and all(leaf.ndim < 2 for leaf in jax.tree.leaves(state))
    axes = 1 if alone or 1 in map(len, shapes) else 2
    if len({shape[:axes] for shape in shapes}) != 1 or () in shapes:
        check.fail("x", "one or more arrays that agree in their batch and time axes", shapes)
    return shapes[0][:axes]


def _checked(check: Check, cell: Cell) -> Cell:
    def checked(x: Any, state: Any) -> tuple[Any, Any]:
        result = cell(x, state)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            check.fail("cell", "a function that returns (output, state)", type(result).__name__)
        given, returned = jax.tree.structure(state), jax.tree.structure(result[1])
        if given != returned:
            check.fail(
                "cell",
                f"a function that returns (output, state), with a state like {given}",
                returned,
            )
        return jax.tree.map(jnp.asarray, tuple(result))

    return checked


def _settled(check: Check, cell: Cell, steps: "Steps", state: Any) -> Any:
    """The first state, with a row for each sequence and the dtypes that the cell keeps."""

    def following(state: Any) -> Any:
        return trace_cell(cell, steps.x, state, steps.layout).types[0]

    def spread(part: jax.Array, later: Any = None) -> jax.Array:
        shared = part.ndim == 1 and jnp.issubdtype(part.dtype, jnp.inexact)
        if steps.layout.batch is not None and shared and (later is None or later.ndim == 2):
            return lax.broadcast(part, (steps.layout.batch,))
        return (
            part.astype(later.dtype) if later is not None and jax.typeof(part).weak_type else part
        )

    try:
        later = following(state)
        settled = jax.tree.map(spread, state, later)
    except (TypeError, ValueError, IndexError):  # perhaps for want of a batch axis
        later, settled = None, jax.tree.map(spread, state)
    if later is None or _describe(later) != _describe(settled):
        later = following(settled)
    if _describe(later) != _describe(settled):
        check.fail(
            "cell",
            f"a function that keeps the state's types, {_describe(settled)}",
            _describe(later),
        )
    return settled


def _describe(state: Any) -> list[str]:
    return [f"{part.dtype}{list(part.shape)}" for part in jax.tree.leaves(state)]


class Steps(NamedTuple):
    """Checked sequences.

    Attributes:
        real: Which steps lie within their row's length, or `None` if all do.
    """

    x: Any
    real: jax.Array | None
    resets: jax.Array | None
    layout: Layout

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        """One step of an input that is a single array."""
        axis, shape = self.layout.time_axis, self.x.shape
        return jax.ShapeDtypeStruct((*shape[:axis], *shape[axis + 1 :]), self.x.dtype)

    def episode_ends(self) -> jax.Array:
        """The steps that a reset follows."""
        axis, resets = self.layout.time_axis, jnp.asarray(self.resets)
        resets = resets if self.real is None else resets & self.real
        widths = [(-1, 1, 0) if k == axis else (0, 0, 0) for k in range(resets.ndim)]
        return lax.pad(resets, False, widths)

    def run(self, cell: Cell, state: Any, reverse: bool, checkpoint: bool) -> tuple[Any, Any]:
        """Every step's output in the caller's layout, and the last state."""

        def masked(row: Any, state: Any) -> tuple[Any, Any]:
            x, real, reset = row
            output, following = cell(x, state if reset is None else _where(~reset, state))
            if real is None:
                return output, following
            return _where(real, output), _where(real, following, state)

        def traced(inputs: Any, state: Any) -> Program:
            return trace_cell(masked, inputs, state, self.layout)

        inputs = self.x, self.real, self.resets
        if jax.sharding.get_abstract_mesh().manual_axes:
            inputs, state = varying_like((inputs, state), traced(inputs, state).captured)
        leaves = jax.tree.leaves(inputs), jax.tree.leaves(state)
        return run_layer(traced(inputs, state), *leaves, self.layout, reverse, checkpoint)[::-1]


def _where(rows: jax.Array, chosen: Any, other: Any = None) -> Any:
    """Chooses by row. What has no row for each sequence, such as a key, goes on regardless."""

    def choose(a: jax.Array, b: jax.Array | None = None) -> jax.Array:
        if a.shape[: rows.ndim] != rows.shape or jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            return a
        mask = jnp.expand_dims(rows, range(rows.ndim, a.ndim))
        return jnp.where(mask, a, jnp.zeros((), a.dtype) if b is None else b)

    return jax.tree.map(choose, chosen, *([] if other is None else [other]))


def read_marks(
    check: Check,
    x: Any,
    leading: Sequence[int],
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
    time_major: bool,
) -> Steps:
    """`leading` holds the sizes of the batch and of time, in their order, or of time alone."""
    batched, real = len(leading) == 2, None
    time_axis = int(batched and not time_major)
    layout = Layout(leading[1 - time_axis] if batched else None, time_axis)
    if resets is not None:
        axes = ("time, batch" if time_major else "batch, time") if batched else "time,"
        resets = check.dtype("resets", resets, "booleans", jnp.bool_, jnp.integer)
        resets = check.shape("resets", resets, axes, *leading).astype(bool)
    if lengths is not None:
        lengths = check.dtype("lengths", lengths, "integers", jnp.integer)
        lengths = check.shape("lengths", lengths, "batch," * batched, *[layout.batch] * batched)
        times = lax.broadcasted_iota(jnp.int32, leading, time_axis)
        real = times < jnp.expand_dims(lengths.astype(jnp.int32), time_axis)
        x = _where(real, x)  # so that NaN in the padding reaches no gradient
    return Steps(x, real, resets, layout)
