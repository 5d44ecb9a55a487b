"""The plain recurrent layer, and the simple recurrent unit of Lei, Zhang and Artzi (2017)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxops._arrays import cast, widen
from jaxops._checks import Check
from jaxops._rnn.sequence import (
    SEQUENCE_OPTIONS,
    Activation,
    Cell,
    check_activations,
    read_matrices,
    read_state,
    read_step,
    read_steps,
)
from jaxops._rnn.weights import RNNWeights, SRUWeights
from jaxops._schedules.recurrence import Multiply
from jaxops._sharding import on_any_mesh


@partial(jax.jit, static_argnames=(*SEQUENCE_OPTIONS, "activation"))
@on_any_mesh
def simple_rnn(
    x: ArrayLike,
    weights: RNNWeights,
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    activation: Activation = jnp.tanh,
    checkpoint: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs `h = activation(x @ input + h @ recurrent + bias)` over a batch of sequences.

    The arguments and results are those of `gru`.
    """
    check = Check("simple_rnn")
    check_activations(check, activation=activation)
    steps = read_steps(check, x, lengths, resets, time_major)
    projection, recurrent, bias = read_matrices(check, weights, RNNWeights, steps.x.shape[-1], 1)
    state = read_state(check, "state", state, steps.row, len(recurrent))

    def step(multiply: Multiply, _: None, hidden: jax.Array, projected: jax.Array) -> Any:
        hidden = activation(projected + multiply(0, hidden))
        return hidden, hidden

    return steps.run(
        Cell(step, projection, bias, (recurrent,), additive=True),
        state,
        reverse,
        checkpoint,
        precision,
    )


class SRUOutputs(NamedTuple):
    """What one SRU step gives. Only the cell is carried to the next."""

    hidden: jax.Array
    cell: jax.Array


def _sru_layer(
    check: Check, row: Any, weights: SRUWeights, state: ArrayLike | None
) -> tuple[Cell, jax.Array]:
    if not isinstance(weights, SRUWeights):
        check.fail("weights", "of type SRUWeights", type(weights).__name__)
    units = row.shape[-1]
    projection = check.shaped(
        "weights.input", weights.input, "inputs, 3 * inputs", units, 3 * units
    )
    bias = check.optional("weights.bias", weights.bias, "2 * inputs,", 2 * units)

    def step(_: Multiply, __: None, cell: jax.Array, projected: jax.Array) -> Any:
        candidate, forget, reset = jnp.split(projected, 3, axis=-1)
        forget = jax.nn.sigmoid(forget)
        cell = forget * cell + (1 - forget) * candidate
        return cell, (cell, jax.nn.sigmoid(reset))

    bias = None if bias is None else jnp.pad(bias, (units, 0))
    return Cell(step, projection, bias, ()), read_state(check, "state", state, row, units)


def _highway(x: jax.Array, cell: jax.Array, reset: jax.Array) -> jax.Array:
    (x, cell, reset), dtype = widen((x, cell, reset))
    return cast(reset * jnp.tanh(cell) + (1 - reset) * x, dtype)


@partial(jax.jit, static_argnames=SEQUENCE_OPTIONS)
@on_any_mesh
def sru(
    x: ArrayLike,
    weights: SRUWeights,
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    checkpoint: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs an SRU, which has no recurrent product, over a batch of sequences.

    The arguments are those of `lstm`, with the initial cell, `(batch, inputs)`, as the state.

    Returns:
        Every step's output, laid out like `x`, and the last cell.

    Examples:
        >>> weights = SRUWeights.create(jax.random.key(0), inputs=3)
        >>> [result.shape for result in sru(jnp.ones((2, 5, 3)), weights)]
        [(2, 5, 3), (2, 3)]
    """
    check = Check("sru")
    steps = read_steps(check, x, lengths, resets, time_major)
    cell, state = _sru_layer(check, steps.row, weights, state)
    outputs, last = steps.run(cell, state, reverse, checkpoint, precision)
    return _highway(steps.to_caller(steps.x), *outputs), last


@partial(jax.jit, static_argnames="precision")
def sru_cell(
    x: ArrayLike,
    weights: SRUWeights,
    state: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
) -> SRUOutputs:
    """One step of `sru` on `x` of shape `(batch, inputs)`."""
    check = Check("sru_cell")
    x = read_step(check, x)
    cell, state = _sru_layer(check, x, weights, state)
    following, outputs = cell.run_once(x, state, precision)
    return SRUOutputs(_highway(x, *outputs), following)
