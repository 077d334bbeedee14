"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ArgumentError, StoreError


def as_path(path: object, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"`{name}` must be a file path, not {path!r}.")
    return Path(path).expanduser()


def remove_drafts(path: Path) -> None:
    """What killed processes left of their attempts at this file."""
    for draft in path.parent.glob(f".{path.name}.*.tmp"):
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Write under a hidden name, and take the real one once the bytes are on disk.

    Without `overwrite`, a name that is taken raises FileExistsError, even in a race.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else os.link)(draft, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        if isinstance(error, FileExistsError) and path.exists():
            raise
        raise StoreError(f"Could not write '{path}': {error.__context__ or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
