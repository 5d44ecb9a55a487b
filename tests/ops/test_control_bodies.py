"""What a loop's body may hold: as much as that of `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from jaxops import control
from tests.numerics import assert_close
from tests.ops.loop_forms import by_scan, by_scan_while, by_while_loop, same_as_scan

# Leaves of the state that the derivative does not need


def test_a_residual_that_only_cond_reads_leaves_the_gradient_finite():
    """The norm's slope is not finite at exactly 0, but no result depends on it."""

    def solve(b):
        def body(state):
            x = state[0] + (b - 2 * state[0]) / 2
            return x, jnp.linalg.norm(b - 2 * x)

        return control.while_loop(lambda s: s[1] > 1e-6, body, (jnp.zeros(2), jnp.inf))[0]

    assert_close(jax.grad(lambda b: solve(b).sum())(jnp.array([1.0, 2.0])), jnp.full(2, 0.5))


@pytest.mark.parametrize(
    "derivative", [jax.jacfwd, lambda f: jax.grad(jax.grad(f))], ids=["forward", "second"]
)
def test_a_clock_in_the_state_is_not_differentiated(derivative):
    """`sqrt(t)` has an infinite slope at 0, but the clock does not depend on the weight."""

    def program(loop):
        def f(w):
            return loop(lambda s: (s[0] * w + jnp.sqrt(s[1]), s[1] + 1), (1.0, 0.0), 3)[0]

        return derivative(f)(2.0)

    same_as_scan(program, by_while_loop)


def test_a_callback_on_a_constant_part_of_the_state_needs_no_derivative():
    """A callback has no derivative, and needs none where its argument has no tangent."""

    def forcing(t):
        return jax.pure_callback(lambda t: np.asarray(np.cos(t)), jnp.float32(0), t)

    def program(loop):
        def f(w):
            return loop(lambda s: (s[0] * w + forcing(s[1]), s[1] + 1), (1.0, 0.0), 3)[0]

        return jax.grad(f)(2.0)

    same_as_scan(program, by_while_loop)


# Random keys


@pytest.mark.parametrize("loop", [by_while_loop, by_scan_while])
def test_the_gradient_under_vmap_uses_the_rbg_draws_of_the_forward_pass(loop):
    """Under `vmap` an `rbg` key draws for all rows from the first, even once that row stops."""

    def body(state):
        key, draw = jax.random.split(state[1])
        return state[0] * (1 + 0.5 * jax.random.normal(draw)), key

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    f = jax.value_and_grad(lambda x, key, steps: loop(body, (x, key), steps)[0])
    values, slopes = jax.vmap(f)(jnp.ones(3), keys, jnp.array([1, 4, 3]))
    assert_close(slopes, values)  # the result is x times the draws, and x is 1


# Named axes


@pytest.mark.parametrize("order", ["grad of vmap", "grad of jit of vmap", "vmap of grad"])
def test_a_body_may_use_pmean_over_a_vmapped_axis(order):
    """The axis keeps its name in the derivative."""

    def program(loop):
        def f(x):
            return loop(lambda s: jnp.sin(s) + 0.1 * lax.pmean(s * s, "rows"), x, 3)

        x = jnp.arange(1.0, 5.0)
        if order == "vmap of grad":
            return jax.vmap(jax.grad(f), axis_name="rows")(x)
        mapped = jax.vmap(f, axis_name="rows")
        mapped = jax.jit(mapped) if "jit" in order else mapped
        return jax.grad(lambda x: mapped(x).sum())(x)

    same_as_scan(program, by_while_loop)


# checkify, custom derivatives and Refs


@pytest.mark.parametrize("order", ["checkify of grad", "grad of checkify"])
def test_a_check_in_the_body_works_with_grad(order):
    """In either order, and a check that fails is reported."""

    def program(loop):
        def power(x):
            def body(s):
                checkify.check(s > 0, "negative state")
                return s * x

            return loop(body, x, 3)

        if order == "checkify of grad":
            checked = checkify.checkify(jax.grad(power))
        else:
            swapped = jax.grad(lambda x: checkify.checkify(power)(x)[::-1], has_aux=True)

            def checked(x):
                return swapped(x)[::-1]

            assert "negative state" in checked(-2.0)[0].get()
        error, slope = checked(2.0)
        assert error.get() is None
        return slope

    same_as_scan(program, by_while_loop)


@pytest.mark.parametrize("loop", [by_while_loop, by_scan_while])
def test_checkify_sees_a_nan_that_arises_in_the_backward_pass(loop):
    """`float_checks` reports it, as for a scan."""
    f = jax.grad(lambda x: loop(lambda s: jnp.sqrt(s * s), x, 3))
    error, slope = checkify.checkify(f, checkify.float_checks)(0.0)
    assert np.isfinite(slope) or "nan" in error.get()


@jax.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_a_custom_vjp_in_the_body_can_be_differentiated_twice(outer):
    """The second derivative is that of the rule's two passes."""

    def program(loop):
        return outer(jax.grad(lambda x: loop(lambda s: sine(s) * x, x, 3)))(0.7)

    same_as_scan(program, by_while_loop)


@pytest.mark.parametrize("loop", [by_while_loop, by_scan_while])
def test_a_custom_jvp_in_the_body_may_close_over_a_jitted_argument(loop):
    """The rule then holds a tracer that the function does not pass to it."""

    def slope(scale):
        scaled = jax.custom_jvp(lambda x: x * scale)
        scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0] * scale))
        return jax.grad(lambda x: loop(scaled, x, 3))(1.0)

    assert jax.jit(slope)(2.0) == 8


def power_and_total(loop, x):
    total = jax.new_ref(jnp.float32(0))

    def body(s):
        total[...] += lax.stop_gradient(s)
        return s * x

    return loop(body, x, 3), total[...]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_body_may_write_to_a_ref_as_in_lax_while_loop(wrap):
    """Each step's write is seen after the loop."""
    same_as_scan(lambda loop: wrap(lambda x: power_and_total(loop, x))(2.0), by_while_loop)


@pytest.mark.parametrize("loop", [by_while_loop, by_scan_while])
def test_a_ref_is_written_once_a_step_under_grad(loop):
    """Steps that the derivative runs again write to a copy."""
    expected = jax.grad(lambda x: power_and_total(by_scan, x), has_aux=True)(2.0)
    assert_close(jax.grad(lambda x: power_and_total(loop, x), has_aux=True)(2.0), expected)


def test_a_gradient_flows_through_a_ref():
    def program(loop):
        return jax.grad(lambda x: accumulate(loop, x))(0.7)

    def accumulate(loop, x):
        total, scale = jax.new_ref(jnp.zeros(2)), jax.new_ref(2 * x)

        def body(s):
            total[1] += s * scale[...]
            return jnp.sin(s + total[1])

        return loop(body, x, 3) + total[1]

    same_as_scan(program, by_while_loop)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.grad,
        lambda f: jax.jit(jax.grad(jax.grad(f))),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
    ids=["grad", "second", "jvp"],
)
def test_a_side_effect_happens_once_a_step(wrap):
    seen, calls = [], []

    def body(s):
        jax.debug.callback(lambda s: seen.append(float(s)), s, ordered=True)
        io_callback(lambda: calls.append("io"), None, ordered=True)
        return 2 * s

    wrap(lambda x: by_while_loop(body, x, 3) ** 2)(1.0)
    jax.effects_barrier()
    assert (seen, len(calls)) == ([1, 2, 4], 3)


def test_a_finished_row_fails_no_check():
    def body(s):
        checkify.check(s > 0, "one step too many")
        return s - 1

    count_down, rows = lambda x: control.while_loop(lambda s: s > 0, body, x), jnp.arange(-1.0, 4)
    assert jax.vmap(checkify.checkify(count_down))(rows)[0].get() is None
    assert checkify.checkify(jax.vmap(count_down))(rows)[0].get() is None


# What cannot work


def test_a_derivative_refuses_the_result_of_an_io_callback():
    def body(s):
        return s * io_callback(lambda: np.float32(2), jnp.float32(0))

    assert by_while_loop(body, 1.0, 3) == 8
    with pytest.raises(NotImplementedError, match=r"while_loop: .*`io_callback`"):
        jax.grad(lambda x: by_while_loop(body, x, 3))(1.0)


def test_a_second_derivative_inside_a_vmap_refuses_rows_that_are_tied_and_stop_apart():
    def row(x, steps):
        return by_while_loop(lambda s: jnp.sin(lax.pmean(s, "rows") * x), x, steps)

    second = jax.vmap(jax.jacfwd(jax.grad(row)), axis_name="rows")
    with pytest.raises(NotImplementedError, match=r"while_loop: .*outside their `vmap`"):
        jax.eval_shape(second, jnp.ones(2), jnp.array([1, 3]))


def test_cond_may_not_write_to_a_ref():
    calls = jax.new_ref(0)

    def cond(s):
        calls[...] += 1
        return s < 3

    with pytest.raises(NotImplementedError, match=r"while_loop: `cond` .* Ref"):
        control.while_loop(cond, lambda s: s + 1, 0)


def test_reverse_of_reverse_refuses_a_rule_that_clips_its_cotangent():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))

    def slope(loop):
        return jax.grad(lambda x: loop(lambda s: jnp.sin(clipped(s)), x, 3))

    same_as_scan(lambda loop: jax.jacfwd(slope(loop))(1.0), by_scan_while)
    with pytest.raises(NotImplementedError, match=r"scan_while: .*`custom_vjp`.*jacfwd"):
        jax.grad(slope(by_scan_while))(1.0)


# Undifferentiated, it is lax.while_loop


def test_under_disable_jit_the_body_sees_concrete_values():
    """So a Python `if` or a debugger works there, as in `lax.while_loop`."""
    cond, body = lambda x: x < 20, lambda x: 3 * x if x < 5 else x + 7
    with jax.disable_jit():
        expected = lax.while_loop(cond, body, jnp.float32(1))
        assert_close(control.while_loop(cond, body, jnp.float32(1)), expected)


def test_a_python_scalar_state_promotes_the_same_with_and_without_jit():
    """The result stays weakly typed, as that of `lax.while_loop` does."""

    def dtypes(loop):
        def f(x):
            return loop(lambda s: s < 100, lambda s: 2 * s, x) * jnp.ones(2, jnp.bfloat16)

        return f(1.0).dtype, jax.jit(f)(1.0).dtype

    assert dtypes(control.while_loop) == dtypes(lax.while_loop)
