"""The ops with Flax. `tests/test_docs.py` runs the manual's worked modules."""

import jax
import jax.numpy as jnp
import pytest

from jaxops import rnn
from tests.numerics import assert_close, normal

nnx = pytest.importorskip("flax.nnx")

X = normal(0, 2, 3, 5)
CELLS = {
    "LSTMCell": (rnn.LSTMWeights, rnn.lstm),
    "OptimizedLSTMCell": (rnn.LSTMWeights, rnn.lstm),
    "GRUCell": (rnn.GRUWeights, rnn.gru),
    "SimpleCell": (rnn.RNNWeights, rnn.simple_rnn),
}


def new_cell(name, **options):
    ones = nnx.initializers.ones
    starts = {"kernel_init": ones, "recurrent_kernel_init": ones}
    cell = getattr(nnx, name)(5, 4, rngs=nnx.Rngs(0), **starts, **options)
    leaves, structure = jax.tree.flatten(nnx.state(cell, nnx.Param))
    drawn = [normal(k, *leaf.shape, scale=0.5) for k, leaf in enumerate(leaves)]
    nnx.update(cell, structure.unflatten(drawn))
    return cell


@pytest.mark.parametrize("name", CELLS)
def test_from_flax_takes_an_nnx_cell_or_its_state(name):
    (kind, layer), cell = CELLS[name], new_cell(name)
    zeros, expected = jnp.zeros((2, 4)), []
    state = (zeros, zeros) if kind is rnn.LSTMWeights else zeros
    for t in range(3):
        state, output = cell(state, X[:, t])
        expected.append(output)
    params = nnx.state(cell, nnx.Param)
    for source in cell, nnx.state(cell), params, nnx.to_pure_dict(params):
        assert_close(layer(X, kind.from_flax(source))[0], jnp.stack(expected, 1))


def test_from_flax_takes_linens_simple_cell():
    linen = pytest.importorskip("flax.linen")
    layer = linen.RNN(linen.SimpleCell(4, bias_init=linen.initializers.normal(1.0)))
    expected, variables = layer.init_with_output(jax.random.key(0), X)
    weights = rnn.RNNWeights.from_flax(variables["params"]["cell"])
    assert_close(rnn.simple_rnn(X, weights)[0], expected)


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        (rnn.LSTMWeights, lambda: new_cell("GRUCell"), r"4 \* units.*another kind"),
        (rnn.GRUWeights, lambda: new_cell("LSTMCell"), "GRUWeights.from_flax: .*got LSTMCell"),
        (rnn.GRUWeights, lambda: {"cell": {}}, r"got the keys \['cell'\]"),
        (rnn.RNNWeights, lambda: new_cell("SimpleCell", residual=True), "residual"),
    ],
)
def test_from_flax_refuses_another_kind_of_cell(kind, source, message):
    with pytest.raises(ValueError, match=message):
        kind.from_flax(source())


def test_a_module_trains_the_weights_that_it_holds():
    weights = rnn.LSTMWeights(normal(1, 5, 16), normal(2, 4, 16), normal(3, 16))

    class Layer(nnx.Module):
        def __init__(self):
            self.weights = nnx.data(jax.tree.map(nnx.Param, weights))

    gradient = nnx.grad(lambda layer: rnn.lstm(X, nnx.as_pure(layer.weights))[0].sum())(Layer())
    expected = jax.grad(lambda weights: rnn.lstm(X, weights)[0].sum())(weights)
    assert_close([gradient["weights"][name] for name in weights._fields[:3]], expected)
