"""The graphs that ND4J itself saved."""

import jax
import pytest

from jaxops.nd4j import SameDiff
from tests import corpus
from tests.samediff.loader_rules import check_loadable

pytestmark = [pytest.mark.conformance, pytest.mark.parametrize("case", corpus.cases("samediff"))]


def check(case, path):
    model = case.load(path)
    if case.name == "tile_by_inputs":  # its shape depends on its inputs' values
        case.compare(model(case.inputs), case.outputs)
    corpus.check(case, model, jit=case.name != "tile_by_inputs")
    return model


def test_model_before_and_after_saving(case, tmp_path):
    model = check(case, case.path)
    with case.mode():
        model.save(tmp_path / "saved.fb", model.params)
    check_loadable(tmp_path / "saved.fb")
    check(case, tmp_path / "saved.fb")


def test_samediff_before_and_after_saving(case, tmp_path):
    SameDiff.load(case.path, True).save(tmp_path / "saved.fb", True)
    check_loadable(tmp_path / "saved.fb")
    for path in (case.path, tmp_path / "saved.fb"):
        with jax.enable_x64("x64" in case.tags):
            sd = SameDiff.load(path, True)
            case.compare(sd.output(case.inputs, case.meta["outputs"]), case.outputs)
            if gradients := case.meta.get("gradients"):
                sd.setLossVariables(gradients["of"])
                actual = sd.calculateGradients(case.inputs, gradients["wrt"])
                case.compare(actual, case.arrays("grad", gradients["wrt"]))
