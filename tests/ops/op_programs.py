"""The other ops under seeded stacks of transformations, each compared with its plain form.

    python -m tests.ops.op_programs 0 500

runs those seeds on two CPU devices, and prints the ones that disagree.
"""

import contextlib
import random
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops import control, conv, linalg, rnn
from tests.numerics import assert_close, normal
from tests.ops.loop_programs import DERIVATIVES, MESHES, TRANSFORMS, main

# Each form is a function of a 3×3 weight and of a batch of two sequences, (2, 3, 3).


def by_steps(cell, x, state):
    outputs = []
    for t in range(x.shape[1]):
        output, state = cell(x[:, t], state)
        outputs.append(output)
    return jnp.stack(outputs, 1), state


def own_cell(unroll):
    def run(w, x):
        def cell(x, h):
            z = x + h @ w
            h = jnp.tanh((z - z.mean(-1, keepdims=True)) * w[:1])
            return h, h

        return unroll(cell, x, jnp.zeros((2, 3)))

    return run


def leaky(w):
    return lambda z: jax.nn.leaky_relu(z, w[0, 0])


def plain_rnn(w, x):
    return by_steps(lambda x, h: (leaky(w)(x @ w + h @ w.T),) * 2, x, jnp.zeros((2, 3)))


def plain_lstm(w, x):
    def cell(x, state):
        i, f, g, o = jnp.split(x @ jnp.tile(w, 4) + state[1] @ jnp.tile(w.T, 4) + OFFSETS, 4, -1)
        c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h, (c, h)

    return by_steps(cell, x, (jnp.zeros((2, 3)),) * 2)


def plain_separable(w, x):
    padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
    return jnp.tanh(sum(padded[:, k : k + 3] * w[k] for k in range(3)) @ w.T)


def counted(w, x):
    def body(state):
        return state[0] + 1, jnp.tanh(state[1] @ w)

    return control.while_loop(lambda state: state[0] < 2, body, (0, x[0]))[1]


def on_matrices(op):
    return lambda w, x: op(x + w + 4 * jnp.eye(3)[::-1])


OFFSETS = np.arange(12, dtype=np.float32) / 12
FORMS = {
    "unroll": (own_cell(rnn.unroll), own_cell(by_steps)),
    "activation": (
        lambda w, x: rnn.simple_rnn(x, rnn.RNNWeights(w, w.T), activation=leaky(w)),
        plain_rnn,
    ),
    "lstm": (
        lambda w, x: rnn.lstm(x, rnn.LSTMWeights(jnp.tile(w, 4), jnp.tile(w.T, 4), OFFSETS)),
        plain_lstm,
    ),
    "separable": (
        lambda w, x: conv.separable_conv1d(x, w[..., None], w.T, activation=jnp.tanh),
        plain_separable,
    ),
    "counted loop": (counted, lambda w, x: jnp.tanh(jnp.tanh(x[0] @ w) @ w)),
    "lu": (on_matrices(lambda a: linalg.lu(a).lu), on_matrices(lambda a: lax.linalg.lu(a)[0])),
    "solve": tuple(
        on_matrices(lambda a, s=s: s(a, a**2)) for s in (linalg.solve, jnp.linalg.solve)
    ),
    "det": tuple(on_matrices(lambda a, d=d: d(a / 4)) for d in (linalg.det, jnp.linalg.det)),
}


class Case(NamedTuple):
    op: str
    stack: list[str]  # from the inside out


def generate(seed):
    """Consecutive seeds go through all the ops and all the transformations."""
    rng, transforms = random.Random(seed), list(TRANSFORMS)
    stack = [transforms[seed % len(transforms)], rng.choice(DERIVATIVES)]
    others = [name for name in transforms if name not in (*stack, *MESHES)]
    stack += rng.sample(others, rng.randrange(2))
    rng.shuffle(stack)
    return Case(list(FORMS)[seed % len(FORMS)], stack)


def evaluate(form, stack):
    def function(w, x):
        rows = jnp.sin(x[None, None] * jnp.arange(1.0, 7.0).reshape(2, 3, 1))
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(form(w, rows)))

    for name in stack:
        function = TRANSFORMS[name](function)
    with (
        jax.set_mesh(jax.make_mesh((2,), ("d",)))
        if "explicit" in stack
        else contextlib.nullcontext()
    ):
        return function(normal(0, 3, 3, scale=0.4), jnp.array([0.11, -0.23, 0.17]))


def compare(case):
    """Whether JAX allows the case. If it does, the op must agree with its plain form."""
    ours, plain = FORMS[case.op]
    try:
        expected = evaluate(plain, case.stack)
    except Exception:  # JAX refuses a stack in many ways
        return False
    assert_close(evaluate(ours, case.stack), expected, 5e-4)
    return True


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:]), generate, compare) > 0)
