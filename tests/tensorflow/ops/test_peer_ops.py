"""Single ops against TensorFlow's kernels, where the corpus lacks the op or the attribute."""

import numpy as np
import pytest

from tests.tensorflow.ops import cases_arrays, cases_layers, cases_maths, peer

CASES = [*cases_arrays.CASES, *cases_layers.CASES, *cases_maths.CASES]

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, tmp_path):
    peer.check(case, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_dtypes(case, tmp_path):
    for dtype in (np.float16, np.float32, np.float64):
        peer.check_dtypes(case, dtype, tmp_path)


@pytest.mark.parametrize("case", [case for case in CASES if case.values[0].jit])
def test_one_input_traced(case, tmp_path):
    peer.check_mixed(case, tmp_path)
