"""The hidden folder in which a save works, and clearing away those that killed saves left."""

import itertools
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jaxops.formats._companions import is_external_data, stamp

if sys.platform != "win32":
    import fcntl

# In a scratch folder: two trees of links to a model's files, and a link to one of the trees.
OLD, NEW, CURRENT = "old", "new", "current"
_LOCK, _PROVISIONAL = "lock", "provisional"
_USER = 0 if sys.platform == "win32" else os.geteuid()


@contextmanager
def scratch_folder(main: Path) -> Iterator[Path]:
    """Yields an empty folder beside `main`, once no other save to `main` is running."""
    folder, prefix = main.parent, f".saving-{_USER}-"
    missing = list(itertools.takewhile(lambda path: not path.exists(), main.parents))
    scratch = folder / f"{prefix}{main.name[:50]}.jaxops"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for other in set(folder.glob(f"{prefix}*.jaxops")) - {scratch}:
            with suppress(OSError), _occupied(other, wait=False):  # it is cleared on the way in
                pass
        with _occupied(scratch, wait=True):
            yield scratch
    except BaseException:
        for made in missing:
            with suppress(OSError):
                made.rmdir()
        raise


@contextmanager
def provisional(scratch: Path, files: Iterable[tuple[str, Path]]) -> Iterator[None]:
    """Marks data files, each under a name, as leftovers if no model reads them after a kill."""
    marks = (_mark(name, file) for name, file in files if file.exists())
    (scratch / _PROVISIONAL).write_bytes(b"\0".join(marks))
    yield
    with suppress(OSError):  # it only spares a search
        (scratch / _PROVISIONAL).unlink()


def _mark(name: str, file: Path) -> bytes:
    size, modified, _ = stamp(file)
    return os.fsencode(f"{size} {modified} {name}")


@contextmanager
def _occupied(scratch: Path, *, wait: bool) -> Iterator[None]:
    """Holds the folder's lock, which a killed process loses, with the folder cleared."""
    while (lock := _lock(scratch, wait)) is None:
        pass
    try:
        _clear(scratch)
        try:
            yield
        finally:
            with suppress(OSError):  # the model is whole either way, and the next save tries again
                _clear(scratch)
                (scratch / _LOCK).unlink()
                scratch.rmdir()
    finally:
        os.close(lock)
    with suppress(OSError):
        if sys.platform == "win32":  # where an open file cannot be removed
            shutil.rmtree(scratch)


def _lock(scratch: Path, wait: bool) -> int | None:
    """The locked descriptor, or `None` if the last holder removed the folder meanwhile."""
    with suppress(FileExistsError):
        scratch.mkdir(0o700)
    with suppress(FileNotFoundError), ExitStack() as unless_held:
        status, is_public = scratch.lstat(), scratch.parent.stat().st_mode & stat.S_ISVTX
        if not stat.S_ISDIR(status.st_mode) or (is_public and status.st_uid != _USER):
            raise FileExistsError(f"{scratch} is in the way of saving, and is not jaxops' own")
        lock = os.open(scratch / _LOCK, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0))
        unless_held.callback(os.close, lock)
        _acquire(lock, wait)
        if os.path.samestat(os.fstat(lock), (scratch / _LOCK).stat()):
            unless_held.pop_all()
            return lock
    return None


def _acquire(lock: int, wait: bool) -> None:
    """Without locks a save goes ahead, but leaves other scratch folders alone: they may be live."""
    try:
        if sys.platform == "win32":
            raise OSError("there is no flock")
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        if not wait:
            raise


def _clear(scratch: Path) -> None:
    """Empties the folder, having first made the model beside it independent of it."""
    folder = scratch.parent
    for tree, _, _ in os.walk(scratch / NEW, topdown=False):
        inner = Path(tree).relative_to(scratch / NEW)
        if (folder / inner).is_dir():
            _replace_links(folder / inner, scratch)
            if not (scratch / OLD / inner).exists() and not any((folder / inner).iterdir()):
                (folder / inner).rmdir()
    if (scratch / _PROVISIONAL).is_file():
        marks = (scratch / _PROVISIONAL).read_bytes().split(b"\0")
        for file in filter(Path.is_file, folder.iterdir()):
            if _mark(file.name, file) in marks and not is_external_data(file):
                file.unlink()
    for entry in scratch.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()


def _replace_links(folder: Path, scratch: Path) -> None:
    """Gives each link into `scratch` the contents that it shows now."""
    for link in filter(Path.is_symlink, folder.iterdir()):
        if f"{scratch.name}/{CURRENT}/" not in os.readlink(link):
            continue
        contents = Path(os.path.realpath(link))
        if not contents.exists():
            link.unlink()
        elif contents.is_relative_to(scratch):
            os.replace(contents, link)
        else:  # it was a link before the save too
            direct = scratch / "direct"
            direct.unlink(missing_ok=True)
            direct.symlink_to(os.path.relpath(contents, folder))
            os.replace(direct, link)
