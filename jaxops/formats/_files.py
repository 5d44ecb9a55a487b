"""The one way in which jaxops writes files.

New contents are written in a scratch folder, and then take their places by renaming. After every
rename the folder holds the old model or the new one, for any program that reads it, so the process
may be killed at any point. After an exception the renames are undone.
"""

import errno
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jaxops.formats._scratch import CURRENT, NEW, OLD, provisional, scratch_folder

PathName = str | os.PathLike[str]


class _Step(NamedTuple):
    """Puts `source` at `target`, or removes `target` if there is no source."""

    target: Path
    source: Path | None
    backup: Path


class Changes:
    """What a save will do in `folder`. Names are relative to it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self._scratch = folder, scratch
        self.steps: list[_Step] = []

    def file(self, name: PathName) -> Path:
        """Where to write the file that will become `name`."""
        source = self._scratch / str(len(self.steps))
        self._add(name, source)
        return source

    def remove(self, name: PathName) -> None:
        self._add(name, None)

    def _add(self, name: PathName, source: Path | None) -> None:
        target = self.folder / name
        if target.exists() and not target.is_file():
            raise FileExistsError(f"{target} exists and is not a file")
        self.steps.append(_Step(target, source, self._scratch / f"{len(self.steps)}.backup"))


def names_folder(path: PathName) -> bool:
    """Whether the path is a folder, or is spelled as one."""
    return os.path.basename(path) in ("", ".", "..") or os.path.isdir(os.path.expanduser(path))


def absolute(path: PathName) -> Path:
    """The path with `~` and links expanded, but for its last part: a link is saved over."""
    path = Path(os.path.expanduser(path))
    return Path(os.path.realpath(path.parent), path.name)


def file_path(path: PathName) -> Path:
    """`absolute`, for what is saved as a file."""
    if os.path.isdir(absolute(path)):
        raise FileExistsError(f"{os.fspath(path)} exists and is not a file")
    if names_folder(path):
        raise ValueError(f"{os.fspath(path)!r} names a folder. Add the name of the file to write.")
    return absolute(path)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which is written to, not replaced."""
    is_descriptor = path.is_symlink() and path.parts[1:2] in (("dev",), ("proc",))
    return (is_descriptor and "shm" not in path.parts) or (path.exists() and not path.is_file())


@contextmanager
def writing(path: PathName) -> Iterator[BinaryIO]:
    """Yields an open file, whose contents go to `path` once the block succeeds."""
    target = file_path(path)
    if is_stream(target):
        with tempfile.TemporaryFile() as whole:  # unlike a pipe, it can seek
            yield whole
            whole.seek(0)
            with target.open("wb") as stream:
                shutil.copyfileobj(whole, stream)
        return
    with changing_together(target) as changes, changes.file(target.name).open("wb") as stream:
        yield stream


@contextmanager
def changing_together(main: Path) -> Iterator[Changes]:
    """Changes the folder of a model's `main` file, as if in one step, once the block succeeds."""
    with scratch_folder(main) as scratch:
        changes = Changes(main.parent, scratch)
        yield changes
        steps = changes.steps
        if len(steps) > 1:
            steps = [step for step in steps if _differs(step)]
        for target in (step.target for step in steps):
            if target.parent.resolve() != target.parent:
                raise FileExistsError(
                    f"{target.parent} is a link to a folder that saving would change. Save the "
                    "model somewhere else."
                )
        _finish_writing(steps)
        if len(steps) > 1 and _can_link(scratch):
            steps = _through_links(steps, main.parent, scratch)
        _take(steps)


@contextmanager
def changing_in_turn(main: Path) -> Iterator[Changes]:
    """As `changing_together` for an ONNX model, whose writer makes each change safe by itself.

    The `onnx` package refuses data files that are links, so they cannot be switched through one.
    """
    with scratch_folder(main) as scratch:
        changes = Changes(main.parent, scratch)
        yield changes
        _finish_writing(changes.steps)
        others = [step for step in changes.steps if step.target != main]
        versions = [(s.target.name, file) for s in others for file in (s.target, s.source) if file]
        with provisional(scratch, versions):
            _take(changes.steps)


def same_contents(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # it goes by modification times, which are coarse
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _differs(step: _Step) -> bool:
    if step.source is None:
        return os.path.lexists(step.target)
    return not same_contents(step.source, step.target)


def _finish_writing(steps: Sequence[_Step]) -> None:
    for target, source, _ in steps:
        if source and not source.is_symlink():
            with source.open("r+b") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, source)


def _can_link(scratch: Path) -> bool:
    if os.name == "nt":  # a link to a folder cannot be renamed over there
        return False
    try:
        (scratch / CURRENT).symlink_to(OLD)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _through_links(steps: Sequence[_Step], folder: Path, scratch: Path) -> list[_Step]:
    """Steps with the same result, of which only one changes what a reader sees.

    Each file first becomes a link to its old contents, by way of the link `CURRENT`. That one is
    then turned to the new contents, and at last the new files replace their links.
    """

    def link(path: Path, destination: Path, seen_from: Path | None = None) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(destination, seen_from or path.parent))
        return path

    opening, closing = [], []
    for target, source, backup in steps:
        name = target.relative_to(folder)
        # The trees also record which subfolders there are, before and after.
        existing = next(parent for parent in name.parents if (folder / parent).exists())
        for subfolder in (scratch / OLD / existing, scratch / NEW / name.parent):
            subfolder.mkdir(parents=True, exist_ok=True)
        if target.exists():
            link(scratch / OLD / name, target.resolve() if target.is_symlink() else backup)
        if source:
            link(scratch / NEW / name, source)
        detour = link(backup.with_suffix(".link"), scratch / CURRENT / name, target.parent)
        opening.append(_Step(target, detour, backup))
        final = source and _duplicate(source, backup.with_suffix(".final"))
        closing.append(_Step(target, final, detour))
    turn = _Step(scratch / CURRENT, link(scratch / "next", scratch / NEW), scratch / "previous")
    scratch.chmod(0o755)  # the files have their own modes by now
    return [*opening, turn, *closing]


def _duplicate(file: Path, copy: Path) -> Path:
    if file.is_symlink():
        copy.symlink_to(os.readlink(file))
        return copy
    try:
        os.link(file, copy)
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copy2(file, copy)
    return copy


def _take(steps: Sequence[_Step]) -> None:
    if len(steps) == 1:  # it happens or it does not, so it needs no way back
        steps[0].target.parent.mkdir(parents=True, exist_ok=True)
        _put(steps[0].source, steps[0].target)
        return
    undo: list[tuple[Path | None, Path]] = []
    try:
        for target, source, backup in steps:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.append((_duplicate(target, backup) if os.path.lexists(target) else None, target))
            _put(source, target)
    except BaseException:
        for source, target in reversed(undo):
            _put(source, target)
        raise


def _put(source: Path | None, target: Path) -> None:
    if source is None:
        target.unlink(missing_ok=True)
    else:
        os.replace(source, target)
    # Keeps the steps in order on the disk too. Not every system can open or flush a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
