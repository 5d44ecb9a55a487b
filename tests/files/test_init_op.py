"""A SavedModel's init op takes effect, as it does when TensorFlow loads the model."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from tests.files.models import FIXTURES

X = {"x": np.float32([1, 2])}


@pytest.mark.parametrize(("name", "y"), [("main_op", [12, 14]), ("main_op_local", [7, 9])])
def test_it_sets_saved_and_local_variables(name, y, tmp_path):
    model = pickle.loads(pickle.dumps(jaxops.load(FIXTURES / name)))
    assert_allclose(model(X)["y"], y)
    model.save(tmp_path, {name: 0 * w for name, w in model.params.items()}, model.state)
    assert_allclose(jaxops.load(tmp_path)(X)["y"], y - 2 * X["x"])


def test_a_value_that_it_would_overwrite_is_not_saved(tmp_path):
    model = jaxops.load(FIXTURES / "main_op")
    with pytest.raises(jaxops.ModelError, match=r"init op sets \['b'\]"):
        model.save(tmp_path, {}, {"b": model.state["b"] + 1})


@pytest.mark.peer
@pytest.mark.parametrize("resource", [False, True])
def test_steps_in_order_beside_a_table_and_a_random_draw(resource, tmp_path):
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], name="x")
        w, scale, noise = (v1.Variable([2.0, 3.0], name=n, use_resource=resource) for n in "wsn")
        with tf.control_dependencies([v1.assign(scale, w * w)]):
            step = v1.assign_add(scale, [1.0, 1.0])
        table = v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
        init_op = tf.group(step, table.initializer, v1.assign(noise, tf.random.normal([2])))
        outputs = {"y": x * scale + w, "noisy": x + noise}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, outputs, init_op)
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve"], str(tmp_path / "m"))
        expected = session.run(outputs["y"].name, {"x:0": X["x"]})
    assert_allclose(jaxops.load(tmp_path / "m", outputs=["y"])(X)["y"], expected)
    with pytest.raises(jaxops.ModelError, match=r"init op sets the variable 'n'.*random"):
        jaxops.load(tmp_path / "m")
