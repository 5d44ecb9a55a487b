"""Recurrent layers."""

from jax import lax


def run_layer(
    step, x, projection, bias, recurrent, extras, state, marks, reverse, checkpoint, precision
):
    import jax.numpy as jnp

    def advance(state, row):
        x, marks = row
        projected = jnp.matmul(x, projection, precision=precision)
        if bias is not None:
            projected += bias
        return step(
            lambda k, h: jnp.matmul(h, recurrent[k], precision=precision),
            extras,
            state,
            projected,
            marks,
        )

    return lax.scan(advance, state, (x, marks), reverse=reverse)
