"""The models that the benchmark loads, written by TensorFlow and by the `onnx` package."""

import itertools

import numpy as np
import onnx
import tensorflow.compat.v1 as tf
from onnx import helper, numpy_helper
from tf_keras.src.layers.rnn.legacy_cells import LSTMCell

from benchmarks.timing import normal

# MobileNet v1's separable blocks (Howard et al., 2017), as (output channels, stride).
_BLOCKS = [
    (64, 1),
    (128, 2),
    (128, 1),
    (256, 2),
    (256, 1),
    (512, 2),
    *[(512, 1)] * 5,
    (1024, 2),
    (1024, 1),
]
MOBILENET_FLOPS = 2 * 569e6

tf.disable_v2_behavior()


def _freeze(path, y):
    """Writes the frozen graph, and gives a session on the graph that still has its variables."""
    tf.identity(y, "y")
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
    path.write_bytes(frozen.SerializeToString())
    return session


def dynamic_rnn(path, inputs, units):
    """Time-major, with lengths, so that the number of steps is data."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        x = tf.placeholder(tf.float32, [None, None, inputs], "x")
        lengths = tf.placeholder(tf.int32, [None], "lengths")
        return _freeze(
            path,
            tf.nn.dynamic_rnn(LSTMCell(units), x, lengths, dtype=tf.float32, time_major=True)[0],
        )


def _mobilenet_layers():
    """Each convolution's kernel, in TensorFlow's layout, stride, groups and statistics."""
    shapes, channels = [((3, 3, 3, 32), 2, 1)], 32
    for out, stride in _BLOCKS:
        shapes += [((3, 3, 1, channels), stride, channels), ((1, 1, channels, out), 1, 1)]
        channels = out
    seeds = itertools.count()
    for shape, stride, groups in shapes:
        kernel = normal(next(seeds), *shape, scale=(2 / np.prod(shape[:3])) ** 0.5)
        statistics = [centre + normal(next(seeds), shape[3], scale=0.05) for centre in (1, 0, 0, 1)]
        yield kernel, stride, groups, statistics


_HEAD = normal(999, 1024, 1000, scale=1 / 32)


def mobilenet_graphdef(path):
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32, [None, 224, 224, 3], "x")
        for kernel, stride, groups, statistics in _mobilenet_layers():
            strides = [1, stride, stride, 1]
            if groups > 1:
                x = tf.nn.depthwise_conv2d(x, tf.Variable(kernel.swapaxes(2, 3)), strides, "SAME")
            else:
                x = tf.nn.conv2d(x, tf.Variable(kernel), strides, "SAME")
            x = tf.nn.fused_batch_norm(x, *map(tf.Variable, statistics), is_training=False)[0]
            x = tf.nn.relu6(x)
        return _freeze(path, tf.reduce_mean(x, [1, 2]) @ tf.Variable(_HEAD))


def _save_onnx(path, nodes, weights, shape, rank):
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)
        for n, s in (("x", shape), ("y", [None] * rank))
    )
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, path.stem, [x], [y], stored)
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def mobilenet_onnx(path):
    nodes, x = [], "x"
    weights = {"low": np.float32(0), "high": np.float32(6), "head": _HEAD}
    for k, (kernel, stride, groups, statistics) in enumerate(_mobilenet_layers()):
        names = [f"{part}{k}" for part in ("kernel", "scale", "offset", "mean", "variance")]
        weights |= zip(names, [kernel.transpose(3, 2, 0, 1), *statistics])
        options = {"strides": [stride] * 2, "pads": [len(kernel) // 2] * 4, "group": groups}
        nodes += [
            helper.make_node("Conv", [x, names[0]], [f"conv{k}"], **options),
            helper.make_node("BatchNormalization", [f"conv{k}", *names[1:]], [f"norm{k}"]),
            helper.make_node("Clip", [f"norm{k}", "low", "high"], [x := f"layer{k}"]),
        ]
    nodes += [
        helper.make_node("GlobalAveragePool", [x], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["features"]),
        helper.make_node("MatMul", ["features", "head"], ["y"]),
    ]
    return _save_onnx(path, nodes, weights, ["batch", 3, 224, 224], 2)


def lstm_onnx(path, inputs, units):
    weights = {
        "W": normal(1, 1, 4 * units, inputs, scale=inputs**-0.5),
        "R": normal(2, 1, 4 * units, units, scale=units**-0.5),
        "B": normal(3, 1, 8 * units, scale=0.1),
    }
    node = helper.make_node("LSTM", ["x", *weights], ["y"], hidden_size=units)
    return _save_onnx(path, [node], weights, ["time", "batch", inputs], 4)
