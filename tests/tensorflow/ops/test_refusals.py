"""What the ops refuse: huge results, values that they do not handle, and failed checks."""

import jax
import numpy as np
import pytest

from jaxops.formats.tensorflow._ops import OPS
from jaxops.graph.ir._errors import DynamicShapeError, ModelError
from tests.tensorflow.ops.samples import floats, ints, normal

HUGE = 2**31 - 1
SQUARE, ONE, IMAGE = ints(HUGE, HUGE), np.float32(1), normal(1, 2, 2, 4)
WINDOW = {"strides": (1, 1, 1, 1), "padding": "SAME"}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Fill", (SQUARE, ONE), {}),
        ("BroadcastTo", (ONE, SQUARE), {}),
        ("Tile", (normal(1, 1), SQUARE), {}),
        ("Range", (np.float32(0), np.float32(1e15), ONE), {}),
        ("OneHot", (ints(*range(99)), np.int32(HUGE), ONE, ONE), {}),
        ("Pad", (normal(1, 1), np.full((2, 2), HUGE)), {}),
        ("ScatterNd", (ints([0, 0]), normal(1), SQUARE), {}),
        ("ResizeBilinear", (IMAGE, SQUARE), {}),
        ("ResizeBilinear", (IMAGE[:0], SQUARE), {}),
        ("CropAndResize", (IMAGE, normal(1, 4), ints(0), SQUARE), {}),
        ("UnsortedSegmentSum", (normal(1, 9), ints(0), np.int32(HUGE)), {}),
        ("MatrixDiagV3", (normal(1), np.int32(0), *SQUARE, ONE), {}),
        ("MaxPool", (IMAGE,), {"ksize": (1, HUGE, HUGE, 1), **WINDOW}),
        ("RFFT2D", (normal(2, 2), SQUARE), {}),
        ("RandomUniform", (SQUARE,), {"draw_key": lambda: jax.random.key(0)}),
        ("Conv2DBackpropInput", (ints(1, HUGE, HUGE, 4), normal(1, 1, 4, 4), IMAGE), WINDOW),
        (
            "ExtractImagePatches",
            (IMAGE,),
            {"ksizes": (1, 2**40, 1, 1), "rates": (1,) * 4, **WINDOW},
        ),
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(op, inputs, attrs):
    with pytest.raises(ModelError, match="max_bytes"):
        OPS[op].function(*inputs, **attrs)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("BiasAdd", (IMAGE, normal(4)), {"data_format": "HWCN"}, "HWCN"),
        ("BiasAdd", (IMAGE, normal(1)), {}, "does not fit"),
        ("DepthToSpace", (IMAGE,), {"block_size": 2, "data_format": "NCHW_VECT_C"}, "VECT"),
        ("Conv2D", (IMAGE, normal(1, 1, 4, 4)), WINDOW | {"padding": "FULL"}, "FULL"),
        ("Conv2D", (IMAGE, normal(1, 1, 4, 4)), WINDOW | {"strides": (2, 1, 1, 1)}, "batch"),
        ("MirrorPad", (normal(3), ints([1, 1])), {"mode": "WRAP"}, "WRAP"),
        ("MirrorPad", (normal(3), ints([3, 1])), {"mode": "REFLECT"}, "too wide"),
        ("Pad", (normal(3), ints([-1, 1])), {}, "negative"),
        ("_FusedMatMul", (normal(2, 2), normal(2, 2)), {"fused_ops": ("Swirl",)}, "Swirl"),
        ("GatherV2", (normal(3), ints(-1), np.int32(0)), {}, "negative"),
        ("Slice", (normal(3), ints(2), ints(2)), {}, "does not fit"),
        ("Split", (np.int32(0), normal(3)), {"num_split": 2}, "equal parts"),
        ("Unpack", (normal(3),), {"num": 2}, "unpack"),
        ("SegmentSum", (normal(2), ints(1, 0)), {}, "sorted"),
        ("EnsureShape", (normal(2, 3),), {"shape": (None, 2)}, "must be"),
        ("CheckNumerics", (floats(1, np.nan),), {"message": "the loss"}, "NaN.*the loss"),
        ("Assert", (np.False_, np.array(b"too low", object), ints(1, 2)), {}, r"too low.*\[1, 2\]"),
    ],
)
def test_the_error_names_the_cause(op, inputs, attrs, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        OPS[op].function(*inputs, **attrs)


def test_a_tensor_is_not_cut_into_more_parts_than_a_graph_may_have_nodes():
    with pytest.raises(ModelError, match="max_nodes"):
        OPS["Unpack"].function(np.zeros((HUGE, 0)), num=HUGE)


def test_checks_let_traced_values_pass():
    @jax.jit
    def checked(x):
        OPS["Assert"].function(x > 0, x)
        return OPS["CheckNumerics"].function(x, message="")

    assert checked(-np.inf) == -np.inf


@pytest.mark.parametrize("op", ["Unique", "Where"])
def test_a_shape_cannot_depend_on_traced_values(op):
    with pytest.raises(DynamicShapeError):
        jax.jit(OPS[op].function)(ints(1, 0))
