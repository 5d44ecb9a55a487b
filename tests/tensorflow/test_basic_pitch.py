"""Spotify's pretrained note transcriber, a Keras SavedModel in the `basic-pitch` wheel."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops

pytestmark = [pytest.mark.pretrained, pytest.mark.peer]

SAMPLES, RATE = 43844, 22050


@pytest.fixture
def folder(request, tmp_path):
    cache = request.config.cache.mkdir("basic-pitch")
    if not any(cache.glob("*.whl")):
        download = ["pip", "download", "--no-deps", "--only-binary=:all:", "basic-pitch==0.4.0"]
        subprocess.run([sys.executable, "-m", *download, "--dest", cache], check=True)
    with zipfile.ZipFile(next(cache.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    return tmp_path / "basic_pitch/saved_models/icassp_2022/nmp"


def test_it_gives_tensorflows_outputs_before_and_after_saving(folder):
    tf = pytest.importorskip("tensorflow")
    seconds = np.arange(SAMPLES) / RATE
    noise = np.random.default_rng(0).normal(scale=0.01, size=SAMPLES)
    audio = (0.5 * np.sin(2 * np.pi * 440 * seconds) + noise).astype(np.float32)[None, :, None]
    model = jaxops.load(folder)
    (name,) = model.inputs

    def compare(results):
        loaded = tf.saved_model.load(str(folder))
        expected = loaded.signatures["serving_default"](**{name: tf.constant(audio)})
        assert set(results) == set(expected) == {"contour", "note", "onset"}
        # The model takes the log of near-silent bins, which magnifies float32's rounding.
        for key in expected:
            assert_allclose(results[key], expected[key], atol=1e-3)

    results = model({name: audio})
    compare(results)
    assert results["note"][0].mean(0).argmax() == 48  # A4 is the piano's 49th key

    tuned = {key: 0.9 * value for key, value in model.params.items()}
    model.save(folder, tuned)
    compare(model.apply(tuned, {name: audio}))
