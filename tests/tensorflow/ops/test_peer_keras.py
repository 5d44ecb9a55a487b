"""What Keras's standard layers, and TensorFlow's everyday functions, write into a graph."""

import jax
import numpy as np
import pytest

from tests.tensorflow.ops.peer import assert_same, load
from tests.tensorflow.ops.samples import uniform

pytestmark = pytest.mark.peer

ACTIVATIONS = [
    "elu",
    "exponential",
    "gelu",
    "hard_sigmoid",
    "mish",
    "selu",
    "softmax",
    "softplus",
    "softsign",
    "swish",
]
ON_SEQUENCES = [
    *(("Activation", name) for name in ACTIVATIONS),
    ("AveragePooling1D", 2), ("Conv1D", 3, 2, 1, "causal"), ("Conv1DTranspose", 3, 2, 2),
    ("Cropping1D",), ("Dense", 3), ("DepthwiseConv1D", 2), ("Discretization", [0.2, 0.6]),
    ("EinsumDense", "abc,cde->abde", (None, 2, 3)), ("Flatten",), ("GlobalMaxPooling1D",),
    ("GroupNormalization", 2), ("LayerNormalization",), ("LeakyReLU",), ("Masking",), ("PReLU",),
    ("Permute", (2, 1)), ("ReLU", 0.7, 0.1, 0.3), ("SeparableConv1D", 3, 2),
    ("UnitNormalization",), ("UpSampling1D",), ("ZeroPadding1D",),
]  # fmt: skip
ON_IMAGES = [
    ("BatchNormalization",), ("CenterCrop", 3, 3), ("Conv2DTranspose", 2, 3, 2, "same"),
    ("GlobalAveragePooling2D",), ("MaxPooling2D",), ("Rescaling", 2.0, -1.0),
    ("Resizing", 5, 9, "lanczos3"), ("UpSampling2D",),
]  # fmt: skip


def compare(function, shape, folder):
    """Freezes `function`, which gives a list, for an unknown batch size and runs it both ways."""
    tf = pytest.importorskip("tensorflow")
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    x = uniform(*shape)
    expected = function(tf.constant(x))
    spec = tf.TensorSpec((None, *shape[1:]), name="x")
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    frozen = convert_variables_to_constants_v2(traced)
    model = load(frozen.graph, frozen.outputs, folder)
    got = jax.jit(model.apply)({}, {"x": x})
    for output, value in zip(frozen.outputs, expected, strict=True):
        assert_same(got[output.name], value, 1e-4)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize(
    ("table", "shape"), [(ON_SEQUENCES, (2, 6, 4)), (ON_IMAGES, (2, 6, 5, 3))], ids=["1d", "2d"]
)
def test_layers(package, table, shape, tmp_path):
    keras = pytest.importorskip(package)
    layers = [getattr(keras.layers, name)(*arguments) for name, *arguments in table]
    compare(lambda x: [layer(x) for layer in layers], shape, tmp_path)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_attention_and_embeddings(package, tmp_path):
    tf, layers = pytest.importorskip("tensorflow"), pytest.importorskip(package).layers
    pairs = [layers.Attention(), layers.AdditiveAttention(), layers.Dot(2, normalize=True)]
    heads, embed = layers.MultiHeadAttention(2, 3), layers.Embedding(9, 3)

    def function(x):
        tokens = tf.cast(x[..., 0] * 9, tf.int32)
        attended = heads(x, x, use_causal_mask=True)
        return [attended, embed(tokens), *(layer([x, x * x]) for layer in pairs)]

    compare(function, (2, 6, 4), tmp_path)


def test_composite_functions(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def function(x):
        rows, square = tf.reshape(x, (-1, 48)), x[..., 0] + 2 * tf.eye(4)
        spectrum = tf.signal.stft(rows, 16, 8, pad_end=True)
        return [
            tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(4, 9),
            tf.signal.inverse_stft(spectrum, 16, 8),
            tf.signal.dct(rows, norm="ortho"),
            tf.argsort(rows),
            tf.sort(rows, axis=0),
            tf.repeat(x, 2, axis=1),
            tf.tensordot(x, x, [[1, 3], [2, 3]]),
            tf.norm(x, axis=-1),
            tf.math.reduce_logsumexp(x, 1),
            tf.math.reduce_std(x, 0),
            tf.linspace(rows, 2.0, 3),
            tf.sequence_mask(tf.argmax(rows, 1), 48),
            tf.linalg.trace(square),
            tf.linalg.lu_solve(*tf.linalg.lu(square), square),
            tf.nn.atrous_conv2d(x, x[0, :2, :2, :, None], 2, "SAME"),
            tf.image.per_image_standardization(x),
            tf.image.rgb_to_grayscale(x),
            tf.image.sobel_edges(x),
            tf.image.resize(x, (2, 3), antialias=True),
            tf.cast(tf.image.convert_image_dtype(x, tf.uint8, saturate=True), np.int32),
        ]

    compare(function, (2, 4, 4, 3), tmp_path)


def test_printing_changes_nothing(tmp_path):
    tf = pytest.importorskip("tensorflow")

    def function(x):
        tf.print("the mean is", tf.reduce_mean(x))
        return [tf.compat.v1.Print(2 * x, [x])]

    compare(function, (2, 3), tmp_path)
