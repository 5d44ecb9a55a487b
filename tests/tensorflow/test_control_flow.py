"""Frames, functions, While, If and Case."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops


@pytest.fixture(params=["while_loop", "functional_while"])
def while_loop(request, graph):
    return getattr(graph, request.param)


def value_and_slope(model, x, **others):
    def y(x):
        return model.apply(model.params, {"x": x, **others})["y:0"]

    return jax.jit(jax.value_and_grad(y))(np.float32(x))


def test_doubling_until_100_has_a_gradient(graph, load, while_loop):
    (y,) = while_loop(lambda v: v < 100.0, lambda v: [v * 2.0], [graph.placeholder("x")])
    graph.output("y", y)
    assert value_and_slope(load(), 1) == (128, 128)


def test_a_loop_that_never_runs_does_not_leak_nan(graph, load, while_loop):
    x = graph.placeholder("x")
    graph.output("y", *while_loop(lambda v: v > 1.0, lambda v: [graph.op("Sqrt", v - 1.0)], [x]))
    assert value_and_slope(load(), -3) == (-3, 1)


def test_rows_of_a_batched_loop_stop_apart(graph, load, while_loop):
    x = graph.placeholder("x")
    graph.output("y", *while_loop(lambda v: v > 0.0, lambda v: [graph.op("Log", v)], [x]))
    model = load()
    rows = np.float32([-1, 0.5, 20])
    values, slopes = jax.vmap(jax.value_and_grad(lambda x: model.apply({}, {"x": x})["y:0"]))(rows)
    assert_allclose(np.c_[values, slopes], [value_and_slope(model, x) for x in rows], rtol=1e-5)


def test_a_loop_of_sixty_scalars(graph, load, while_loop):
    x = graph.placeholder("x")
    start = [0, x, *map(float, range(59))]
    ends = while_loop(lambda i, *v: i < 61, lambda i, *v: [i + 1, v[-1] * 2.0, *v[:-1]], start)
    graph.output("y", ends[2])
    assert value_and_slope(load(), 3) == (6, 2)


def test_a_weight_read_in_nested_loops_and_a_branch(graph, load):
    x, w = graph.placeholder("x"), graph.weight("w", 1.5)

    def outer(i, v):
        _, v = graph.while_loop(lambda j, _: j < i, lambda j, u: [j + 1, u * w], [0, v])
        return [i + 1, *graph.cond(v > 3.0, lambda: [v - 1.0], lambda: [v + w])]

    def python(w, v=1.0):
        for i in range(3):
            v = v * w**i
            v = v - 1 if v > 3 else v + w
        return v

    graph.output("y", graph.while_loop(lambda i, _: i < 3, outer, [0, x])[1])
    model = load()
    run = jax.jit(jax.value_and_grad(lambda params: model.apply(params, {"x": 1.0})["y:0"]))
    value, gradient = run(model.params)
    assert_allclose([value, gradient["w"]], jax.value_and_grad(python)(1.5), rtol=1e-5)


@pytest.mark.parametrize("functional", [False, True])
def test_an_untaken_branch_does_not_leak_nan(graph, load, functional):
    x = graph.placeholder("x")
    if functional:
        root = graph.function("root", lambda v: [graph.op("Sqrt", v)], 1)
        double = graph.function("double", lambda v: [v * 2.0], 1)
        y = graph.op("StatelessIf", x > 0.0, x, then_branch=root, else_branch=double)
    else:
        (y,) = graph.cond(x > 0.0, lambda: [graph.op("Sqrt", x)], lambda: [x * 2.0])
    graph.output("y", y)
    model = load()
    assert [value_and_slope(model, x) for x in (-1, 4)] == [(-2, 2), (2, 0.25)]


def test_constants_tied_to_their_branches_by_control_edges(graph, load):
    ramp, ones = np.linspace(1, 5, 5, dtype=np.float32), np.ones(5, np.float32)
    graph.output("y", graph.cond(False, lambda: [ramp], lambda: [ones])[0] + 1.0)
    assert load()({})["y:0"].tolist() == [2] * 5


def test_case_takes_its_last_branch_for_an_index_out_of_range(graph, load):
    branches = [graph.function(f"add{k}", lambda v, k=k: [v + k], 1) for k in range(3)]
    graph.output("y", graph.op("Case", graph.placeholder("k", np.int32), 10, branches=branches))
    model = load()
    assert [model({"k": k})["y:0"] for k in (-1, 0, 1, 2, 3)] == [12, 10, 11, 12, 12]


@pytest.mark.parametrize(("test", "taken"), [(0.0, 0), (0.5, 1), ([0.0], 1), ([], 0)])
def test_if_accepts_any_tensor_as_its_condition(graph, load, test, taken):
    no, yes = (graph.function(f"give{k}", lambda k=k: [k], 0) for k in (0, 1))
    x = graph.placeholder("x")
    graph.output("y", graph.op("If", x, then_branch=yes, else_branch=no, Tcond=np.float32))
    assert load()({"x": test})["y:0"] == taken


def test_a_call_inside_frames(graph, load):
    scale = graph.function("scale", lambda v: [v * 3.0, 1.0], 1)

    def body(v):
        call = graph.op("PartitionedCall", v, f=scale)
        return graph.cond(v > 2.0, lambda: [graph.op("scale", v)[1] + v], lambda: [call + call[1]])

    graph.output("y", *graph.while_loop(lambda v: v < 6.0, body, [graph.placeholder("x")]))
    assert value_and_slope(load(), 1) == (6, 3)


def test_a_function_names_the_outputs_that_it_reads(graph, load):
    best = graph.function("best", lambda v: [graph.op("TopKV2", v, 1)[1], graph.op("Nope", v)], 1)
    graph.op("PartitionedCall", graph.placeholder("x"), f=best, name="call")
    assert load(outputs=["call:0"])({"x": [1.0, 5.0, 2.0]})["call:0"].tolist() == [1]
    with pytest.raises(jaxops.UnsupportedOpError, match="Nope"):
        load(outputs=["call:1"])


def test_reference_forms_of_the_frame_ops(graph, load):
    graph.output(
        "y", *graph.while_loop(lambda v: v < 5.0, lambda v: [v * 3.0], [graph.placeholder("x")])
    )
    for node in graph.message.node:
        if node.op in ("Enter", "Merge", "Switch", "NextIteration", "Exit", "Identity"):
            node.op = f"Ref{node.op}"
    assert value_and_slope(load(), 1) == (9, 9)
