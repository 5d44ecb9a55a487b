"""ND4J's formulas as naive NumPy loops, and small helpers."""

import itertools

import numpy as np

from jaxops.nd4j import DynamicCustomOp, Nd4j


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def close(actual, expected, tolerance=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def run(name, *inputs, i=(), t=(), b=()):
    op = DynamicCustomOp(name, list(inputs), None, list(t), list(i))
    op.addBArgument(*b)
    return Nd4j.exec(op)


def check_gradients(sd, feeds, *names):
    """Compares `calculateGradients` with central differences along a random direction each."""
    gradients = sd.calculateGradients(feeds, *names)
    assert list(gradients) == list(names)

    def loss(name, value):
        if name not in feeds:
            sd.getVariable(name).setArray(value)
        given = feeds | {name: value} if name in feeds else feeds
        return sum(float(v.sum()) for v in sd.output(given, sd.getLossVariables()).values())

    for name in names:
        start = np.asarray(feeds[name] if name in feeds else sd.getVariable(name).getArr())
        direction = normal(*start.shape, seed=7).astype(np.float64)
        slope = (loss(name, start + 1e-6 * direction) - loss(name, start - 1e-6 * direction)) / 2e-6
        loss(name, start)
        assert abs(slope) > 1e-4
        np.testing.assert_allclose(np.sum(gradients[name] * direction), slope, rtol=1e-5)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def block_cell(x, c, y, kernel, wci, wcf, wco, bias, forget_bias, clip):
    ai, az, af, ao = np.split(np.hstack([x, y]) @ kernel + bias, 4, axis=1)
    i, f, z = sigmoid(ai + wci * c), sigmoid(af + wcf * c + forget_bias), np.tanh(az)
    c = np.clip(i * z + f * c, -clip, clip)
    o = sigmoid(ao + wco * c)
    return i, c, f, o, z, np.tanh(c), o * np.tanh(c)


def lstm_layer(
    x, wx, wr, bias, h0, c0, peephole, steps_of, gate=sigmoid, cell=np.tanh, out=np.tanh
):
    """Runs row n of a time-major `x` through the steps `steps_of(n)`."""
    outputs = np.zeros((*x.shape[:2], len(wr)))
    last_h, last_c = np.zeros_like(h0), np.zeros_like(c0)
    pi, pf, po = np.split(peephole, 3)
    for n in range(x.shape[1]):
        h, c = h0[n], c0[n]
        for step in steps_of(n):
            ai, af, ag, ao = np.split(x[step, n] @ wx + h @ wr + bias, 4)
            c = gate(af + pf * c) * c + gate(ai + pi * c) * cell(ag)
            h = gate(ao + po * c) * out(c)
            outputs[step, n], last_h[n], last_c[n] = h, h, c
    return outputs, last_h, last_c


def windows(x, kernel, strides, padding, dilation, same):
    """For channels-last `x`: the output's size, and (output index, tap, input index) triples."""
    sizes, before = [], []
    for n, k, s, p, d in zip(x.shape[1:-1], kernel, strides, padding, dilation):
        extent = (k - 1) * d + 1
        sizes.append(-(-n // s) if same else (n + 2 * p - extent) // s + 1)
        before.append(int(((sizes[-1] - 1) * s + extent - n) / 2) if same else p)
    triples = []
    for out, tap in itertools.product(np.ndindex(*sizes), np.ndindex(*kernel)):
        at = tuple(o * s + k * d - p for o, k, s, d, p in zip(out, tap, strides, dilation, before))
        if all(0 <= a < n for a, n in zip(at, x.shape[1:])):
            triples.append((out, tap, at))
    return sizes, triples


def convolve(x, weights, *window, depthwise=False):
    sizes, triples = windows(x, weights.shape[:-2], *window)
    y = np.zeros((len(x), *sizes, weights.shape[-1] * (x.shape[-1] if depthwise else 1)))
    for out, tap, at in triples:
        pixel = x[:, *at]
        y[:, *out] += (
            (pixel[..., None] * weights[tap]).reshape(len(x), -1)
            if depthwise
            else pixel @ weights[tap]
        )
    return y


def pool(x, combine, *window):
    sizes, triples = windows(x, *window)
    y = np.zeros((len(x), *sizes, x.shape[-1]))
    for out, group in itertools.groupby(triples, key=lambda triple: triple[0]):
        y[:, *out] = combine(np.stack([x[:, *at] for _, _, at in group]))
    return y
