"""ONNX's own backend node tests, all of them."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import jaxops
from tests.onnx.models import save

pytestmark = [pytest.mark.conformance, pytest.mark.filterwarnings("ignore:.*holds float64")]

# By the exception that they raise and by reason, patterns for the names of the cases that fail.
EXPECTED_FAILURES = {
    jaxops.UnsupportedOpError: {
        "strings are not supported": "regex_|string_|strnormalizer_",
        "images are not decoded": "image_decoder_",
        "ONNX's training ops are not supported": "adagrad|adam|momentum|nesterov_momentum",
        "GGUF's block formats are not decoded": "dequantize_?packed",
    },
    jaxops.ModelError: {
        "the ai.onnx.ml domain is not supported": "ai_onnx_ml_",
        "Scan before opset 9 is refused": "scan_sum$",
    },
    AssertionError: {
        "ONNX leaves a cast out of range undefined": "cast(like)?_FLOAT(16)?_to_INT[24]",
        "two elements are two float16 roundings away": "attention_4d_causal_fp16",
        "the graph takes log(1 + tiny), which rounds to zero": (
            "logsoftmax_small_log_probability_.*_expanded(_ver18)?$"
        ),
        "the case expects NumPy's random numbers": "bernoulli|training_dropout(_default)?(_mask)?$",
    },
}


def pytest_generate_tests(metafunc):
    cases = []
    if "not conformance" not in metafunc.config.getoption("markexpr"):  # making them takes seconds
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            cases = load_model_tests(kind="node")
    params = [pytest.param(case, id=case.name, marks=_marks(case.name)) for case in cases]
    metafunc.parametrize("case", params)


def _marks(name):
    return [
        pytest.mark.xfail(reason=reason, raises=error)
        for error, patterns in EXPECTED_FAILURES.items()
        for reason, pattern in patterns.items()
        if re.match(f"test_({pattern})", name)
    ]


def _arrays(values):
    def convert(value):
        is_message = isinstance(value, onnx.TensorProto)
        return numpy_helper.to_array(value) if is_message else np.asarray(value)

    return jax.tree.map(convert, list(values))


def _needs_64_bits(array):
    if array.dtype.kind in "iu":
        return np.any(array != array.astype(np.int32))
    return array.dtype == np.float64


def _compare(actual, expected, case):
    assert actual.shape == expected.shape
    assert actual.dtype == jax.dtypes.canonicalize_dtype(expected.dtype)
    if jnp.issubdtype(expected.dtype, jnp.floating):
        # As in ONNX's own runner, two units in the last place are allowed in bfloat16.
        rtol = max(case.rtol, 2**-6) if expected.dtype == jnp.bfloat16 else case.rtol
        actual, expected = (np.asarray(array).astype(np.float64) for array in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)
    else:
        assert actual.tolist() == expected.tolist()


def test_node(case, tmp_path):
    graph = case.model.graph
    for inputs, outputs in (map(_arrays, pair) for pair in case.data_sets):
        with jax.enable_x64(any(map(_needs_64_bits, jax.tree.leaves([inputs, outputs])))):
            model = jaxops.load(save(case.model, tmp_path))
            feeds = {value.name: array for value, array in zip(graph.input, inputs)}
            results = model(feeds, key=jax.random.key(0))
            actual = [results[value.name] for value in graph.output]
            jax.tree.map(lambda a, b: _compare(a, b, case), actual, outputs)
