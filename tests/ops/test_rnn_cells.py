"""Cells and activations of the user's own, and states as people give them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import kernels, rnn
from tests.kernels import cells
from tests.kernels.test_recurrent import pair, scanned
from tests.numerics import assert_close, assert_same_function, normal

KEY = jax.random.key(0)
X, PLAIN, LSTM = (
    normal(0, 2, 5, 3),
    rnn.RNNWeights.create(KEY, 3, 4),
    rnn.LSTMWeights.create(KEY, 3, 4),
)


@pytest.fixture(params=["kernels", "plain"])
def either_way(request):
    if request.param == "kernels":
        yield
    else:
        with kernels.disabled():
            yield


def plain_rnn(x, weights, activation):
    h, outputs = jnp.zeros((len(x), len(weights.recurrent))), []
    for t in range(x.shape[1]):
        h = activation(x[:, t] @ weights.input + h @ weights.recurrent + weights.bias)
        outputs.append(h)
    return jnp.stack(outputs, 1)


def our_rnn(x, weights, activation):
    return rnn.simple_rnn(x, weights, activation=activation)[0]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_parameter_that_the_activation_closes_over_gets_its_gradient(wrap, either_way):
    def slope(layer):
        return wrap(
            jax.grad(lambda leak: layer(X, PLAIN, lambda z: jax.nn.leaky_relu(z, leak)).sum())
        )(0.2)

    assert_close(slope(our_rnn), slope(plain_rnn))


def test_the_activation_may_close_over_a_jitted_argument_that_is_not_differentiated(either_way):
    def gradient(layer):
        def loss(weights, gain):
            return layer(X, weights, lambda z: jnp.tanh(gain * z)).sum()

        return jax.jit(jax.grad(loss))(PLAIN, 0.5)

    assert_close(gradient(our_rnn), gradient(plain_rnn))


def test_an_activation_module_is_read_afresh_after_it_is_updated(either_way):
    activation = pytest.importorskip("flax.nnx").PReLU(0.1)
    our_rnn(X, PLAIN, activation)
    activation.negative_slope[...] = jnp.float32(0.9)
    assert_close(our_rnn(X, PLAIN, activation), plain_rnn(X, PLAIN, activation))


@pytest.mark.parametrize("make", cells.FUSED, ids=lambda make: make.__name__)
def test_without_kernels_a_cell_equals_its_scan(make):
    ours, theirs, arguments = pair(make, 7, 3, 4, 5, reverse=True)
    with kernels.disabled():
        assert_same_function(ours, theirs, *arguments)


def test_a_flax_cell_is_fused():
    nnx = pytest.importorskip("flax.nnx")
    module = nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))

    def loss(module, run):
        return (run(lambda x, h: module(h, x)[::-1], X, jnp.zeros((5, 4)))[0] ** 2).sum()

    def ours(*given):
        return rnn.unroll(*given, time_major=True)

    assert [path.kernel for path in kernels.explain(lambda: loss(module, ours))] == [True]
    assert_close(nnx.grad(loss)(module, ours), nnx.grad(loss)(module, scanned))


def test_an_equinox_cell_for_one_example_is_fused_under_vmap():
    equinox = pytest.importorskip("equinox")
    module = equinox.nn.GRUCell(3, 4, key=KEY)

    def loss(module, run):
        outputs = jax.vmap(lambda x: run(lambda x, h: (module(x, h),) * 2, x, jnp.zeros(4))[0])(X)
        return (outputs**2).sum()

    assert [path.kernel for path in kernels.explain(lambda: loss(module, rnn.unroll))] == [True]
    assert_close(
        equinox.filter_grad(loss)(module, rnn.unroll), equinox.filter_grad(loss)(module, scanned)
    )


def test_a_cell_may_look_tokens_up_and_carry_a_key_and_a_counter():
    tokens = jnp.array([[0, 2, 1], [1, 1, 0]])

    def by(run):
        def function(table):
            def cell(token, state):
                count, key, h = state
                key, drawn = jax.random.split(key)
                h = jnp.tanh(
                    table[token] + table[0, count] * h * jax.random.bernoulli(drawn, 0.5, h.shape)
                )
                return h, (count + 1, key, h)

            outputs, (count, _, h) = run(cell, tokens, (0, KEY, jnp.ones((3, 4))))
            return outputs, count, h

        return function

    ours, table = by(lambda *a: rnn.unroll(*a, time_major=True)), normal(1, 3, 4)
    assert kernels.explain(ours, table)[0].kernel
    assert_same_function(ours, by(scanned), table)


def test_an_unjitted_cell_compiles_once_and_sees_new_weights(either_way):
    compiled = []
    listener = lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))  # noqa: E731

    def run(gain):
        return rnn.unroll(lambda x, h: (h, gain * h + x), X, X[:, 0])[1]

    gains = [jnp.full((2, 3), value) for value in (1.0, 0.0)]
    run(gains[0])
    jax.monitoring.register_event_duration_secs_listener(listener)
    last = run(gains[1])
    jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compiled)
    assert_close(last, X[:, -1])


@pytest.mark.parametrize("units", [2, 4])
@pytest.mark.parametrize(
    "join", [lambda x, h: x.sum(-1, keepdims=True) + h, lambda x, h: jnp.hstack([h, x])[:, 3:]]
)
def test_a_cells_state_of_one_row_is_shared_by_the_batch(join, units):
    def cell(x, h):
        return h, jnp.tanh(join(x, h))

    assert_same_function(
        lambda h: rnn.unroll(cell, X, h),
        lambda h: rnn.unroll(cell, X, jnp.tile(h, (2, 1))),
        normal(1, units),
    )


def test_a_learned_initial_state_is_shared_by_the_batch():
    assert_same_function(
        lambda state: rnn.lstm(X, LSTM, state),
        lambda state: rnn.lstm(X, LSTM, jax.tree.map(lambda part: jnp.tile(part, (2, 1)), state)),
        rnn.LSTMState(normal(1, 4), normal(2, 4)),
    )


def test_one_sequence_needs_no_batch_axis(either_way):
    lengths, resets = jnp.array([4, 2]), jnp.array([[0, 0, 1, 0, 0], [0, 1, 0, 1, 0]], bool)

    def run(x, weights, lengths, resets):
        return rnn.lstm(x, weights, lengths=lengths, resets=resets, reverse=True)

    assert_same_function(
        lambda *given: jax.vmap(run, (0, None, 0, 0))(*given, lengths, resets),
        lambda *given: run(*given, lengths, resets),
        X,
        LSTM,
    )


def test_bidirectional_with_resets_equals_each_episode_alone():
    x, weights = normal(0, 1, 6, 3), [LSTM, jax.tree.map(jnp.negative, LSTM)]
    alone = [rnn.bidirectional(rnn.lstm, part, *weights)[0] for part in (x[:, :3], x[:, 3:])]
    outputs, _ = rnn.bidirectional(
        rnn.lstm, x, *weights, resets=jnp.array([[1, 0, 0, 1, 0, 0]], bool)
    )
    assert_close(outputs, jnp.concatenate(alone, 1))


def test_a_state_from_pytorch_comes_hidden_first():
    h, c = np.ones((1, 2, 4), np.float32), np.zeros((1, 2, 4), np.float32)
    for state in rnn.LSTMState.from_torch((h, c)), rnn.LSTMState.from_torch(h[0], c[0]):
        assert_close(state, rnn.LSTMState(cell=c[0], hidden=h[0]))
    with pytest.raises(ValueError, match="one layer and direction"):
        rnn.LSTMState.from_torch((h.repeat(2, 0), c.repeat(2, 0)))


@pytest.mark.parametrize(
    ("cell", "x", "message"),
    [
        (lambda x, h: h, X, r"returns \(output, state\)"),
        (lambda x, h: (x, (h, h)), X, "with a state like"),
        (lambda x, h: (x, lax.pad(h, 0.0, [(0, 0, 0), (0, 1, 0)])), X, r"keeps the state's types"),
        (lambda x, h: (h, h), (X, X[:, :2]), "agree in their batch and time axes"),
        ("lstm", X, "`cell` must be a function"),
    ],
)
def test_a_wrong_cell_is_named(cell, x, message):
    with pytest.raises(ValueError, match=message):
        rnn.unroll(cell, x, jnp.zeros((2, 4)))
