"""Converted weights give the other library's own outputs."""

import jax
import numpy as np
import pytest

from jaxops import rnn
from tests.numerics import assert_close, normal

X = normal(0, 2, 5, 3)
KINDS = {"LSTM": (rnn.lstm, rnn.LSTMWeights), "GRU": (rnn.gru, rnn.GRUWeights)}


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell"])
def test_flax(name):
    linen = pytest.importorskip("flax.linen")
    layer, weights = KINDS["GRU" if "GRU" in name else "LSTM"]
    module = linen.RNN(getattr(linen, name)(4, bias_init=linen.initializers.normal(1.0)))
    expected, variables = module.init_with_output(jax.random.key(0), X)
    assert_close(layer(X, weights.from_flax(variables["params"]["cell"]))[0], expected)


@pytest.mark.peer
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", KINDS)
def test_torch(name, bias):
    torch = pytest.importorskip("torch")
    layer, weights = KINDS[name]
    module = getattr(torch.nn, name)(3, 4, bias=bias, batch_first=True)
    expected = module(torch.tensor(np.asarray(X)))[0].detach().numpy()
    assert_close(layer(X, weights.from_torch(*module.all_weights[0]))[0], expected)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "options"),
    [("LSTM", {}), ("GRU", {"reset_after": True}), ("GRU", {"reset_after": False})],
)
def test_keras(name, options):
    keras = pytest.importorskip("keras")
    layer, weights = KINDS[name]
    module = getattr(keras.layers, name)(
        4, return_sequences=True, bias_initializer="random_normal", **options
    )
    expected = module(np.asarray(X))
    assert_close(
        layer(X, weights.from_keras(*module.get_weights()), **options)[0], np.asarray(expected)
    )
