"""ND4J's TensorFlow import suite: every graph, as a plain call and with everything traced."""

import pytest

import jaxops
from tests import corpus

pytestmark = pytest.mark.conformance

CANNOT_BE_TRACED = {
    "non2d_0A/non2d_0A": (jaxops.DynamicShapeError, "the value of an input is a Tile's count")
}


@pytest.mark.parametrize("case", corpus.cases("tf"))
def test_plain_call(case):
    with case.mode():
        case.compare(case.load()(case.inputs), case.outputs)


@pytest.mark.parametrize("case", corpus.cases("tf", failures=CANNOT_BE_TRACED))
def test_with_weights_and_inputs_traced(case):
    corpus.check(case)
