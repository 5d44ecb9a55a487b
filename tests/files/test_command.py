"""The files that the `jaxops` command reads and writes."""

import io
import os
import stat
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxops.cli import main
from tests.files.models import A, X, contents, put, two_heads
from tests.onnx.models import parse, save


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    two_heads(tmp_path / "model.onnx", "weights.bin")
    np.save("x.npy", X)


def assert_refused(capsys, message, *arguments):
    before = contents(Path.cwd())
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents(Path.cwd()) == before


@pytest.mark.parametrize(("command", "option"), [("run", "-o"), ("inspect", "--dot")])
@pytest.mark.parametrize(
    ("model", "output"),
    [
        ("model.onnx", "weights.bin"),
        ("~/model.onnx", "model.onnx"),
        ("model.onnx", "~/model.onnx"),
        ("link", "model.onnx"),
        ("saved", "saved/saved_model.pbtxt"),
        ("saved", "saved/saved_model.pb"),  # it would shadow the graph
        ("saved/saved_model.pbtxt", "saved/variables/variables.index"),
        ("run", "run/checkpoint"),
        ("run/model.ckpt-1", "run/model.ckpt-1.meta"),
        ("run/model.ckpt-1.meta", "run/model.ckpt-1.data-00000-of-00001"),
    ],
)
def test_no_file_of_the_model_is_written_over(tmp_path, capsys, command, option, model, output):
    put("saved_model_v1", tmp_path / "saved")
    put("run", tmp_path / "run")
    Path("link").symlink_to("model.onnx")
    assert_refused(capsys, "would replace", command, model, option, output)


def test_an_output_may_lie_in_the_models_folder(tmp_path):
    put("saved_model_v1", tmp_path / "saved")
    for _ in range(2):
        assert main(["inspect", "saved", "--dot", "saved/graph.dot"]) == 0
    assert Path("saved/graph.dot").read_text().startswith("digraph")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main(["run", "model.onnx", "x.npy", "-o", "pipe"]) == 0
        assert_allclose(np.load(io.BytesIO(reader.read()))["y"], X @ A, atol=1e-5)
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


@pytest.mark.skipif(not os.path.exists("/dev/fd"), reason="needs descriptors with names")
def test_an_output_that_is_standard_output_holds_nothing_else(monkeypatch, capsys):
    with open("redirected", "w") as stdout, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout)
        assert main(["inspect", "model.onnx", "--dot", f"/dev/fd/{stdout.fileno()}"]) == 0
    assert Path("redirected").read_text().startswith("digraph")
    assert "Weights" in capsys.readouterr().err


def test_integers_past_32_bits_are_computed_exactly(tmp_path):
    save(parse("g (int64[N] x) => (int64[N] y) { y = Add(x, x) }"), tmp_path)
    np.save("x.npy", [1_700_000_000_001, 5])
    assert main(["run", "model.onnx", "x.npy", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [3_400_000_000_002, 10]


@pytest.mark.parametrize("second", ["b.npy", "x=b.npy", "b.npz", "x:0=b.npy"])
def test_two_files_for_one_input_are_refused(capsys, second):
    np.save("b.npy", 2 * X)
    np.savez("b.npz", x=2 * X)
    assert_refused(capsys, "given twice", "run", "model.onnx", "x.npy", second)


@pytest.mark.parametrize("given", ["x.npy", "x=~/x.npy", "x=unnamed.npz"])
def test_options_may_come_between_the_model_and_its_inputs(given):
    np.savez("unnamed.npz", X)
    assert main(["run", "model.onnx", "-o", "y.npy", given, "--outputs", "y"]) == 0
    assert_allclose(np.load("y.npy"), X @ A, atol=1e-5)


def garbled_archive(file):
    np.savez_compressed(file, x=np.random.default_rng(0).random((500, 5)))
    file.seek(60)
    file.write(b"\xff" * 30)


def archive_of_text(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x", "1 2 3")


def header_without_data(file):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**50, 5)}
    np.lib.format.write_array_header_1_0(file, header)


@pytest.mark.parametrize("write", [garbled_archive, archive_of_text, header_without_data])
def test_a_damaged_input_is_named(capsys, write):
    with open("input", "wb") as file:
        write(file)
    assert_refused(capsys, "'input' is not an .npy", "run", "model.onnx", "input")
