"""Which files make up a model on disk, found without parsing it or needing its library."""

import mmap
import os
import re
from pathlib import Path

from jaxops.formats._wire import read_varint

CHECKPOINT_SUFFIX = re.compile(r"\.(meta|index|data-\d+-of-\d+)$", re.IGNORECASE)
SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
# What else a SavedModel's folder may hold that stays true when the weights change.
SAVED_MODEL_EXTRAS = ("assets", "assets.extra", "debug", "keras_metadata.pb", "tfhub_module.pb")
FINGERPRINT = "fingerprint.pb"

_LOCATION = b"\n\x08location\x12"  # how an ONNX tensor begins to name its file
_LONGEST_PATH = 4096


def stamp(file: Path) -> tuple[int, int, int]:
    """What changes when a file is written to or replaced."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def data_path(folder: Path, location: str) -> Path:
    """Where an ONNX tensor's `location` leads. A model saved on Windows may have backslashes."""
    return folder / location.replace("\\", "/")


def external_data(model: Path) -> set[Path]:
    """The files that `model` reads, if it is an ONNX model."""
    locations = set()
    if not model.is_file():
        return set()
    with model.open("rb") as file:
        if file.read(1) != b"\x08":
            return set()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            position = 0
            while (position := data.find(_LOCATION, position)) >= 0:
                position += len(_LOCATION)
                field = data[position : position + _LONGEST_PATH] + b"\0"
                length, start = read_varint(field, 0)
                locations.add(os.fsdecode(field[start : start + length]))
    return {data_path(model.parent, name) for name in locations if "\0" not in name}


def is_external_data(file: Path, besides: Path | None = None) -> bool:
    """Whether an ONNX model in the file's folder reads it, leaving out the model `besides`."""
    for model in file.parent.iterdir():
        if model == file or (besides and _leads_to(model, besides)):
            continue
        try:
            if any(_leads_to(data, file) for data in external_data(model)):
                return True
        except PermissionError:  # another user's file, of any kind
            if model.suffix.lower() == ".onnx":
                return True
    return False


def _leads_to(path: Path, file: Path) -> bool:
    return path == file or Path(os.path.realpath(path)) == file


def is_part_of(file: Path, model: Path) -> bool:
    """Whether writing `file` could change the model that `jaxops.load(model)` opens."""
    folder = model if model.is_dir() else model.parent
    parts = {model, *external_data(model)}
    if model.is_dir() or model.name in SAVED_MODEL_GRAPHS:
        names = (*SAVED_MODEL_GRAPHS, *SAVED_MODEL_EXTRAS, FINGERPRINT)
        parts |= {folder / name for name in names}
        parts |= {part for name in (*names, "variables") for part in (folder / name).rglob("*")}
    if not model.is_file() or model.name == "checkpoint" or _has_checkpoint(model):
        parts |= {part for part in folder.glob("*") if CHECKPOINT_SUFFIX.search(part.name)}
        parts |= set(folder.glob("checkpoint"))
    return any(is_same_file(file, part) for part in parts)


def _has_checkpoint(graph: Path) -> bool:
    return bool(CHECKPOINT_SUFFIX.search(graph.name)) or graph.with_suffix(".index").exists()


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two paths lead to one file, or would if it existed."""
    if os.path.exists(first) and os.path.exists(second):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)
