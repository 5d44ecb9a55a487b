"""Slices whose bounds mix constants with a traced value."""

import jax
import numpy as np
import pytest

from tests.tensorflow.ops.peer import load
from tests.tensorflow.ops.samples import normal


@pytest.mark.peer
def test_the_constant_bounds_keep_the_shape_known(tmp_path):
    tf = pytest.importorskip("tensorflow")
    x = normal(3, 4, 5)
    with tf.Graph().as_default() as graph:
        t, source = tf.compat.v1.placeholder(tf.int32, (), "t"), tf.constant(x)
        outputs = [source[t, 1:3], source[::-1, t, :-2], tf.slice(source, [1, t, 0], [-1, 1, -1])]
    got = jax.jit(load(graph, outputs, tmp_path).apply)({}, {"t": 2})
    for output, expected in zip(outputs, [x[2, 1:3], x[::-1, 2, :-2], x[1:, 2:3]], strict=True):
        np.testing.assert_array_equal(got[output.name], expected)
