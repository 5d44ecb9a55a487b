"""`inspect` takes time and memory in proportion to the file, whatever running the model would."""

import json
import tracemalloc

import numpy as np
import pytest
from onnx import helper

from jaxops.cli import main
from tests.onnx.models import ints, parse, save, tensors
from tests.tensorflow.builder import Builder


@pytest.fixture
def inspect(capsys):
    def inspect(path):
        assert main(["inspect", str(path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return inspect


@pytest.mark.parametrize(
    ("step", "shape"), [("next = Neg(v)", [2]), ("next = Concat <axis = 0> (v, start)", None)]
)
def test_an_onnx_loop_that_never_ends(tmp_path, inspect, step, shape):
    text = f"""g (int32[2] x) => (int32[] y) {{
        z = Loop ("", go, start) <body = b (int64 i, bool c, int32[] v) => (bool d, int32[] next) {{
            {step}
            d = Identity(c)
        }}>
        y = Add(x, z)
    }}"""
    summary = inspect(save(parse(text, go=True, start=np.int32([1])), tmp_path))
    assert len(summary["loops"]) == 1
    assert summary["outputs"]["y"] == {"shape": shape, "dtype": "int32"}


def test_a_tensorflow_loop_that_never_ends(tmp_path, inspect):
    graph = Builder()
    (end,) = graph.while_loop(lambda v: v > 0.0, lambda v: [v * 1.0], [1.0])
    graph.output("y", graph.placeholder("x", shape=(None, 3)) + end)
    assert inspect(graph.save(tmp_path / "model.pb"))["outputs"]["y:0"]["shape"] == [None, 3]


def sparse_table(folder):
    model = parse("g (int64[N] x) => (float[] y) { y = Gather(w, x) }")
    parts = tensors(w=np.float32([1]), indices=ints(0))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [10**5, 1000]))
    return save(model, folder)


def padded_table(folder):
    """TensorFlow repeats a constant's last value to fill its shape."""
    graph = Builder()
    rows = graph.placeholder("x", np.int32, shape=(None,))
    graph.output("y", graph.op("Gather", graph.weight("w", [[1.0, 2.0]]), rows))
    tensor = graph.node("w").attr["value"].tensor
    tensor.ClearField("tensor_content")
    tensor.float_val[:] = [1, 2]
    tensor.tensor_shape.dim[0].size, tensor.tensor_shape.dim[1].size = 10**5, 1000
    return graph.save(folder / "model.pb")


@pytest.mark.parametrize("build", [sparse_table, padded_table])
def test_a_weight_that_is_far_larger_than_its_file(tmp_path, inspect, build):
    path = build(tmp_path)
    tracemalloc.start()
    try:
        summary = inspect(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["weights"] == {"w": {"shape": [10**5, 1000], "dtype": "float32"}}
    assert [output["shape"] for output in summary["outputs"].values()] == [[None, 1000]]
    assert peak < 40e6
