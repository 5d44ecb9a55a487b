"""A save that is killed, or fails, at any file operation leaves the old model or the new."""

import errno
import io
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import onnx
import pytest

import jaxops
from jaxops.formats._files import writing
from jaxops.nd4j import SameDiff
from tests.files.models import as_lists, contents, heads, link_into_cache, put, tuned, weights

OPERATIONS = "replace rename unlink remove link symlink mkdir rmdir chmod open fsync".split()  # noqa: SIM905

# What is saved, and what was at its path before.
CASES = [
    *((kind, kind) for kind in ("frozen", "samediff", "onnx", "onnx with data", "checkpoint")),
    ("saved_model_v2", "saved_model_v2"),
    ("saved_model_v2", "saved_model_v1"),
    ("saved_model_v1", "max_shard_size"),
    ("checkpoint", "run"),
    ("onnx", "onnx with data"),
    ("onnx with data", "onnx"),
    *((kind, None) for kind in ("onnx with data", "saved_model_v2", "checkpoint")),
]


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    """Thousands of saves would otherwise wait for the disk."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@contextmanager
def before_each(operations, action):
    """Calls `action` ahead of each of these file operations, but for those that it makes itself."""
    busy = threading.Lock()

    def observed(function):
        def call(*arguments, **keywords):
            if busy.acquire(blocking=False):
                try:
                    action()
                finally:
                    busy.release()
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [*((os, name) for name in operations), (io, "open")]:
            patch.setattr(module, name, observed(getattr(module, name)))
        yield


def remains_of(save, folder):
    """A copy of `folder` in each state that it passes through, which is what a kill would leave."""
    states, copies = [], []

    def keep():
        if (state := contents(folder)) not in states[-1:]:
            states.append(state)
            copy = folder.with_name(f"killed {len(copies)}")
            copies.append(shutil.copytree(folder, copy, symlinks=True))

    with before_each(OPERATIONS, keep):
        save()
    return copies


def prepare(tmp_path, kind, earlier):
    model, path = jaxops.load(put(kind, tmp_path / "source" / "m")), tmp_path / "work" / "m"
    path.parent.mkdir()
    path.with_name("notes.txt").write_text("mine")
    return model, path, weights(put(earlier, path)) if earlier else None


def weights_if_any(path):
    try:
        return weights(path)
    except (FileNotFoundError, jaxops.ModelError):
        return None


@pytest.mark.parametrize(("kind", "earlier"), CASES)
def test_a_kill_leaves_one_whole_model_and_the_next_save_clears_up(tmp_path, kind, earlier):
    model, path, old = prepare(tmp_path, kind, earlier)
    new, found = tuned(model), []
    for remains in remains_of(lambda: model.save(path, new), path.parent):
        found.append(weights_if_any(remains / "m"))
        if "onnx" in kind and found[-1]:  # its own libraries are stricter about links than jaxops
            onnx.load(remains / "m", format="protobuf")
            heads(remains / "m")
        model.save(remains / "m", new)
        assert contents(remains) == contents(path.parent)
    assert [state for state, _ in itertools.groupby(found)] == [old, as_lists(new)]


@pytest.mark.parametrize("kind", ["onnx with data", "checkpoint"])
def test_clearing_up_for_another_model_keeps_the_one_that_was_killed(tmp_path, kind):
    model, path, _ = prepare(tmp_path, kind, kind)
    other, inner = jaxops.load(put("frozen", tmp_path / "other")), "m" * path.is_dir()
    for remains in remains_of(lambda: model.save(path, tuned(model)), path.parent):
        before = weights(remains / "m")
        other.save(remains / inner / "other.pb", {})
        assert weights(remains / "m") == before
        left = contents(remains)
        assert not any(".saving" in name or isinstance(left[name], str) for name in left)
        assert sum(".data" in name for name in left) == 1


def test_a_kill_while_clearing_up_after_a_kill(tmp_path):
    model, path, _ = prepare(tmp_path, "saved_model_v2", "saved_model_v1")
    other = jaxops.load(put("frozen", tmp_path / "other"))
    first = remains_of(lambda: model.save(path, tuned(model)), path.parent)
    linked = [folder for folder in first if (folder / "m/saved_model.pb").is_symlink()]
    for number, folder in enumerate((linked[0], linked[-1])):
        work = shutil.copytree(folder, tmp_path / str(number) / "work", symlinks=True)
        before = weights(work / "m")
        for remains in remains_of(partial(other.save, work / "m/other.pb", {}), work):
            assert weights(remains / "m") == before


def test_a_kill_never_changes_the_blobs_of_a_cache(tmp_path):
    model, path, old = prepare(tmp_path, "saved_model_v2", "saved_model_v2")
    link_into_cache(path, path.with_name("blobs"))
    blobs, other = contents(path.with_name("blobs")), jaxops.load(put("frozen", tmp_path / "other"))
    for remains in remains_of(lambda: model.save(path, tuned(model)), path.parent):
        other.save(remains / "m/other.pb", {})
        assert weights(remains / "m") in (old, as_lists(tuned(model)))
        assert contents(remains / "blobs") == blobs


def test_a_kill_while_a_samediff_saves_itself(tmp_path):
    path = put("samediff", tmp_path / "work" / "m")
    old, sd = path.read_bytes(), SameDiff.load(path)
    sd.constant("added", 1.0)
    left = [(copy / "m").read_bytes() for copy in remains_of(lambda: sd.save(path), path.parent)]
    assert [data for data, _ in itertools.groupby(left)] == [old, path.read_bytes()]


@pytest.mark.parametrize(
    ("kind", "earlier"),
    [
        ("onnx with data", "onnx with data"),
        ("onnx with data", None),
        ("saved_model_v2", "saved_model_v1"),
        ("checkpoint", None),
    ],
)
def test_an_error_at_any_operation_undoes_the_save(tmp_path, kind, earlier):
    model, path, _ = prepare(tmp_path, kind, earlier)
    before, new = contents(path.parent), tuned(model)
    for failing in itertools.count():
        calls = itertools.count()

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with before_each(["replace", "symlink", "mkdir"], fail):
                model.save(path, new)
        except OSError:
            assert contents(path.parent) == before
            continue
        assert weights(path) == as_lists(new)
        if next(calls) <= failing:
            break
        # That operation was not essential. Start again from the old model.
        shutil.rmtree(path.parent)
        shutil.rmtree(tmp_path / "source")
        prepare(tmp_path, kind, earlier)
    assert failing > 3


@pytest.mark.parametrize("kind", ["onnx with data", "saved_model_v2", "checkpoint"])
def test_a_file_system_without_links(tmp_path, monkeypatch, kind):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    model, path, _ = prepare(tmp_path, kind, kind)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    model.save(path, tuned(model))
    assert weights(path) == as_lists(tuned(model))


@pytest.mark.parametrize("kind", ["onnx with data", "saved_model_v2"])
def test_saves_to_one_path_take_turns(tmp_path, kind):
    model, path, _ = prepare(tmp_path, kind, kind)
    versions = [{name: value + k for name, value in tuned(model).items()} for k in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda params: model.save(path, params), versions))
    assert weights(path) in map(as_lists, versions)
    assert not any(".saving" in name for name in contents(path.parent))


def test_a_save_that_is_running_is_not_taken_for_a_leftover(tmp_path):
    model = jaxops.load(put("frozen", tmp_path / "model.pb"))
    with writing(tmp_path / "slow") as stream:
        stream.write(b"whole")
        model.save(tmp_path / "quick.pb", {})
    assert (tmp_path / "slow").read_bytes() == b"whole"
