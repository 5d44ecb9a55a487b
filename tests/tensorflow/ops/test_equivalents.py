"""Ops and layouts for which TensorFlow has no plain CPU kernel, against their equivalents."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops.formats.tensorflow._ops import OPS
from tests.tensorflow.ops.samples import ints, normal, uniform

IMAGES = normal(2, 6, 4, 4)
WINDOW = {"strides": (1, 2, 1, 1), "padding": "SAME"}


@pytest.mark.parametrize(
    ("op", "others", "attrs"),
    [
        ("Conv2D", [normal(3, 2, 4, 5)], WINDOW | {"dilations": (1, 1, 2, 1)}),
        ("DepthwiseConv2dNative", [normal(3, 2, 4, 2)], WINDOW),
        ("MaxPool", [], WINDOW | {"ksize": (1, 3, 2, 1)}),
        ("AvgPool", [], WINDOW | {"ksize": (1, 3, 2, 1)}),
        ("DepthToSpace", [], {"block_size": 2}),
        ("SpaceToDepth", [], {"block_size": 2}),
    ],
)
def test_channels_first_is_channels_last_transposed(op, others, attrs):
    order, function = [0, 3, 1, 2], OPS[op].function
    moved = {k: tuple(v[i] for i in order) if isinstance(v, tuple) else v for k, v in attrs.items()}
    got = function(IMAGES.transpose(order), *others, **moved, data_format="NCHW")
    assert_allclose(got, function(IMAGES, *others, **attrs).transpose(order), atol=1e-5)


def test_fused_depthwise_convolution_adds_its_bias_before_the_activation():
    kernel, bias, steps = normal(3, 2, 4, 2), normal(8), ("BiasAdd", "Relu6")
    fused = OPS["_FusedDepthwiseConv2dNative"].function(
        IMAGES, kernel, bias, fused_ops=steps, **WINDOW
    )
    plain = OPS["DepthwiseConv2dNative"].function(IMAGES, kernel, **WINDOW)
    assert_allclose(fused, np.clip(plain + bias, 0, 6), atol=1e-5)


def test_fused_batch_norm_adds_its_side_input_before_the_activation():
    scale, offset, mean, variance = normal(4), normal(4, seed=1), normal(4, seed=2), uniform(4)
    inputs = IMAGES, scale, offset, mean, variance, IMAGES[::-1]
    got = OPS["_FusedBatchNormEx"].function(*inputs, is_training=False, activation_mode="Relu")[0]
    normalised = (IMAGES - mean) / np.sqrt(variance + 1e-4) * scale + offset
    assert_allclose(got, np.maximum(normalised + IMAGES[::-1], 0), atol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
def test_cudnn_rnn_agrees_with_pytorch(mode):
    """PyTorch's gates are in cuDNN's order too."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    kind, _, activation = mode.partition("_")
    options = {"nonlinearity": activation} if activation else {}
    layer = getattr(torch.nn, kind.upper())(4, 3, num_layers=2, bidirectional=True, **options)
    layer.requires_grad_(False)
    weights = dict(layer.named_parameters())
    packed = np.concatenate(
        [weights[n].ravel() for n in sorted(weights, key=lambda n: "bias" in n)]
    )
    x, hidden, cell, lengths = normal(5, 2, 4), normal(4, 2, 3), uniform(4, 2, 3), ints(5, 3)

    state = (torch.tensor(hidden), torch.tensor(cell)) if mode == "lstm" else torch.tensor(hidden)
    y, last = layer(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths), state)
    expected = torch.nn.utils.rnn.pad_packed_sequence(y)[0], *(last if mode == "lstm" else [last])
    got = OPS["CudnnRNNV3"].function(
        x, hidden, cell, packed, lengths, rnn_mode=mode, direction="bidirectional", draw_key=None
    )
    for ours, theirs in zip(got, expected):
        assert_allclose(ours, theirs, atol=1e-5)
