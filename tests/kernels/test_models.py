"""Loaded models reach the kernels."""

from pathlib import Path

import jaxops
from jaxops import kernels
from tests.numerics import assert_close, normal, with_gradient

DIGITS = Path(__file__).resolve().parents[2] / "examples" / "digits_lstm" / "model.pb"


def test_a_tensorflow_1_dynamic_rnn_is_one_kernel():
    model, images = jaxops.load(DIGITS), normal(0, 3, 8, 8)
    assert [path.kernel for path in kernels.explain(model.apply, model.params, images)] == [True]
    actual = with_gradient(model.apply, model.params, images)
    with kernels.disabled():
        assert_close(actual, with_gradient(model.apply, model.params, images))
