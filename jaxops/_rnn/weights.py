"""The weights of the recurrent layers: made from a key, or converted from other libraries."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxops._checks import Check


def _draw(key: jax.Array, inputs: int, units: int, gates: int, dtype: DTypeLike) -> list[jax.Array]:
    """Glorot-uniform input weights, orthogonal recurrent ones and a zero bias, as in Keras."""
    check = Check("create")
    inputs, units = check.count("inputs", inputs, least=1), check.count("units", units, least=1)
    first, second = jax.random.split(key)
    return [
        jax.nn.initializers.glorot_uniform()(first, (inputs, gates * units)).astype(dtype),
        jax.nn.initializers.orthogonal()(second, (units, gates * units)).astype(dtype),
        jnp.zeros(gates * units, dtype),
    ]


def _blocks(check: Check, name: str, packed: ArrayLike, order: Sequence[int]) -> jax.Array:
    """The equal blocks of the last axis, in another order."""
    packed = check.floating(name, packed)
    if packed.ndim == 0 or packed.shape[-1] % len(order):
        check.fail(name, f"{len(order)} equal blocks along its last axis", packed.shape)
    blocks = jnp.split(packed, len(order), axis=-1)
    return jnp.concatenate([blocks[k] for k in order], axis=-1)


def detached(tensor: Any) -> Any:
    """A PyTorch tensor as a NumPy array, and anything else as it is."""
    return tensor.detach().cpu().numpy() if hasattr(tensor, "detach") else tensor


def _from_torch(tensor: Any) -> jax.Array:
    return jnp.asarray(detached(tensor)).T


def _total(*biases: Any) -> jax.Array | None:
    given = [_from_torch(bias) for bias in biases if bias is not None]
    return sum(given[1:], given[0]) if given else None


def _flax_layers(check: Check, cell: Any, *layouts: Sequence[str]) -> list[Any]:
    """The dense layers of a Flax cell, by the first list of names that it has.

    `cell` is Linen's parameters, or an NNX cell or its state.
    """
    if isinstance(cell, Mapping):
        cell = cell.get("params", cell)
    candidates = ([_member(cell, name) for name in names] for names in layouts)
    found = [c for c in candidates if all(_member(layer, "kernel") is not None for layer in c)]
    if not found:
        got = f"the keys {list(cell)}" if isinstance(cell, Mapping) else type(cell).__name__
        needed = " or ".join(f"[{', '.join(names)}]" for names in layouts)
        check.fail("params", f"a Flax cell with the layers {needed}", got)
    return found[0]


def _member(node: Any, name: str) -> Any:
    return node.get(name) if isinstance(node, Mapping) else getattr(node, name, None)


def _joined(layers: Sequence[Any], name: str) -> jax.Array:
    """One array of each layer, side by side. Indexing takes it out of an NNX variable."""
    return jnp.concatenate([_member(layer, name)[...] for layer in layers], axis=-1)


def _check_gates(check: Check, weights: jax.Array, gates: int) -> None:
    """NNX names the layers of all its packed cells alike, so only their shapes tell them apart."""
    if weights.shape[-1] != gates * weights.shape[-2]:
        needed = f"a cell whose recurrent kernel is (units, {gates} * units)"
        check.fail("params", needed, weights.shape, "Is it another kind of cell?")


_PACKED = ("dense_i", "dense_h")


class LSTMWeights(NamedTuple):
    """An LSTM's weights, in blocks of `units` columns: input, forget, candidate, output.

    Attributes:
        input: `(inputs, 4 * units)`.
        recurrent: `(units, 4 * units)`.
        bias: `(4 * units,)`.
        peephole: `(3, units)`, for the input, forget and output gates.
    """

    input: jax.Array
    recurrent: jax.Array
    bias: jax.Array | None = None
    peephole: jax.Array | None = None

    @classmethod
    def create(
        cls,
        key: jax.Array,
        inputs: int,
        units: int,
        *,
        peephole: bool = False,
        forget_bias: float = 1.0,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Fresh weights: Glorot-uniform and orthogonal, with `forget_bias` in the bias."""
        projection, recurrent, bias = _draw(key, inputs, units, 4, dtype)
        peepholes = jnp.zeros((3, units), dtype) if peephole else None
        return cls(projection, recurrent, bias.at[units : 2 * units].set(forget_bias), peepholes)

    @classmethod
    def from_torch(
        cls, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None
    ) -> Self:
        """From one layer and direction of `torch.nn.LSTM`, such as `*lstm.all_weights[0]`."""
        return cls(_from_torch(weight_ih), _from_torch(weight_hh), _total(bias_ih, bias_hh))

    @classmethod
    def from_keras(
        cls, kernel: ArrayLike, recurrent_kernel: ArrayLike, bias: ArrayLike | None = None
    ) -> Self:
        """From `*layer.get_weights()` of a Keras LSTM."""
        return cls(*jax.tree.map(jnp.asarray, (kernel, recurrent_kernel, bias)))

    @classmethod
    def from_flax(cls, params: Any) -> Self:
        """From Flax's `LSTMCell` or `OptimizedLSTMCell`.

        Args:
            params: Linen's parameters, or an NNX cell or its state.
        """
        check = Check("LSTMWeights.from_flax")
        linen = [side + gate for side in "ih" for gate in "ifgo"]
        nnx = ["if_" if name == "if" else name for name in linen]
        layers = _flax_layers(check, params, linen, nnx, _PACKED)
        inputs, hidden = layers[: len(layers) // 2], layers[len(layers) // 2 :]
        _check_gates(check, recurrent := _joined(hidden, "kernel"), 4)
        return cls(_joined(inputs, "kernel"), recurrent, _joined(hidden, "bias"))

    @classmethod
    def from_packed(
        cls,
        kernel: ArrayLike,
        bias: ArrayLike | None = None,
        peephole: ArrayLike | None = None,
        *,
        forget_bias: float = 0.0,
    ) -> Self:
        """From the layout of `lstm_block_cell`, which is TensorFlow's and ND4J's."""
        check = Check("LSTMWeights.from_packed")
        kernel = check.shaped("kernel", kernel, "inputs + units, 4 * units", None, None)
        kernel, units = _blocks(check, "kernel", kernel, (0, 2, 1, 3)), kernel.shape[1] // 4
        if len(kernel) <= units:
            check.fail("kernel", "of shape (inputs + units, 4 * units)", kernel.shape)
        bias = jnp.zeros(4 * units, kernel.dtype) if bias is None else bias
        bias = _blocks(
            check, "bias", check.shaped("bias", bias, "4 * units,", 4 * units), (0, 2, 1, 3)
        )
        peephole = check.optional("peephole", peephole, "3, units", 3, units)
        return cls(
            kernel[:-units], kernel[-units:], bias.at[units : 2 * units].add(forget_bias), peephole
        )


class GRUWeights(NamedTuple):
    """A GRU's weights, in blocks of `units` columns: reset, update, candidate.

    Attributes:
        input: `(inputs, 3 * units)`.
        recurrent: `(units, 3 * units)`.
        bias: `(3 * units,)`, added to the input's product.
        recurrent_bias: `(3 * units,)`, added to the recurrent product.
    """

    input: jax.Array
    recurrent: jax.Array
    bias: jax.Array | None = None
    recurrent_bias: jax.Array | None = None

    @classmethod
    def create(
        cls, key: jax.Array, inputs: int, units: int, *, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Fresh weights: Glorot-uniform and orthogonal, with zero biases."""
        projection, recurrent, bias = _draw(key, inputs, units, 3, dtype)
        return cls(projection, recurrent, bias, jnp.zeros_like(bias))

    @classmethod
    def from_torch(
        cls, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None
    ) -> Self:
        """From one layer and direction of `torch.nn.GRU`, such as `*gru.all_weights[0]`."""
        return cls(_from_torch(weight_ih), _from_torch(weight_hh), _total(bias_ih), _total(bias_hh))

    @classmethod
    def from_keras(
        cls, kernel: ArrayLike, recurrent_kernel: ArrayLike, bias: ArrayLike | None = None
    ) -> Self:
        """From `*layer.get_weights()` of a Keras GRU. Run it with that layer's `reset_after`."""
        check = Check("GRUWeights.from_keras")
        biases = [] if bias is None else jnp.atleast_2d(_blocks(check, "bias", bias, (1, 0, 2)))
        kernel = _blocks(check, "kernel", kernel, (1, 0, 2))
        recurrent = _blocks(check, "recurrent_kernel", recurrent_kernel, (1, 0, 2))
        return cls._make([kernel, recurrent, *biases, None, None][:4])

    @classmethod
    def from_flax(cls, params: Any) -> Self:
        """From Flax's `GRUCell`: Linen's parameters, or an NNX cell or its state."""
        check = Check("GRUWeights.from_flax")
        linen = [side + gate for side in "ih" for gate in "rzn"]
        layers = _flax_layers(check, params, linen, _PACKED)
        inputs, hidden = layers[: len(layers) // 2], layers[len(layers) // 2 :]
        _check_gates(check, recurrent := _joined(hidden, "kernel"), 3)
        weights = cls(_joined(inputs, "kernel"), recurrent, _joined(inputs, "bias"))
        if len(hidden) == 1:  # NNX has no recurrent bias, and Linen only the candidate's
            return weights
        candidate = _joined(hidden[2:], "bias")
        return weights._replace(recurrent_bias=jnp.pad(candidate, (2 * len(candidate), 0)))

    @classmethod
    def from_packed(
        cls,
        gate_kernel: ArrayLike,
        candidate_kernel: ArrayLike,
        gate_bias: ArrayLike,
        candidate_bias: ArrayLike,
    ) -> Self:
        """From the layout of `gru_block_cell`. Run it with `reset_after=False`."""
        check = Check("GRUWeights.from_packed")
        candidate = check.shaped(
            "candidate_kernel", candidate_kernel, "inputs + units, units", None, None
        )
        rows, units = candidate.shape
        gates = check.shaped(
            "gate_kernel", gate_kernel, "inputs + units, 2 * units", rows, 2 * units
        )
        kernel = jnp.concatenate([gates, candidate], axis=1)
        biases = [
            check.shaped("gate_bias", gate_bias, "2 * units,", 2 * units),
            check.shaped("candidate_bias", candidate_bias, "units,", units),
        ]
        return cls(kernel[:-units], kernel[-units:], jnp.concatenate(biases))


class RNNWeights(NamedTuple):
    """The weights of a plain recurrent layer.

    Attributes:
        input: `(inputs, units)`.
        recurrent: `(units, units)`.
        bias: `(units,)`.
    """

    input: jax.Array
    recurrent: jax.Array
    bias: jax.Array | None = None

    @classmethod
    def create(
        cls, key: jax.Array, inputs: int, units: int, *, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Fresh weights: Glorot-uniform and orthogonal, with a zero bias."""
        return cls(*_draw(key, inputs, units, 1, dtype))

    @classmethod
    def from_flax(cls, params: Any) -> Self:
        """From Flax's `SimpleCell`: Linen's parameters, or an NNX cell or its state."""
        check = Check("RNNWeights.from_flax")
        if getattr(params, "residual", False):
            check.fail("params", "a cell without a residual connection", "residual=True")
        inputs, hidden = _flax_layers(check, params, ("i", "h"), _PACKED)
        _check_gates(check, recurrent := _joined([hidden], "kernel"), 1)
        return cls(_joined([inputs], "kernel"), recurrent, _joined([inputs], "bias"))


class SRUWeights(NamedTuple):
    """An SRU's weights. It has as many units as inputs.

    Attributes:
        input: `(inputs, 3 * inputs)`, in blocks: candidate, forget, reset.
        bias: `(2 * inputs,)`, in blocks: forget, reset.
    """

    input: jax.Array
    bias: jax.Array | None = None

    @classmethod
    def create(cls, key: jax.Array, inputs: int, *, dtype: DTypeLike = jnp.float32) -> Self:
        """Fresh weights: Glorot-uniform, with a zero bias."""
        projection, _, bias = _draw(key, inputs, inputs, 3, dtype)
        return cls(projection, bias[inputs:])
