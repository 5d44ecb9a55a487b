"""The kernels' elementary functions are about as accurate as float32 allows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxops import kernels, rnn
from tests.kernels.proof import TARGETS, on

# name -> JAX's function, a float64 one, and the error allowed in units of the last place
FUNCTIONS = {
    "exp": (jnp.exp, np.exp, 2),
    "expm1": (jnp.expm1, np.expm1, 4),
    "log": (jnp.log, np.log, 3),
    "log1p": (jnp.log1p, np.log1p, 4),
    "tanh": (jnp.tanh, np.tanh, 4),
    "logistic": (lax.logistic, special.expit, 4),
    "erf": (lax.erf, special.erf, 4),
    "erfc": (lax.erfc, special.erfc, 64),  # in the far tail, as the square of x is rounded
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
    "sin": (jnp.sin, np.sin, 2),
    "pow": (lambda x: x**1.5, lambda x: np.where(x == -np.inf, np.inf, x**1.5), 2),
    "cube": (lambda x: x**-3, lambda x: x**-3.0, 4),
    "sign": (jnp.sign, np.sign, 0),
    "round": (jnp.round, np.round, 0),
    "floor": (jnp.floor, np.floor, 0),
    "maximum": (lambda x: jnp.maximum(x, 0.5), lambda x: np.maximum(x, 0.5), 0),
    "clip": (lambda x: lax.clamp(-1.0, x, 1.0), lambda x: np.clip(x, -1, 1), 0),
    "isfinite": (lambda x: jnp.isfinite(x) * 1.0, np.isfinite, 0),
}
SIZES = np.concatenate([np.geomspace(1e-12, 1e12, 999), np.linspace(0, 100, 2001), [1e-30, np.inf]])
X = np.concatenate([SIZES, -SIZES, [np.nan]]).astype(np.float32)


@pytest.mark.parametrize("name", TARGETS)
def test_accuracy_from_tiny_values_to_inf_and_nan(name):
    def apply(x):
        def cell(x, state):
            return {name: function(x) for name, (function, _, _) in FUNCTIONS.items()}, state

        return rnn.unroll(cell, x[None, None], ())[0]

    with on(name, 1):
        assert kernels.explain(apply, X)[0].kernel
        results = jax.jit(apply)(X)
    for key, (_, exact, units) in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = np.asarray(exact(X.astype(np.float64))).astype(np.float32)
        tolerance = units * np.finfo(np.float32).eps
        np.testing.assert_allclose(results[key][0, 0], expected, tolerance, 5e-38, err_msg=key)
