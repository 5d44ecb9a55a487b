"""The corpus's ONNX models."""

import jax
import pytest

from tests import corpus
from tests.onnx.models import run_reference

pytestmark = [
    pytest.mark.conformance,
    pytest.mark.parametrize("case", corpus.cases("workloads", lambda case: "onnx" in case.tags)),
]


def test_outputs_and_gradients_under_jit(case):
    corpus.check(case, jit=True)


def test_onnx_runtime_runs_what_is_saved(case, tmp_path):
    model = case.load()
    tuned = jax.tree.map(lambda weight: 0.9 * weight, model.params)
    model.save(tmp_path / "tuned.onnx", tuned)
    expected = run_reference(tmp_path / "tuned.onnx", case.inputs)
    case.compare(jax.jit(model.apply)(tuned, case.inputs), expected)
