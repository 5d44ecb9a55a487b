"""The corpus's TensorFlow models of the kinds that people ship, with their gradients."""

import pytest

from tests import corpus

pytestmark = pytest.mark.conformance

CASES = corpus.cases("workloads", keep=lambda case: "onnx" not in case.tags)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_before_and_after_saving(case, tmp_path):
    model = case.load()
    corpus.check(case, model)
    assert set(model.params) == set(case.meta["gradients"]["wrt"]) - set(case.inputs)

    # Every weight is written twice: with other values, and then with its own again.
    model.save(tmp_path / "other", {name: value + 1 for name, value in model.params.items()})
    other = case.load(tmp_path / "other")
    assert all((other.params[name] == value + 1).all() for name, value in model.params.items())
    other.save(tmp_path / "restored", model.params)
    corpus.check(case, case.load(tmp_path / "restored"))
