"""A damaged file ends in a model or a ModelError, and whatever loads can be traced and saved."""

import contextlib
import warnings

import jax
import numpy as np

import jaxops
from jaxops import nd4j
from jaxops.nd4j import SameDiff
from tests import fuzzing
from tests.nd4j.references import normal
from tests.samediff.test_stored_graph import PATH


def varied_graph(path):
    sd = SameDiff.create()
    x = sd.placeHolder("x", np.float32, 1, 1, 4, 4)
    x = sd.cnn.conv2d(x, sd.var(normal(2, 2, 1, 2)), nd4j.Conv2DConfig(2, 2))
    x = sd.cnn.avgPooling2d(x, nd4j.Pooling2DConfig(2, 2)).reshape(2, 2, 2)
    weights = nd4j.LSTMLayerWeights(weights=sd.var(normal(2, 4)), rWeights=sd.var(normal(1, 4)))
    (h,) = sd.rnn.lstmLayer(x, weights, nd4j.LSTMLayerConfig())
    sd.ifCond(lambda sd: h.sum() > 0, lambda sd: sd.tile(h[0], 1, 2), lambda sd: sd.linalg.lu(x[1]))
    sd.save(path)
    return path


def use_as_model(path):
    model = jaxops.load(path)
    inputs = {
        name: jax.ShapeDtypeStruct([min(n or 2, 99) for n in spec.shape or ()], np.float32)
        for name, spec in model.inputs.items()
    }
    model.save(path.with_suffix(".again"), model.params)
    jax.eval_shape(model.apply, model.params, inputs)


def use_as_graph(path):
    sd = SameDiff.load(path, True)
    sd.summary()
    sd.save(path.with_suffix(".again"), True)


def test_mutated_files(mutation_count, tmp_path):
    path = tmp_path / "mutated.fb"
    for seed, original in enumerate([PATH, varied_graph(tmp_path / "varied.fb")]):
        path.write_bytes(original.read_bytes())
        use_as_model(path)
        for data in fuzzing.mutations(original.read_bytes(), mutation_count // 2, seed):
            path.write_bytes(data)
            for use in (use_as_model, use_as_graph):
                with (
                    contextlib.suppress(jaxops.ModelError),
                    warnings.catch_warnings(action="ignore"),
                ):
                    use(path)
