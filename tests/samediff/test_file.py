"""Files as ND4J writes them, damaged ones, and saving."""

import os
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jaxops
from jaxops import Limits, ModelError
from jaxops.formats.samediff import _flatbuffer
from jaxops.formats.samediff._arrays import read_array, write_array
from jaxops.formats.samediff._flatbuffer import decode, encode
from jaxops.nd4j import DataType, DynamicCustomOp, SameDiff
from tests.nd4j.references import close, convolve, normal
from tests.samediff.test_stored_graph import PATH

A = np.arange(6, dtype=np.float32).reshape(2, 3)


def raw(data):
    return np.frombuffer(data, np.uint8)


def named(records, name):
    return next(record for record in records if record["name"] == name)


@pytest.fixture
def edited(tmp_path):
    """Saves a graph, lets `edit` change its tables, and gives the path."""

    def save(edit, build=lambda sd: sd.nn.tanh("y", sd.var("a", A))):
        build(sd := SameDiff.create())
        sd.save(path := tmp_path / "graph é.ZIP")
        edit(graph := decode(path.read_bytes()))
        path.write_bytes(encode(graph))
        return path

    return save


@given(
    st.sampled_from([t.dtype for t in DataType if t not in (DataType.UTF8, DataType.BOOL)]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    st.randoms(),
)
def test_an_array_keeps_every_bit(dtype, shape, random):
    array = (
        np.frombuffer(random.randbytes(int(np.prod(shape)) * dtype.itemsize), dtype)
        .reshape(shape)
        .T
    )
    again = read_array(write_array(array), Limits())
    assert (again.dtype, again.shape, again.tobytes()) == (dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("info", "data", "code", "expected"),
    [
        ([2, 2, 3, 1, 2, 8192, 1, 102], A.astype(">f4").tobytes("F"), 5, A),
        ([1, 1, 1, 2048, 1, 99], b"\x3f\xc0", 17, np.array([1.5], jnp.bfloat16)),
        ([1, 3, 1, 524288, 1, 99], b"\x00\x01\x02", 1, [False, True, False]),
        ([0, 8200, 1, 99], b"", 5, []),
        (
            [1, 2, 1, 1048576, 1, 99],
            np.array([0, 1, 3], "<i8").tobytes() + b"abc",
            50,
            [b"a", b"bc"],
        ),
        ([0, 1048576, 1, 99], np.array([1, 0, 2], ">i8").tobytes() + b"ab", 50, b"ab"),
    ],
)
def test_nd4js_own_layouts(info, data, code, expected):
    record = {"shape": info, "buffer": raw(data), "dtype": code, "byteOrder": 1}
    assert read_array(record, Limits()).tolist() == np.asarray(expected).tolist()


def array_of(graph):
    return named(graph["variables"], "a")["ndarray"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: array_of(g).update(shape=[2, 2**24, 2**24, 2**24, 1, 8192, 1, 99]), "max_bytes"),
        (lambda g: array_of(g).update(buffer=raw(b"1234")), "variable 'a': 4 bytes are too few"),
        (lambda g: array_of(g).update(shape=[2, 2]), "does not describe"),
        (lambda g: g["variables"][0].update(dtype=15), "15 is not the code"),
        (lambda g: g["variables"][0].pop("id"), "it has no 'id'"),
        (lambda g: g["variables"][0].pop("ndarray"), "'a'.* has no value"),
        (lambda g: g["variables"].append(g["variables"][0]), "another variable"),
        (lambda g: g["nodes"][0].update(inputPaired=[{"first": 9}]), r"node 'tanh'.*id \(9, 0\)"),
        (lambda g: g["nodes"][0].update(inputPaired=[]), "at least 1 inputs"),
        (lambda g: g["nodes"][0].update(inputPaired=[{"first": 1}]), "cycle"),
        (lambda g: g["nodes"][0].update(outputNames=["a"]), "output 'a'"),
    ],
)
def test_damage_is_named(edited, edit, message):
    with pytest.raises(ModelError, match=message):
        jaxops.load(edited(edit), outputs=["y"])


@pytest.mark.parametrize(
    "edit",
    [
        lambda g: g.update(lossVariables=["a"]),
        lambda g: g.update(trainingConfig="{"),
        lambda g: g.update(trainingConfig="[" * 100_000),
        lambda g: g.update(updaterState=[{"paramName": "a"}]),
    ],
)
def test_damaged_training_data(edited, edit):
    with pytest.raises(ModelError, match="damaged"):
        SameDiff.load(edited(edit), True)


@pytest.mark.parametrize(
    "build",
    [
        lambda sd: sd.fill("y", [2**24, 2**24], DataType.FLOAT, 1),
        lambda sd: sd.tile("y", sd.var(A), 2**24, 2**24),
        lambda sd: sd.range("y", 0, 2**48, 1, DataType.FLOAT),
        lambda sd: sd.math.eye("y", 2**24),
        lambda sd: sd.oneHot("y", sd.constant([1]), 2**48),
    ],
)
def test_a_petabyte_is_refused_before_it_is_built(edited, build):
    with pytest.raises(ModelError, match="max_bytes"):
        jaxops.load(edited(lambda _: None, build))({})


def test_tables_that_point_at_the_same_bytes_cannot_multiply(tmp_path, monkeypatch):
    build, built = _flatbuffer._build, {}

    def shared(builder, kind, value):
        if id(value) not in built:
            built[id(value)] = build(builder, kind, value)
        return built[id(value)]

    monkeypatch.setattr(_flatbuffer, "_build", shared)
    monkeypatch.setattr(_flatbuffer, "_room", lambda _: 0)  # measuring would expand it too
    (tmp_path / "bomb.fb").write_bytes(
        encode({"nodes": [{"outputNames": ["n" * 10_000] * 10_000}] * 10_000})
    )
    with pytest.raises(ModelError, match="far more data than it holds"):
        jaxops.load(tmp_path / "bomb.fb")


def test_the_node_limit():
    with pytest.raises(ModelError, match="max_nodes"):
        SameDiff.load(PATH, limits=Limits(max_nodes=5))


@pytest.mark.parametrize("load", [jaxops.load, SameDiff.load])
def test_later_containers_and_cut_files_are_named(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "a", "w") as archive:
        archive.writestr("model.sdnb", b"SDNB")
    (tmp_path / "b").write_bytes(b"SDNB" + bytes(28))
    (tmp_path / "c").write_bytes(PATH.read_bytes()[:900])
    for name, message in zip("abc", (r"\.sdz", r"\.sdnb", "cut short")):
        with pytest.raises(ModelError, match=message):
            load(tmp_path / name)


def test_a_legacy_op_is_found_by_number_and_an_unknown_one_can_be_supplied(edited, tmp_path):
    close(jaxops.load(edited(lambda g: g["nodes"][0].pop("opName")))({})["y"], np.tanh(A))
    path = edited(
        lambda g: g["nodes"][0].update(opName="novel", opType=21, opNum=5, extraParams=[3])
    )
    SameDiff.load(path).save(tmp_path / "again.fb")
    assert decode((tmp_path / "again.fb").read_bytes())["nodes"][0]["opNum"] == 5
    with pytest.raises(jaxops.UnsupportedOpError, match="'novel'"):
        jaxops.load(path)
    close(jaxops.load(path, ops={"novel": lambda x, t_args: x * t_args[0]})({})["y"], 3 * A)


def test_a_saved_sconv2d_drops_its_pointwise_weights_as_nd4j_does(edited, tmp_path):
    x, depth = normal(1, 4, 4, 1), normal(2, 2, 1, 2)

    def build(sd):
        op = DynamicCustomOp(
            "conv2d", sd, [sd.var(array) for array in (x, depth, normal(1, 1, 2, 2))]
        )
        op.addIArgument(2, 2, 1, 1, 0, 0, 1, 1, 0, 1)
        op.outputVariables("y")

    sd = SameDiff.load(edited(lambda g: g["nodes"][0].update(opName="sconv2d"), build))
    sd.save(tmp_path / "again.fb")
    expected = convolve(x, depth, (1, 1), (0, 0), (1, 1), False)
    close(sd.outputSingle({}, "y"), expected)
    close(jaxops.load(tmp_path / "again.fb")({})["y"], expected)


def test_in_a_frozen_graph_the_weights_are_the_constants_that_were_weights(edited):
    def build(sd):
        x = sd.constant("kernel", A) * sd.constant("multiply/y", 2.0) + sd.constant("Variable", 1.0)
        x.sub(sd.constant("bn/moving_mean", A)).reshape(sd.constant("shape", [6]))

    model = jaxops.load(edited(lambda _: None, build))
    assert (set(model.params), set(model.state)) == ({"kernel", "Variable"}, {"bn/moving_mean"})


def test_an_assertion_raises_when_its_condition_is_known(edited):
    def build(sd):
        check = DynamicCustomOp("Assert", sd, [sd.placeHolder("ok", DataType.BOOL)])
        check.outputVariables("checked")
        sd.var("a", A).neg("y")

    model = jaxops.load(edited(lambda g: g["nodes"][1].update(controlDeps=["checked"]), build))
    close(model.apply(model.params, {"ok": True})["y"], -A)
    with pytest.raises(ModelError, match="assertion failed"):
        model.apply(model.params, {"ok": False})


def test_float64_survives_a_run_in_float32_and_training_data_survives_model_save(tmp_path):
    sd, third = SameDiff.create(), np.array([1 / 3, 2 / 3])
    sd.var("a", third).neg()
    sd.save(tmp_path / "wide.fb")
    with pytest.warns(UserWarning, match="float64"):
        model = jaxops.load(tmp_path / "wide.fb")
    model.save(tmp_path / "wide.fb", {"a": model.params["a"].at[1].set(5)})
    assert SameDiff.load(tmp_path / "wide.fb").getVariable("a").getArr().tolist() == [1 / 3, 5]

    model = jaxops.load(PATH)
    model.save(tmp_path / "same.fb", model.params)
    np.testing.assert_equal(
        *(
            [
                decode(path.read_bytes())[key]
                for key in ("trainingConfig", "updaterState", "lossVariables")
            ]
            for path in (PATH, tmp_path / "same.fb")
        )
    )


def test_a_node_is_never_saved_under_the_name_of_anothers_variable(tmp_path):
    sd = SameDiff.create()
    sd.math.exp("neg", sd.var(A).neg("y"))
    sd.save(tmp_path / "names.fb")
    assert [node["name"] for node in decode((tmp_path / "names.fb").read_bytes())["nodes"]] == [
        "neg_1",
        "exp",
    ]
    close(jaxops.load(tmp_path / "names.fb")({})["neg"], np.exp(-A))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    (path := tmp_path / "kept.fb").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match="No space"):
        SameDiff.load(PATH).save(path, True)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
