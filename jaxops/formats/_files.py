"""Saving without ever leaving a half-written file."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a place to write `path`, in an empty folder on the same file system.

    Once the block succeeds, all that it wrote in that folder moves beside `path`: companion files
    first, and the one named like `path` last. If anything fails, what was there is put back.
    A folder replaces a folder whole, so check first that the old one is a model.
    """
    path = Path(os.path.abspath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new / path.name
        written = sorted(new.iterdir(), key=lambda file: file.name == path.name)
        try:
            for file in written:
                _move_in(file, path.parent / file.name, old / file.name, alone=len(written) == 1)
        except BaseException:
            for file in written:
                _undo(file, path.parent / file.name, old / file.name)
            raise


def _move_in(file: Path, target: Path, backup: Path, *, alone: bool) -> None:
    if target.exists():
        if target.is_dir() != file.is_dir():
            needed = "folder" if file.is_dir() else "file"
            raise FileExistsError(f"{target} exists and is not a {needed}")
        shutil.copymode(target, file)
        # One file replaces another in a single step; anything more needs a way back.
        if file.is_dir() or not alone:
            os.replace(target, backup)
    os.replace(file, target)


def _undo(file: Path, target: Path, backup: Path) -> None:
    if os.path.lexists(backup):
        if os.path.lexists(target):
            os.rename(target, file)
        os.rename(backup, target)
