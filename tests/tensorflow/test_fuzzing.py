"""Damaged files end in a model or a `ModelError`, and damaged weights never in a model."""

import struct
from contextlib import suppress

import jax
import numpy as np
import pytest
from numpy.testing import assert_equal

import jaxops
from jaxops.formats.tensorflow._table import checksum
from tests import fuzzing

pytestmark = pytest.mark.filterwarnings("ignore:The model holds float64")


def count_loads(file, model_path, damaged_copies, check=lambda model: None):
    loaded = 0
    for data in damaged_copies:
        file.write_bytes(data)
        with suppress(jaxops.ModelError):
            check(jaxops.load(model_path))
            loaded += 1
    return loaded


@pytest.mark.parametrize("text", [False, True], ids=["binary", "text"])
def test_graph(graph, tmp_path, text, mutation_count):
    x, w = graph.placeholder("x", shape=(None, 2)), graph.weight("w", [1.0, 2.0])
    array = graph.op("TensorArrayV3", 3, dtype=np.float32)
    halve = graph.function("halve", lambda v: [graph.op("TopKV2", v, 2) * 0.5], 1)

    def body(i, v, flow):
        (v,) = graph.cond(i > 0, lambda: [v * w], lambda: [graph.op("PartitionedCall", v, f=halve)])
        return [i + 1, v, graph.op("TensorArrayWriteV3", array, i, v, flow)]

    *_, flow = graph.while_loop(lambda i, *_: i < 3, body, [0, x, array[1]])
    rows = graph.op("TensorArrayGatherV3", array, [0, 2], flow)
    graph.output(
        "y", graph.functional_while(lambda i, _: i < 2, lambda i, v: [i + 1, v + v], [0, rows])[1]
    )
    file = graph.save(tmp_path / "model", text=text)
    assert jaxops.load(file)({"x": [[2, 1]]})["y:0"].tolist() == [[[4, 2]], [[4, 8]]]

    copies = fuzzing.mutations(file.read_bytes(), mutation_count, seed=0)
    assert count_loads(file, file, copies) < mutation_count


@pytest.mark.parametrize("name", ["saved_model_v2/saved_model.pb", "checkpoint/model.ckpt-7.meta"])
def test_graph_with_variables(models, name, mutation_count):
    file = models / name
    copies = fuzzing.mutations(file.read_bytes(), mutation_count, seed=1)
    assert count_loads(file, file.parent, copies) < mutation_count


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_variables(models, suffix, mutation_count):
    folder = models / "saved_model_v2"
    file, weights = folder / f"variables/variables.{suffix}", jaxops.load(folder).params

    def check(model):
        assert_equal(jax.device_get(model.params), jax.device_get(weights))

    copies = fuzzing.mutations(file.read_bytes(), mutation_count, seed=2)
    assert count_loads(file, folder, copies, check) < mutation_count


def trailer(block):
    return struct.pack("<I", checksum(block))


def test_an_index_whose_checksum_was_made_to_match(models, mutation_count):
    folder = models / "saved_model_v2"
    file = folder / "variables/variables.index"
    table = file.read_bytes()
    end = next(n for n in range(1, len(table)) if table[n : n + 4] == trailer(table[:n]))

    def copies():
        for block in fuzzing.mutations(table[:end], mutation_count, seed=3):
            block = block[:end].ljust(end, b"\0")
            yield block + trailer(block) + table[end + 4 :]

    assert count_loads(file, folder, copies()) < mutation_count
