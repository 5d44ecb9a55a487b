"""Files that are wrong, too large, or damaged at random."""

import contextlib

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import jaxops
from tests import fuzzing
from tests.onnx.models import ints, local_function, normal, one_node, parse, save, tensors
from tests.onnx.test_control_flow import DOUBLING, recurrence
from tests.onnx.test_files import EXTERNAL, dense
from tests.onnx.test_ops import recurrent_inputs

X = normal(2, 3)
HUGE = ints(2**24, 2**24)  # a petabyte of float32


def graph_of(nodes, **options):
    return parse(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", **options)


def test_missing_ops_are_listed_together_and_can_be_supplied(tmp_path):
    path = save(graph_of('a = local.Foo <gain = 2.0, name = "n"> (x) y = local.Bar(a)'), tmp_path)
    with pytest.raises(jaxops.UnsupportedOpError, match=r"'Bar'.*'Foo'.*ops="):
        jaxops.load(path)
    ops = {"Foo": lambda x, *, gain, name: x * gain * len(name), "Bar": lambda x: -x}
    np.testing.assert_array_equal(jaxops.load(path, ops=ops)(X)["y"], -2 * X)


def test_only_what_the_outputs_need_must_be_sound(tmp_path):
    path = save(graph_of("a = Neg(x) b = local.Foo(a) y = Add(b, nowhere)"), tmp_path)
    np.testing.assert_array_equal(jaxops.load(path, outputs=["a"])(X)["a"], -X)


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (graph_of("y = Add(x, nowhere)"), "nothing produces the tensor 'nowhere'"),
        (graph_of("a = Neg(y) y = Neg(a)"), "cycle"),
        (graph_of("y = Neg(x) y = Abs(x)"), "'y' is defined more than once"),
        (graph_of("z = Neg(x)"), "'y'"),
        (graph_of("y = Neg(x, x)"), "2 input"),
        (graph_of("y = Relu <gain = 2.0> (x)"), "no attribute 'gain'"),
        (graph_of("y = Swish <gain = 2.0> (x)", opset=24), "no attribute 'gain'"),
        (graph_of("y = If(x)"), "then_branch"),
        (graph_of('y = Constant <value_string = "a"> ()'), "string"),
        (graph_of("y = Add <broadcast = 1, axis = 0> (x, x)", opset=6), "axis"),
        (graph_of("y = Tile(x, x, x)", opset=5), "opset 5 is not implemented"),
        (graph_of("y = Dropout(x)", opset=6), "opset 6 is not implemented"),
        (graph_of('y = Scan <num_scan_inputs = 1> ("", x)', opset=8), "opset 8 is not implemented"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named_on_loading(proto, message, tmp_path):
    with pytest.raises(jaxops.ModelError, match=message):
        jaxops.load(save(proto, tmp_path))


def test_a_file_cut_short(tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense().SerializeToString()[:-40])
    with pytest.raises(jaxops.ModelError, match="cut short"):
        jaxops.load(tmp_path / "model.onnx")


def test_a_tensor_with_too_few_bytes(tmp_path):
    proto = dense()
    proto.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(jaxops.ModelError, match="tensor 'w'"):
        jaxops.load(save(proto, tmp_path))


def test_a_future_opset_keeps_working(tmp_path):
    model = jaxops.load(save(graph_of("y = Neg(x)", opset=99), tmp_path))
    np.testing.assert_array_equal(model(X)["y"], -X)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_declared_petabyte(sparse, tmp_path):
    proto = graph_of("y = Add(x, w)")
    if sparse:
        parts = tensors(w=np.float32([1]), indices=ints(0))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, HUGE))
    else:
        proto.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=HUGE)
    with pytest.raises(jaxops.ModelError, match="max_bytes"):
        jaxops.load(save(proto, tmp_path))


@pytest.mark.parametrize(
    "proto",
    [
        graph_of("y = ConstantOfShape(n)", n=HUGE),
        graph_of("y = Tile(x, n)", n=HUGE),
        graph_of("y = Expand(x, n)", n=ints(*HUGE, 1, 1)),
        graph_of("y = Pad(x, n)", n=ints(*HUGE, *HUGE)),
        graph_of('y = Resize(x, "", "", n)', n=HUGE),
        graph_of("y = Range(a, b, a)", a=np.float32(1), b=np.float32(1e15)),
        graph_of("y = RandomNormal <shape = [16777216, 16777216]> ()"),
    ],
    ids=lambda proto: proto.graph.node[0].op_type,
)
def test_a_computed_petabyte(proto, tmp_path):
    with pytest.raises(jaxops.ModelError, match="max_bytes"):
        jaxops.load(save(proto, tmp_path))({"x": X}, key=jax.random.key(0))


def chain(levels, calls):
    """Functions of which each calls the next, `calls` times over."""
    functions = [local_function(f"F{levels} (v0) => (v1) {{ v1 = Neg(v0) }}")]
    for k in range(levels):
        body = " ".join(f"v{n + 1} = local.F{k + 1}(v{n})" for n in range(calls))
        functions.append(local_function(f"F{k} (v0) => (v{calls}) {{ {body} }}"))
    return graph_of("y = local.F0(x)", functions="".join(functions))


def test_a_function_that_calls_itself(tmp_path):
    proto = graph_of("y = local.F(x)", functions=local_function("F (a) => (b) { b = local.F(a) }"))
    with pytest.raises(jaxops.ModelError, match="'F' calls itself"):
        jaxops.load(save(proto, tmp_path))


def test_functions_that_expand_to_billions_of_nodes(tmp_path):
    with pytest.raises(jaxops.ModelError, match="max_nodes"):
        jaxops.load(save(chain(10, 10), tmp_path))


def test_the_depth_limit_can_be_raised(tmp_path):
    path = save(chain(40, 1), tmp_path)
    with pytest.raises(jaxops.ModelError, match="max_depth"):
        jaxops.load(path)
    model = jaxops.load(path, limits=jaxops.Limits(max_depth=50))
    np.testing.assert_array_equal(model(X)["y"], -X)


def test_a_thousand_nested_loops(tmp_path):
    def field(number, payload):  # protobuf's own writers refuse to go this deep
        size = len(payload)
        return (
            bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + payload
        )

    graph = b""
    loop = helper.make_node("Loop", ["", "", "x"], ["y"]).SerializeToString()
    body = onnx.AttributeProto(name="body", type=onnx.AttributeProto.GRAPH).SerializeToString()
    for _ in range(1000):
        graph = field(1, loop + field(5, body + field(6, graph)))
    (tmp_path / "model.onnx").write_bytes(graph_of("").SerializeToString() + field(7, graph))
    with pytest.raises(jaxops.ModelError, match="nested"):
        jaxops.load(tmp_path / "model.onnx")


def test_a_long_chain_of_nodes(tmp_path):
    nodes = " ".join(f"v{k + 1} = Identity(v{k})" for k in range(5000))
    model = jaxops.load(save(graph_of(f"v0 = Neg(x) {nodes} y = Neg(v5000)"), tmp_path))
    np.testing.assert_array_equal(model(X)["y"], X)


FUZZED = {
    "loop": (recurrence, {}),
    "while": (lambda: parse(DOUBLING), {}),
    "functions": (lambda: chain(2, 2), {}),
    "external": (dense, EXTERNAL),
    "gru": (lambda: one_node("GRU", *recurrent_inputs("GRU", 1), hidden_size=3), {}),
    "expanded": (lambda: one_node("GroupNormalization", X, X[0], X[1], opset=21, num_groups=1), {}),
}


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("name", FUZZED)
def test_mutations_end_in_a_model_or_a_model_error(name, mutation_count, tmp_path):
    make, options = FUZZED[name]
    path = save(make(), tmp_path, **options)
    for data in fuzzing.mutations(path.read_bytes(), -(-mutation_count // len(FUZZED)), seed=0):
        path.write_bytes(data)
        with contextlib.suppress(jaxops.ModelError):
            assert isinstance(jaxops.load(path), jaxops.Model)
