"""Files that appear whole or not at all."""

import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ArgumentError, StoreError

_TRIES = 5
_PAUSE = 0.25  # seconds before another try
_LONGEST_PLAIN_FOLDER = 190  # characters; Windows allows 260, of which a draft's name takes 60
IN_USE = "Another program may have it open, or you may lack the permission."
_LONGEST_CLAIM = 10.0  # seconds; a living writer needs a claim for one rename


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"`{name}` must be a file path, not {path!r}.")
    folder = Path(path).expanduser()
    if sys.platform == "win32" and len(os.path.abspath(folder)) > _LONGEST_PLAIN_FOLDER:
        return Path(_without_length_limit(os.path.abspath(folder)))
    return folder


def _without_length_limit(absolute: str) -> str:
    """Return a Windows path in the form that may be longer than 260 characters."""
    if absolute.startswith("\\\\?\\"):
        return absolute
    is_on_network = absolute.startswith("\\\\")
    return "\\\\?\\" + (f"UNC{absolute[1:]}" if is_on_network else absolute)


def _lock(file: BinaryIO) -> None:
    """Lock a file until it is closed or its process dies.

    Windows needs no lock, as it refuses to delete an open file.
    """
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_in_use(draft: Path) -> bool:
    with open(draft, "r+b") as file:
        try:
            _lock(file)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # or else the file system has no locks
    return False


def remove_drafts(folder: Path, pattern: str) -> None:
    """Delete the drafts that killed processes left of files whose names fit the pattern."""
    for draft in folder.glob(f".{pattern}.*.tmp"):
        with suppress(OSError):
            if not _is_in_use(draft):
                draft.unlink()


@contextmanager
def _claimed(path: Path) -> Iterator[None]:
    """Reserve a name by a marker file. After a wait, another's marker counts as abandoned."""
    claim = path.with_name(f".{path.name}.claim")
    since = time.monotonic()
    while time.monotonic() - since < _LONGEST_CLAIM:
        with suppress(FileExistsError):
            claim.touch(exist_ok=False)
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        claim.unlink(missing_ok=True)


def _take_free_name(draft: Path, path: Path) -> None:
    """Give a draft its real name, or raise FileExistsError if that is taken."""
    try:
        os.link(draft, path)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # the file system has no hard links
        with _claimed(path):
            if path.exists():
                raise FileExistsError(path) from None
            os.replace(draft, path)


def _patiently(rename: Callable[[], None]) -> None:
    """Try several times, as Windows refuses while a reader or a virus scanner has a file open."""
    for _ in range(_TRIES - 1):
        with suppress(PermissionError):
            return rename()
        time.sleep(_PAUSE)
    rename()


def _through_draft(path: Path, write: Callable[[BinaryIO], object], overwrite: bool) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "x+b") as file:
            with suppress(OSError):
                _lock(file)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        rename = os.replace if overwrite else _take_free_name
        _patiently(lambda: rename(draft, path))
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, write: Callable[[BinaryIO], object], overwrite: bool = True) -> None:
    """Write under a hidden name, and take the real one once the bytes are on disk.

    Without `overwrite`, a name that is taken raises FileExistsError, even in a race.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(_TRIES - 1):
            with suppress(FileNotFoundError):  # another writer removed our draft as abandoned
                return _through_draft(path, write, overwrite)
        _through_draft(path, write, overwrite)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        if isinstance(error, FileExistsError) and path.exists():
            raise
        cause = error.__context__ if isinstance(error, RuntimeError) else None
        hint = f". {IN_USE}" if isinstance(error, PermissionError) else ""
        raise StoreError(f"Could not write '{path}': {cause or error}{hint}") from error
