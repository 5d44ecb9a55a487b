import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxops.cli import main
from tests.tensorflow.builder import Builder

AWKWARD = 'a "b" [c] {d} <e> &lt; \\N \x1b[31m\n'


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = Builder()
    x, w = graph.placeholder("x", shape=(None,)), graph.weight("w", [2.0])

    def body(x):
        return graph.cond(graph.op("Sum", x, 0) > 0.0, lambda: [x * w], lambda: [x + 5.0])

    graph.output("file", graph.while_loop(lambda x: graph.op("Max", x, 0) < 100.0, body, [x])[0])
    graph.save(tmp_path / "model.pb")
    return graph


def test_inspect(graph, capsys):
    assert main(["inspect", "model.pb", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    vector = {"shape": [None], "dtype": "float32"}
    assert (summary["inputs"], summary["outputs"]) == ({"x:0": vector}, {"file:0": vector})
    assert (list(summary["weights"]), len(summary["loops"]), summary["ops"]["Exit"]) == (
        ["w"],
        1,
        1,
    )
    assert main(["inspect", "model.pb"]) == 0
    assert "x:0  float32[?]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("node", "report"), [("Mul_1", "Unsupported ops\n  Mystery"), ("NextIteration_1", "cycle")]
)
def test_inspect_a_model_that_cannot_load(graph, tmp_path, capsys, node, report):
    graph.node(node).op = "Mystery"
    assert main(["inspect", str(graph.save(tmp_path / "model.pb")), "--dot", "model.dot"]) == 0
    printed = capsys.readouterr().out
    assert report in printed
    assert "x:0" in printed
    assert "Mystery" in (tmp_path / "model.dot").read_text()


def test_names_stay_text(graph, tmp_path, capsys):
    graph.op("Neg", graph.placeholder(AWKWARD), name="negated")
    main(["inspect", str(graph.save(tmp_path / "model.pb")), "--dot", "model.dot"])
    shown = AWKWARD.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert shown in capsys.readouterr().out
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    svg = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg", "model.dot"]))
    assert {shown, "condition", "body", "if true"} <= {element.text for element in svg.iter()}


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "x:0=x.npy", "all.npz"])
def test_run(graph, given):
    np.save("x.npy", [1.0, 3.0])
    np.savez("all.npz", x=[1.0, 3.0])
    assert main(["run", "model.pb", given, "--outputs", "file"]) == 0
    assert np.load("outputs.npz")["file"].tolist() == [64, 192]
    assert main(["run", "model.pb", given, "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [64, 192]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.pb"], "absent.pb"),
        (["inspect", "model.pb", "--dot", "model.pb"], "would replace"),
        (["run", "model.pb"], "Missing inputs"),
        (["run", "model.pb", "x=absent.npy"], "absent.npy"),
        (["run", "model.pb", "model.pb"], "not an .npy"),
        (["run", "model.pb", "z=x.npy"], "no input named 'z'"),
        (["run", "model.pb", "x.npy", "-o", "x.npy"], "would replace"),
        (["run", "model.pb", "x.npy", "--max-nodes", "3"], "limit"),
    ],
)
def test_errors_are_one_line(graph, capsys, arguments, message):
    np.save("x.npy", [1.0])
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
