"""The inputs and results of ND4J's own op tests."""

import json

import numpy as np
import pytest

from jaxops.nd4j import DynamicCustomOp, Nd4j
from tests import corpus

PATH = corpus.ROOT / "nd4j-vectors.json"
VECTORS = (
    [pytest.param(vector, id=vector["name"]) for vector in json.loads(PATH.read_text())]
    if PATH.is_file()
    else [pytest.param(None, marks=pytest.mark.skip(reason=f"no corpus at {corpus.ROOT}"))]
)


def array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.conformance
@pytest.mark.parametrize("vector", VECTORS)
def test_vector(vector):
    op = (
        DynamicCustomOp.builder(vector["op"])
        .addInputs(*map(array, vector["inputs"]))
        .addIntegerArguments(*vector["i_args"])
        .addFloatingPointArguments(*vector["t_args"])
        .addBooleanArguments(*vector["b_args"])
        .build()
    )
    predicted, results = op.calculateOutputShape(), Nd4j.exec(op)
    assert [(p.shape, p.dtype) for p in predicted] == [(r.shape, r.dtype) for r in results]
    for result, expected in zip(results, vector["outputs"], strict=True):
        assert np.isfinite(result).all()
        if expected is not None:
            assert list(result.shape) == expected["shape"]
            np.testing.assert_allclose(result, array(expected), rtol=0, atol=vector["atol"])
