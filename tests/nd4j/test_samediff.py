"""Variables, running, gradients and caching."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import nd4j
from jaxops.nd4j import DataType, SameDiff, SDIndex, VariableType
from tests.nd4j.references import close, normal

W, X = normal(3, 2), normal(4, 3)


@pytest.fixture
def sd():
    sd = SameDiff.create()
    x, w = sd.placeHolder("x", DataType.FLOAT, -1, 3), sd.var("w", W)
    sd.nn.tanh("y", x.mmul("z", w)).mul(sd.constant("c", 2.0)).sum("loss")
    return sd


def test_kinds_of_variable():
    sd = SameDiff.create()
    made = [
        sd.var(W),
        sd.var("zeros", DataType.HALF, 2, 3),
        sd.var("ones", nd4j.OneInitScheme("c"), DataType.FLOAT, [2]),
        sd.var("open", -1, 3),
        sd.constant([1, 2]),
        sd.placeHolder("any", np.bool_, None),
    ]
    assert [
        (v.name(), v.getVariableType().name, v.dataType(), v.getShape()) for v in [*made, -made[0]]
    ] == [
        ("sd_var", "VARIABLE", DataType.FLOAT, [3, 2]),
        ("zeros", "VARIABLE", DataType.HALF, [2, 3]),
        ("ones", "VARIABLE", DataType.FLOAT, [2]),
        ("open", "PLACEHOLDER", DataType.FLOAT, [-1, 3]),
        ("sd_var_1", "CONSTANT", DataType.INT, [2]),
        ("any", "PLACEHOLDER", DataType.BOOL, None),
        ("neg", "ARRAY", DataType.FLOAT, None),
    ]
    assert not made[1].getArr().any() and made[2].getArr().all() and sd.inputs() == ["open", "any"]
    assert made[4].isConstant() and made[3].isPlaceHolder() and sd.math() is sd.math


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda sd: sd.var("w", W), nd4j.IllegalArgumentException, "'w' already exists"),
        (
            lambda sd: sd.nn.relu("y", sd.getVariable("x")),
            nd4j.IllegalArgumentException,
            "'y' already",
        ),
        (lambda sd: sd.var("n", np.arange(2)), nd4j.IllegalStateException, "floating point"),
        (lambda sd: sd.var("n", 2, 0), nd4j.IllegalArgumentException, "positive sizes"),
        (lambda sd: sd.output({"x": X}, "los"), nd4j.IllegalStateException, "Did you mean 'loss'"),
        (lambda sd: sd.output({}, "y"), nd4j.IllegalStateException, "Placeholder 'x' is needed"),
        (
            lambda sd: sd.output({"x": X, "w": W}, "y"),
            nd4j.IllegalStateException,
            "'w' is not a placeholder",
        ),
        (lambda sd: sd.output({"x": W}, "y"), nd4j.ND4JIllegalStateException, "'matmul'"),
        (lambda sd: sd.calculateGradients({"x": X}), nd4j.IllegalArgumentException, "at least one"),
        (lambda sd: sd.setLossVariables("w"), nd4j.IllegalStateException, "floating-point result"),
        (lambda sd: sd.getVariable("y").getArr(), nd4j.UnsupportedOperationException, "'y'"),
        (lambda sd: sd.getVariable("w").setArray(X), nd4j.IllegalStateException, r"shape \[3, 2\]"),
        (lambda sd: sd.getVariable("w") + SameDiff.create().var(W), ValueError, "another SameDiff"),
        (
            lambda sd: sd.math.clipByValue(sd.getVariable("w"), 0),
            nd4j.IllegalArgumentException,
            "clipbyvalue",
        ),
        (lambda sd: bool(sd.getVariable("w") > 0), TypeError, "ifCond"),
    ],
)
def test_bad_input(sd, call, error, message):
    with pytest.raises(error, match=message):
        call(sd)


def test_output_runs_only_what_is_needed_and_casts_what_is_fed(sd):
    sd.placeHolder("label", DataType.FLOAT, 2).neg()
    x = sd.getVariable("x")
    close(sd.output({x: X.astype(float).tolist()}, "z", "w")["z"], X @ W)
    assert sd.placeHolder("n", DataType.INT).eval({"n": 2.7}) == 2
    assert x.setArray(X).shape().eval().tolist() == [4, 3]
    assert list(sd.outputAll({"label": [1, 2], "n": 1})) == list(sd.variableMap())


def test_gradients_in_every_kind_of_variable(sd):
    slope = 2 * (1 - np.tanh(X @ W) ** 2)
    sd.var("unused", W)
    gradients = sd.calculateGradients({"x": X}, "w", "x", "z", "c", "unused")
    assert list(gradients) == ["w", "x", "z"]
    for name, expected in zip(gradients, (X.T @ slope, slope @ W.T, slope)):
        close(gradients[name], expected)
    gradient = sd.getVariable("w").gradient()
    assert gradient.name() == "w-grad" and sd.getVariable("c").gradient() is None
    close(gradient.eval({"x": X}), X.T @ slope)
    sd.getVariable("c").setArray(4)
    close(gradient.eval({"x": X}), 2 * X.T @ slope)

    sd.getVariable("w").convertToConstant()
    sd.getVariable("c").convertToVariable()
    assert list(sd.calculateGradients({"x": X}, "w", "c")) == ["c"]
    sd.getVariable("z").neg()
    with pytest.raises(nd4j.IllegalStateException, match="2 results"):
        sd.calculateGradients({"x": X}, "c")


def test_a_new_array_for_a_variable_does_not_recompile(sd, caplog):
    sd.output({"x": X}, "z")
    sd.calculateGradients({"x": X}, "w")
    with jax.log_compiles():
        sd.getVariable("w").setArray(2 * W)
        sd.getVariable("loss").neg().rename("later")
        sd.setLossVariables("loss")
        doubled = sd.output({"x": X}, "z")["z"]
        sd.calculateGradients({"x": X}, "w")
    assert "Compiling" not in caplog.text
    close(doubled, 2 * X @ W)


def test_changes_reach_what_was_compiled(sd):
    before = sd.outputSingle({"x": X}, "loss")
    sd.getVariable("c").setArray(4)
    close(sd.outputSingle({"x": X}, "loss"), 2 * before)
    sd.getVariable("loss").rename("old")
    assert sd.constant("loss", 5).eval() == 5
    source = W.copy()
    variable = sd.var(source)
    source[:] = 0
    close(variable.eval(), W)


def test_a_shape_may_depend_on_values():
    sd = SameDiff.create()
    x = sd.var("x", np.float32([1, -2, 3]))
    sd.gatherNd(x, sd.where(x > 0)).pow(2).markAsLoss()
    assert sd.calculateGradients({}, "x")["x"].tolist() == [2, 0, 6]


def test_output_composes_with_jax(sd):
    close(jax.jit(jax.vmap(lambda x: sd.outputSingle({"x": x}, "z")))(X), X @ W)
    close(sd.outputSingle({"x": X}, "z"), X @ W)


def test_to_model(sd, tmp_path):
    model = sd.toModel()
    assert isinstance(model, jaxops.Model) and list(model.params) == ["w"]
    assert model.inputs["x"].shape == (None, 3)
    gradient = jax.grad(lambda params: model.apply(params, {"x": X})["loss"])(model.params)
    close(gradient["w"], sd.calculateGradients({"x": X}, "w")["w"])
    model.save(tmp_path / "new.fb", {"w": W + 1})
    close(SameDiff.load(tmp_path / "new.fb").getVariable("w").getArr(), W + 1)


def test_operators_and_indices():
    sd = SameDiff.create()
    x, w = sd.constant(X), sd.constant(W)

    def expression(x, w):
        return (1 - abs(-x) ** 2 / 3 + 2**x * X - 1 / (4 + x)) @ w

    pairs = [
        (expression(x, w), expression(X, W)),
        (X @ w, X @ W),
        ((x > 0) & ~(x >= 1) | (x <= -1), (X > 0) & (X < 1) | (X <= -1)),
        (x[1:, None, ..., -1], X[1:, None, ..., -1]),
        (x[::-2], X[::-2]),
        (x.get(SDIndex.point(-1, True), SDIndex.interval(0, 2, 3)), X[-1:, ::2]),
        (x.get(SDIndex.all(), SDIndex.point(1)), X[:, 1]),
        (x[sd.constant(2)], X[2]),
    ]
    for actual, (_, expected) in zip(
        sd.output({}, [v for v, _ in pairs]).values(), pairs, strict=True
    ):
        close(actual, expected)


def test_name_scopes_and_summary(sd):
    with sd.withNameScope("layer"):
        assert sd.var("b\x1b[31m", W).neg().name() == "layer/neg"
    sd.getVariable("loss").markAsLoss()
    lines = [line.split() for line in sd.summary().splitlines()]
    assert ["w", "[3,", "2]", "VARIABLE", "FLOAT", "-", "['matmul']"] in lines
    assert ["0", "matmul", "DynamicCustomOp", "['x',", "'w']", "['z']"] in lines
    assert "Loss function variables: ['loss']" in sd.summary() and "\x1b" not in sd.summary()


def test_random_ops_follow_the_seed():
    sd = SameDiff.create()
    kept = sd.nn.dropoutInverted(sd.one("ones", 4000), 0.25)
    draws = [
        kept,
        sd.random.normal(3, 2, DataType.FLOAT, 4000),
        sd.random().uniform(1, 2, 4000),
        sd.random.bernoulli(0.1, 4000),
    ]
    runs = []
    for seed in (1, None, 1):
        if seed:
            nd4j.Nd4j.getRandom().setSeed(seed)
        runs.append(np.array(list(sd.output({}, draws).values())))
    assert (runs[0] == runs[2]).all() and (runs[0] != runs[1]).any() and set(runs[0][0]) == {0, 4}
    close(runs[0].mean(1), [1, 3, 1.5, 0.1], 0.06)


def test_data_types():
    assert DataType(jnp.float32) is DataType.FLOAT == np.float32 and DataType.INT64 is DataType.LONG
    assert np.zeros(1, DataType.BFLOAT16).dtype == jnp.bfloat16 and DataType.fromInt(9).toInt() == 9
    assert VariableType.valueOf("array") is VariableType.ARRAY
    with pytest.raises(nd4j.IllegalArgumentException, match="complex"):
        DataType(np.complex64)


def test_it_works_without_the_extra_and_names_it_when_needed(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["flatbuffers", "optax", "onnx", "google.protobuf"]))
from jaxops.nd4j import SameDiff
sd = SameDiff.create()
print(sd.constant(2).mul(3).eval())
sd.save(sys.argv[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.fb"], capture_output=True, text=True
    )
    assert done.stdout == "6\n" and 'pip install "jaxops[samediff]"' in done.stderr
