"""One loop of a given number of steps, written with `lax.scan` and with each of ours."""

from jax import lax

from jaxops import control
from tests.numerics import assert_close


def by_scan(body, init, steps):
    return lax.scan(lambda state, _: (body(state), None), init, length=steps)[0]


def by_while_loop(body, init, steps):
    def counted(s):
        return (s[0] + 1, body(s[1]))

    return control.while_loop(lambda s: s[0] < steps, counted, (0, init))[1]


def by_scan_while(body, init, steps):
    def counted(s):
        return ((s[0] + 1, body(s[1])), None)

    return control.scan_while(lambda s: s[0] < steps, counted, (0, init), max_steps=8).state[1]


def same_as_scan(program, loop):
    expected = program(by_scan)
    assert_close(program(loop), expected, 2e-5)
