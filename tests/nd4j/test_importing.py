"""`initFromTensorFlow` and `initFromOnnx`, on real nodes."""

import numpy as np
import onnx
import onnx.reference
import pytest
from google.protobuf import text_format

from jaxops import nd4j
from jaxops.formats.tensorflow._messages import message_class
from jaxops.nd4j import DataType, Nd4j, SameDiff
from tests.nd4j.references import close, normal


def imported(op, text, sd=None):
    node = text_format.Parse(text, message_class("NodeDef")())
    op.initFromTensorFlow(node, sd, node.attr, None)
    return op


def attr(name, value):
    return f'attr {{ key: "{name}" value {{ {value} }} }}'


def test_tensorflow_attributes_and_their_defaults():
    cell = imported(
        nd4j.LSTMBlockCell(), attr("use_peephole", "b: true") + attr("cell_clip", "f: 2")
    )
    assert (cell.iArgs(), cell.tArgs()) == ([1], [1, 2])
    assert imported(nd4j.LSTMBlock(), "").iArgs() == [0, 0]
    enter = imported(nd4j.Enter(), attr("frame_name", 's: "loop"') + attr("is_constant", "b: true"))
    assert (enter.getFrameName(), enter.isConstant()) == ("loop", True)
    assert imported(nd4j.NextIteration(), "").getFrameName() is None
    assert imported(nd4j.TriangularSolve(), attr("adjoint", "b: true")).bArgs() == [True, True]
    lu = imported(nd4j.Lu(), attr("output_idx_type", "type: DT_INT64"))
    assert lu.iArgs() == [10] and lu.calculateOutputDataTypes([DataType.FLOAT])[1] is DataType.LONG
    pool = imported(
        nd4j.MaxPooling2D(),
        attr("ksize", "list { i: [1, 2, 3, 1] }") + attr("padding", 's: "SAME"'),
    )
    assert pool.iArgs() == [2, 3, 1, 1, 0, 0, 1, 1, 1, 0, 1]


def test_a_tensorflow_convolution_finds_its_kernel_size_early_or_late():
    text = (
        'input: ["x", "w"]'
        + attr("strides", "list { i: [1, 1, 2, 3] }")
        + attr("data_format", 's: "NCHW"')
    )
    sd, weights = SameDiff.create(), normal(3, 2, 2, 1)
    sd.var("w", weights)
    assert imported(nd4j.Conv2D(), text, sd).iArgs() == [3, 2, 2, 3, 0, 0, 1, 1, 0, 0, 0]
    late = imported(nd4j.SConv2D(), text)
    late.addInputArgument(normal(1, 2, 7, 8), weights)
    assert Nd4j.exec(late)[0].shape == (1, 2, 3, 3) and late.iArgs()[:2] == [3, 2]
    mapping = late.mappingsForFunction()["separable_conv2d"]
    assert (
        mapping["sH"].getTfAttrName(),
        mapping["kW"].tfInputPosition,
        mapping["kW"].shapePosition,
    ) == ("strides", 1, 1)


def onnx_result(node, *arrays):
    return onnx.reference.ReferenceEvaluator(node).run(None, dict(zip(node.input, arrays)))[0]


@pytest.mark.parametrize(
    ("op", "op_type", "weights", "settings"),
    [
        (nd4j.Conv2D, "Conv", (4, 2, 3, 2), {"pads": [1, 0, 1, 0], "dilations": [1, 2]}),
        (nd4j.SConv2D, "Conv", (4, 1, 3, 2), {"group": 2, "auto_pad": "SAME_UPPER"}),
        (nd4j.DeConv2D, "ConvTranspose", (2, 3, 3, 2), {}),
        (
            nd4j.AvgPooling2D,
            "AveragePool",
            None,
            {"kernel_shape": [3, 2], "pads": [1] * 4, "count_include_pad": 1},
        ),
    ],
)
def test_onnx_windows_take_onnx_arrays(op, op_type, weights, settings):
    arrays = [normal(1, 2, 6, 7), *([normal(*weights)] if weights else [])]
    node = onnx.helper.make_node(
        op_type, ["x", "w"][: len(arrays)], ["y"], strides=[2, 1], **settings
    )
    over_arrays, in_graph, sd = op(), op(), SameDiff.create()
    for each in (over_arrays, in_graph):
        each.initFromOnnx(node, sd, {a.name: a for a in node.attribute}, None)
    over_arrays.addInputArgument(arrays)
    sd.addArgsFor(map(sd.constant, arrays), in_graph)
    close(Nd4j.exec(over_arrays)[0], onnx_result(node, *arrays))
    close(in_graph.outputVariable().eval(), onnx_result(node, *arrays))


def test_linear_from_gemm():
    x, weights, bias = normal(4, 3), normal(3, 2), normal(2)
    node = onnx.helper.make_node("Gemm", ["x", "w", "b"], ["y"], alpha=2.0, beta=0.5)
    stored = [onnx.numpy_helper.from_array(*pair) for pair in ((weights, "w"), (bias, "b"))]
    op = nd4j.Linear()
    op.initFromOnnx(node, None, None, onnx.helper.make_graph([node], "g", [], [], stored))
    op.exec(x)
    assert (op.getNIn(), op.getNOut()) == (3, 2)
    close(op.getOutputArgument(0), onnx_result(node, x, weights, bias))


def test_what_onnx_lacks_or_nd4j_cannot_say():
    node = onnx.helper.make_node("Conv", ["x", "w"], ["y"], pads=[0, 0, 1, 1])
    for op in (nd4j.LSTMBlockCell(), nd4j.Lu(), nd4j.NextIteration()):
        with pytest.raises(
            nd4j.NoOpNameFoundException, match=f"ONNX has no op that {type(op).__name__}"
        ):
            op.initFromOnnx(node, None, {}, None)
    with pytest.raises(nd4j.UnsupportedOperationException, match=r"pads \[0, 0\] before"):
        nd4j.Conv2D().initFromOnnx(node, None, {}, None)


@pytest.mark.peer
def test_a_node_from_tensorflow_itself():
    tf = pytest.importorskip("tensorflow")
    arrays = [
        normal(*shape, seed=k)
        for k, shape in enumerate([(2, 3), (2, 4), (2, 4), (7, 16), (4,), (4,), (4,), (16,)])
    ]
    names = ["x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"]
    function = tf.function(
        lambda: tf.raw_ops.LSTMBlockCell(**dict(zip(names, arrays)), use_peephole=True)
    )
    graph = function.get_concrete_function().graph.as_graph_def()
    (node,) = (node for node in graph.node if node.op == "LSTMBlockCell")
    op = nd4j.LSTMBlockCell()
    op.initFromTensorFlow(node, None, node.attr, graph)
    op.addInputArgument(arrays)
    close(Nd4j.exec(op), np.array(function()))
