"""Spotify's pretrained note transcriber, a Keras SavedModel in the `basic-pitch` wheel."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from tests.downloads import from_wheel

pytestmark = [pytest.mark.pretrained, pytest.mark.peer]

SAMPLES, RATE = 43844, 22050


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(from_wheel("basic-pitch", "icassp_2022/nmp"), tmp_path / "nmp")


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
