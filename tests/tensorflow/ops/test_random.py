"""Random ops follow their distributions, and the key and seed decide the draw."""

import jax
import numpy as np
import pytest

from jaxops.formats.tensorflow._ops import OPS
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
