"""What a loop compiles, stores and copies, and that it exports."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from jaxops import control
from tests.numerics import assert_close, normal, temporary_bytes
from tests.ops.loop_forms import by_scan, by_while_loop


@pytest.mark.parametrize("mode", ["forward", "gradient"])
def test_vmapped_scan_while_keeps_one_copy_of_shared_weights(mode):
    """The memory is far less than a matrix for each of the 64 rows."""
    w, x = normal(0, 256, 256), normal(1, 64, 256)

    def decode(w, x):
        def step(s):
            return (jnp.tanh(s @ w), s[0])

        return control.scan_while(lambda s: s.sum() < 5, step, x, max_steps=3).state

    def f(w, x):
        return jax.vmap(decode, (None, 0))(w, x).sum()

    compiled = jax.jit(f if mode == "forward" else jax.grad(f)).lower(w, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(x) * w.nbytes / 2


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **_):
        if "backend_compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_an_eager_loop_with_max_steps_is_compiled_once():
    """Later calls find the first one's code."""
    cond, body = lambda x: x < 100, lambda x: 2 * x
    control.while_loop(cond, body, 1.0, max_steps=9)
    with compilations() as seen:
        for _ in range(3):
            control.while_loop(cond, body, 1.0, max_steps=9)
    assert len(seen) == 0


@pytest.mark.parametrize("wrap", [jax.grad, jax.vmap], ids=["grad", "vmap"])
def test_an_eager_loop_over_a_new_closure_is_compiled_once(wrap):
    def power(x):
        return control.while_loop(lambda s: s < 100, lambda s: jax.nn.relu(s * x), x)

    first, second = (jnp.full(() if wrap is jax.grad else 2, x) for x in (2.0, 3.0))
    wrap(power)(first)
    with compilations() as seen:
        result = wrap(power)(second)
    assert len(seen) == 0
    assert np.all(result == (405 if wrap is jax.grad else 243))


def test_an_eager_loop_sees_that_its_closure_has_changed():
    cond, body = lambda x: x < 5, lambda x: factors[-1] * x
    factors = [2.0]
    assert control.while_loop(cond, body, 1.0) == 8
    factors.append(3.0)
    assert control.while_loop(cond, body, 1.0) == 9


def test_vmap_shares_a_weight_that_the_state_carries_unchanged():
    def total(w, x):
        def row(x):
            def step(s):
                return (jnp.tanh(s[0] @ s[1]), s[1])

            return control.while_loop(lambda s: s[0].sum() < 5, step, (x, w), max_steps=3)[0]

        return jax.vmap(row)(x).sum()

    w, x = normal(0, 256, 256), normal(1, 64, 256)
    assert temporary_bytes(jax.grad(total), w, x) < len(x) * w.nbytes / 2


def written_by_rows(loop, w, xs, steps, reads_back):
    def body(state):
        k, h, rows = state
        h = jnp.tanh((h + xs[k] + (rows[k - 1] if reads_back else 0)) @ w)
        return k + 1, h, rows.at[k].set(h)

    return (loop(body, (0, xs[0], jnp.zeros_like(xs)), steps)[2] ** 2).sum()


def copies_within_steps(compiled, shape):
    """Whether any loop that holds a step's product also copies an array of this shape."""
    computations = compiled.as_text().split("\n\n")
    copy = re.escape(str(list(shape)).replace(" ", "")) + r"\S* (copy|add|broadcast)\("
    steps = [text for text in computations if "dot_general" in text and " while(" not in text]
    assert steps
    return any(re.search(copy, text) for text in steps)


@pytest.mark.parametrize("reads_back", [False, True], ids=["written", "read too"])
def test_a_step_of_the_gradient_touches_only_its_rows_of_a_buffer(reads_back):
    def gradient(loop):
        return jax.jit(jax.grad(lambda *a: written_by_rows(loop, *a, 290, reads_back), (0, 1)))

    w, xs = normal(0, 32, 32, scale=0.05), normal(1, 300, 32)
    compiled = gradient(by_while_loop).lower(w, xs).compile()
    assert_close(compiled(w, xs), gradient(by_scan)(w, xs))
    assert not copies_within_steps(compiled, xs.shape)
    assert compiled.memory_analysis().temp_size_in_bytes < (20 if reads_back else 5) * xs.nbytes


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_large_weights_gradient_counts_each_step_once(dtype):
    def gradient(loop, w, steps):
        def step(s):
            return s + 0.1 * jnp.tanh(s @ w)

        return loop(step, jnp.ones((2, 40), w.dtype), steps).astype(float).sum()

    w = normal(0, 40, 40, scale=0.1).astype(dtype)
    ours = jax.jit(jax.grad(lambda w, steps: gradient(by_while_loop, w, steps)))
    for steps in 3, 49:
        expected = jax.grad(lambda w, steps=steps: gradient(by_scan, w, steps))(w.astype(float))
        assert_close(ours(w, steps), expected, 1e-4 if dtype == jnp.float32 else 0.05)


def test_a_half_precision_decoder_has_the_gradient_of_its_embedding_and_readout():
    def decode(scan, table, readout):
        def step(state):
            h = jnp.tanh(state[1] + table[jnp.array([state[0], 0])])
            return (state[0] + 1, h), h @ readout

        return scan(step, (0, jnp.zeros((2, 24), table.dtype))).astype(float).sum()

    def ours(step, init):
        return control.scan_while(lambda state: state[0] < 3, step, init, max_steps=5).outputs

    def plain(step, init):
        return lax.scan(lambda state, _: step(state), init, length=3)[1]

    weights = [normal(k, 24, 24, scale=0.3).astype(jnp.bfloat16) for k in range(2)]
    gradient = jax.jit(jax.grad(decode, (1, 2)), static_argnums=0)
    assert_close(gradient(ours, *weights), gradient(plain, *weights), 0.03)


def test_the_loops_and_their_gradients_export_with_symbolic_sizes():
    def total(x, w):
        def decode(z):
            def step(z):
                return (z + 0.5 + 0.2 * jnp.tanh(z @ w), z)

            return control.scan_while(lambda z: z[0] < 1, step, z, max_steps=x.shape[1]).outputs

        def encode(state):
            return state[0] + 1, jnp.tanh(state[1] @ w) + x[:, state[0]]

        z = control.while_loop(lambda _: True, encode, (0, x[:, 0]), max_steps=x.shape[1])[1]
        return jax.vmap(decode)(z).sum()

    both, w = jax.jit(jax.value_and_grad(total, (0, 1))), normal(0, 3, 3)
    like = jax.ShapeDtypeStruct(export.symbolic_shape("batch, time, 3"), jnp.float32)
    exported, x = export.export(both)(like, w), normal(1, 2, 5, 3)
    assert_close(exported.call(x, w), both(x, w))
