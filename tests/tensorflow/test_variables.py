"""SavedModels and checkpoints that TensorFlow wrote, and the ops on their variables."""

import os
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops

KERNEL = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
BIAS = np.float32([1, -1, 0.5])
X = np.float32([[1, 2, 3, 4], [0, -1, 0, 1]])
Y = X @ KERNEL + BIAS
KINDS = ["saved_model_v1", "saved_model_v2", "checkpoint"]
DATA = "variables/variables.data-00000-of-00001"


def run(path, **options):
    model = jaxops.load(path, **options)
    (name,) = model.inputs
    (result,) = model({name: X}).values()
    return result


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def doubled(model):
    return {name: 2 * value for name, value in model.params.items()}


@pytest.mark.parametrize(
    "path",
    [
        *KINDS,
        "saved_model_v1/saved_model.pbtxt",
        "saved_model_v2/saved_model.pb",
        "checkpoint/checkpoint",
        "checkpoint/model.ckpt-7",
        "checkpoint/model.ckpt-7.meta",
        "checkpoint/model.ckpt-7.index",
        "checkpoint/model.ckpt-7.data-00000-of-00001",
    ],
)
def test_any_part_names_the_model(models, path):
    assert_allclose(run(models / path), Y, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "params"),
    [
        ("saved_model_v1", "features", "scores", {"kernel/part_0", "kernel/part_1", "bias"}),
        ("saved_model_v2", "x", "y", {"dense/kernel", "dense/bias"}),
        ("checkpoint", "x:0", "y:0", {"kernel/part_0", "kernel/part_1", "bias"}),
    ],
)
def test_names(models, kind, inputs, outputs, params):
    model = jaxops.load(models / kind)
    assert (list(model.inputs), list(model.outputs)) == ([inputs], [outputs])
    assert set(model.params) == params


def test_tensor_names_work_beside_a_signatures_keys(models):
    results = jaxops.load(models / "saved_model_v1", outputs=["scores", "product:0"])({"x:0": X})
    assert_allclose(results["scores"] - results["product:0"], [BIAS, BIAS], atol=1e-6)


def test_a_signature_may_feed_an_inner_tensor_under_an_outputs_key(models):
    model = jaxops.load(models / "saved_model_v1", signature="head")
    assert list(model.params) == ["bias"]
    assert_allclose(model({"scores": Y})["scores"], Y + BIAS)


def test_an_unknown_signature_suggests_the_others(models):
    with pytest.raises(jaxops.ModelError, match="'count'"):
        jaxops.load(models / "saved_model_v2", signature="counts")


def test_assignments_in_a_loop_reach_later_reads_and_the_state(models):
    model = jaxops.load(models / "saved_model_v2", signature="count")
    step = jax.jit(lambda state, n: model.apply({}, {"times": n}, state=state, return_state=True))
    _, state = step(model.state, 3)
    results, state = step(state, 4)
    assert (results["before"], results["after"], state["calls"]) == (3, 7, 7)
    model.save(models / "counted", {}, state)
    assert jaxops.load(models / "counted", signature="count")({"times": 1})["after"] == 8


@pytest.mark.parametrize("target", ["elsewhere/new modèle", None])
@pytest.mark.parametrize("kind", KINDS)
def test_save_elsewhere_or_over_the_loaded_model(models, kind, target):
    model, path = jaxops.load(models / kind), models / (target or kind)
    model.save(path, doubled(model))
    assert_allclose(run(path), 2 * Y, rtol=1e-6)
    shutil.rmtree(models)
    model.save(path, model.params)
    assert_allclose(run(path), Y, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_unchanged_weights_are_saved_bit_for_bit(models, kind):
    model = jaxops.load(models / kind)
    model.save(models / "saved", model.params, model.state)
    for file in [*(models / kind).rglob("*.index"), *(models / kind).rglob("*.data-*")]:
        assert (
            models / "saved" / file.relative_to(models / kind)
        ).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("failing_move", [0, 1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupted_save_leaves_the_old_model(models, kind, failing_move, monkeypatch):
    model, before, moves, replace = jaxops.load(models / kind), contents(models), [], os.replace

    def interrupted(source, target):
        moves.append(target)
        if len(moves) == failing_move + 1:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save(models / kind, doubled(model))
    assert contents(models) == before


def test_save_keeps_assets_and_spares_other_files(models):
    source, target = models / "saved_model_v2", models / "saved_model_v1"
    (source / "assets").mkdir(exist_ok=True)
    (source / "assets/vocabulary.txt").write_text("cat")
    (source / "assets/link").symlink_to(models / "make.py")
    (target / "README").write_text("mine")
    model = jaxops.load(source)
    model.save(target, doubled(model))
    assert (target / "assets/vocabulary.txt").read_text() == "cat"
    assert (target / "assets/link").is_symlink()  # what lies outside the model is not copied
    assert (target / "README").read_text() == "mine"
    assert not (target / "saved_model.pbtxt").exists()


def test_save_does_not_replace_a_folder_that_is_not_a_models(models):
    (models / "variables").mkdir()
    with pytest.raises(FileExistsError, match="variables"):
        jaxops.load(models / "saved_model_v2").save(models, {})


@pytest.mark.parametrize("name", ["tuned", "tuned.meta", "tuned.index"])
def test_a_checkpoint_is_saved_under_a_prefix(models, name):
    folder = models / "checkpoint"
    model = jaxops.load(folder / "model.ckpt-7")
    model.save(folder / name, doubled(model))
    assert_allclose(run(folder / "tuned"), 2 * Y, rtol=1e-6)
    assert_allclose(run(folder), Y, rtol=1e-6)  # the record of the training run is left alone


def test_a_checkpoint_folder_that_was_moved_and_saved_its_graph_once(models):
    folder = models / "checkpoint"
    (folder / "model.ckpt-7.meta").rename(folder / "graph.meta")
    (folder / "model.ckpt-1.index").write_bytes(b"older")
    (folder / "checkpoint").write_text('model_checkpoint_path: "C:\\\\runs\\\\model.ckpt-7"')
    assert_allclose(run(folder), Y, rtol=1e-6)
    (folder / "checkpoint").unlink()
    with pytest.raises(jaxops.ModelError, match=r"several checkpoints.*model.ckpt-1"):
        jaxops.load(folder)


def test_files_that_are_links_into_a_cache(models):
    folder, blobs = models / "saved_model_v2", models / "blobs"
    blobs.mkdir()
    for number, file in enumerate(contents(folder)):
        file.symlink_to(file.rename(blobs / str(number)))
    before, model = contents(blobs), jaxops.load(folder / "saved_model.pb")
    model.save(folder, doubled(model))
    assert_allclose(run(folder), 2 * Y, rtol=1e-6)
    assert contents(blobs) == before


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (DATA, lambda data: flip(data, data.index(KERNEL.tobytes())), "dense/kernel.*checksum"),
        (DATA, lambda data: data[:20], "cut short"),
        (DATA, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (DATA, None, "data-00000-of-00001.*missing"),
        ("variables/variables.index", lambda data: flip(data, 30), "index.*checksum"),
        ("variables/variables.index", lambda data: data[:-1], "cut short"),
        ("variables/variables.index", None, "checkpoint.*not beside it"),
        ("saved_model.pb", lambda data: data[:5000], "truncated"),
        ("saved_model.pb", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_saved_model(models, file, change, message):
    path = models / "saved_model_v2" / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(jaxops.ModelError, match=message):
        jaxops.load(models / "saved_model_v2")


def test_another_models_checkpoint(models):
    shutil.rmtree(models / "saved_model_v1/variables")
    shutil.copytree(models / "saved_model_v2/variables", models / "saved_model_v1/variables")
    with pytest.raises(jaxops.ModelError, match="checkpoint holds no value"):
        jaxops.load(models / "saved_model_v1")


@pytest.mark.parametrize("name", ["variables", "variables.index", "old.ckpt"])
def test_weights_without_a_graph(models, name):
    folder = models / "saved_model_v2/variables"
    shutil.copy(folder / "variables.index", folder / "old.ckpt")
    with pytest.raises(jaxops.ModelError, match="weights but no graph"):
        jaxops.load(folder / name)


@pytest.mark.parametrize(
    ("op_type", "operands", "expected"),
    [
        ("Assign", [[5.0, 6.0, 7.0]], [5, 6, 7]),
        ("AssignSubVariableOp", [[1.0, 1.0, 1.0]], [0, 1, 3]),
        ("ScatterAdd", [[0, 0], [1.0, 2.0]], [4, 2, 4]),
        ("ResourceScatterUpdate", [[2], 9.0], [1, 2, 9]),
        ("ResourceScatterDiv", [[1, 2], [2.0, 2.0]], [1, 1, 2]),
        ("ResourceScatterNdMax", [[[0], [2]], [3.0, 3.0]], [3, 2, 4]),
        ("ResourceStridedSliceAssign", [[1], [3], [1], [0.0, 0.0]], [1, 0, 0]),
    ],
)
def test_an_assignment_lies_between_two_reads(graph, load, op_type, operands, expected):
    variable = graph.constant([1.0, 2.0, 4.0], "v")
    before = graph.op("ReadVariableOp", variable, name="before", dtype=np.float32)
    assignment = graph.op(op_type, variable, *operands, after=[before])
    graph.op("ResourceGather", variable, [0, 1, 2], name="after", after=[assignment])
    model = load(outputs=["after", "before"])
    results, state = model.apply(model.params, {}, return_state=True)
    assert_array_equal(results["before"], [1, 2, 4])
    assert_array_equal([results["after"], state["v"]], [expected, expected])
