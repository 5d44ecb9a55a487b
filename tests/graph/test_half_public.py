"""The parts of JAX and `onnx` that jaxops relies on, and that they do not promise to keep."""

import jax
import onnx
import pytest

from jaxops.formats.onnx._lookup import check_node
from jaxops.graph.ir._values import known


def test_a_value_is_known_under_grad_but_not_under_jit_or_vmap():
    seen = []

    def look(x):
        seen.append(known(x * 2))
        return x

    jax.grad(look)(1.5)
    jax.jit(look).trace(1.5)
    jax.vmap(look)(jax.numpy.ones(2))
    assert seen == [3, None, None]


def test_a_node_is_checked_at_the_given_opset():
    node = onnx.helper.make_node("Squeeze", ["x"], ["y"], axes=[0])
    check_node(node, {"": 11})
    with pytest.raises(onnx.checker.ValidationError, match="axes"):
        check_node(node, {"": 13})
