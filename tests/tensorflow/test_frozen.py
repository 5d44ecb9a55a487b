"""Frozen graphs: their encodings, names and weights, and saving them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops.formats.tensorflow._attributes import decode_attributes, decode_tensor
from jaxops.formats.tensorflow._messages import message_class
from jaxops.formats.tensorflow._parsing import parse_text
from tests.tensorflow.builder import Builder, Function, Shape

KERNEL = np.arange(6, dtype=np.float32).reshape(2, 3)
X = np.array([[1, -2]], np.float32)


@pytest.fixture
def dense(graph):
    x = graph.placeholder("x", shape=(None, 2))
    product = graph.op("MatMul", x, graph.weight("kernel", KERNEL), name="product", T=np.float32)
    graph.output("y", product * 2.0)
    return graph


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"# a comment with a { and a tensor {\n" + text,
        lambda text: text.replace(b"{", b"<").replace(b"}", b">"),
        lambda text: text.replace(b'op: "Const"', b'op: "Const" device: "/cpu:0" new { a: B }'),
    ],
    ids=["plain", "crlf", "bom", "comment", "angle brackets", "unknown fields"],
)
def test_text_loads_and_saves_with_only_the_weights_changed(dense, tmp_path, change):
    path = dense.save(tmp_path / "modèle one.TXT", text=True)
    original = change(path.read_bytes())
    path.write_bytes(original)
    model = jaxops.load(path)
    assert_allclose(model({"x": X})["y:0"], 2 * X @ KERNEL)

    model.save(path, {"kernel": -KERNEL})
    assert_allclose(jaxops.load(path)({"x": X})["y:0"], -2 * X @ KERNEL)
    saved = path.read_bytes()
    assert saved.startswith(original[: original.index(b'key: "value"')])
    assert saved.endswith(original[original.index(b'name: "kernel/read"') :])


def test_binary_save_keeps_unknown_fields(dense, tmp_path):
    device = b"\x22\x06/cpu:0"
    dense.node("kernel").MergeFromString(device)
    model = jaxops.load(dense.save(tmp_path / "model"))
    model.save(tmp_path / "saved", {"kernel": KERNEL + 1})
    assert device in (tmp_path / "saved").read_bytes()
    assert_array_equal(jaxops.load(tmp_path / "saved").params["kernel"], KERNEL + 1)


def test_each_save_starts_from_the_loaded_file(dense, load, tmp_path):
    model = load()
    model.save(tmp_path / "model.pb", {"kernel": KERNEL + 1})
    model.save(tmp_path / "model.pb", model.params)
    assert_array_equal(jaxops.load(tmp_path / "model.pb").params["kernel"], KERNEL)


def test_save_keeps_float64_and_the_bits_of_unchanged_weights(graph, load, tmp_path):
    thirds = np.array([1, 2]) / 3
    graph.output("y", graph.weight("a", thirds) + graph.weight("b", thirds))
    with pytest.warns(UserWarning, match="float64"):
        model = load()
    model.save(tmp_path / "saved.pb", {**model.params, "b": jnp.ones(2)})
    graph.message.ParseFromString((tmp_path / "saved.pb").read_bytes())
    a, b = (decode_attributes(graph.node(name).attr)["value"] for name in "ab")
    assert (a.tobytes(), b.tobytes()) == (thirds.tobytes(), np.ones(2).tobytes())


@pytest.mark.parametrize("text", [False, True])
def test_a_constant_in_a_function_is_one_weight_for_all_calls(graph, tmp_path, text):
    scale = graph.function("scale", lambda v: [v * graph.constant([2.0, 3.0], "w")], 1)
    once = graph.op("PartitionedCall", graph.placeholder("x"), f=scale)
    graph.output("y", graph.op("PartitionedCall", once, f=scale))
    path = graph.save(tmp_path / "model", text=text)
    model = jaxops.load(path)
    assert list(model.params) == ["scale/w"]
    model.save(path, {"scale/w": jnp.array([4.0, 5.0])})
    assert_allclose(jaxops.load(path)({"x": np.ones(2)})["y:0"], [16, 25])


def test_names_with_and_without_an_index(dense, load):
    model = load()
    assert (list(model.inputs), list(model.outputs)) == (["x:0"], ["y:0"])
    assert model.inputs["x:0"][:2] == ((None, 2), np.float32)
    assert set(load(outputs=["y", "product:0"])({"x:0": X.tolist()})) == {"y", "product:0"}
    assert_allclose(load(inputs=["product"])({"product": X})["y:0"], 2 * X)


def test_default_outputs_are_all_that_nothing_consumes(graph, load):
    x = graph.placeholder("x")
    graph.placeholder("unused")
    graph.op("TopKV2", x, 1, name="top")
    graph.op("Unpack", x, name="row", num=2)
    graph.op("NoOp", name="init")
    assert list(load().outputs) == ["top:0", "top:1", "row:0", "row:1"]


def test_a_placeholder_with_a_default_may_be_fed(graph, load):
    graph.output("y", graph.op("PlaceholderWithDefault", 0.5, name="rate", dtype=np.float32) * 2.0)
    model = load()
    assert (model({})["y:0"], model({"rate": 2})["y:0"]) == (1, 4)


def test_old_graphs_write_an_unknown_shape_as_a_scalars(graph, load):
    graph.message.versions.producer = 21
    graph.output("y", graph.placeholder("x", shape=()))
    assert_array_equal(load()({"x": X})["y:0"], X)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3)])
def test_a_placeholder_of_unknown_rank_is_reduced_over_all_axes(graph, load, shape):
    x = graph.placeholder("x")
    graph.output("y", graph.op("Sum", x, graph.op("Range", 0, graph.op("Rank", x), 1)))
    assert load()({"x": np.ones(shape)})["y:0"] == np.prod(shape)


def test_weights_are_the_constants_that_were_variables(graph, load):
    x = graph.placeholder("x") * graph.weight("gain", 2.0) + graph.constant([1.0, 2.0], "pixel")
    x = x + graph.op("GatherV2", graph.constant(KERNEL.T, "embedding_lookup/12"), 0, 0)
    x = x * graph.op("Identity", graph.constant([1.0, 2.0], "unknown"), name="a/ReadVariableOp")
    graph.output("y", graph.op("Tile", x - graph.weight("bn/moving_mean", [0.0, 1.0]), [2]))
    model = load()
    assert set(model.params) == {"gain", "embedding_lookup/12", "unknown"}
    assert set(model.state) == {"bn/moving_mean"}


def test_without_traces_of_variables_arrays_are_weights(graph, load):
    x = graph.placeholder("x") @ graph.constant(KERNEL, "kernel") + graph.constant([1.0], "bias")
    graph.output("y", x * 0.5 + graph.constant(np.zeros(3, np.float32), "state/zeros"))
    assert set(load().params) == {"kernel", "bias"}


@pytest.mark.parametrize("fused", [False, True])
def test_batch_statistics_are_state_whatever_their_names(graph, load, fused):
    x = graph.placeholder("x")
    scale, offset, mean, variance = (graph.weight(name, [1.0, 2.0]) for name in "abcd")
    if fused:
        y = graph.op("FusedBatchNormV3", x, scale, offset, mean, variance, is_training=False)
    else:
        factor = graph.op("Rsqrt", variance + 0.001) * scale
        y = x * factor + (offset - mean * factor)
    graph.output("y", y)
    model = load()
    assert (set(model.params), set(model.state)) == ({"a", "b"}, {"c", "d"})


def test_a_missing_op_can_be_supplied(graph, load):
    graph.output("y", graph.op("Shift", graph.placeholder("x"), by=2.0, T=np.float32, _note="a"))
    with pytest.raises(jaxops.UnsupportedOpError, match=r"Shift.*ops="):
        load()
    assert load(ops={"Shift": lambda x, *, by: x + by})({"x": 1.0})["y:0"] == 3


def test_a_call_that_is_overridden_is_not_inlined(graph, load):
    graph.function("Swish", lambda v: [graph.op("Missing", v)], 1)
    graph.output("y", graph.op("Swish", graph.placeholder("x")))
    assert_allclose(load(ops={"Swish": jax.nn.swish})({"x": X})["y:0"], jax.nn.swish(X))


def test_many_calls_trace_once(graph, load):
    traces = []
    graph.output("y", graph.op("Count", graph.placeholder("x")))
    model = load(ops={"Count": lambda x: traces.append(x) or x + 1})
    assert [model({"x": np.float32(k)})["y:0"] for k in range(1000)][-1] == 1000
    assert len(traces) == 1


def test_a_chain_deeper_than_pythons_stack(graph, load):
    value = graph.placeholder("x")
    for _ in range(3000):
        value = graph.op("Neg", graph.op("Identity", value))
    graph.message.node.reverse()
    assert load(outputs=[value.node]).apply({}, {"x": np.float32(2)})[value.node] == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("DT_FLOAT float_val: 1.5", np.float32([1.5, 1.5, 1.5])),
        ("DT_FLOAT float_val: [1, 2]", np.float32([1, 2, 2])),
        ("DT_DOUBLE", np.zeros(3)),
        ("DT_INT8 int_val: [-1, 2, 3]", np.int8([-1, 2, 3])),
        ("DT_UINT64 uint64_val: [1, 18446744073709551615]", np.uint64([1, 2**64 - 1, 2**64 - 1])),
        ("DT_BOOL bool_val: [false, true]", np.array([False, True, True])),
        ("DT_HALF half_val: 15360", np.ones(3, np.float16)),
        ("DT_BFLOAT16 half_val: 16256", np.ones(3, jnp.bfloat16)),
        ("DT_COMPLEX64 scomplex_val: [1, 2, 3, 4]", np.complex64([1 + 2j, 3 + 4j, 3 + 4j])),
        ("DT_STRING string_val: ['a', 'b']", np.array([b"a", b"b", b"b"], object)),
    ],
)
def test_listed_values_repeat_their_last(text, expected):
    text = f"dtype: {text} tensor_shape {{ dim {{ size: 3 }} }}"
    tensor = parse_text(text.encode(), "TensorProto", "a test")
    assert_array_equal(decode_tensor(tensor, jaxops.Limits()), expected, strict=True)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    arrays.arrays(
        arrays.floating_dtypes(endianness="=") | arrays.integer_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_tensor_is_read_bit_for_bit(value):
    graph = Builder()
    graph.constant(value, "c")
    node = message_class("NodeDef").FromString(graph.node("c").SerializeToString())
    read = decode_attributes(node.attr)["value"]
    assert (read.dtype, read.shape, read.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_attributes_become_python_values(graph):
    given = {"s": "SAME", "ints": [1, 2], "none": [], "Tout": np.int64, "Truncate": False}
    graph.op("A", name="a", **given, shape=Shape((None, 2)), f=Function("g"), T=np.int8, N=2, _x=1)
    expected = given | {"ints": (1, 2), "none": (), "shape": (None, 2), "f": "g"}
    assert decode_attributes(graph.node("a").attr) == expected
