"""Elementwise ops, reductions, linear algebra and signals: cases for `test_peer_ops`."""

import numpy as np
from numpy import inf, nan

from tests.tensorflow.ops.peer import call
from tests.tensorflow.ops.samples import complexes, floats, ints, normal, uniform

EDGES = floats(-inf, -7, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 6, 7, inf, nan)
KINKS = floats(-2, -1, 0, 0, 1, 6, 7)
DIVIDENDS, DIVISORS = ints(7, -7, 7, -7, 0, 6), ints(2, 2, -2, -2, 5, -3)
SQUARE = normal(2, 4, 4) + 3 * np.eye(4, dtype=np.float32)
POSITIVE = SQUARE @ SQUARE.mT
TALL = normal(2, 5, 3)

ELEMENTWISE = [
    *(
        call(op, EDGES, grad=False)
        for op in [
            "Abs",
            "Ceil",
            "Erf",
            "Floor",
            "Inv",
            "Relu",
            "Relu6",
            "Rint",
            "Round",
            "Rsqrt",
            "Sigmoid",
            "Sign",
            "Softplus",
        ]
    ),
    *(
        call(op, KINKS)
        for op in ["Abs", "Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign"]
    ),
    *(
        call(op, uniform(5))
        for op in [
            "BesselI0",
            "BesselI0e",
            "BesselI1",
            "BesselI1e",
            "Digamma",
            "Erfinv",
            "Lgamma",
            "Ndtri",
        ]
    ),
    *(call(op, DIVIDENDS) for op in ["Abs", "PopulationCount", "Relu", "Relu6", "Round", "Sign"]),
    *(
        call(op, DIVIDENDS.astype(dtype), DIVISORS.astype(dtype), grad=False)
        for op in ["Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"]
        for dtype in (np.int32, np.float32)
    ),
    call("FloorDiv", floats(1, 6), floats(0.1, 0.3), grad=False),
    call("FloorMod", normal(6), uniform(6)),
    *(call(op, KINKS, floats(0, -1, 0, 1, 1, 2, 9)) for op in ("Maximum", "Minimum")),
    *(call(op, floats(nan, 1), floats(1, nan), grad=False) for op in ("Maximum", "Minimum")),
    call("ClipByValue", KINKS, -1.0, 6.0, grad=False),
    call("DivNoNan", floats(1, 0, 3), floats(0, 0, 2)),
    call("MulNoNan", floats(1, 2, 3), floats(0, 1, 2)),
    call("MulNoNan", floats(inf, nan, inf), floats(0, 0, 2), grad=False),
    *(
        call(op, floats(0, 0, 3), floats(0, -1, 2), grad=False)
        for op in ("Xdivy", "Xlog1py", "Xlogy")
    ),
    *(call(op, uniform(3), uniform(2, 1)) for op in ("Atan2", "Xdivy", "Xlog1py", "Xlogy")),
    call("Xlogy", floats(0, 0, 2), floats(0, 2, 3)),
    call("Xlog1py", floats(0, 0, 2), floats(-1, 2, 3)),
    call("Pow", floats(-2, 0, 0, 3), floats(2, 2, 1, 0.5)),
    call("Pow", normal(4), 3.0),
    call("Pow", ints(2, -3, 0), ints(10, 3, 0)),
    *(call(op, ints(-5, 5, 5, -5), ints(1, -1, 40, 40)) for op in ("LeftShift", "RightShift")),
    *(
        call(op, ints(1, 2), ints(1, 2, 3), incompatible_shape_error=False)
        for op in ("Equal", "NotEqual")
    ),
    call("ApproximateEqual", floats(1, 1), floats(1.000001, 1.1)),
    call("Select", ints(1, 0, dtype=bool), normal(2, 3), uniform(2, 3)),
    call("SelectV2", ints(1, 0, 1, dtype=bool), normal(2, 3), uniform(1)),
    call("AddN", [normal(3), uniform(3), normal(3, seed=1)]),
    call("Cast", floats(-1.9, 1.9, 0), DstT=np.int32),
    call("Cast", floats(-1.9, 0, nan), DstT=np.bool_),
    call("Cast", ints(300, -1), DstT=np.uint8),
    call("Cast", complexes(3), DstT=np.float32),
    call("Cast", normal(9), DstT=np.float16, Truncate=True, tolerance=0),
    call("Bitcast", normal(3), type=np.uint8),
    call("Complex", normal(3), uniform(3)),
    *(
        call(op, complexes(3))
        for op in ["Angle", "ComplexAbs", "Conj", "Exp", "Imag", "Real", "Sign", "Sqrt"]
    ),
    call("SquaredDifference", complexes(3), complexes(2, 3)),
    *(call(op, normal(3), grad=False) for op in ("GuaranteeConst", "PreventGradient", "Snapshot")),
    call("StopGradient", normal(3)),
    call("EnsureShape", normal(2, 3), shape=[None, 3]),
    call("CheckNumericsV2", normal(3), message="fine"),
]

REDUCTIONS = [
    *(
        call(op, x, axes, keep_dims=keep, grad=x.size > 0)
        for op in ("Max", "Mean", "Min", "Prod", "Sum")
        for x, axes, keep in [
            (normal(2, 3, 4), (0, -1), True),
            (normal(3), ints(), False),
            (normal(0, 2), 0, False),
        ]
    ),
    call("Max", floats(1, 3, 3), 0),
    call("Max", floats(1, nan, 3), 0, grad=False),
    call("Max", ints(), 0),
    call("Prod", floats(2, 0, 3), 0),
    call("Mean", ints([-7, 0], [7, 0]), 1),
    call("Sum", ints(100, 100, dtype=np.int8), 0),
    call("Sum", np.full(4000, 1.0, np.float16), 0, tolerance=2**-10),  # one rounding
    call("All", ints(dtype=bool), 0),
    call("EuclideanNorm", normal(3, 4), 1),
    *(
        call(op, ints([1, 3, 3], [2, 0, 0]), -1, output_type=np.int32)
        for op in ("ArgMax", "ArgMin")
    ),
    call("ArgMax", ints(0, 1, 1, dtype=bool), 0),
    *(
        call(op, normal(3, 4), -1, exclusive=exclusive, reverse=reverse, grad=not exclusive)
        for op in ("Cumprod", "Cumsum", "CumulativeLogsumexp")
        for exclusive, reverse in [(False, True), (True, False), (True, True)]
    ),
    call("Cumsum", normal(0, 2), 0, exclusive=True),
]

BANDS = [(0, 0), (-1, 2), (1, 2), (-2, -1)]
ALIGNMENTS = ("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT")

LINEAR_ALGEBRA = [
    call("MatMul", normal(3, 2), normal(4, 3), transpose_a=True, transpose_b=True),
    call("MatMul", normal(3, 0), normal(0, 2)),
    call("BatchMatMulV2", complexes(2, 1, 3, 4), complexes(5, 3, 2), adj_x=True),
    call(
        "BatchMatMulV3", np.full((2, 3), 99, np.int8), np.full((3, 2), 99, np.int8), Tout=np.int32
    ),
    call("Einsum", [normal(2, 3, 4), normal(4, 5, 6)], equation="abc,cde->abde"),
    call("Einsum", [normal(2, 1, 3, 4), normal(5, 4, 2)], equation="...ij,...jk->...ik"),
    call("Einsum", [normal(3, 3, 2)], equation="iij->ji"),
    *(
        call("MatrixDiagPartV3", normal(2, 3, 4), k, 9.0, align=a)
        for k, a in zip(BANDS, ALIGNMENTS)
    ),
    *(call("MatrixDiagV3", normal(2, 4, 3), (-2, 1), -1, -1, 9.0, align=a) for a in ALIGNMENTS),
    call("MatrixDiagV3", normal(2, 3), 1, -1, -1, 0.0),
    call("MatrixDiagV3", normal(3), -1, -1, 5, 0.0),
    call("MatrixDiagV2", normal(2, 3), (-1, 0), 3, 4, 1.0, grad=False),
    call("MatrixDiagPartV2", normal(4, 3), (-2, 1), 0.0, grad=False),
    call("MatrixSetDiagV2", normal(4, 3), normal(3, 3), (-1, 1), grad=False),
    call("MatrixSetDiagV3", normal(2, 3, 4), normal(2, 4, 3), (-1, 2)),
    call("MatrixDiag", normal(2, 0)),
    call("MatrixBandPart", normal(3, 3) > 0, -1, 0),
    call("MatrixBandPart", normal(2, 4, 5), np.int32(1), np.int32(-1)),
    call("Diag", normal(2, 3)),
    call("DiagPart", normal(2, 3, 2, 3)),
    call("Cholesky", np.tril(POSITIVE), grad=False),
    call("MatrixDeterminant", SQUARE),
    call("LogMatrixDeterminant", SQUARE, outputs=(1,)),
    call("MatrixInverse", SQUARE, adjoint=True),
    call("MatrixSolve", SQUARE, normal(2, 4, 2), adjoint=True),
    call("MatrixSolve", SQUARE[:, :2, :2], normal(2, 2, 2)),
    call("MatrixTriangularSolve", SQUARE, normal(4, 2), lower=False, adjoint=True),
    call("MatrixSolveLs", TALL, normal(2, 5, 2), 0.5),
    call("MatrixSolveLs", TALL.mT, normal(2, 3, 2), 0.5),
    call("MatrixSolveLs", TALL, normal(2, 5, 2), 0.0, fast=False, grad=False),
    call("Lu", SQUARE[:, ::-1], grad=False),
    call("Qr", TALL),
    call("TridiagonalSolve", SQUARE[:, :3] + floats([0], [5], [0]), normal(2, 4, 2), grad=False),
    call("SparseMatMul", normal(3, 2), normal(3, 4), transpose_a=True, a_is_sparse=True),
    call("Qr", TALL, full_matrices=True, grad=False),
    call("Svd", TALL, compute_uv=False, outputs=(0,)),
    call("SelfAdjointEigV2", SQUARE, outputs=(0,)),
]

SIGNALS = [
    *(
        call(f"{op}{rank}", complexes(2, 3, 4, 5))
        for op in ("FFT", "IFFT")
        for rank in ("", "2D", "3D")
    ),
    call("RFFT", normal(2, 9), (6,)),
    call("RFFT2D", normal(2, 5, 6), (4, 5)),
    call("RFFT3D", normal(2, 4, 4), (2, 4, 4)),
    call("IRFFT", complexes(2, 5), (7,)),
    call("IRFFT3D", complexes(2, 4, 4), (2, 4, 6)),
    call("IRFFT2D", complexes(2, 4, 4), (4, 6)),
    call("AudioSpectrogram", normal(50, 2), window_size=12, stride=5, grad=False),
    call(
        "AudioSpectrogram",
        normal(50, 1),
        window_size=16,
        stride=9,
        magnitude_squared=True,
        grad=False,
    ),
    call("Mfcc", uniform(1, 3, 257), 16000, grad=False, tolerance=1e-4),
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *LINEAR_ALGEBRA, *SIGNALS]
