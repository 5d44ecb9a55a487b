"""What the kernels' speed should survive. Each yields `(what, measured, the most allowed)`."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.recurrent import lstm_arrays, our_lstm
from benchmarks.timing import MODES, in_jax, normal, ratio
from jaxops import conv, linalg


def _compared(what, first, second, most):
    for mode in MODES:
        yield f"{what}, {mode}", ratio(first(mode).run, second(mode).run), most


def kernel_costs(_):
    lstm = lstm_arrays(100, 16, 64, 128)
    images = (
        normal(0, 8, 56, 56, 64),
        normal(1, 3, 3, 64, 1, scale=0.3),
        normal(2, 64, 64, scale=0.1),
    )
    for name, op, arrays in ("LSTM", our_lstm, lstm), ("separable", conv.separable_conv2d, images):
        halves = [array.astype(jnp.bfloat16) for array in arrays]
        yield from _compared(
            f"bfloat16 ÷ float32 {name}", in_jax(op, *halves), in_jax(op, *arrays), 1
        )

    by_example = in_jax(jax.vmap(our_lstm, (1, None, None, None), 1), *lstm)
    yield from _compared(
        "LSTM by `vmap` over examples ÷ as a batch", by_example, in_jax(our_lstm, *lstm), 1.25
    )

    members = [np.stack([weight] * 4) for weight in lstm[1:]]
    ensemble = in_jax(jax.vmap(our_lstm, (None, 0, 0, 0)), lstm[0], *members)
    yield from _compared("An ensemble of four LSTMs ÷ one", ensemble, in_jax(our_lstm, *lstm), 5)

    a = normal(0, 65536, 3, 3)
    yield from _compared("3×3 `det` ÷ JAX's", in_jax(linalg.det, a), in_jax(jnp.linalg.det, a), 1)
