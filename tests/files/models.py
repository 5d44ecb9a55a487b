"""Small models of every kind on disk, for the tests of saving."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx

import jaxops
from tests.onnx.models import normal, parse, run_reference
from tests.samediff.test_stored_graph import PATH as SAMEDIFF
from tests.tensorflow.builder import Builder

FIXTURES = Path(__file__).parent / "fixtures"
TENSORFLOW = Path(__file__).parents[1] / "tensorflow" / "fixtures"
X = np.ones((1, 5), np.float32)
A, B = normal(2, 5, 5)


def two_heads(path, data=None):
    """An ONNX model of `x @ A` and `x @ B`, with its weights in the file `data` if one is named."""
    text = """g (float[N, 5] x) => (float[N, 5] y, float[N, 5] z) {
        y = MatMul(x, a)
        z = MatMul(x, b)
    }"""
    options = {"save_as_external_data": bool(data), "location": data, "size_threshold": 0}
    onnx.save(parse(text, a=A, b=B), path, format="protobuf", **options)
    return path


def heads(path):
    """What ONNX Runtime makes of such a model."""
    return list(run_reference(path, {"x": X}).values())


def put(kind, path):
    """Makes a model at `path`: a fixture by its folder's name, or one of the kinds in one file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind in ("onnx", "onnx with data"):
        return two_heads(path, f"{path.name}.data" if "data" in kind else None)
    if kind == "frozen":
        graph = Builder()
        graph.output("y", graph.placeholder("x") * graph.weight("w", [1.0, 2.0]))
        return graph.save(path)
    if kind == "samediff":
        return Path(shutil.copy(SAMEDIFF, path))
    return shutil.copytree((FIXTURES if (FIXTURES / kind).exists() else TENSORFLOW) / kind, path)


def tuned(model):
    return {name: np.asarray(value) + 1 for name, value in model.params.items()}


def weights(path):
    return as_lists(jaxops.load(path).params)


def as_lists(params):
    return {name: np.asarray(value).tolist() for name, value in params.items()}


def contents(folder):
    """Everything in the folder, hidden or not: a file's bytes, a link's text, or `None`."""

    def content(path):
        if path.is_symlink():
            return str(path.readlink())
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*")}


def link_into_cache(folder, blobs):
    """Turns each file into a link to a blob, as a download cache has them."""
    blobs.mkdir()
    for number, file in enumerate(sorted(filter(Path.is_file, folder.rglob("*")))):
        file.rename(blobs / str(number))
        file.symlink_to(os.path.relpath(blobs / str(number), file.parent))
