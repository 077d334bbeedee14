"""Paths and folders as lists of files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import InputError, listing
from ..utils.interrupts import checkpoint

# HEIC, AAC and the like cannot be read. They are here so that they give an error, not a gap.
_SUFFIXES = {
    "image": "jpg jpeg jpe jfif png tif tiff bmp gif webp avif jp2 pbm pgm ppm pnm heic heif",
    "sound": "wav wave flac ogg oga opus mp3 aif aiff aifc au caf sph nist w64 m4a aac wma",
}


class UnreadableError(InputError):
    """The fault of one file, so the other rows can go on."""


def expanded(path: Any) -> Path:
    return Path(os.path.expanduser(path))


def is_folder(path: Any) -> bool:
    return bool(os.fspath(path)) and os.path.isdir(expanded(path))


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In the order of the names' code points, through links, and without what is hidden."""
    if (real := folder.resolve()) in above:
        return
    checkpoint()
    with os.scandir(folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries)
    for name, has_more in found:
        if not name.startswith("."):
            yield from _walk(folder / name, above | {real}) if has_more else [folder / name]


def _in_folder(folder: Path, kind: str) -> dict[str, Path]:
    suffixes = {f".{suffix}" for suffix in _SUFFIXES[kind].split()}
    try:
        files = [path for path in _walk(folder) if path.suffix.lower() in suffixes]
    except OSError as error:
        raise InputError(f"Could not list the folder '{folder}': {error}") from error
    if not files:
        raise InputError(f"The folder '{folder}' holds no {kind} files.")
    found = {path.relative_to(folder).as_posix(): path for path in files}
    for name in found:
        if (shown := os.fsencode(name).decode("utf-8", "backslashreplace")) != name:
            raise InputError(f"The name of '{shown}' in '{folder}' is not valid text. Rename it.")
    return found


def listed_files(
    paths: Sequence[Any], names: Sequence[str] | None, kind: str
) -> tuple[list[Path], list[str]]:
    """The files and their rows' names: as given, or within the folder that was given."""
    files: list[Path] = []
    found_names = []
    for row, path in enumerate(paths):
        name = names[row] if names and names[row] else os.fspath(path)
        if is_folder(path):
            inside = _in_folder(expanded(path), kind)
            prefix = f"{name.rstrip('/')}/" if len(paths) > 1 else ""
            files += inside.values()
            found_names += [prefix + within for within in inside]
        else:
            files.append(expanded(path))
            found_names.append(name)
    return files, found_names


def check_exist(items: Sequence[Any], kind: str) -> None:
    if absent := [item for item in items if isinstance(item, Path) and not os.path.isfile(item)]:
        raise InputError(
            f"{len(absent)} of {len(items)} {kind} files do not exist: {listing(absent)}."
        )
