"""Loop, If, Scan, sequences and local functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxops
from tests.onnx.models import assert_same, check, local_function, normal, parse, run_reference, save

RECURRENCE = """
g (float[T, 3] x) => (float[3] last, float[T, 3] all) <int64 zero = {0}> {
    shape = Shape(x)
    steps = Gather(shape, zero)
    last, all = Loop(steps, "", start) <body = step (int64 i, bool go, float[3] h) => (bool again, float[3] next, float[3] out) {
        again = Identity(go)
        row = Gather(x, i)
        mixed = MatMul(h, w)
        total = Add(mixed, row)
        next = Tanh(total)
        out = Neg(next)
    }>
}"""  # noqa: E501

DOUBLING = """
g (float x) => (float y, float[N] all) <float limit = {100}, int64 most = {9223372036854775807}> {
    go = Less(x, limit)
    y, all = Loop(most, go, x) <body = step (int64 i, bool c, float v) => (bool again, float next, float out) {
        next = Add(v, v)
        again = Less(next, limit)
        out = Identity(v)
    }>
}"""  # noqa: E501


def recurrence():
    return parse(RECURRENCE, start=normal(3), w=normal(3, 3))


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_loop_with_captures_and_scan_outputs(steps, tmp_path):
    check(recurrence(), tmp_path, {"x": normal(steps, 3)})


def test_counted_loop_is_one_scan_with_right_gradients(tmp_path):
    model = jaxops.load(save(recurrence(), tmp_path))
    assert set(model.params) == {"start", "w"}
    program = str(jax.make_jaxpr(model.apply)(model.params, normal(50, 3)))
    assert program.count("scan[") == 1
    assert "while" not in program
    function = jax.jit(lambda params, x: model.apply(params, x)["all"].sum())
    check_grads(function, (model.params, normal(4, 3)), order=1, modes=["rev"], eps=1e-3)


def test_loop_that_values_end(tmp_path):
    path, inputs = save(parse(DOUBLING), tmp_path), {"x": np.float32(1)}
    model = jaxops.load(path)
    assert_same(model(inputs), run_reference(path, inputs))
    with pytest.raises(jaxops.DynamicShapeError):
        jax.jit(model.apply)(model.params, inputs)

    last = jaxops.load(path, outputs=["y"])
    assert jax.jit(jax.value_and_grad(lambda x: last.apply(last.params, x)["y"]))(1.0) == (128, 128)
    padded = jaxops.load(path, max_steps=9)
    steps = jax.jit(padded.apply)(padded.params, inputs)["all"]
    assert steps.tolist() == [1, 2, 4, 8, 16, 32, 64, 0, 0]


def test_loop_whose_value_grows(tmp_path):
    text = """g (float[2] x) => (float[N] y) <int64 three = {3}> {
        y = Loop(three, "", x) <body = step (int64 i, bool c, float[N] v) => (bool d, float[M] w) {
            d = Identity(c)
            w = Concat <axis = 0> (v, x)
        }>
    }"""
    check(parse(text), tmp_path, {"x": normal(2)})


def test_loop_whose_counter_is_a_vector(tmp_path):
    text = """g (float[4, 2] x) => (float[3, 1, 2] y) <int64[1] three = {3}> {
        y = Loop(three, "") <body = step (int64[1] i, bool[1] c) => (bool[1] d, float[1, 2] row) {
            d = Identity(c)
            row = Gather(x, i)
        }>
    }"""
    check(parse(text), tmp_path, {"x": normal(4, 2)})


def test_loop_over_a_sequence(tmp_path):
    text = """g (float[4, 3] x) => (float[4, 3] y) <int64 last = {-1}> {
        rows = SplitToSequence <keepdims = 0> (x)
        count = SequenceLength(rows)
        first = SequenceAt(rows, last)
        none = SequenceEmpty()
        sums, total = Loop(count, "", none, first) <body = step (
            int64 i, bool c, seq(float[3]) list, float[3] sum
        ) => (bool d, seq(float[3]) longer, float[3] next) {
            d = Identity(c)
            row = SequenceAt(rows, i)
            next = Add(sum, row)
            longer = SequenceInsert(list, next)
        }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (sums)
    }"""
    check(parse(text), tmp_path, {"x": normal(4, 3)})


def test_scan_with_axes_and_directions(tmp_path):
    text = """g (float[2, 5] x, float[5, 2] z) => (float[2] last, float[2, 5] all) {
        last, all = Scan <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[2] h, float[2] a, float[2] b) => (float[2] next, float[2] out) {
                scaled = Mul(h, a)
                next = Add(scaled, b)
                out = Identity(next)
            }> (start, x, z)
    }"""
    check(parse(text, start=normal(2)), tmp_path, {"x": normal(2, 5), "z": normal(5, 2)})


def test_untaken_branch_leaves_no_nan(tmp_path):
    text = """g (float[1] x) => (float[1] y) <float zero = {0}> {
        positive = Greater(x, zero)
        y = If(positive) <
            then_branch = a () => (float[1] out) { out = Sqrt(x) },
            else_branch = b () => (float[1] out) { out = Neg(x) }>
    }"""
    model = check(parse(text), tmp_path, {"x": np.float32([4])})
    gradient = jax.jit(jax.grad(lambda x: model.apply(model.params, x)["y"][0]))
    assert [gradient(jnp.array([x])).item() for x in (4.0, -4.0)] == [0.25, -1]


def test_static_predicate_picks_between_shapes(tmp_path):
    text = """g (float[N] x) => (float[M] y) <int64 two = {2}> {
        size = Size(x)
        long = Greater(size, two)
        y = If(long) <
            then_branch = a () => (float[N] out) { out = Neg(x) },
            else_branch = b () => (float[M] out) { out = Concat <axis = 0> (x, x) }>
    }"""
    for size in (2, 3):
        check(parse(text), tmp_path, {"x": normal(size)})


def test_local_functions(tmp_path):
    leak = """Leak <slope, axis: int = 0> (x, bias) => (y, z) {
        a = LeakyRelu <alpha: float = @slope> (x)
        gain = Constant <value = float[2] {2, 3}> ()
        scaled = Mul(a, gain)
        y = Softmax <axis: int = @axis> (scaled)
        z = Clip(x, bias)
    }"""
    twice = """Twice <slope> (x) => (y) {
        a, b = local.Leak <slope: float = @slope> (x)
        c, d = local.Leak <axis = 1> (b)
        y = Add(a, c)
    }"""
    text = "g (float[3, 2] x) => (float[3, 2] y) { y = local.Twice <slope = 0.5> (x) }"
    proto = parse(text, functions=local_function(leak) + local_function(twice))
    x = normal(3, 2)
    model = jaxops.load(save(proto, tmp_path))
    assert list(model.params) == ["Leak/gain"]
    gain = np.float32([2, 3])
    expected = jax.nn.softmax(jax.nn.leaky_relu(x, 0.5) * gain, 0)
    expected += jax.nn.softmax(jax.nn.leaky_relu(x, 0.01) * gain, 1)
    assert_same(model(x), {"y": expected})
    replaced = jaxops.load(tmp_path / "model.onnx", ops={"Twice": lambda x, slope: x * slope})
    assert_same(replaced(x), {"y": x / 2})
