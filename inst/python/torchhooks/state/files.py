"""Snapshots on disk. The format is in docs/formats.md."""

import json
import pickle
import zipfile
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from ..utils.errors import StateError, StoreError, listing, position, warn
from ..utils.files import remove_drafts, write_whole
from ..utils.interrupts import checkpoint
from .entry import Entry
from .plain_state import read_plain_state

FORMAT, VERSION = "torchhooks-snapshot", 1
_RECORD = "torchhooks.json"
_HAS_SAFE_LOADER = torch.__version__ >= "2.10"
_UNREADABLE = (
    *(OSError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError),  # a damaged file
    *(ValueError, LookupError, TypeError, RuntimeError),  # damaged contents
    *(ImportError, AttributeError),  # a class that is gone
)


def _write(file: BinaryIO, entry: Entry, state: bool) -> None:
    """Write an ordinary torch file, with our description as one more record of its zip archive."""
    try:
        torch.save(entry.state if state else entry.content, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise StateError(
            f"The model cannot be pickled ({error}). Save its state instead."
        ) from error
    description = {
        "format": FORMAT,
        "version": VERSION,
        "content": "state" if state else "model",
        "id": entry.id,
        "timestamp": entry.timestamp.isoformat(),
        "label": entry.label,
        "type": entry.type,
        "parameters": entry.parameters,
    }
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(_record_name(archive), json.dumps(description))


def _record_name(archive: zipfile.ZipFile) -> str:
    return f"{archive.namelist()[0].partition('/')[0]}/{_RECORD}"


def save_entry(entry: Entry, index: int, folder: Path, state: bool) -> Path:
    """Write a snapshot to a new file, moving the time in its name on until the name is free."""
    if not state and not isinstance(entry.content, nn.Module):
        raise StateError(f"Snapshot {position(index)} holds only a state, not a whole model.")
    remove_drafts(folder, "module_*.pt")
    prefix = "module_state" if state else "module"
    timestamp = entry.timestamp
    while True:
        name = f"{prefix}_{position(index)}_{timestamp:%Y%m%dT%H%M%S%fZ}.pt"
        timestamp += timedelta(microseconds=1)
        if (folder / name).exists():
            continue
        try:
            write_whole(folder / name, lambda file: _write(file, entry, state), overwrite=False)
        except FileExistsError:  # another process took the name meanwhile
            continue
        return folder / name


def _describe(path: Path) -> dict[str, Any]:
    """Return the description in a snapshot's file, after checking its checksums and version."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise ValueError("its checksum is wrong")
        description = dict(json.loads(archive.read(_record_name(archive))))
    if description["version"] > VERSION:
        raise ValueError(f"it has format version {description['version']}; update torchhooks")
    return description


def _read(path: Path, description: dict[str, Any], trust: bool) -> Entry:
    if trust or _HAS_SAFE_LOADER:
        content = torch.load(path, map_location="cpu", weights_only=not trust)
    else:
        content = read_plain_state(path)
    timestamp = datetime.fromisoformat(description["timestamp"])
    fields = {name: description[name] for name in ("parameters", "type", "label", "id")}
    return Entry(content, timestamp=timestamp, **fields)


def load_entries(folder: Path, trust: bool) -> list[Entry]:
    """Read a folder's snapshots in the order they were taken. One saved twice comes back once."""
    paths = sorted(folder.glob("module_*.pt"))
    if not paths:
        raise StoreError(f"There are no snapshots in '{folder}'.")
    entries: dict[str, Entry] = {}
    untrusted: dict[str, str] = {}
    damaged = []
    for path in paths:  # whole models sort before states
        checkpoint()
        try:
            description = _describe(path)
            if description["content"] == "model" and not trust:
                untrusted[description["id"]] = path.name
            elif description["id"] not in entries:
                entries[description["id"]] = _read(path, description, trust)
        except _UNREADABLE as error:
            damaged.append(f"'{path.name}' ({str(error).partition(chr(10))[0]})")
    if pickles := [name for key, name in untrusted.items() if key not in entries]:
        raise StoreError(
            f"{listing(pickles)}: a whole model is a pickle, which can run any code when it is "
            "opened. If you trust the source, set `trust`."
        )
    problem = f"Could not read {listing(damaged, 20, quote='')} in '{folder}'."
    if not entries:
        raise StoreError(problem)
    if damaged:
        warn("damaged", f"{problem} The other snapshots were loaded.")
    return sorted(entries.values(), key=lambda entry: entry.timestamp)
