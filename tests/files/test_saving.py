"""Saving writes the weights that it is given, where it is told to, and changes nothing else."""

import copy
import os
import shutil
import stat

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper

import jaxops
from tests.files.models import A, B, X, as_lists, contents, heads, put, tuned, two_heads, weights
from tests.onnx.models import normal, parse, save
from tests.tensorflow.builder import Builder

FILES = ["frozen", "samediff", "onnx", "onnx with data"]
KINDS = [*FILES, "saved_model_v2", "checkpoint"]


def assert_heads(path, step=0):
    assert_allclose(heads(path), [X @ (A + step), X @ (B + step)], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_copy_saves_the_weights_it_is_given(tmp_path, kind):
    model = copy.deepcopy(jaxops.load(put(kind, tmp_path / "model")))
    model.save(tmp_path / "tuned", tuned(model))
    assert weights(tmp_path / "tuned") == as_lists(tuned(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tilde_is_expanded_as_on_loading(tmp_path, monkeypatch, kind):
    put(kind, tmp_path / "home" / "model")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model = jaxops.load("~/model")
    model.save("~/model", tuned(model))
    assert os.listdir(tmp_path) == ["home"]
    assert weights(tmp_path / "home" / "model") == as_lists(tuned(model))


@pytest.mark.parametrize("kind", KINDS)
def test_files_keep_their_permissions(tmp_path, kind):
    model = jaxops.load(path := put(kind, tmp_path / "model"))
    for file in tmp_path.rglob("*"):
        file.chmod(0o700 if file.is_dir() else 0o640)
    model.save(path, tuned(model))
    assert {stat.S_IMODE(f.stat().st_mode) for f in tmp_path.rglob("*") if f.is_file()} == {0o640}


@pytest.mark.parametrize("kind", FILES)
def test_a_model_in_one_file_does_not_take_the_place_of_a_folder(tmp_path, kind):
    model, before = jaxops.load(put(kind, tmp_path / "model")), contents(tmp_path)
    with pytest.raises(ValueError, match="names a folder"):
        model.save(f"{tmp_path}/tuned/", {})
    with pytest.raises(FileExistsError, match="not a file"):
        model.save(tmp_path, {})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("move", [os.rename, shutil.copy, os.link])
def test_a_data_file_that_another_onnx_model_reads_is_left_alone(tmp_path, move):
    path = two_heads(tmp_path / "model.onnx", "model.onnx.data")
    move(path, tmp_path / "base")
    model = jaxops.load(tmp_path / "base")
    for _ in range(2):
        model.save(path, tuned(model))
        assert_heads(tmp_path / "base")
        assert_heads(path, 1)
        assert len(os.listdir(tmp_path)) == 4


def test_a_file_that_only_has_the_name_of_a_data_file_is_left_alone(tmp_path):
    model = jaxops.load(two_heads(tmp_path / "model.onnx", "weights.bin"))
    (tmp_path / "tuned.onnx.data").write_text("the only copy")
    model.save(tmp_path / "tuned.onnx", tuned(model))
    assert (tmp_path / "tuned.onnx.data").read_text() == "the only copy"
    assert_heads(tmp_path / "tuned.onnx", 1)


def test_a_link_to_an_onnx_model_follows_it(tmp_path):
    model = jaxops.load(path := two_heads(tmp_path / "model.onnx", "model.onnx.data"))
    (tmp_path / "latest.onnx").symlink_to("model.onnx")
    model.save(path, tuned(model))
    assert sorted(os.listdir(tmp_path)) == ["latest.onnx", "model.onnx", "model.onnx.data"]
    assert_heads(tmp_path / "latest.onnx", 1)


def test_an_onnx_model_is_not_saved_over_its_own_data(tmp_path):
    model = jaxops.load(two_heads(tmp_path / "model.onnx", "weights.bin"))
    with pytest.raises(FileExistsError, match="holds the weights"):
        model.save(tmp_path / "weights.bin", {})
    assert_heads(tmp_path / "model.onnx")


def test_unused_external_weights_come_only_from_the_file_that_was_loaded(tmp_path):
    path = two_heads(tmp_path / "model.onnx", "model.onnx.data")
    first, second = (jaxops.load(path, outputs=["y"]) for _ in range(2))
    for _ in range(2):
        first.save(path, first.params)
    assert_heads(path)
    with pytest.raises(jaxops.ModelError, match=r"'b'.*changed since.*Load the model again"):
        second.save(tmp_path / "second.onnx", second.params)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]


def test_an_onnx_file_differs_only_in_the_values_that_changed(tmp_path):
    def build(w):
        text = "g (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) y = MatMul(h, v) }"
        proto = parse(text, w=w, v=normal(64, 64, seed=1))
        proto.graph.initializer[0].doc_string = "the first layer"
        helper.set_model_props(proto, {"author": "someone"})
        return proto

    model = jaxops.load(save(build(normal(64, 64)), tmp_path))
    model.save(tmp_path / "tuned.onnx", {"w": normal(64, 64).T})
    assert (tmp_path / "tuned.onnx").read_bytes() == build(normal(64, 64).T).SerializeToString()


def test_long_lists_of_values_keep_them(tmp_path):
    w, graph = normal(100, 100), Builder()
    graph.output("y", graph.placeholder("x") * graph.weight("w", w))
    tensor = graph.node("w").attr["value"].tensor
    tensor.ClearField("tensor_content")
    tensor.float_val.extend(w.ravel().tolist())
    proto = parse("g (float[100, 100] x) => (float[100, 100] y) { y = Mul(x, w) }")
    proto.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, w.shape, w))
    for path in (graph.save(tmp_path / "model.pb"), save(proto, tmp_path)):
        jaxops.load(path).save(path, {})
        assert weights(path) == {"w": w.tolist()}


def test_float64_keeps_its_unchanged_bits_throughout_a_large_weight(tmp_path):
    w = np.random.default_rng(0).normal(size=(300, 300))
    proto = parse("g (double[300, 300] x) => (double[300, 300] y) { y = Mul(x, w) }", w=w)
    with jax.enable_x64(False), pytest.warns(UserWarning, match="float64"):
        model = jaxops.load(save(proto, tmp_path))
        model.save(tmp_path / "tuned.onnx", {"w": model.params["w"].at[-1, 3].set(1)})
    w[-1, 3] = 1
    assert onnx.load(tmp_path / "tuned.onnx").graph.initializer[0].raw_data == w.tobytes()


@pytest.mark.parametrize(
    "name", ["variables/best.index", "assets/labels.txt", "assets/words.txt", "README"]
)
def test_what_was_put_in_a_saved_models_folder_since_loading_stays(tmp_path, name):
    folder = put("saved_model_v2", tmp_path / "model")
    (folder / "assets").mkdir(exist_ok=True)
    (folder / "assets" / "words.txt").write_text("one two")
    model = jaxops.load(folder)
    (folder / name).write_text("the only copy")
    for _ in range(2):
        model.save(folder, tuned(model))
        assert (folder / name).read_text() == "the only copy"


@pytest.mark.parametrize("name", ["tfhub_module.pb", "debug/saved_model_debug_info.pb"])
def test_a_saved_models_descriptions_go_with_it(tmp_path, name):
    folder = put("saved_model_v2", tmp_path / "model")
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(b"\x08\x03")
    jaxops.load(folder).save(tmp_path / "tuned", {})
    assert (tmp_path / "tuned" / name).read_bytes() == b"\x08\x03"


def test_a_saved_model_takes_the_place_of_all_of_an_earlier_one(tmp_path):
    model = jaxops.load(put("saved_model_v1", tmp_path / "source"))
    model.save(put("max_shard_size", tmp_path / "used"), {})
    model.save(tmp_path / "fresh", {})
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")


def test_variables_that_are_a_link_to_another_models_are_left_alone(tmp_path):
    base, alias = (put("saved_model_v2", tmp_path / name) for name in ("base", "alias"))
    shutil.rmtree(alias / "variables")
    (alias / "variables").symlink_to(base / "variables")
    model, before = jaxops.load(alias), contents(tmp_path)
    with pytest.raises(FileExistsError, match="link to a folder"):
        model.save(alias, tuned(model))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("inside", ["", "checkpoint"])
def test_a_training_folder_keeps_its_list_of_checkpoints(tmp_path, inside):
    folder = put("run", tmp_path / "run")
    model, before = jaxops.load(folder / "model.ckpt-1"), contents(folder)
    model.save(folder / inside, tuned(model))
    after = contents(folder)
    assert after["checkpoint"] == before["checkpoint"].replace(b"ckpt-2", b"ckpt-1", 1)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if "ckpt-2" in name)
    assert weights(folder) == as_lists(tuned(model))


@pytest.mark.parametrize(
    ("kind", "message"), [("run", "earlier checkpoint"), ("saved_model_v2", "would hide")]
)
def test_a_checkpoint_is_refused_a_folder_in_which_it_would_clash(tmp_path, kind, message):
    model = jaxops.load(put("run", tmp_path / "source") / "model.ckpt-1")
    folder = put(kind, tmp_path / "other")
    before = contents(folder)
    with pytest.raises(FileExistsError, match=message):
        model.save(folder, tuned(model))
    assert contents(folder) == before


def test_checkpoints_that_share_a_graph_still_load_beside_a_saved_one(tmp_path):
    folder = put("run", tmp_path / "run")
    (folder / "model.ckpt-2.meta").unlink()
    model = jaxops.load(folder / "model.ckpt-2")
    model.save(folder / "tuned", tuned(model))
    assert weights(folder / "model.ckpt-2") == as_lists(model.params)


@pytest.mark.parametrize("name", ["tuned/", "tuned.v2/"])
def test_a_checkpoint_goes_inside_a_path_that_ends_in_a_slash(tmp_path, name):
    model = jaxops.load(put("run", tmp_path / "run") / "model.ckpt-2")
    model.save(f"{tmp_path}/{name}", tuned(model))
    assert sorted(os.listdir(tmp_path)) == ["run", name[:-1]]
    assert weights(tmp_path / name) == as_lists(tuned(model))
