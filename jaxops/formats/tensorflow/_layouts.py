"""The three ways in which a model lies on disk: finding its files, and writing them back."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from google.protobuf import text_format

from jaxops.formats._files import staged
from jaxops.formats.tensorflow._bundle import Bundle
from jaxops.formats.tensorflow._messages import message_class
from jaxops.formats.tensorflow._parsing import GraphFile, parse_text, read_file
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits

Constants = Mapping[str, np.ndarray]  # by stored name
Variables = Mapping[bytes, np.ndarray]  # by checkpoint key

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_EXTRAS = ("assets/**/*", "assets.extra/**/*", "keras_metadata.pb")
_CHECKPOINT_SUFFIX = re.compile(r"\.(meta|index|data-\d+-of-\d+)$", re.IGNORECASE)


@dataclass(frozen=True)
class Frozen:
    """One file."""

    format: ClassVar[str] = "TensorFlow GraphDef"
    graph: GraphFile
    bundle: Bundle | None = None

    def write(self, path: Path, constants: Constants, variables: Variables) -> None:
        with staged(path) as file:
            file.write_bytes(self.graph.with_constants(constants))


@dataclass(frozen=True)
class SavedModel:
    """A folder. `extras` are the contents of its other files, or the targets of links out of it."""

    format: ClassVar[str] = "TensorFlow SavedModel"
    graph: GraphFile
    bundle: Bundle | None
    extras: Mapping[Path, bytes | Path]

    def write(self, path: Path, constants: Constants, variables: Variables) -> None:
        folder = path.parent if path.name in _SAVED_MODEL_FILES else path
        name = _SAVED_MODEL_FILES[self.graph.text is not None]
        files: dict[Path, bytes | bytearray | Path] = dict(self.extras)
        files[Path(name)] = self.graph.with_constants(constants)
        for suffix, data in self.bundle.files(variables).items() if self.bundle else ():
            files[Path("variables", f"variables{suffix}")] = data
        clashes = sorted({file.parts[0] for file in files if (folder / file.parts[0]).exists()})
        if clashes and not any((folder / other).exists() for other in _SAVED_MODEL_FILES):
            raise FileExistsError(
                f"{folder} is not a SavedModel, and has a {clashes[0]!r} of its own"
            )
        with staged(folder / name) as main:
            for file, content in files.items():
                target = main.parent / file
                target.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    target.symlink_to(content)
                else:
                    target.write_bytes(content)
        # What is left of an earlier model would shadow this one, or misdescribe it.
        for stale in {*_SAVED_MODEL_FILES, "fingerprint.pb"} - {name}:
            (folder / stale).unlink(missing_ok=True)


@dataclass(frozen=True)
class Checkpoint:
    """Files that share a prefix, whose last part is `name`."""

    format: ClassVar[str] = "TensorFlow checkpoint"
    graph: GraphFile
    bundle: Bundle | None
    name: str
    given_as_folder: bool

    def write(self, path: Path, constants: Constants, variables: Variables) -> None:
        prefix = Path(_CHECKPOINT_SUFFIX.sub("", str(path)))
        in_folder = path.is_dir() or (self.given_as_folder and not path.suffix)
        prefix = path / self.name if in_folder else prefix
        with staged(Path(f"{prefix}.meta")) as meta:
            meta.write_bytes(self.graph.with_constants(constants))
            for suffix, data in self.bundle.files(variables).items() if self.bundle else ():
                meta.with_name(prefix.name + suffix).write_bytes(data)
            # An existing record of a training run is replaced only to make the folder load.
            latest = _latest(prefix.parent, self.graph.limits)
            if latest is None or (in_folder and latest != prefix):
                state = message_class("CheckpointState")(model_checkpoint_path=prefix.name)
                meta.with_name("checkpoint").write_bytes(text_format.MessageToBytes(state))


Layout = Frozen | SavedModel | Checkpoint


def open_model(path: Path, limits: Limits) -> Layout:
    """Reads the model that `path` is, holds or is a part of."""
    if path.name == "checkpoint" and path.is_file() and any(path.parent.glob("*.index")):
        path = path.parent
    file = _graph_file(path, limits)
    graph = GraphFile.read(file, limits)
    if graph.kind == "SavedModel":
        prefix = file.parent / "variables" / "variables"
        bundle = _bundle(prefix, limits)
        return SavedModel(graph, bundle, dict(_extras(file, limits)))
    if graph.kind == "MetaGraphDef":
        prefix = _checkpoint_prefix(path, limits)
        if file == path and not _CHECKPOINT_SUFFIX.search(path.name):
            prefix = path.with_suffix("")
        return Checkpoint(graph, _bundle(prefix, limits), prefix.name, path.is_dir())
    return Frozen(graph)


def _bundle(prefix: Path, limits: Limits) -> Bundle | None:
    return Bundle(prefix, limits) if os.path.lexists(f"{prefix}.index") else None


def _extras(graph_file: Path, limits: Limits) -> Iterator[tuple[Path, bytes | Path]]:
    folder = graph_file.parent
    # In a download cache every file is a link into one folder. Other links are not followed.
    home, cache = folder.resolve(), graph_file.resolve().parent
    for file in (file for pattern in _EXTRAS for file in folder.glob(pattern) if file.is_file()):
        target = file.resolve()
        is_own = target.is_relative_to(home) or target.parent == cache
        yield file.relative_to(folder), read_file(file, limits) if is_own else target


def _graph_file(path: Path, limits: Limits) -> Path:
    if path.is_dir():
        for name in _SAVED_MODEL_FILES:
            if os.path.lexists(path / name):
                return path / name
    elif path.is_file() and not re.search(r"\.(index|data-\d+-of-\d+)$", path.name):
        return path
    prefix = _checkpoint_prefix(path, limits)
    # A training run often saves its graph once, and its weights under many prefixes.
    own, others = Path(f"{prefix}.meta"), list(prefix.parent.glob("*.meta"))
    if own.exists() or len(others) == 1:
        return own if own.exists() else others[0]
    raise ModelError(
        f"The checkpoint {str(prefix)!r} has no {own.name!r} beside it, so it holds weights but "
        "no graph. If it is part of a SavedModel, load that folder; otherwise export one."
    )


def _checkpoint_prefix(path: Path, limits: Limits) -> Path:
    if not path.is_dir():
        return Path(_CHECKPOINT_SUFFIX.sub("", str(path)))
    latest = _latest(path, limits)
    prefixes = sorted(index.with_suffix("") for index in path.glob("*.index"))
    if latest in prefixes or len(prefixes) == 1:
        return latest if latest and latest in prefixes else prefixes[0]
    if prefixes:
        names = [prefix.name for prefix in prefixes]
        raise ModelError(f"{str(path)!r} holds several checkpoints. Name one of {names}.")
    raise ModelError(f"{str(path)!r} holds neither a saved_model.pb nor a checkpoint.")


def _latest(folder: Path, limits: Limits) -> Path | None:
    """The prefix that the folder's `checkpoint` file names, taken to be in that folder."""
    file = folder / "checkpoint"
    if not file.is_file():
        return None
    state = parse_text(read_file(file, limits), "CheckpointState", file)
    return folder / re.split(r"[/\\]", state.model_checkpoint_path)[-1]
