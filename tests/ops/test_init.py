import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import init

KEY, SHAPE = jax.random.key(0), (2, 100, 300)
IN, OUT, AVERAGE = 200, 600, 400

VARIANCES = {
    "xavier": 2 / (IN + OUT),
    "xavier_fan_in": 1 / IN,
    "relu": 2 / IN,
    "var_scaling_normal_fan_in": 1 / IN,
    "var_scaling_normal_fan_out": 1 / OUT,
    "var_scaling_normal_fan_avg": 1 / AVERAGE,
}
LIMITS = {
    "uniform": 1 / math.sqrt(IN),
    "xavier_uniform": math.sqrt(6 / (IN + OUT)),
    "relu_uniform": math.sqrt(6 / IN),
    "sigmoid_uniform": 4 * math.sqrt(6 / (IN + OUT)),
    "lecun_uniform": 3 / math.sqrt(IN),
    "var_scaling_uniform_fan_in": 3 / math.sqrt(IN),
    "var_scaling_uniform_fan_out": 3 / math.sqrt(OUT),
    "var_scaling_uniform_fan_avg": 3 / math.sqrt(AVERAGE),
}


@pytest.mark.parametrize("name", VARIANCES)
def test_normal_schemes_are_not_truncated(name):
    weights = np.asarray(getattr(init, name)(KEY, SHAPE, jnp.float32))
    assert weights.var() == pytest.approx(VARIANCES[name], rel=0.03)
    assert np.abs(weights).max() > 3.5 * weights.std()


@pytest.mark.parametrize("name", LIMITS)
def test_uniform_schemes(name):
    weights = np.asarray(getattr(init, name)(KEY, SHAPE, jnp.float32))
    assert (weights.min(), weights.max()) == pytest.approx((-LIMITS[name], LIMITS[name]), rel=1e-3)


def test_given_fans_and_dtype():
    weights = init.xavier(KEY, (50_000,), jnp.bfloat16, fan_in=3, fan_out=5)
    assert weights.dtype == jnp.bfloat16
    assert np.asarray(weights, float).var() == pytest.approx(0.25, rel=0.03)


def test_fixed_schemes():
    np.testing.assert_array_equal(init.identity(KEY, (2, 2)), np.eye(2))
    np.testing.assert_array_equal(init.supplied(np.arange(3))(KEY, (3,)), [0, 1, 2])
    np.testing.assert_array_equal(
        init.distribution(jax.random.laplace)(KEY, (3,)), jax.random.laplace(KEY, (3,))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init.xavier(KEY, (3,)), "xavier: `shape` .*fan_in"),
        (lambda: init.relu(KEY, (3, 3), jnp.int32), "relu: `dtype`"),
        (lambda: init.relu(KEY, (3, 3), fan_in=0), "relu: `fan_in`"),
        (lambda: init.identity(KEY, (2, 3)), "identity: `shape`"),
        (lambda: init.supplied(np.ones(2))(KEY, (3,)), "supplied: `array`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
