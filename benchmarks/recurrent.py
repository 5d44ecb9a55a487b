"""The rows of the recurrent families."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen
from jax import lax

from benchmarks.timing import OURS, Row, in_jax, in_torch, normal, tensor
from jaxops import rnn

SIZES = [(200, 1, 64, 128), (500, 8, 32, 64), (100, 32, 128, 256), (50, 64, 512, 512)]


def lstm_arrays(steps, batch, inputs, units, gates=4):
    weights = (
        normal(1, inputs, gates * units, scale=inputs**-0.5),
        normal(2, units, gates * units, scale=units**-0.5),
    )
    return normal(0, steps, batch, inputs), *weights, normal(3, gates * units, scale=0.1)


def lstm_cost(steps, batch, inputs, units):
    return 8 * steps * batch * (inputs + units) * units, 4 * (steps * batch + 4 * units) * (
        inputs + units
    )


def our_lstm(x, *weights):
    return rnn.lstm(x, rnn.LSTMWeights(*weights), time_major=True)[0]


def lstm(steps, batch, inputs, units):
    arrays = lstm_arrays(steps, batch, inputs, units)
    zeros = np.zeros((batch, units), np.float32)

    def plain(x, projection, recurrent, bias):
        def step(state, x):
            i, f, g, o = jnp.split(x @ projection + state[1] @ recurrent + bias, 4, -1)
            cell = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (cell, hidden), hidden

        return lax.scan(step, (zeros, zeros), x)[1]

    blocks = list(zip("ifgo", *(np.split(array, 4, -1) for array in arrays[1:])))
    params = {f"i{gate}": {"kernel": kernel} for gate, kernel, _, _ in blocks}
    params |= {f"h{gate}": {"kernel": kernel, "bias": bias} for gate, _, kernel, bias in blocks}
    layer = linen.RNN(linen.OptimizedLSTMCell(units), time_major=True)

    def flax(x, params):
        return layer.apply({"params": {"cell": params}}, x)

    def from_flax(result):
        return (
            [result[0], result[1][0], *rnn.LSTMWeights.from_flax(result[1][1])[:3]]
            if isinstance(result, tuple)
            else [result]
        )

    return Row(
        str((steps, batch, inputs, units)),
        *lstm_cost(steps, batch, inputs, units),
        {
            OURS: in_jax(our_lstm, *arrays),
            "lax.scan": in_jax(plain, *arrays),
            "Flax": in_jax(flax, arrays[0], params, results=from_flax),
            "PyTorch": torch_layer(torch.nn.LSTM, *arrays, 0 * arrays[3]),
        },
    )


def torch_layer(kind, x, *weights):
    x = tensor(x)
    module = kind(x.shape[-1], len(weights[1])).to(x.device)
    with torch.no_grad():
        for parameter, array in zip(module.parameters(), weights):
            parameter.copy_(tensor(array.T))

    def from_torch(results):
        return [*results[:2], *(weight.T for weight in results[2:])]

    return in_torch(lambda x, *_: module(x)[0], x, *module.parameters(), results=from_torch)


def gru(steps, batch, inputs, units):
    arrays = *lstm_arrays(steps, batch, inputs, units, gates=3), normal(4, 3 * units, scale=0.1)

    def ours(x, *weights):
        return rnn.gru(x, rnn.GRUWeights(*weights), time_major=True)[0]

    def plain(x, projection, recurrent, bias, recurrent_bias):
        def step(hidden, x):
            xr, xu, xc = jnp.split(x @ projection + bias, 3, -1)
            hr, hu, hc = jnp.split(hidden @ recurrent + recurrent_bias, 3, -1)
            reset, update = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xu + hu)
            hidden = update * hidden + (1 - update) * jnp.tanh(xc + reset * hc)
            return hidden, hidden

        return lax.scan(step, jnp.zeros((batch, units)), x)[1]

    return Row(
        str((steps, batch, inputs, units)),
        *(0.75 * cost for cost in lstm_cost(steps, batch, inputs, units)),
        {
            OURS: in_jax(ours, *arrays),
            "lax.scan": in_jax(plain, *arrays),
            "PyTorch": torch_layer(torch.nn.GRU, *arrays),
        },
    )


def own_cell(steps, batch, inputs, units):
    """An LSTM with layer-normalised gates, and its output projected to half its units."""
    half = units // 2
    x, projection, _, bias = lstm_arrays(steps, batch, inputs, units)
    weights = (
        projection,
        normal(2, half, 4 * units, scale=half**-0.5),
        normal(4, units, half, scale=units**-0.5),
        1 + normal(5, 4 * units, scale=0.1),
        bias,
    )

    def by(unroll):
        def run(x, projection, recurrent, out, gain, bias):
            def cell(x, state):
                z = x @ projection + state[1] @ recurrent
                z = (z - z.mean(-1, keepdims=True)) * lax.rsqrt(z.var(-1, keepdims=True) + 1e-5)
                i, f, g, o = jnp.split(z * gain + bias, 4, -1)
                c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = (jax.nn.sigmoid(o) * jnp.tanh(c)) @ out
                return h, (c, h)

            return unroll(cell, x, (jnp.zeros((batch, units)), jnp.zeros((batch, half))))

        return in_jax(run, x, *weights)

    def eager(x, projection, recurrent, out, gain, bias):
        c, h, outputs = x.new_zeros(batch, units), x.new_zeros(batch, half), []
        for row in x:
            z = torch.nn.functional.layer_norm(
                row @ projection + h @ recurrent, bias.shape, gain, bias
            )
            i, f, g, o = z.chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(h := (o.sigmoid() * c.tanh()) @ out)
        return torch.stack(outputs)

    size = sum(weight.size for weight in weights[:3])
    return Row(
        str((steps, batch, inputs, units)),
        2 * steps * batch * size,
        4 * (size + steps * batch * (inputs + half)),
        {
            OURS: by(lambda *given: rnn.unroll(*given, time_major=True)[0]),
            "lax.scan": by(
                lambda cell, x, state: lax.scan(lambda s, x: cell(x, s)[::-1], state, x)[1]
            ),
            "PyTorch": in_torch(eager, *map(tensor, (x, *weights))),
        },
    )
