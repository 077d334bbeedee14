"""Paths and folders as lists of files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..utils.errors import InputError, listing
from ..utils.interrupts import checkpoint
from ..utils.types import FilePath

# HEIC, AAC and the like cannot be read. They are here so that they give an error, not a gap.
_SUFFIXES = {
    "image": "jpg jpeg jpe jfif png tif tiff bmp gif webp avif jp2 pbm pgm ppm pnm heic heif",
    "sound": "wav wave flac ogg oga opus mp3 aif aiff aifc au caf sph nist w64 m4a aac wma",
}


class UnreadableError(InputError):
    """The error for one file that cannot be read, after which the other rows can go on."""


def expanded(path: FilePath) -> Path:
    return Path(os.path.expanduser(path))


def is_sound(path: FilePath) -> bool:
    return Path(path).suffix.lower()[1:] in _SUFFIXES["sound"].split()


def is_folder(path: FilePath) -> bool:
    return bool(os.fspath(path)) and os.path.isdir(expanded(path))


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files under a folder, in the order of the names' code points.

    Links are followed, except back to one of the `ancestors`. What is hidden is left out.
    """
    if (real := folder.resolve()) in ancestors:
        return
    checkpoint()
    with os.scandir(folder) as entries:
        children = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, is_dir in children:
        if name.startswith("."):
            continue
        if is_dir:
            yield from _walk(folder / name, ancestors | {real})
        else:
            yield folder / name


def _in_folder(folder: Path, kind: str) -> dict[str, Path]:
    """Return a folder's "image" or "sound" files, by their paths within it."""
    suffixes = {f".{suffix}" for suffix in _SUFFIXES[kind].split()}
    try:
        files = [path for path in _walk(folder) if path.suffix.lower() in suffixes]
    except OSError as error:
        raise InputError(f"Could not list the folder '{folder}': {error}") from error
    if not files:
        raise InputError(f"The folder '{folder}' holds no {kind} files.")
    by_name = {path.relative_to(folder).as_posix(): path for path in files}
    for name in by_name:
        if (shown := os.fsencode(name).decode("utf-8", "backslashreplace")) != name:
            raise InputError(f"The name of '{shown}' in '{folder}' is not valid text. Rename it.")
    return by_name


def listed_files(
    paths: Sequence[FilePath], names: Sequence[str] | None, kind: str
) -> tuple[list[Path], list[str]]:
    """Return the files, with folders expanded, and their rows' names.

    A file is named as it was given, or by its path within the folder that was given.
    """
    files: list[Path] = []
    row_names = []
    for row, path in enumerate(paths):
        name = names[row] if names and names[row] else os.fspath(path)
        if is_folder(path):
            inside = _in_folder(expanded(path), kind)
            prefix = name.rstrip("/" + os.sep) + "/" if len(paths) > 1 else ""
            files += inside.values()
            row_names += [prefix + within for within in inside]
        else:
            files.append(expanded(path))
            row_names.append(name)
    return files, row_names


def check_exist(items: Sequence[object], kind: str) -> None:
    if absent := [item for item in items if isinstance(item, Path) and not os.path.isfile(item)]:
        raise InputError(
            f"{len(absent)} of {len(items)} {kind} files do not exist: {listing(absent)}."
        )
