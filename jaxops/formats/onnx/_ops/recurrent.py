"""LSTM, GRU and RNN, through `jaxops.rnn`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxops import rnn
from jaxops.formats.onnx._ops._table import Table
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import Tensor
from jaxops.graph.ops import _activations as shared
from jaxops.graph.ops._choices import choose

# Each function, and which of `activation_alpha` and `activation_beta` it takes a value from.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "elu": (shared.elu, ("alpha",)),
    "hardsigmoid": (shared.hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (lambda x, alpha=0.01: shared.leaky_relu(x, alpha), ("alpha",)),
    "relu": (jax.nn.relu, ()),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x), ("alpha", "beta")),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (shared.thresholded_relu, ("alpha",)),
}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Activation:
    """An activation with its attributes."""

    function: Callable[..., Tensor]
    settings: tuple[tuple[str, float], ...]
    clip: float | None

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.clip is None else jnp.clip(x, -self.clip, self.clip)
        return self.function(x, **dict(self.settings))


def _activations(
    defaults: dict[str, str],
    directions: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[dict[str, Any]]:
    """For each direction, the layer's keywords, which are the keys of `defaults`."""
    names = names or [*defaults.values()] * directions
    if len(names) < len(defaults) * directions:
        raise ValueError(f"each direction needs {len(defaults)} activations, but got {names}")
    unused = {"alpha": list(alphas), "beta": list(betas)}
    chosen: list[dict[str, Any]] = [{} for _ in range(directions)]
    slots = [(keywords, keyword) for keywords in chosen for keyword in defaults]
    for (keywords, keyword), name in zip(slots, names):
        function, takes = choose("an activation", name.lower(), _ACTIVATIONS)
        settings = tuple((key, unused[key].pop(0)) for key in takes if unused[key])
        bound = None if keyword == "output_activation" else clip  # the cell itself is not clipped
        plain = not settings and bound is None
        keywords[keyword] = function if plain else _Activation(function, settings, bound)
    return chosen


def _reorder(packed: Tensor, order: Sequence[int]) -> jax.Array:
    """Rearranges the gates' blocks along the first axis."""
    blocks = jnp.split(packed, len(order))
    return jnp.concatenate([blocks[index] for index in order])


def _run(
    layer: Callable[..., tuple[Tensor, ...]],
    defaults: dict[str, str],
    order: Sequence[int],
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    """Runs `layer` for each direction, and stacks its outputs and each of its final states.

    Args:
        order: Which of ONNX's gates comes at each place in `jaxops.rnn`.
        initial: One tensor or `None` for each state.
    """
    reversals = choose("direction", direction, _REVERSED)
    w, r, b = weights
    units = r.shape[-1]
    if len(w) != len(reversals) or hidden_size not in (None, units):
        raise ValueError(
            f"weights of {w.shape} and {r.shape} do not fit a {direction} layer of {hidden_size}"
        )
    functions = _activations(
        defaults, len(reversals), activations, activation_alpha, activation_beta, clip
    )
    zeros = jnp.zeros((x.shape[0 if layout else 1], units), x.dtype)
    results = []
    for d, reverse in enumerate(reversals):
        kernels = _reorder(w[d], order).T, _reorder(r[d], order).T
        biases = None if b is None else [_reorder(half, order) for half in jnp.split(b[d], 2)]
        states = [zeros if s is None else s[:, d] if layout else s[d] for s in initial]
        options = {"lengths": lengths, "reverse": reverse, "time_major": not layout}
        results.append(layer(d, kernels, biases, *states, **options, **functions[d]))
    outputs, *finals = zip(*results)
    if lengths is not None:  # ONNX Runtime ends an empty sequence in zeros, not as it began
        finals = [[jnp.where(lengths[:, None] > 0, s, 0) for s in final] for final in finals]
    return jnp.stack(outputs, 1 + layout), *(jnp.stack(final, layout) for final in finals)


def _total(biases: Sequence[jax.Array] | None) -> jax.Array | None:
    return None if biases is None else biases[0] + biases[1]


def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    def layer(d: int, kernels: Any, biases: Any, h: jax.Array, c: jax.Array, **options: Any) -> Any:
        peephole = None if p is None else _reorder(p[d], (0, 2, 1)).reshape(3, -1)
        weights = rnn.LSTMWeights(kernels[0], kernels[1], _total(biases), peephole)
        y, state = rnn.lstm(x, weights, rnn.LSTMState(c, h), coupled=bool(input_forget), **options)
        return y, state.hidden, state.cell

    defaults = {
        "gate_activation": "sigmoid",
        "cell_activation": "tanh",
        "output_activation": "tanh",
    }
    return _run(
        layer, defaults, (0, 2, 3, 1), x, (w, r, b), lengths, (initial_h, initial_c), **attrs
    )


def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    def layer(_: int, kernels: Any, biases: Any, h: Tensor, **options: Any) -> Any:
        weights = rnn.GRUWeights(*kernels, *(biases or ()))
        return rnn.gru(x, weights, h, reset_after=bool(linear_before_reset), **options)

    defaults = {"gate_activation": "sigmoid", "candidate_activation": "tanh"}
    return _run(layer, defaults, (1, 0, 2), x, (w, r, b), lengths, (initial_h,), **attrs)


def simple_rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attrs: Any,
) -> tuple[Tensor, ...]:
    def layer(_: int, kernels: Any, biases: Any, h: Tensor, **options: Any) -> Any:
        return rnn.simple_rnn(
            x, rnn.RNNWeights(kernels[0], kernels[1], _total(biases)), h, **options
        )

    return _run(layer, {"activation": "tanh"}, (0,), x, (w, r, b), lengths, (initial_h,), **attrs)


OPS: Table = {"GRU": Op(gru), "LSTM": Op(lstm), "RNN": Op(simple_rnn)}
