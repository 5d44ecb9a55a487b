"""Small ONNX models for the tests, and ONNX Runtime as their judge."""

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import jaxops

onnxruntime.set_default_logger_severity(4)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def tensors(**arrays):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]


def parse(text, opset=18, functions="", **weights):
    """A model from ONNX's text syntax, with `weights` as its initializers."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}\n{functions}")
    model.graph.initializer.extend(tensors(**weights))
    return model


def local_function(text, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]>\n{text}\n'


def one_node(op_type, x, *stored, opset=18, outputs=1, domain="", **attrs):
    """A model of one node that is fed `x`. Its other inputs are initializers, or `None`."""
    names = ["" if value is None else f"w{k}" for k, value in enumerate(stored)]
    results = [f"y{k}" for k in range(outputs)]
    fed = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], results, domain=domain, **attrs)],
        op_type,
        [fed],
        [onnx.ValueInfoProto(name=name) for name in results],
        tensors(**{name: value for name, value in zip(names, stored) if name}),
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def save(model, folder, name="model.onnx", **options):
    onnx.save(model, folder / name, **options)
    return folder / name


def run_reference(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return {output.name: result for output, result in zip(session.get_outputs(), results)}


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        wanted = np.asarray(wanted)
        wanted = wanted.astype(jax.dtypes.canonicalize_dtype(wanted.dtype))
        np.testing.assert_allclose(
            actual[name], wanted, rtol=tolerance, atol=tolerance, err_msg=name, strict=True
        )


def check(proto, folder, inputs, tolerance=1e-5, **options):
    """Loads the model, and compares its jitted outputs with ONNX Runtime's."""
    path = save(proto, folder)
    model = jaxops.load(path, **options)
    assert_same(jax.jit(model.apply)(model.params, inputs), run_reference(path, inputs), tolerance)
    return model
