"""Shapes, slices, gathers, scatters and segments: cases for `test_peer_ops`."""

import numpy as np
from numpy import nan

from tests.tensorflow.ops.peer import call
from tests.tensorflow.ops.samples import complexes, floats, ints, normal, uniform

X = normal(3, 4, 5)
PLACES = ints([0, 1], [2, 3], [0, 1])
SPARSE = ints([0, 1], [1, 0], [2, 3], dtype=np.int64)

SHAPES = [
    call("DataFormatDimMap", ints(0, -1, 2)),
    call("DataFormatVecPermute", ints([1, 2], [3, 4], [5, 6], [7, 8])),
    call("DataFormatVecPermute", ints(1, 2), dst_format="NCWH"),
    call("Reshape", normal(0, 6), (0, -1, 2)),
    call("Reshape", normal(0, 6), (-1, 3)),
    call("Reshape", normal(1, 1), ints()),
    call("Squeeze", normal(1, 2, 1), squeeze_dims=[-1]),
    call("ExpandDims", X, (-2,)),
    call("Size", normal(2, 0), out_type=np.int64),
    call("BroadcastArgs", ints(2, 1, 0), ints(3, 1)),
    call("BroadcastTo", normal(3, 1), (2, 3, 0)),
    call("Fill", (2, 0), np.float32(3)),
    call("Empty", (2, 3), dtype=np.int32, init=True),
    call("Range", 10, 1, -4),
    call("Range", 0.0, 0.3, 0.1),
    call("Range", 0.5, 100.0, 0.7),
    call("LinSpace", np.float32(1), np.float32(3), 5, grad=False),
    call("LinSpace", np.float32(1), np.float32(3), 1, grad=False),
    call("Tile", X, (2, 1, 3)),
    call("Tile", X, (2, 0, 1), grad=False),
    call("Concat", 1, [X, X[:, :0], X[:, :2]]),
    call("Pack", [X, 2 * X], axis=-2),
    call("Unpack", X, num=5, axis=-1),
    call("Split", -2, X, num_split=2),
    call("SplitV", X, (1, -1, 0), 2, num_split=3),
    call("Pad", X, ((0, 1), (2, 0), (0, 0))),
    call("Pad", normal(0, 2), ((1, 1), (0, 1))),
    call("PadV2", X[0], ((0, 1), (2, 0)), 7.0),
    *(call("MirrorPad", X[0], ((3, 1), (0, 2)), mode=mode) for mode in ("REFLECT", "SYMMETRIC")),
    call("Reverse", X, (True, False, True)),
    call("ReverseV2", X, ints()),
    call("ReverseSequence", X, ints(0, 3, 1, 2, 3), seq_dim=0, batch_dim=2),
    call("Roll", X, ints(1, -7, 2), (0, 2, 0)),
    call("ConjugateTranspose", complexes(2, 3), (1, 0)),
    call("DepthToSpace", normal(1, 2, 3, 8), block_size=2),
    call("SpaceToDepth", normal(1, 4, 6, 3), block_size=2),
    call("SpaceToBatch", normal(2, 3, 4, 2), ((1, 0), (0, 2)), block_size=2),
    call("BatchToSpace", normal(8, 3, 4, 2), ((1, 0), (0, 2)), block_size=2),
    call("SpaceToBatchND", X, (3,), ((1, 1),)),
    call("BatchToSpaceND", normal(6, 2, 3, 2), (2, 3), ((1, 0), (0, 2))),
]

SLICES = [
    call("StridedSlice", X, (-1, 9), (-9, 0), (-2, -1)),
    call("StridedSlice", X, (2, 3), (1, 0), (1, 1), begin_mask=2),
    call(
        "StridedSlice",
        X,
        (0, 0, 1),
        (0, 0, 0),
        (1, 1, -1),
        ellipsis_mask=1,
        new_axis_mask=2,
        end_mask=4,
    ),
    call(
        "StridedSlice",
        X,
        ints(-1, 0, 2),
        ints(0, 0, 3),
        (1, 1, 1),
        shrink_axis_mask=5,
        begin_mask=2,
        end_mask=2,
    ),
    call(
        "StridedSlice",
        X,
        ints(0, 1, 0, 2, 3),
        ints(0, 2, 0, 3, 4),
        (1,) * 5,
        new_axis_mask=1,
        shrink_axis_mask=26,
        ellipsis_mask=4,
    ),
    call("Slice", X, (1, 0, 2), (-1, 0, 2)),
    call("Slice", X, ints(1, 0, 2), (2, 4, 2)),
    call("TensorStridedSliceUpdate", X, (0, 1), (3, 2), (2, 1), normal(2, 5), shrink_axis_mask=2),
    call(
        "TensorStridedSliceUpdate",
        X,
        ints(1, 0, 2),
        ints(2, 0, 3),
        (1, 1, 1),
        normal(4),
        shrink_axis_mask=5,
        ellipsis_mask=2,
    ),
    call("Gather", X, np.int32(2)),
    call("GatherV2", X, PLACES, -1),
    call("GatherV2", X, PLACES, 2, batch_dims=1),
    call("GatherV2", X, PLACES, 1, batch_dims=-1),
    call("GatherV2", X > 0, PLACES, 1),
    call("GatherV2", X, ints(), 1),
    call("GatherNd", X, PLACES),
    call("GatherNd", X, np.zeros((2, 0), np.int32), grad=False),
    call("GatherNd", X, ints([0, 9], [-1, 0], [1, 1]), bad_indices_policy="IGNORE", grad=False),
    call("ScatterNd", PLACES, normal(3, 5), (3, 4, 5)),
    call(
        "ScatterNd", ints([9], [-1], [1]), normal(3), (3,), bad_indices_policy="IGNORE", grad=False
    ),
    *(
        call(f"TensorScatter{kind}", X, PLACES, normal(3, 5))
        for kind in ("Add", "Max", "Min", "Sub")
    ),
    call("TensorScatterUpdate", X, PLACES[:2], normal(2, 5)),
    call("ScatterNdNonAliasingAdd", X, PLACES, normal(3, 5)),
    *(
        call(f"Inplace{kind}", X, ints(2, 0), normal(2, 4, 5), grad=False)
        for kind in ("Add", "Sub", "Update")
    ),
    call("OneHot", ints([0, -1], [3, 2]), 3, 5.0, -1.0, axis=1),
    call("OneHot", ints(0, 200, dtype=np.uint8), 300, True, False),
    call("DynamicPartition", X, ints(2, 0, 2), num_partitions=3),
    call("DynamicStitch", [(0, 2), (1, 2)], [normal(2, 3), uniform(2, 3)], grad=False),
]

SEARCHES = [
    call("TopKV2", floats([1, 3, 3, 0], [2, 2, 2, 2]), 3),
    call("TopKV2", ints(1, 5, 3), 0),
    call("NthElement", X, np.int32(1), reverse=True),
    call("InTopKV2", floats([1, 1, 0], [1, 2, 3], [nan, 1, 0], [1, 0, 0]), ints(1, 0, 1, 7), 1),
    call("InTopK", X[0], ints(0, 1, 2, 3), k=2),
    call("UniqueWithCounts", floats(3, 1, 3, 0, 1), jit=False, grad=False),
    call("Unique", ints(), jit=False),
    call("UniqueV2", PLACES.T, (1,), jit=False),
    call("UniqueWithCountsV2", PLACES[::-1], (0,), jit=False),
    call("ListDiff", ints(1, 2, 3, 2), ints(3), jit=False),
    call("Where", floats([0, 1], [nan, 0]), jit=False),
    call("InvertPermutation", ints(2, 0, 1)),
    *(call(op, floats([1, 2, 2, 5]), floats([0, 2, 9])) for op in ("LowerBound", "UpperBound")),
    call("Bucketize", floats(-1, 0, 0.5, 7), boundaries=[0, 1]),
    call("UnravelIndex", ints(22, 41, 0), (7, 6)),
]

SEGMENTS = [
    call("SparseReshape", SPARSE, (3, 4), (2, -1, 2)),
    call("SparseFillEmptyRows", SPARSE[::-2], normal(2), (4, 4), np.float32(9), grad=False),
    *(call(f"Segment{kind}", X, ints(0, 2, 2)) for kind in ("Max", "Mean", "Min", "Prod", "Sum")),
    call("SegmentSum", normal(0, 2), ints()),
    *(
        call(f"UnsortedSegment{kind}", X, ints([0, 3, -1, 0], [1, 1, 0, 3], [3, 3, 0, 1]), 5)
        for kind in ("Max", "Min", "Prod", "Sum")
    ),
    call("UnsortedSegmentProd", normal(0, 2), ints(), 2, grad=False),
    *(
        call(f"SparseSegment{kind}", X, ints(2, 0, 1), ints(0, 0, 2))
        for kind in ("Mean", "SqrtN", "Sum")
    ),
    call("SparseSegmentMeanWithNumSegments", X, ints(2, 0, 1), ints(0, 0, 2), 4),
    call("Bincount", ints(1, 1, 7, 0), 3, floats(), grad=False),
    call("DenseBincount", PLACES, 3, normal(3, 2), grad=False),
    call("DenseBincount", ints(1, 1, 0), 3, ints(), binary_output=True),
    call("HistogramFixedWidth", floats(-1, 0, 1.5, 2, 5, 15), floats(0, 5), 5),
    call("SparseToDense", SPARSE, ints(3, 4, dtype=np.int64), normal(3), np.float32(9)),
    call("SparseToDense", ints(1, 3), (5,), 1, 0),
    *(
        call(
            "SparseTensorDenseMatMul", SPARSE, normal(3), (3, 4), b, adjoint_a=flip, adjoint_b=flip
        )
        for b, flip in [(normal(4, 2), False), (normal(2, 3), True)]
    ),
    *(
        call(
            "CTCGreedyDecoder",
            normal(9, 3, 3),
            ints(9, 0, 6),
            merge_repeated=merge,
            jit=False,
            grad=False,
        )
        for merge in (False, True)
    ),
]

GRADIENTS = [
    *(
        call(f"{name}Grad", normal(5), uniform(5) * 9 - 2, grad=False)
        for name in ("Relu", "Relu6", "Sigmoid", "Softplus", "Softsign", "Tanh")
    ),
    call("BiasAddGrad", X),
    call("BroadcastGradientArgs", (2, 1, 1, 3), (4, 1, 3)),
    call("BroadcastGradientArgs", (1, 3), (1, 3)),
    call("ConcatOffset", 1, [ints(2, 3), ints(2, 4), ints(2, 1)]),
    call("StridedSliceGrad", (3, 4), (0, 1), (3, 2), (2, 1), normal(2), shrink_axis_mask=2),
]

CASES = [*SHAPES, *SLICES, *SEARCHES, *SEGMENTS, *GRADIENTS]
