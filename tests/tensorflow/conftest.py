import shutil
from pathlib import Path

import pytest

import jaxops
from tests.tensorflow.builder import Builder

collect_ignore = ["fixtures"]  # its script imports TensorFlow


@pytest.fixture
def graph():
    return Builder()


@pytest.fixture
def load(graph, tmp_path):
    """Loads `graph` as it stands."""
    return lambda **options: jaxops.load(graph.save(tmp_path / "model.pb"), **options)


@pytest.fixture
def models(tmp_path):
    """A copy of the models that TensorFlow wrote, which a test may change."""
    return shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "models")
