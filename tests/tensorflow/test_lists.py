"""TensorArray and TensorList."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops

X = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
FLOATS = {"element_dtype": np.float32}


def new_array(graph, version, size, **attributes):
    array = graph.op(f"TensorArray{version}", size, dtype=np.float32, **attributes)
    return array, array[1] if version == "V3" else graph.constant(0.0)


def check_running_product(model):
    def total(x):
        return model.apply(model.params, {"x": x})["y:0"].sum()

    assert_allclose(model({"x": X})["y:0"], X.cumprod(0))
    assert_allclose(jax.jit(jax.grad(total))(X), jax.grad(lambda x: x.cumprod(0).sum())(X))


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("version", ["", "V2", "V3"])
def test_a_scan_over_tensor_arrays(graph, load, version, grows):
    def array_op(name, *inputs, **attributes):
        return graph.op(f"TensorArray{name}{version}", *inputs, **attributes)

    x = graph.placeholder("x", shape=(None, 2))
    count = graph.op("GatherV2", graph.op("Shape", x), 0, 0)
    source, filled = new_array(graph, version, count, clear_after_read=True)
    filled = array_op("Scatter", source, graph.op("Range", 0, count, 1), x, filled)
    sink, flow = new_array(graph, version, 0 if grows else count, dynamic_size=grows)

    def body(i, product, flow):
        product = product * array_op("Read", source, i, filled, dtype=np.float32)
        return [i + 1, product, array_op("Write", sink, i, product, flow)]

    *_, flow = graph.while_loop(lambda i, *_: i < count, body, [0, [1.0, 1.0], flow])
    indices = graph.op("Range", 0, array_op("Size", sink, flow), 1)
    graph.output("y", array_op("Gather", sink, indices, flow, dtype=np.float32))
    check_running_product(load())


@pytest.mark.parametrize("style", ["set", "push", "set and resize", "resize in an If"])
def test_a_scan_over_tensor_lists(graph, load, style):
    source = graph.op("TensorListFromTensor", graph.placeholder("x"), [2], **FLOATS)
    count = graph.op("TensorListLength", source)
    if style == "push":
        sink = graph.op("EmptyTensorList", -1, -1, **FLOATS)
    else:
        sink = graph.op("TensorListReserve", -1, count if style == "set" else 0, **FLOATS)

    def write(sink, i, value):
        if style == "push":
            return graph.op("TensorListPushBack", sink, value, **FLOATS)
        if style == "resize in an If":
            grow = graph.function("grow", lambda s, i: [graph.op("TensorListResize", s, i + 1)], 2)
            keep = graph.function("keep", lambda s, i: [s], 2)
            is_short = graph.op("GreaterEqual", i, graph.op("TensorListLength", sink))
            sink = graph.op("StatelessIf", is_short, sink, i, then_branch=grow, else_branch=keep)
        resize = {"resize_if_index_out_of_bounds": style == "set and resize"}
        return graph.op("TensorListSetItem", sink, i, value, **FLOATS, **resize)

    def body(i, count, product, source, sink):
        product = product * graph.op("TensorListGetItem", source, i, [2], **FLOATS)
        return [i + 1, count, product, source, write(sink, i, product)]

    start = [0, count, [1.0, 1.0], source, sink]
    *_, sink = graph.functional_while(lambda i, count, *_: i < count, body, start)
    graph.output("y", graph.op("TensorListStack", sink, [2], **FLOATS))
    check_running_product(load())


def test_a_list_that_grows_with_the_data_jits_only_with_max_steps(graph, load):
    array, flow = new_array(graph, "V3", 0, dynamic_size=True)

    def body(i, value, flow):
        return [i + 1, value * 2.0, graph.op("TensorArrayWriteV3", array, i, value, flow)]

    *_, flow = graph.while_loop(lambda i, v, _: v < 5.0, body, [0, graph.placeholder("x"), flow])
    indices = graph.op("Range", 0, graph.op("TensorArraySizeV3", array, flow), 1)
    graph.output("y", graph.op("TensorArrayGatherV3", array, indices, flow))
    assert load()({"x": 1.0})["y:0"].tolist() == [1, 2, 4]
    with pytest.raises(jaxops.DynamicShapeError):
        jax.jit(load().apply)({}, {"x": 1.0})
    assert jax.jit(load(max_steps=5).apply)({}, {"x": 1.0})["y:0"].tolist() == [1, 2, 4, 0, 0]


def test_pieces_of_different_lengths(graph, load):
    x, lengths = graph.placeholder("x"), np.array([1, 0, 3])
    array, flow = new_array(graph, "V3", 3)
    flow = graph.op("TensorArraySplitV3", array, x, lengths, flow)
    graph.op("TensorArrayReadV3", array, 2, flow, name="last")
    graph.op("TensorArrayConcatV3", array, flow, name="array")
    pieces = graph.op("TensorListSplit", x, -1, lengths)
    graph.op("TensorListConcatV2", pieces, -1, lengths[:0], name="list")
    results = load()({"x": X})
    assert_array_equal(results["last:0"], X[1:])
    for name in ("array", "list"):
        assert_array_equal(results[f"{name}:0"], X)
        assert_array_equal(results[f"{name}:1"], lengths)


def test_scatter_resize_pop_and_gather(graph, load):
    items = graph.op("TensorListScatterV2", graph.placeholder("x"), [3, 2, 1, 0], -1, -1)
    items = graph.op("TensorListResize", graph.op("TensorListPopBack", items, -1, name="pop"), 5)
    items = graph.op("TensorListScatterIntoExistingList", items, -X[:1], [5])
    graph.op("TensorListGather", items, [0, 3, 5], -1, name="picked")
    graph.op("TensorListElementShape", items, shape_type=np.int32, name="shape")
    results = load(outputs=["pop:1", "picked", "shape"])({"x": X})
    assert_array_equal(results["pop:1"], X[0])
    assert_array_equal(results["picked"], [X[3], [0, 0], -X[0]])
    assert_array_equal(results["shape"], [2])


def test_an_unwritten_list_takes_its_shape_from_the_op_that_reads_it(graph, load):
    items = graph.op("TensorListReserve", [-1, 3], 2, **FLOATS)
    graph.output("y", graph.op("TensorListStack", items, [4, -1], num_elements=2))
    assert_array_equal(load()({})["y:0"], np.zeros((2, 4, 3)))


def test_old_arrays_whose_flows_were_merged_are_not_confused(graph, load):
    flow = graph.constant(0.0, "flow")
    for size in (1, 2):
        graph.op("TensorArraySizeV2", graph.op("TensorArrayV2", size, dtype=np.float32), flow)
    with pytest.raises(jaxops.ModelError, match=r"'flow'.*two arrays"):
        load()


def test_a_write_past_the_end_names_the_node(graph, load):
    array, flow = new_array(graph, "V3", 2)
    flow = graph.op("TensorArrayWriteV3", array, 2, graph.placeholder("x"), flow, name="write")
    graph.output("y", graph.op("TensorArrayReadV3", array, 0, flow))
    with pytest.raises(jaxops.ModelError, match=r"'write'.*outside"):
        load()({"x": 1.0})
