"""Every op as a function of a batch and of shared weights, for checks that apply to them all."""

import jax
import jax.numpy as jnp

from jaxops import control, conv, linalg, rnn
from tests.numerics import normal


def _matrices(op):
    return lambda x, w: op(x + w + 6 * jnp.eye(3, dtype=x.dtype)), (3, 3), [(3, 3)]


def _relax(z, w):
    return z + 0.5 + 0.25 * jnp.tanh(z @ w)


def _loop(x, w):
    return jax.vmap(lambda z: control.while_loop(lambda z: z[0] < 3, lambda z: _relax(z, w), z))(x)


def _collect(x, w):
    def row(z):
        return control.scan_while(lambda z: z[0] < 3, lambda z: (_relax(z, w), z), z, max_steps=4)

    return jax.vmap(row)(x)


def _layer(layer, weights, **options):
    return lambda x, *w: layer(x, weights(*w), **options)


def _own_cell(x, w, r, gain):
    def cell(x, h):
        z = x @ w + h @ r
        h = jnp.tanh(gain[None] * (z - z.mean(-1, keepdims=True)))
        return h, h

    return rnn.unroll(cell, x, jnp.zeros(3, x.dtype))


# name -> the function, the shape of one row of its batch, and the shapes of its weights
OPS = {
    "linear": (linalg.linear, (3,), [(3, 2), (2,)]),
    "lu": _matrices(linalg.lu),
    "solve": _matrices(lambda a: linalg.solve(a, a[..., 0] ** 2)),
    "lu_solve": _matrices(lambda a: linalg.lu_solve(linalg.lu(a), a[..., 0] ** 2)),
    "triangular_solve": _matrices(lambda a: linalg.triangular_solve(a, a[..., 0] ** 2)),
    "inv": _matrices(linalg.inv),
    "det": _matrices(lambda a: linalg.det(a / 6)),
    "slogdet": _matrices(linalg.slogdet),
    "lstm": (_layer(rnn.lstm, rnn.LSTMWeights), (3, 2), [(2, 8), (2, 8), (8,), (3, 2)]),
    "lstm_checkpointed": (
        _layer(rnn.lstm, rnn.LSTMWeights, checkpoint=True),
        (5, 2),
        [(2, 8), (2, 8)],
    ),
    "lstm_cell": (_layer(rnn.lstm_cell, rnn.LSTMWeights), (2,), [(2, 8), (2, 8), (8,)]),
    "lstm_block_cell": (
        lambda x, *w: rnn.lstm_block_cell(x, x, x, *w),
        (2,),
        [(4, 8), (8,), (3, 2)],
    ),
    "gru": (_layer(rnn.gru, rnn.GRUWeights, reset_after=False), (3, 2), [(2, 6), (2, 6), (6,)]),
    "sru": (_layer(rnn.sru, rnn.SRUWeights), (3, 2), [(2, 6), (4,)]),
    "simple_rnn": (_layer(rnn.simple_rnn, rnn.RNNWeights), (3, 2), [(2, 2), (2, 2)]),
    "unroll": (_own_cell, (3, 2), [(2, 3), (3, 3), (3,)]),
    "separable_conv2d": (conv.separable_conv2d, (4, 4, 2), [(3, 3, 2, 1), (2, 2), (2,)]),
    "depthwise_strided": (
        lambda x, w: conv.depthwise_conv2d(x, w, strides=2),
        (4, 4, 2),
        [(3, 3, 2, 2)],
    ),
    "conv2d": (conv.conv2d, (4, 4, 2), [(2, 2, 2, 2), (2,)]),
    "conv_transpose1d": (lambda x, w: conv.conv_transpose1d(x, w, strides=2), (3, 2), [(3, 2, 2)]),
    "max_pool2d": (lambda x, w: conv.max_pool2d(x * w, 2), (4, 4, 2), [()]),
    "avg_pool2d": (lambda x, w: conv.avg_pool2d(x * w, 3, padding="SAME"), (4, 4, 2), [()]),
    "while_loop": (_loop, (2,), [(2, 2)]),
    "scan_while": (_collect, (2,), [(2, 2)]),
}
# These change schedule for a large batch.
MANY = {"lu": 4096, "solve": 4096, "lu_solve": 4096, "det": 4096}


def example(name, batch=2):
    function, row, weights = OPS[name]
    return function, (
        normal(0, batch, *row, scale=0.5),
        *(normal(k + 1, *s, scale=0.5) for k, s in enumerate(weights)),
    )
