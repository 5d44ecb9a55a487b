"""Runs one TensorFlow op in TensorFlow and, through a saved graph, in jaxops."""

import zlib
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest

import jaxops
from jaxops.formats.tensorflow._ops import OPS
from tests.tensorflow.ops.samples import normal


@dataclass
class Call:
    op: str
    inputs: tuple
    attrs: dict
    grad: bool
    jit: bool
    outputs: tuple[int, ...] | None
    tolerance: float


def call(op, *inputs, grad=True, jit=True, outputs=None, tolerance=2e-5, **attrs):
    """A row of a table of cases.

    Arrays are fed, unless the op needs them static; numbers and tuples are constants; a list is
    an input that takes several tensors; a function makes its tensor from the `tensorflow` module.
    `outputs` leaves out those that TensorFlow leaves unset or cannot differentiate.
    """
    return pytest.param(Call(op, inputs, attrs, grad, jit, outputs, tolerance), id=op)


def build(case, fed):
    """The graph, its outputs, and the arrays for its placeholders if it is to be `fed`."""
    tf = pytest.importorskip("tensorflow")
    from tensorflow.python.framework import op_def_library, op_def_registry

    feeds = {}

    def tensor(value, static):
        if isinstance(value, list):
            return [tensor(item, static) for item in value]
        if callable(value):
            return value(tf)
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        if static or not fed:
            return tf.constant(value)
        placeholder = tf.compat.v1.placeholder(value.dtype, value.shape, f"x{len(feeds)}")
        feeds[placeholder.name] = np.asarray(value)
        return placeholder

    definition = op_def_registry.get(case.op)
    defaults = {attr.name: None for attr in definition.attr if attr.HasField("default_value")}
    for arg in definition.input_arg:
        defaults.pop(arg.type_attr, None)
        defaults.pop(arg.number_attr, None)
    with tf.Graph().as_default() as graph:
        inputs = {
            arg.name: tensor(value, k in OPS[case.op].static)
            for k, (arg, value) in enumerate(zip(definition.input_arg, case.inputs))
        }
        op_def_library.apply_op(case.op, name="op", **inputs, **defaults | case.attrs)
    outputs = graph.get_operation_by_name("op").outputs
    return graph, [outputs[k] for k in case.outputs or range(len(outputs))], feeds


def load(graph, outputs, folder):
    from tensorflow.python.framework import meta_graph

    saved = meta_graph.create_meta_graph_def(graph=graph, strip_default_attrs=True).graph_def
    path = folder / "graph.pb"
    path.write_bytes(saved.SerializeToString())
    return jaxops.load(path, outputs=[output.name for output in outputs], trainable=[])


def assert_same(got, expected, tolerance):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    assert got.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        got, expected = got.astype(complex), expected.astype(complex)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def check(case, folder):
    """Compares the results on constants and on traced inputs, and the gradients."""
    tf = pytest.importorskip("tensorflow")
    graph, outputs, feeds = build(case, fed=True)
    model = load(graph, outputs, folder)
    wrt = [name for name, value in feeds.items() if value.dtype == np.float32 and case.grad]
    real = [output for output in outputs if output.dtype == tf.float32]
    with tf.compat.v1.Session(graph=graph) as session:

        def fetch(tensors):
            # The in-place ops overwrite a fed array whenever it happens to be aligned.
            return session.run(tensors, {name: value.copy() for name, value in feeds.items()})

        expected = fetch({output.name: output for output in outputs})
        weights = {
            y.name: normal(*expected[y.name].shape, seed=zlib.crc32(y.name.encode())) for y in real
        }
        gradients = []
        if wrt and real:
            xs = [graph.get_tensor_by_name(name) for name in wrt]
            loss = tf.add_n([tf.reduce_sum(tf.multiply(y, weights[y.name])) for y in real])
            found = tf.gradients(loss, xs, unconnected_gradients="zero")
            gradients = fetch([tf.convert_to_tensor(g) for g in found])

    def run(feeds):
        def loss(variables):
            results = model.apply({}, feeds | variables)
            return sum((results[name] * weights[name]).sum() for name in weights)

        variables = {name: feeds[name] for name in wrt}
        return model.apply({}, feeds), jax.grad(loss)(variables) if gradients else {}

    traced, slopes = (jax.jit(run) if case.jit else run)(feeds)
    constant = load(*build(case, fed=False)[:2], folder)({})
    for name, value in expected.items():
        assert_same(traced[name], value, case.tolerance)
        assert_same(constant[name], value, case.tolerance)
    for name, gradient in zip(wrt, gradients):
        assert_same(slopes[name], gradient, 5 * case.tolerance)


def check_dtypes(case, dtype, folder):
    """In 64-bit mode, with `dtype` for float32, the results have TensorFlow's dtypes."""

    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        return value.astype(dtype) if getattr(value, "dtype", None) == np.float32 else value

    try:
        graph, outputs, feeds = build(replace(case, inputs=tuple(map(convert, case.inputs))), True)
    except TypeError:  # TensorFlow does not define the op for this dtype
        graph, outputs, feeds = build(case, fed=True)
    with jax.enable_x64():
        apply = partial(load(graph, outputs, folder).apply, {})
        results = jax.eval_shape(apply, feeds) if case.jit else apply(feeds)
    assert [results[y.name].dtype for y in outputs] == [y.dtype.as_numpy_dtype for y in outputs]


def check_mixed(case, folder):
    """Any one input can be batched and differentiated while the others stay NumPy arrays."""
    graph, outputs, feeds = build(case, fed=True)
    model = load(graph, outputs, folder)
    for name, value in feeds.items():

        def run(value, name=name):
            return model.apply({}, feeds | {name: value})

        def total(value):
            return sum((y.sum() for y in run(value).values() if y.dtype == np.float32), 0.0)

        batched = jax.eval_shape(jax.vmap(run), np.stack([value, value]))
        assert all(y.shape.is_compatible_with(batched[y.name].shape[1:]) for y in outputs)
        if value.dtype == np.float32:
            assert jax.eval_shape(jax.grad(total), value).shape == value.shape
