"""Convolutions, normalisation, cells, quantisation and images: cases for `test_peer_ops`."""

from functools import partial

import numpy as np

from tests.tensorflow.ops.peer import call
from tests.tensorflow.ops.samples import floats, ints, normal, uniform

IMAGES, VOLUMES, PIXELS = normal(2, 7, 6, 4), normal(1, 5, 4, 6, 2), uniform(2, 5, 7, 3)
KERNEL, STATISTICS = (
    normal(3, 2, 4, 6),
    [normal(4), normal(4, seed=1), normal(4, seed=2), uniform(4)],
)
LIMITS = np.arange(1, 33, dtype=np.float32) / 4
UNIT = {"strides": [1, 1, 1, 1], "padding": "SAME"}
STRIDED = {"strides": [1, 2, 2, 1], "padding": "SAME"}
EXPLICIT = {
    "strides": [1, 2, 2, 1],
    "padding": "EXPLICIT",
    "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0],
}
DEEP = {"strides": [1, 2, 1, 2, 1], "padding": "SAME"}

CONVOLUTIONS = [
    call("Conv2D", IMAGES, KERNEL, **EXPLICIT),
    call("Conv2D", IMAGES, KERNEL, **UNIT, dilations=[1, 2, 3, 1], grad=False),
    call("Conv2D", IMAGES, normal(3, 2, 2, 6), **STRIDED, grad=False),
    call("Conv3D", VOLUMES, normal(2, 3, 2, 2, 3), **DEEP),
    call("Conv", normal(2, 3, 5, 4, 4), KERNEL, **STRIDED, batch_dims=2, grad=False),
    call("DepthwiseConv2dNative", IMAGES, normal(3, 2, 4, 2), **EXPLICIT),
    call("Conv2DBackpropInput", (2, 7, 6, 4), KERNEL, normal(2, 4, 3, 6), **STRIDED),
    call("Conv2DBackpropInput", (7, 6), KERNEL, normal(2, 4, 3, 6), **EXPLICIT, grad=False),
    call(
        "Conv2DBackpropInput",
        (2, 8, 7, 4),
        KERNEL,
        normal(2, 3, 3, 6),
        strides=[1, 2, 2, 1],
        padding="VALID",
    ),
    call(
        "DepthwiseConv2dNativeBackpropInput",
        (2, 7, 6, 4),
        normal(3, 2, 4, 2),
        normal(2, 4, 3, 8),
        **STRIDED,
    ),
    call("MaxPool", IMAGES, ksize=[1, 3, 2, 1], **EXPLICIT),
    call("MaxPool", IMAGES, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID", grad=False),
    call("MaxPool", np.ones((1, 4, 4, 1), np.float32), ksize=[1, 2, 2, 1], **STRIDED),
    call("MaxPoolV2", IMAGES, (1, 3, 2, 1), (1, 2, 1, 1), padding="SAME"),
    call(
        "MaxPoolWithArgmax",
        IMAGES.round(),
        ksize=[1, 3, 3, 1],
        **STRIDED,
        include_batch_in_index=True,
    ),
    call("AvgPool", IMAGES, ksize=[1, 3, 4, 1], **STRIDED),
    call("AvgPool3D", VOLUMES, ksize=[1, 3, 2, 3, 1], **DEEP),
    call("Dilation2D", IMAGES, normal(3, 2, 4), rates=[1, 1, 2, 1], **STRIDED),
    call("ExtractImagePatches", IMAGES, ksizes=[1, 3, 2, 1], rates=[1, 2, 2, 1], **STRIDED),
    call("ExtractVolumePatches", VOLUMES, ksizes=[1, 3, 2, 2, 1], **DEEP),
]

NORMALISATION = [
    call("BiasAddV1", IMAGES, normal(4)),
    call("BiasAdd", normal(2, 4, 3), normal(4), data_format="NCHW"),
    call("FusedBatchNormV3", IMAGES, *STATISTICS, outputs=(0,)),
    call(
        "FusedBatchNormV3",
        IMAGES,
        *STATISTICS,
        exponential_avg_factor=0.1,
        outputs=(0, 1, 2),
        grad=False,
    ),
    call(
        "FusedBatchNormV3",
        normal(2, 4, 2, 3, 2),
        *STATISTICS,
        data_format="NCDHW",
        outputs=(0, 1, 2),
        grad=False,
    ),
    call(
        "FusedBatchNormV2",
        IMAGES.astype(np.float16),
        *STATISTICS,
        is_training=False,
        outputs=(0, 1, 2),
        grad=False,
        tolerance=4e-3,
    ),
    call(
        "FusedBatchNorm", IMAGES, *STATISTICS[:2], floats(), floats(), outputs=(0, 1, 2), grad=False
    ),
    call("LRN", normal(1, 2, 2, 9), depth_radius=2, alpha=0.3, beta=0.75),
    call("SoftmaxCrossEntropyWithLogits", normal(3, 4), uniform(3, 4), grad=False),
    call("SparseSoftmaxCrossEntropyWithLogits", normal(3, 4), ints(0, 3, 1), outputs=(0,)),
    *(
        call(
            "_FusedMatMul",
            normal(3, 5),
            normal(5, 4),
            [normal(4)],
            fused_ops=["BiasAdd", name],
            grad=False,
        )
        for name in ("Relu", "Relu6", "Elu", "LeakyRelu")
    ),
    call(
        "_FusedConv2D",
        IMAGES,
        normal(2, 2, 4, 4),
        STATISTICS,
        [],
        num_args=4,
        fused_ops=["FusedBatchNorm", "Relu"],
        **STRIDED,
        grad=False,
    ),
    # One image each: TensorFlow's kernels get the later ones of a batch wrong.
    call(
        "FusedPadConv2D",
        IMAGES[:1],
        ((0, 0), (1, 2), (2, 0), (0, 0)),
        KERNEL,
        mode="REFLECT",
        **STRIDED,
        grad=False,
    ),
    call(
        "FusedResizeAndPadConv2D",
        IMAGES[:1],
        (9, 9),
        ((0, 0), (1, 2), (2, 0), (0, 0)),
        KERNEL,
        mode="SYMMETRIC",
        **STRIDED,
        grad=False,
    ),
]

STATE = normal(2, 3), normal(2, 3, seed=1)
LSTM = normal(7, 12), normal(3), normal(3, seed=1), normal(3, seed=2), normal(12)

RECURRENT = [
    call("LSTMBlockCell", normal(2, 4), *STATE, *LSTM, cell_clip=-1, use_peephole=True, grad=False),
    call("LSTMBlockCell", normal(2, 4), *STATE, *LSTM, cell_clip=0.4, grad=False),
    call("BlockLSTM", np.int64(3), normal(5, 2, 4), *STATE, *LSTM, outputs=(1, 6), grad=False),
    call("BlockLSTMV2", 5, normal(5, 2, 4), *STATE, *LSTM, use_peephole=True, grad=False),
    # TensorFlow's gradient for the second version disagrees with its own finite differences.
    call("BlockLSTM", 5, normal(5, 2, 4), *STATE, *LSTM, cell_clip=-1, outputs=(6,)),
    call(
        "GRUBlockCell",
        normal(2, 4),
        STATE[0],
        normal(7, 6),
        normal(7, 3),
        normal(6),
        normal(3),
        grad=False,
    ),
]


def quantised(dtype, tf):
    return tf.bitcast(tf.constant([0, 1, 127, 128, 200, 255], tf.uint8), dtype)


QUANTISATION = [
    *(
        call("Dequantize", partial(quantised, dtype), -1.3, 2.0, mode=mode)
        for dtype in ("qint8", "quint8")
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
    ),
    call("FakeQuantWithMinMaxArgs", 4 * normal(40), min=-1.3, max=5, num_bits=4, narrow_range=True),
    *(
        call("FakeQuantWithMinMaxVars", normal(40), np.float32(low), np.float32(high))
        for low, high in [(-0.7, 1), (0.2, 1), (-1, -0.1), (0, 0)]
    ),
    call(
        "FakeQuantWithMinMaxVarsPerChannel",
        normal(9, 3),
        -uniform(3),
        uniform(3, seed=1),
        num_bits=3,
    ),
    # The zero point of a symmetric range is a tie, which the last bit of a division decides.
    call("FakeQuantWithMinMaxVarsPerChannel", 9 * normal(6, 32), -LIMITS, LIMITS, grad=False),
    call("FakeQuantWithMinMaxArgs", floats(-1, 0.3, 1), min=-1, max=1),
    call("QuantizeAndDequantizeV2", normal(9, 3), 0.0, 0.0, num_bits=4),
    call("QuantizeAndDequantizeV2", normal(9, 3), 0.0, 0.0, num_bits=4, signed_input=False),
    call(
        "QuantizeAndDequantizeV2",
        normal(9, 3),
        0.0,
        1.0,
        signed_input=False,
        range_given=True,
        round_mode="HALF_UP",
    ),
    call(
        "QuantizeAndDequantizeV3",
        normal(3, 9),
        (-1.0, -0.5, -2.0),
        (1.0, 2.0, 0.5),
        5,
        axis=0,
        narrow_range=True,
    ),
    call("QuantizeAndDequantizeV4", normal(9, 3), -1.0, 0.5, range_given=True),
]

CONVENTIONS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
CORNERS = uniform(12, 2)
BOXES = np.concatenate([CORNERS, CORNERS + 0.5], axis=1) - np.float32(0.2)
WARPS = floats([0.9, 0.4, -6.2, -0.3, 1.1, 2.3, 0, 0], [2.1, 0, 7.3, 0.1, -2.9, -4.2, 0.01, 0.02])

PICTURES = [
    *(
        call(op, PIXELS, size, **convention, grad=op != "ResizeBicubic")
        for op in ("ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor")
        for convention in CONVENTIONS
        for size in [(9, 3), (1, 14)]
    ),
    call("ResizeBilinear", (PIXELS * 255).astype(np.uint8), (3, 9)),
    *(
        call("ResizeArea", PIXELS, (9, 3), **convention, grad=False)
        for convention in CONVENTIONS[:2]
    ),
    *(
        call(
            "ScaleAndTranslate",
            PIXELS,
            (9, 3),
            (1.7, 0.45),
            (1.2, 0.0),
            kernel_type=name,
            antialias=name != "lanczos1",
        )
        for name in [
            "box",
            "gaussian",
            "keyscubic",
            "lanczos1",
            "lanczos3",
            "lanczos5",
            "mitchellcubic",
            "triangle",
        ]
    ),
    call(
        "CropAndResize", uniform(1, 8, 8, 1), floats(0, 0, 1, 1)[None], ints(0), (7, 7), grad=False
    ),
    call("CropAndResize", PIXELS, BOXES[:3], ints(0, 1, 1), (3, 4), extrapolation_value=7),
    call(
        "CropAndResize",
        PIXELS,
        BOXES[:3, ::-1],
        ints(0, 1, 1),
        (1, 4),
        method="nearest",
        grad=False,
    ),
    *(
        call(
            "ImageProjectiveTransformV3",
            PIXELS,
            WARPS,
            (6, 8),
            0.5,
            interpolation=how,
            fill_mode=mode,
            grad=False,
        )
        for how in ("BILINEAR", "NEAREST")
        for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
    ),
    call(
        "RGBToHSV",
        np.concatenate([PIXELS[0, 0], floats([0, 0, 0], [1, 1, 1], [1, 1, 0])]),
        grad=False,
    ),
    call("RGBToHSV", PIXELS),
    call("HSVToRGB", PIXELS, grad=False),
    call(
        "ImageProjectiveTransformV2",
        PIXELS,
        WARPS[:1],
        (6, 8),
        interpolation="BILINEAR",
        grad=False,
    ),
    call("AdjustHue", PIXELS, -0.7, grad=False),
    call("AdjustSaturation", PIXELS, 1.8, grad=False),
    call("AdjustContrastv2", PIXELS, 1.8, grad=False),
    call("DrawBoundingBoxes", PIXELS, BOXES.reshape(2, 6, 4), grad=False),
    call("DrawBoundingBoxesV2", PIXELS, BOXES.reshape(2, 6, 4), uniform(4, 3), grad=False),
    call("NonMaxSuppression", BOXES, uniform(12), 20, iou_threshold=0.2, jit=False),
    call("NonMaxSuppressionV3", BOXES[:, ::-1], uniform(12).round(1), 5, 0.3, 0.2, jit=False),
    call("NonMaxSuppressionV3", BOXES[:0], floats(), 5, 0.3, 0.2, jit=False),
    call("NonMaxSuppressionV4", BOXES, uniform(12), 15, 0.2, 0.3, pad_to_max_output_size=True),
    call(
        "NonMaxSuppressionV5",
        BOXES,
        uniform(12),
        15,
        0.2,
        0.2,
        0.25,
        pad_to_max_output_size=True,
        grad=False,
    ),
    call("NonMaxSuppressionWithOverlaps", uniform(6, 6), uniform(6), 5, 0.6, 0.0, jit=False),
    call(
        "CombinedNonMaxSuppression",
        BOXES.reshape(2, 6, 1, 4),
        uniform(2, 6, 3),
        2,
        8,
        0.3,
        0.4,
        grad=False,
    ),
    call(
        "CombinedNonMaxSuppression",
        BOXES.reshape(1, 6, 2, 4),
        uniform(1, 6, 2),
        3,
        9,
        0.3,
        0.4,
        pad_per_class=True,
        clip_boxes=False,
        grad=False,
    ),
]

CASES = [*CONVOLUTIONS, *NORMALISATION, *RECURRENT, *QUANTISATION, *PICTURES]
