"""The three ways in which a model lies on disk: finding its files, and writing them back."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from google.protobuf import text_format

from jaxops.formats._companions import (
    CHECKPOINT_SUFFIX,
    FINGERPRINT,
    SAVED_MODEL_EXTRAS,
    SAVED_MODEL_GRAPHS,
    stamp,
)
from jaxops.formats._detect import describe_folder
from jaxops.formats._files import (
    Changes,
    PathName,
    absolute,
    changing_together,
    names_folder,
    same_contents,
    writing,
)
from jaxops.formats._wire import Buffer
from jaxops.formats.tensorflow._bundle import Bundle, Region, shard_files
from jaxops.formats.tensorflow._messages import message_class
from jaxops.formats.tensorflow._parsing import GraphFile, parse_text, read_file
from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits

Constants = Mapping[str, np.ndarray]  # by stored name
Variables = Mapping[Region, np.ndarray]

_VARIABLES = Path("variables", "variables")
_STATE_FILE = "checkpoint"  # a training run's list of its checkpoints
_LATEST_ENTRY = re.compile(rb"""(?<!\w)model_checkpoint_path\s*:\s*(["'])(?:\\.|(?!\1).)*\1""")


@dataclass(frozen=True)
class Frozen:
    """One file."""

    format: ClassVar[str] = "TensorFlow GraphDef"
    graph: GraphFile
    bundle: Bundle | None = None

    def write(self, path: PathName, constants: Constants, variables: Variables) -> None:
        with writing(path) as stream:
            stream.writelines(self.graph.pieces(constants))


@dataclass(frozen=True)
class SavedModel:
    """A folder. `extras` are the contents of its other files, or the targets of links out of it."""

    format: ClassVar[str] = "TensorFlow SavedModel"
    graph: GraphFile
    bundle: Bundle | None
    extras: Mapping[Path, bytes | Path]
    folder: Path
    stamp: tuple[int, int, int]  # of the graph's file

    def write(self, path: PathName, constants: Constants, variables: Variables) -> None:
        target, name = absolute(path), SAVED_MODEL_GRAPHS[self.graph.text is not None]
        folder = target.parent if target.name in SAVED_MODEL_GRAPHS else target.resolve()
        if folder.exists() and not folder.is_dir():
            raise FileExistsError(f"{folder} exists and is not a folder")
        with changing_together(folder / SAVED_MODEL_GRAPHS[0]) as changes:
            graphs = [folder / other for other in SAVED_MODEL_GRAPHS if (folder / other).exists()]
            if not graphs:
                self._check_room(folder)
            if self.bundle:
                _write_bundle(changes, _VARIABLES, self.bundle.files(variables))
            _write(graph := changes.file(name), self.graph.pieces(constants))
            # Whether the folder still holds this model, as it was loaded or as it was last saved.
            is_home = folder == self.folder and (
                self.stamp in map(stamp, graphs) or same_contents(graph, folder / name)
            )
            for file, content in self.extras.items():
                if is_home and os.path.lexists(folder / file):
                    continue  # it may have been edited since
                if isinstance(content, Path):
                    changes.file(file).symlink_to(content)
                else:
                    changes.file(file).write_bytes(content)
            # What is left of an earlier model would shadow this one, or misdescribe it.
            for stale in {*SAVED_MODEL_GRAPHS, FINGERPRINT} - {name} if graphs else ():
                changes.remove(stale)

    def _check_room(self, folder: Path) -> None:
        """In a folder that holds no SavedModel, no file is ours to replace."""
        tops = {file.parts[0] for file in (*self.extras, *([_VARIABLES] if self.bundle else []))}
        for name in sorted({*tops, FINGERPRINT}):
            if os.path.lexists(folder / name):
                raise FileExistsError(
                    f"{folder} is not a SavedModel, and has a {name!r} of its own"
                )


@dataclass(frozen=True)
class Checkpoint:
    """Files that share a prefix."""

    format: ClassVar[str] = "TensorFlow checkpoint"
    graph: GraphFile
    bundle: Bundle | None
    prefix: Path
    given_as_folder: bool

    def write(self, path: PathName, constants: Constants, variables: Variables) -> None:
        target = absolute(path)
        if _is_state_file(target) and not Path(f"{target}.index").exists():
            path = target = target.parent
        is_prefix = target.suffix or Path(f"{target}.index").exists() or not self.given_as_folder
        in_folder = names_folder(path) or not is_prefix
        prefix = target.resolve() / self.prefix.name if in_folder else _without_suffix(target)
        with changing_together(Path(f"{prefix}.meta")) as changes:
            if in_folder:
                self._check_room(prefix)
            if self.bundle:
                _write_bundle(changes, Path(prefix.name), self.bundle.files(variables))
            _write(changes.file(f"{prefix.name}.meta"), self.graph.pieces(constants))
            # An existing record of a training run is changed only to make the folder load.
            state = prefix.with_name(_STATE_FILE)
            if not state.exists():
                changes.file(_STATE_FILE).write_bytes(_with_latest(b"", prefix.name))
            elif in_folder and _latest(prefix.parent, self.graph.limits) != prefix:
                changes.file(_STATE_FILE).write_bytes(_with_latest(state.read_bytes(), prefix.name))

    def _check_room(self, prefix: Path) -> None:
        """To name a folder is to name its latest checkpoint, and not its others."""
        folder = prefix.parent
        if any((folder / name).exists() for name in SAVED_MODEL_GRAPHS):
            raise FileExistsError(f"{folder} is a SavedModel, which would hide a checkpoint in it")
        is_one_of_several = len(_indexes(folder)) > 1 and Path(f"{prefix}.index").exists()
        if is_one_of_several and prefix not in (self.prefix, _latest(folder, self.graph.limits)):
            raise FileExistsError(
                f"{folder} has an earlier checkpoint named {prefix.name!r}. Save under a prefix, "
                f"such as {str(folder / 'tuned.ckpt')!r}."
            )


def _write(file: Path, pieces: Iterable[Buffer]) -> None:
    with file.open("wb") as stream:
        stream.writelines(pieces)


def _write_bundle(changes: Changes, prefix: Path, files: Mapping[str, Iterable[Buffer]]) -> None:
    for suffix, pieces in files.items():
        _write(changes.file(f"{prefix}{suffix}"), pieces)
    for shard in shard_files(changes.folder / prefix):  # the old one may have had another number
        if shard.name.removeprefix(prefix.name) not in files:
            changes.remove(shard)


def _with_latest(state: bytes, name: str) -> bytes:
    """The text of a state file with another latest checkpoint, and all else as it was."""
    entry = text_format.MessageToBytes(message_class("CheckpointState")(model_checkpoint_path=name))
    changed, count = _LATEST_ENTRY.subn(lambda _: entry.rstrip(), state)
    return changed if count else entry + state


def _is_state_file(path: Path) -> bool:
    return path.name == _STATE_FILE and path.is_file() and bool(_indexes(path.parent))


def _indexes(folder: Path) -> list[Path]:
    return sorted(filter(Path.exists, folder.glob("*.index")))


def _without_suffix(path: Path) -> Path:
    return Path(CHECKPOINT_SUFFIX.sub("", str(path)))


Layout = Frozen | SavedModel | Checkpoint


def open_model(path: Path, limits: Limits) -> Layout:
    """Reads the model that `path` is, holds or is a part of."""
    if _is_state_file(path):
        path = path.parent
    file = _graph_file(path, limits)
    graph = GraphFile.read(file, limits)
    if graph.kind == "SavedModel":
        bundle, extras = _bundle(file.parent / _VARIABLES, limits), dict(_extras(file, limits))
        return SavedModel(graph, bundle, extras, file.parent.resolve(), stamp(file))
    if graph.kind == "MetaGraphDef":
        prefix = _checkpoint_prefix(path, limits)
        if file == path and not CHECKPOINT_SUFFIX.search(path.name):
            prefix = path.with_suffix("")
        return Checkpoint(graph, _bundle(prefix, limits), absolute(prefix), path.is_dir())
    return Frozen(graph)


def _bundle(prefix: Path, limits: Limits) -> Bundle | None:
    return Bundle(prefix, limits) if os.path.exists(f"{prefix}.index") else None


def _extras(graph_file: Path, limits: Limits) -> Iterator[tuple[Path, bytes | Path]]:
    folder = graph_file.parent
    # In a download cache every file is a link into one folder. Other links are not followed.
    home, cache = folder.resolve(), graph_file.resolve().parent
    tops = [folder / name for name in SAVED_MODEL_EXTRAS]
    for file in filter(Path.is_file, (file for top in tops for file in (top, *top.rglob("*")))):
        target = file.resolve()
        is_own = target.is_relative_to(home) or target.parent == cache
        yield file.relative_to(folder), read_file(file, limits) if is_own else target


def _graph_file(path: Path, limits: Limits) -> Path:
    if path.is_dir():
        graphs = [path / name for name in SAVED_MODEL_GRAPHS if os.path.lexists(path / name)]
        if graphs:
            return max(graphs, key=Path.exists)  # the first that is not a broken link
    elif path.is_file() and not re.search(r"\.(index|data-\d+-of-\d+)$", path.name):
        return path
    prefix = _checkpoint_prefix(path, limits)
    # A training run often saves its graph once, and its weights under many prefixes.
    own = Path(f"{prefix}.meta")
    if own.exists():
        return own
    others = sorted(filter(Path.exists, prefix.parent.glob("*.meta")))
    graphs = (GraphFile.read(other, limits).message for other in others)
    if others and all(first == second for first, second in itertools.pairwise(graphs)):
        return others[0]
    raise ModelError(
        f"The checkpoint {str(prefix)!r} has no {own.name!r} beside it, so it holds weights but "
        "no graph. If it is part of a SavedModel, load that folder; otherwise export one."
    )


def _checkpoint_prefix(path: Path, limits: Limits) -> Path:
    if not path.is_dir():
        return _without_suffix(path)
    latest = _latest(path, limits)
    prefixes = [index.with_suffix("") for index in _indexes(path)]
    if latest in prefixes or len(prefixes) == 1:
        return latest if latest and latest in prefixes else prefixes[0]
    if prefixes:
        names = [prefix.name for prefix in prefixes]
        raise ModelError(f"{str(path)!r} holds several checkpoints. Name one of {names}.")
    raise ModelError(f"{str(path)!r} {describe_folder(path)}")


def _latest(folder: Path, limits: Limits) -> Path | None:
    """The prefix that the folder's `checkpoint` file names, taken to be in that folder."""
    file = folder / _STATE_FILE
    if not file.is_file():
        return None
    state = parse_text(read_file(file, limits), "CheckpointState", file)
    return folder / re.split(r"[/\\]", state.model_checkpoint_path)[-1]
