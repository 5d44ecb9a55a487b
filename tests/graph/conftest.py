import pytest

import jaxops
from tests.tensorflow.builder import Builder


@pytest.fixture
def graph():
    return Builder()


@pytest.fixture
def load(tmp_path):
    return lambda graph, **options: jaxops.load(graph.save(tmp_path / "model.pb"), **options)
