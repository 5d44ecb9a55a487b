"""The promise on stored files: every later jaxops opens `fixtures/loop_v1.fb`. Never rewrite it.

jaxops 0.1 saved it after two Adam steps on `DATA`, with L2 of 0.01. Its graph multiplies `x` by
`w` and takes the tanh, three times in a loop, and its loss is the mean squared error against `y`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.nd4j import DataSet, SameDiff

PATH = Path(__file__).parent / "fixtures" / "loop_v1.fb"
DATA = DataSet(np.float32([[1, 2], [-1, 0.5]]), np.float32([[0.5, -0.5], [0.1, 0.2]]))
FIRST_WEIGHTS = np.float32([[0.5, -0.3], [0.2, 0.8]])


def predict(w):
    return jnp.tanh(jnp.tanh(jnp.tanh(DATA.features @ w) @ w) @ w)


def weights_after(steps):
    w, m, v = FIRST_WEIGHTS, 0, 0
    for t in range(1, steps + 1):
        g = jax.grad(lambda w: jnp.mean((predict(w) - DATA.labels) ** 2))(w) + 0.01 * w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - 0.1 * m / (1 - 0.9**t) / jnp.sqrt(v / (1 - 0.999**t))
    return w


def test_it_loads_as_a_model():
    model = jaxops.load(PATH, outputs=["out"])
    np.testing.assert_allclose(
        model({"x": DATA.features})["out"], predict(weights_after(2)), atol=1e-5
    )


def test_training_resumes_from_its_updater_state():
    resumed, restarted = SameDiff.load(PATH, True), SameDiff.load(PATH, False)
    for sd in (resumed, restarted):
        sd.fit(DATA, 3)
    np.testing.assert_allclose(resumed.getVariable("w").getArr(), weights_after(5), atol=1e-5)
    assert abs(restarted.getVariable("w").getArr() - weights_after(5)).max() > 1e-2
