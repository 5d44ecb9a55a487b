"""Strides, dilations, paddings and layouts, against naive loops."""

import numpy as np
import pytest

import jaxops
from jaxops import nd4j
from jaxops.nd4j import Conv2DConfig, Nd4j, SameDiff, SConv2D, WeightsFormat
from tests.nd4j.references import close, convolve, normal, pool, run
from tests.samediff.loader_rules import check_loadable

X = normal(2, 9, 8, 3)
# Strides, padding, dilation, and whether the mode is SAME. The last has ND4J's negative padding.
WINDOWS = [
    ((2, 1), (1, 2), (1, 2), False),
    ((2, 3), (5, 5), (2, 1), True),
    ((5, 8), (0, 0), (1, 1), True),
]


def fields(kernel, strides, padding, dilation, same, axes="HW"):
    parts = zip("kspd", (kernel, strides, padding, dilation))
    return {part + axis: n for part, sizes in parts for axis, n in zip(axes, sizes)} | {
        "isSameMode": same
    }


def first(x):
    return np.moveaxis(x, -1, 1)


@pytest.mark.parametrize("window", WINDOWS)
def test_the_three_convolutions(window):
    depth, point, bias = normal(2, 3, 3, 2), normal(1, 1, 6, 4), normal(1, 4)
    config = Conv2DConfig(**fields((2, 3), *window), dataFormat="nhwc")
    spread = convolve(X, depth, *window, depthwise=True)
    close(Nd4j.exec(nd4j.Conv2D(X, depth, None, config))[0], convolve(X, depth, *window))
    close(Nd4j.exec(nd4j.DepthwiseConv2D(X, depth, normal(6), config))[0], spread + normal(6))
    close(Nd4j.exec(SConv2D(X, depth, point, bias, config))[0], spread @ point[0, 0] + bias)


@pytest.mark.parametrize(
    ("layout", "axes"), [(WeightsFormat.OIYX, (3, 2, 0, 1)), (WeightsFormat.OYXI, (3, 0, 1, 2))]
)
def test_weight_layouts_with_channels_first(layout, axes):
    depth, point = normal(2, 3, 3, 2), normal(1, 1, 6, 4)
    config = Conv2DConfig(**fields((2, 3), *WINDOWS[0]), weightsFormat=layout)
    spread = convolve(X, depth, *WINDOWS[0], depthwise=True)
    op = SConv2D([first(X), depth.transpose(axes), point.transpose(axes)], None, config)
    close(Nd4j.exec(op)[0], first(spread @ point[0, 0]))
    close(
        Nd4j.exec(nd4j.DepthwiseConv2D(first(X), depth.transpose(axes), config))[0], first(spread)
    )


def test_same_mode_starts_inside_the_image_when_the_stride_outruns_the_window():
    row = np.arange(9, dtype=np.float32).reshape(1, 1, 1, 9)
    (y,) = run("conv2d", row, np.ones((1, 1, 1, 1), np.float32), i=[1, 1, 1, 3, 0, 0, 1, 1, 1])
    assert y.ravel().tolist() == [1, 4, 7]


@pytest.mark.parametrize("window", WINDOWS)
def test_deconvolution_is_the_adjoint(window):
    weights, x = normal(2, 3, 4, 3), X[:, :4, :5]
    config = nd4j.DeConv2DConfig(**fields((2, 3), *window), dataFormat="NHWC")
    (y,) = Nd4j.exec(nd4j.DeConv2D(x, weights, normal(4), config))
    probe = normal(*y.shape, seed=1)
    close(
        np.sum((np.asarray(y) - normal(4)) * probe),
        np.sum(convolve(probe, weights, *window) * x),
        2e-4,
    )


@pytest.mark.parametrize("window", [((2, 1), (1, 1), (1, 2), False), *WINDOWS[1:]])
def test_pooling(window):
    for op, extra, combine in (
        (nd4j.MaxPooling2D, 0, lambda pixels: pixels.max(0)),
        (nd4j.AvgPooling2D, 0, lambda pixels: pixels.mean(0)),
        (nd4j.AvgPooling2D, 1, lambda pixels: pixels.sum(0) / 6),
    ):
        config = nd4j.Pooling2DConfig(**fields((2, 3), *window), extra=extra)
        close(Nd4j.exec(op(first(X), config))[0], first(pool(X, combine, (2, 3), *window)))


def test_three_dimensions_go_depth_height_width():
    x, weights = normal(1, 4, 5, 7, 2), normal(1, 2, 3, 2, 2)
    window = ((1, 2, 3), (0, 1, 0), (1, 1, 2), False)
    settings = fields((1, 2, 3), *window, axes="DHW")
    close(
        Nd4j.exec(nd4j.Conv3D(x, weights, nd4j.Conv3DConfig(**settings)))[0],
        convolve(x, weights, *window),
    )
    (pooled,) = Nd4j.exec(nd4j.MaxPooling3D(first(x), nd4j.Pooling3DConfig(**settings)))
    close(pooled, first(pool(x, lambda pixels: pixels.max(0), (1, 2, 3), *window)))


def test_causal_convolution():
    x, weights = normal(2, 7, 3), normal(3, 3, 2)
    config = nd4j.Conv1DConfig.builder().k(3).s(2).d(2).paddingMode(nd4j.PaddingMode.CAUSAL).build()
    expected = convolve(np.pad(x, [(0, 0), (4, 0), (0, 0)]), weights, [2], [0], [2], False)
    close(Nd4j.exec(nd4j.Conv1D(first(x), weights, config))[0], first(expected))


@pytest.mark.parametrize("bias", [None, normal(2)])
def test_one_input_channel_keeps_its_pointwise_weights_through_a_save(bias, tmp_path):
    x, depth, point = X[..., :1], normal(2, 3, 1, 2), normal(1, 1, 2, 2)
    expected = convolve(x, depth, *WINDOWS[0]) @ point[0, 0] + (0 if bias is None else bias)
    sd, config = SameDiff.create(), Conv2DConfig(**fields((2, 3), *WINDOWS[0]), dataFormat="NHWC")
    inputs = (
        sd.constant(x),
        sd.var(depth),
        sd.var(point).add(0),
        None if bias is None else sd.var(bias),
    )
    close(sd.cnn().separableConv2d("y", *inputs, config).eval(), expected)
    sd.save(tmp_path / "separable.fb", False)
    nodes = check_loadable(tmp_path / "separable.fb")["nodes"]
    assert [node["opName"] for node in nodes[1:]] == ["depthwise_conv2d", "conv2d"]
    close(jaxops.load(tmp_path / "separable.fb")({})["y"], expected)


def test_configuration():
    config = Conv2DConfig.builder().kH(2).kW(3).sW(2).isSameMode(True).dataFormat("other").build()
    assert (config.getKH(), config.getkW(), config.isSameMode()) == (2, 3, True)
    assert list(config.toProperties()) == [*fields(*[(0, 0)] * 4, 0), "dataFormat"]
    op = SConv2D(X, normal(2, 3, 3, 2), None, config)
    assert op.iArgs() == [2, 3, 1, 2, 0, 0, 1, 1, 1, 1, 0]
    op.addArgs()
    assert op.numIArguments() == 22
    with pytest.raises(nd4j.IllegalStateException, match="dataFormat"):
        config.isNHWC()
    config.setSW(0)
    with pytest.raises(nd4j.IllegalStateException, match="`sW` must be positive"):
        op.initConfig(config)


@pytest.mark.parametrize("bad", [{"kH": 0}, {"sH": 0}, {"pW": -1}, {"dW": 0}, {"dataFormat": None}])
def test_a_bad_configuration_names_its_field(bad):
    with pytest.raises(nd4j.IllegalArgumentException, match=f"Conv2DConfig: `{min(bad)}`"):
        Conv2DConfig(**bad)


def test_only_sconv2d_needs_its_kernel_size():
    weights, config = normal(2, 3, 3, 2), Conv2DConfig(dataFormat="NHWC")
    assert nd4j.Conv2D(X, weights, config).calculateOutputShape()[0].getShape() == [2, 8, 6, 2]
    with pytest.raises(nd4j.ND4JIllegalStateException, match=r"sconv2d.*kernel size is \[-1, -1\]"):
        Nd4j.exec(SConv2D(X, weights, None, config))
