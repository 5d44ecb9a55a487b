"""Random ops follow their distributions, and the key and seed decide the draw."""

import jax
import numpy as np
import pytest

from jaxops.formats.tensorflow._ops import OPS
from tests.tensorflow.ops.peer import load
from tests.tensorflow.ops.samples import floats, ints

COUNT = 20_000
SHAPE, SEED = ints(COUNT), ints(1, 2)


def draw(op, *inputs, key=0, **attrs):
    return np.asarray(OPS[op].function(*inputs, draw_key=lambda: jax.random.key(key), **attrs))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "mean", "variance"),
    [
        ("RandomUniform", (SHAPE,), {}, 1 / 2, 1 / 12),
        ("RandomStandardNormal", (SHAPE,), {}, 0, 1),
        ("TruncatedNormal", (SHAPE,), {}, 0, 0.774),
        ("RandomUniformInt", (SHAPE, *ints(2, 5)), {"Tout": np.dtype("int32")}, 3, 2 / 3),
        ("StatelessRandomUniformInt", (SHAPE, SEED, *ints(2, 5)), {}, 3, 2 / 3),
        ("RandomGamma", (SHAPE, np.float32(2)), {}, 2, 2),
        ("RandomPoissonV2", (SHAPE, floats(3)), {}, 3, 3),
        ("Multinomial", (np.log(floats([1, 0.0001, 3])), SHAPE[0]), {}, 3 / 2, 3 / 4),
        # Half a normal distribution, of deviation 2, that starts at 1.
        ("ParameterizedTruncatedNormal", (SHAPE, *floats(1, 2, 1, 99)), {}, 2.596, 1.454),
    ],
)
def test_moments(op, inputs, attrs, mean, variance):
    sample = draw(op, *inputs, **attrs)
    assert sample.size == COUNT
    assert sample.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / COUNT))
    assert sample.var() == pytest.approx(variance, rel=0.06)


def test_a_stateless_op_depends_on_both_its_seed_and_the_key():
    def sample(seed, key):
        state = OPS["StatelessRandomGetKeyCounterAlg"].function(seed)
        return tuple(draw("StatelessRandomNormalV2", ints(3), *state, key=key))

    assert sample(SEED, 0) == sample(SEED, 0)
    assert len({sample(SEED, 0), sample(SEED, 1), sample(ints(1, 3), 0)}) == 3


def test_shuffle_permutes_whole_rows():
    rows = np.arange(40).reshape(20, 2).tolist()
    shuffled = draw("RandomShuffle", ints(*rows)).tolist()
    assert shuffled != rows
    assert sorted(shuffled) == rows


@pytest.mark.peer
def test_tensorflows_samplers_have_the_same_shapes_dtypes_and_means(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        outputs = [
            tf.nn.dropout(tf.ones(SHAPE), 0.3, seed=5),
            tf.random.gamma(SHAPE, [1.0, 3.0], seed=5),
            tf.random.stateless_categorical([[0.0, 1.0, 2.0]], COUNT, SEED),
            tf.random.stateless_gamma(SHAPE, SEED, 2.0),
            tf.random.stateless_poisson(SHAPE, SEED, 2.0),
            tf.random.stateless_truncated_normal(SHAPE, SEED, 1.0, dtype=tf.float16),
            tf.random.stateless_uniform(SHAPE, SEED, 3, 9, tf.int32),
            tf.random.stateless_uniform(SHAPE, SEED, None, None, tf.int32),
            tf.random.experimental.stateless_shuffle(tf.range(COUNT), SEED),
        ]
    got = load(graph, outputs, tmp_path)({}, key=jax.random.key(0))
    with tf.compat.v1.Session(graph=graph) as session:
        for output, expected in zip(outputs, session.run(outputs)):
            ours, expected = np.asarray(got[output.name]), expected.astype(float)
            assert ours.shape == expected.shape
            assert ours.dtype == jax.dtypes.canonicalize_dtype(output.dtype.as_numpy_dtype)
            error = 5 * expected.std() / np.sqrt(COUNT)
            assert ours.mean(dtype=float) == pytest.approx(expected.mean(), abs=error)
