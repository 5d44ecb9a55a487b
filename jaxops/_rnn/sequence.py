"""What all recurrent layers share: layouts, lengths, resets and directions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._arrays import add_bias, cast, widen
from jaxops._checks import Check
from jaxops._schedules.layer import run_layer
from jaxops._schedules.recurrence import Multiply
from jaxops._sharding import varying_like

Activation = Callable[[jax.Array], jax.Array]
SEQUENCE_OPTIONS = ("reverse", "time_major", "checkpoint", "precision")


class Cell(NamedTuple):
    """One kind of recurrent step, with its weights.

    Attributes:
        step: `(multiply, extras, state, x @ projection + bias) -> (state, output)`.
        recurrent: The matrices that `multiply` applies, once each in a step.
        extras: Any other arrays that the step reads.
        additive: Whether the step uses the projected input only in its sum with product 0.
    """

    step: Callable[[Multiply, Any, Any, jax.Array], tuple[Any, Any]]
    projection: jax.Array
    bias: jax.Array | None
    recurrent: tuple[jax.Array, ...]
    extras: Any = None
    additive: bool = False

    def run_once(self, x: jax.Array, state: Any, precision: lax.PrecisionLike) -> tuple[Any, Any]:
        (x, state, (projection, bias, recurrent, extras)), dtype = widen((x, state, self[1:5]))
        projected = add_bias(jnp.matmul(x, projection, precision=precision), bias)

        def multiply(k: int, h: jax.Array) -> jax.Array:
            return jnp.matmul(h, recurrent[k], precision=precision)

        return cast(self.step(multiply, extras, state, projected), dtype)


class Steps(NamedTuple):
    """A checked batch of sequences, with time as the first axis.

    Attributes:
        real: Which steps lie within their row's length, or `None` if all do.
    """

    x: jax.Array
    real: jax.Array | None
    resets: jax.Array | None
    time_major: bool

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        """One step's input."""
        return jax.ShapeDtypeStruct(self.x.shape[1:], self.x.dtype)

    def run(
        self, cell: Cell, state: Any, reverse: bool, checkpoint: bool, precision: lax.PrecisionLike
    ) -> tuple[Any, Any]:
        """Every step's output in the caller's layout, and the last state."""
        (x, state, weights), dtype = widen((self.x, state, cell[1:5]))
        projection, bias, recurrent, extras = weights
        wide = x.dtype

        def step(multiply: Multiply, extras: Any, state: Any, row: Any) -> Any:
            projected, (real, reset) = row
            projected = jnp.zeros((), wide) if projected is None else projected
            given = state if reset is None else _where(~reset, state)
            following, output = cell.step(multiply, extras, given, projected)
            if real is None:
                return following, output
            return _where(real, following, state), _where(real, output)

        marks = self.real, self.resets
        state = varying_like(state, x, weights, marks)
        state, outputs = run_layer(
            step,
            x,
            projection,
            bias,
            recurrent,
            extras,
            state,
            marks,
            additive=cell.additive,
            reverse=reverse,
            checkpoint=checkpoint,
            precision=precision,
        )
        return cast((jax.tree.map(self.to_caller, outputs), state), dtype)

    def to_caller(self, array: jax.Array) -> jax.Array:
        return array if self.time_major else array.swapaxes(0, 1)


def _where(rows: jax.Array, chosen: Any, other: Any = None) -> Any:
    other = jax.tree.map(jnp.zeros_like, chosen) if other is None else other
    return jax.tree.map(lambda a, b: jnp.where(rows[..., None], a, b), chosen, other)


def read_steps(
    check: Check,
    x: ArrayLike,
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
    time_major: bool,
) -> Steps:
    axes = "time, batch" if time_major else "batch, time"
    x = check.shaped("x", x, f"{axes}, inputs", None, None, None)
    if resets is not None:
        resets = check.dtype("resets", resets, "booleans", jnp.bool_, jnp.integer)
        resets = check.shape("resets", resets, axes, *x.shape[:2]).astype(bool)
        resets = resets if time_major else resets.T
    x, real = x if time_major else x.swapaxes(0, 1), None
    if lengths is not None:
        lengths = check.dtype("lengths", lengths, "integers", jnp.integer)
        lengths = check.shape("lengths", lengths, "batch,", x.shape[1]).astype(jnp.int32)
        real = jnp.arange(len(x), dtype=jnp.int32)[:, None] < lengths[None]
        x = _where(real, x)  # so that NaN in the padding reaches no gradient
    return Steps(jnp.asarray(x), real, resets, time_major)


def check_activations(check: Check, **activations: Activation) -> None:
    for name, activation in activations.items():
        if not callable(activation):
            check.fail(name, "a function, such as `jax.nn.relu`", repr(activation))


def read_step(check: Check, x: ArrayLike) -> jax.Array:
    x = check.floating("x", x)
    if x.ndim == 0:
        check.fail("x", "of shape (*batch, inputs)", x.shape)
    return x


def read_state(check: Check, name: str, value: ArrayLike | None, row: Any, units: int) -> jax.Array:
    """A part of the state for inputs like `row`, which is zero if `value` is `None`."""
    if value is None:
        return jnp.zeros((*row.shape[:-1], units), row.dtype)
    return check.shaped(name, value, "batch, units", *row.shape[:-1], units)


def read_matrices(
    check: Check, weights: Any, kind: type, inputs: int, gates: int
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The `input`, `recurrent` and `bias` of a layer with that many blocks of gates."""
    if not isinstance(weights, kind):
        check.fail("weights", f"of type {kind.__name__}", type(weights).__name__)
    width = f"{gates} * units" if gates > 1 else "units"
    recurrent = check.shaped("weights.recurrent", weights.recurrent, f"units, {width}", None, None)
    units = min(recurrent.shape)
    check.shape("weights.recurrent", recurrent, f"units, {width}", units, gates * units)
    projection = check.shaped(
        "weights.input", weights.input, f"inputs, {width}", inputs, gates * units
    )
    return (
        projection,
        recurrent,
        check.optional("weights.bias", weights.bias, f"{width},", gates * units),
    )


def bidirectional(
    layer: Callable[..., tuple[jax.Array, Any]],
    x: ArrayLike,
    forward: Any,
    backward: Any,
    states: tuple[Any, Any] = (None, None),
    *,
    merge: str | None = "concat",
    **options: Any,
) -> tuple[Any, tuple[Any, Any]]:
    """Runs a layer in both directions.

    Args:
        layer: `lstm`, `gru`, `sru` or `simple_rnn`.
        x: As for the layer.
        forward: The weights that read `x` from its start.
        backward: The weights that read each row from its last real step.
        states: The initial state of each direction.
        merge: `"concat"`, `"sum"`, `"mean"`, or `None` for the pair of outputs.
        **options: The layer's, such as `lengths`.

    Returns:
        The merged outputs, and the last state of each direction.

    Examples:
        >>> from jaxops.rnn import GRUWeights, gru
        >>> forward, backward = (GRUWeights.create(jax.random.key(k), 3, 8) for k in range(2))
        >>> bidirectional(gru, jnp.ones((2, 5, 3)), forward, backward)[0].shape
        (2, 5, 16)
    """
    check = Check("bidirectional")
    check.choice("merge", merge, _MERGES)
    if "reverse" in options:
        check.fail("reverse", "left out, since both directions are run", options["reverse"])
    if len(states) != 2:
        check.fail("states", "a pair, one for each direction", f"{len(states)} of them")
    ahead, first = layer(x, forward, states[0], **options)
    behind, second = layer(x, backward, states[1], reverse=True, **options)
    return _MERGES[merge](ahead, behind), (first, second)


_MERGES: dict[str | None, Callable[[jax.Array, jax.Array], Any]] = {
    "concat": lambda a, b: jnp.concatenate([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "mean": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}
