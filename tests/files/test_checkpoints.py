"""Checkpoints as TensorFlow divides and compresses them. It wrote the fixtures, and its outputs."""

import itertools
import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops.formats.tensorflow._messages import message_class
from jaxops.formats.tensorflow._table import checksum, read_table, write_table
from tests.files.models import FIXTURES, contents, put, tuned
from tests.files.test_interruptions import remains_of

X = {"x": np.float32([1, 2])}
INDEX = "variables/variables.index"
# The output, and how much it grows when the weights are doubled.
OUTPUTS = {
    "snappy_index": ([1, 128], 64),
    "one_part": ([2, 8, 14, 20], 2),
    "sharded": ([2, 8, 14, 20], 2),
    "whole_read_sliced": ([2, 8, 14, 20], 2),
    "max_shard_size": (np.arange(256).reshape(128, 2) @ X["x"], 2),
}


def doubled(model):
    return {name: 2 * value for name, value in model.params.items()}


@pytest.mark.parametrize("name", OUTPUTS)
def test_it_loads_and_is_saved_back(name, tmp_path):
    model, (expected, factor) = jaxops.load(FIXTURES / name, outputs=["y"]), OUTPUTS[name]
    assert_allclose(model(X)["y"], expected)
    model.save(tmp_path / "tuned", doubled(model))
    saved = jaxops.load(tmp_path / "tuned", outputs=["y"])
    assert_allclose(saved(X)["y"], factor * np.array(expected))


@pytest.mark.parametrize("name", ["one_part", "sharded", "whole_read_sliced"])
def test_each_element_is_one_weight(name):
    assert sum(w.size for w in jaxops.load(FIXTURES / name, outputs=["y"]).params.values()) == 8


def test_one_part_of_a_whole_tensor_is_saved_without_the_other(tmp_path):
    model = jaxops.load(FIXTURES / "whole_read_sliced", outputs=["y"])
    model.save(tmp_path / "tuned", {"w/part_1": np.zeros((2, 2), np.float32)})
    assert_allclose(jaxops.load(tmp_path / "tuned", outputs=["y"])(X)["y"], [2, 8, 0, 0])


def test_frozen_keras_3_layers_are_state():
    model = jaxops.load(FIXTURES / "keras_frozen")
    assert sorted(model.params) == ["net/head/bias", "net/head/kernel"]
    assert sorted(model.state) == ["net/base/bias", "net/base/kernel"]


def with_index(tmp_path, name, change):
    """A copy of a fixture, in which `change` has edited the rows of the index."""
    folder = put(name, tmp_path / "model")
    rows = dict(read_table((folder / INDEX).read_bytes()))
    change(rows)
    (folder / INDEX).write_bytes(write_table(sorted(rows.items())))
    return folder


def header(**fields):
    return {b"": message_class("BundleHeaderProto")(**fields).SerializeToString()}


def test_a_shard_that_holds_nothing_may_be_missing(tmp_path):
    folder = with_index(tmp_path, "one_part", lambda rows: rows.update(header(num_shards=2)))
    (data,) = folder.glob("variables/*.data-*")
    data.rename(data.with_suffix(".data-00000-of-00002"))
    assert_allclose(jaxops.load(folder)(X)["y"], [2, 8, 14, 20])


def test_a_key_may_be_long(tmp_path):
    folder = with_index(tmp_path, "one_part", lambda rows: rows.update({b"v" * 9000: rows[b"w"]}))
    assert_allclose(jaxops.load(folder)(X)["y"], [2, 8, 14, 20])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.update(header(num_shards=2, endianness=1)), "big-endian"),
        (lambda rows: rows.pop(sorted(rows)[1]), "only some of its slices"),
    ],
)
def test_a_valid_checkpoint_that_cannot_be_used_is_not_called_damaged(tmp_path, change, message):
    with pytest.raises(jaxops.ModelError, match=f"cannot be read.*{message}"):
        jaxops.load(with_index(tmp_path, "max_shard_size", change))


def test_a_damaged_slice_is_reported(tmp_path):
    folder = put("max_shard_size", tmp_path / "model")
    file = folder / "variables/variables.data-00001-of-00002"
    file.write_bytes(b"\1" + file.read_bytes()[1:])
    with pytest.raises(jaxops.ModelError, match=r"'w'.*damaged.*checksum"):
        jaxops.load(folder)


@pytest.mark.parametrize(
    ("start", "message"), [(b"\xff\xff\xff\xff\x0f", "claims more"), (b"\x40\xff\xff", "garbled")]
)
def test_a_compressed_block_is_checked_even_if_its_checksum_matches(tmp_path, start, message):
    folder = put("snappy_index", tmp_path / "model")
    table = (folder / INDEX).read_bytes()

    def sealed(block):
        return block + struct.pack("<I", checksum(block))

    end = next(n for n in range(1, len(table)) if table.startswith(sealed(table[:n])))
    (folder / INDEX).write_bytes(sealed(start + table[len(start) : end]) + table[end + 4 :])
    with pytest.raises(jaxops.ModelError, match=f"damaged.*{message}"):
        jaxops.load(folder)


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.mark.peer
@pytest.mark.parametrize("name", OUTPUTS)
def test_tensorflow_reads_what_is_saved(tf, name, tmp_path):
    model = jaxops.load(FIXTURES / name, outputs=["y"])
    model.save(tmp_path / "tuned", doubled(model))
    (old,), (new,) = (folder.rglob("*.index") for folder in (FIXTURES / name, tmp_path))
    old, new = (tf.train.load_checkpoint(str(index.with_suffix(""))) for index in (old, new))
    assert new.get_variable_to_shape_map() == old.get_variable_to_shape_map()
    for key, dtype in old.get_variable_to_dtype_map().items():
        assert_array_equal(new.get_tensor(key), old.get_tensor(key) * (1 + dtype.is_floating))


@pytest.mark.peer
def test_graph_and_checkpoint_may_divide_a_variable_in_any_two_ways(tf, tmp_path):
    v1, value = tf.compat.v1, np.arange(7 * 130 * 2, dtype=np.float32).reshape(7, 130, 2)
    divisions = {"whole": None, "rows": (3, 1, 1), "columns": (1, 4, 1), "one": (1, 1, 1)}
    for name, counts in divisions.items():
        with tf.Graph().as_default(), v1.Session() as session:
            partitioner = counts and (lambda shape, dtype, counts=counts: counts)
            w = v1.get_variable("w", initializer=tf.constant(value), partitioner=partitioner)
            tf.identity(tf.convert_to_tensor(w), name="y")
            session.run(v1.global_variables_initializer())
            v1.train.Saver().save(session, str(tmp_path / name / "model"))
    for graph, stored in itertools.product(divisions, repeat=2):
        folder = shutil.copytree(tmp_path / stored, tmp_path / f"{graph} from {stored}")
        shutil.copy(tmp_path / graph / "model.meta", folder)
        model = jaxops.load(folder, outputs=["y"])
        assert_array_equal(model({})["y"], value)
        last = max(model.params)
        params = model.params | {last: -model.params[last]}
        model.save(folder, params)
        saved = tf.train.load_variable(str(folder / "model"), "w")
        assert_array_equal(saved, model.apply(params, {})["y"])


def visible(folder):
    """What a reader can meet: the files outside the scratch folder, and the link that they use."""
    files = contents(folder).items()
    return {name: data for name, data in files if ".saving" not in name or name.endswith("current")}


@pytest.mark.peer
def test_tensorflow_loads_what_a_killed_save_leaves(tf, tmp_path):
    model, path = jaxops.load(FIXTURES / "sharded"), put("max_shard_size", tmp_path / "work" / "m")
    results, states = [], remains_of(lambda: model.save(path, tuned(model)), path.parent)
    for _, (remains, *_) in itertools.groupby(states, visible):
        loaded = tf.saved_model.load(str(remains / "m"))
        results.append(loaded.signatures["serving_default"](**X)["y"].numpy().tolist())
    expected = [OUTPUTS["max_shard_size"][0].tolist(), [5, 11, 17, 23]]
    assert [result for result, _ in itertools.groupby(results)] == expected
