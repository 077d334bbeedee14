"""`Snapshot`: an ordered collection of independent copies of models."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..modules.layers import ROOT
from ..modules.models import accepts_model_keyword
from ..utils.errors import ArgumentError, StateError, check_count, listing, position
from ..utils.files import as_path
from ..utils.tensors import dense
from ..utils.types import FilePath, Model
from ..values.results import Table
from .entry import Entry
from .files import load_entries, save_entry

Index = int | str  # a position, which may be negative, or a label
Indices = Index | Iterable[Index] | None


class SnapshotRow(NamedTuple):
    """A description of one snapshot, as `Snapshot.rows` lists it.

    Attributes:
        label: The label that it was given, if any.
        timestamp: When it was taken, in UTC.
        type: The name of the model's class.
        params: The number of elements in its parameters.
    """

    label: str | None
    timestamp: datetime
    type: str
    params: int


class Change(NamedTuple):
    """The change in one parameter or buffer between two snapshots.

    Attributes:
        parameter: Its dotted name.
        layer: The path of the layer that holds it.
        elements: Its number of elements.
        norm: The Euclidean norm of its values in the snapshot `from_`.
        distance: The Euclidean distance between its values in the two snapshots.
        relative: `distance` divided by `norm`, or 0 if nothing changed.
        max_change: The largest absolute change of any one element.
    """

    parameter: str
    layer: str
    elements: int
    norm: float
    distance: float
    relative: float
    max_change: float


class Snapshot:
    """An ordered collection of independent copies of models.

    Each copy is on the CPU, without outside hooks, and has a timestamp and an optional label. Index
    the collection by position, label or slice. An item is the copied model, or a state dict if it
    was loaded from a state file.

    Args:
        *models: Modules or fastai Learners to copy at the start. A single one may also be passed as
            `model`.

    >>> snapshots = Snapshot(model)
    >>> _ = nn.init.zeros_(model[0].weight), snapshots.restore(model)
    >>> model[0].weight.any()
    tensor(True)
    """

    @accepts_model_keyword
    def __init__(self, *models: Model) -> None:
        self._entries = [Entry.of(model, None) for model in models]

    def _position(self, index: Index) -> int:
        if isinstance(index, str):
            matches = [i for i, entry in enumerate(self._entries) if entry.label == index]
            if len(matches) != 1:
                raise SnapshotIndexError(f"{len(matches)} snapshots are labelled '{index}'.")
            return matches[0]
        index = check_count(index, "index", minimum=-(2**62))
        if not -len(self) <= index < len(self):
            which = f"snapshot {position(index)} among {len(self)}" if self else "snapshot yet"
            raise SnapshotIndexError(f"There is no {which}.")
        return index % len(self)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        return (entry.content for entry in list(self._entries))

    def __getitem__(self, index: Index | slice) -> Any:
        if isinstance(index, slice):
            return _snapshot_of(self._entries[index])
        return self._entries[self._position(index)].content

    def __iadd__(self, other: "Snapshot | Model") -> "Snapshot":
        added = other._entries if isinstance(other, Snapshot) else [Entry.of(other, None)]
        self._entries = sorted(dict.fromkeys(self._entries + added), key=lambda e: e.timestamp)
        return self

    def __add__(self, other: "Snapshot | Model") -> "Snapshot":
        return _snapshot_of(self._entries).__iadd__(other)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} models>"

    def select(self, indices: Iterable[Index]) -> "Snapshot":
        """Return another collection that shares some of these copies.

        Args:
            indices: Their positions or labels, in the order wanted.
        """
        return _snapshot_of([self._entries[self._position(index)] for index in indices])

    def add(self, model: Model, label: str | None = None) -> "Snapshot":
        """Keep a copy of the model as it is now, and return this collection.

        Args:
            model: A module or a fastai Learner.
            label: A string by which to look the copy up.

        >>> snapshots = Snapshot(model)
        >>> _ = snapshot_add(snapshots, model)
        >>> len(snapshots)
        2
        """
        self._entries.append(Entry.of(model, label))
        return self

    def pop(self, index: Index = -1) -> Any:
        """Remove a snapshot, and return its model or state dict.

        Args:
            index: The snapshot's position, which may be negative, or its label. By default, the
                latest.

        >>> snapshots = Snapshot(model)
        >>> type(snapshot_pop(snapshots)).__name__, len(snapshots)
        ('Sequential', 0)
        """
        return self._entries.pop(self._position(index)).content

    def restore(self, model: Model, index: Index = -1) -> Model:
        """Copy a snapshot's parameters and buffers into `model`, and return `model`.

        The model's optimizer stays valid. A snapshot that does not fit changes nothing.

        Args:
            model: A module or a fastai Learner.
            index: The snapshot's position, which may be negative, or its label. By default, the
                latest.

        >>> snapshots = Snapshot(model)
        >>> _ = nn.init.zeros_(model[0].weight), snapshot_restore(snapshots, model)
        >>> model[0].weight.any()
        tensor(True)
        """
        self._entries[self._position(index)].restore(model)
        return model

    def rows(self) -> Table[SnapshotRow]:
        """Return each snapshot's label, timestamp, type of model and number of parameters."""
        rows = (SnapshotRow(e.label, e.timestamp, e.type, _count_params(e)) for e in self._entries)
        return Table(rows, SnapshotRow)

    def diff(self, from_: Index = 0, to: Index = -1, buffers: bool = False) -> Table[Change]:
        """Return how far each parameter moved between two snapshots.

        Args:
            from_: The position or label of the snapshot to start from. By default, the first.
            to: The position or label of the one to compare with it. By default, the latest.
            buffers: Whether to compare buffers, such as running statistics, too.

        >>> snapshots = Snapshot(model)
        >>> _ = nn.init.zeros_(model[0].weight), snapshots.add(model)
        >>> [change.layer for change in snapshot_diff(snapshots, 0, 1) if change.distance]
        ['0']
        """
        first, second = (self._entries[self._position(index)] for index in (from_, to))
        before, after = (_tensors(entry, buffers) for entry in (first, second))
        shapes = [{(name, t.shape) for name, t in state.items()} for state in (before, after)]
        if different := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise StateError(f"The snapshots are of different models: see {listing(different)}.")
        return Table((_change(name, before[name], after[name]) for name in before), Change)

    def save(self, folder: FilePath, remove: bool = False, indices: Indices = None) -> list[Path]:
        """Pickle each whole model to a new file, and return the files' paths.

        Args:
            folder: The folder to write to, which is made if need be.
            remove: Whether each snapshot leaves the collection once its file is complete.
            indices: The positions or labels to save. By default, all.
        """
        return snapshot_save(self, folder, False, remove, indices)

    def save_state(
        self, folder: FilePath, remove: bool = False, indices: Indices = None
    ) -> list[Path]:
        """Write each state dict to a new file, and return the files' paths.

        Plain `torch.load(weights_only=True)` opens these files.

        Args:
            folder: The folder to write to, which is made if need be.
            remove: Whether each snapshot leaves the collection once its file is complete.
            indices: The positions or labels to save. By default, all.
        """
        return snapshot_save(self, folder, True, remove, indices)


class SnapshotIndexError(ArgumentError, IndexError):
    """The error for a position or label that does not pick out one snapshot."""


def _snapshot_of(entries: list[Entry]) -> Snapshot:
    snapshot = Snapshot()
    snapshot._entries = list(entries)
    return snapshot


def _tensors(entry: Entry, buffers: bool) -> dict[str, Tensor]:
    parameters = set(entry.parameters)
    state = entry.state.items()
    return {n: t for n, t in state if isinstance(t, Tensor) and (buffers or n in parameters)}


def _count_params(entry: Entry) -> int:
    return sum(tensor.numel() for tensor in _tensors(entry, buffers=False).values())


def _change(name: str, before: Tensor, after: Tensor) -> Change:
    before, after = (dense(t).cpu() for t in (before, after))
    before, after = (t if t.is_complex() else t.double() for t in (before, after))
    difference = (after - before).abs()
    distance = difference.norm()
    relative = distance / before.norm() if distance else distance
    largest = difference.max().item() if difference.numel() else 0.0
    layer = name.rpartition(".")[0] or ROOT
    norm = before.norm().item()
    return Change(name, layer, difference.numel(), norm, distance.item(), relative.item(), largest)


snapshot_add = Snapshot.add
snapshot_pop = Snapshot.pop
snapshot_restore = Snapshot.restore
snapshot_diff = Snapshot.diff


def snapshot_save(
    snapshot: Snapshot,
    folder: FilePath,
    state: bool = True,
    remove: bool = False,
    indices: Indices = None,
) -> list[Path]:
    """Write each snapshot to a new file, and return the files' paths.

    A file appears whole or not at all, and never replaces another.

    Args:
        snapshot: The collection to save.
        folder: The folder to write to, which is made if need be.
        state: Whether to write state dicts, as `Snapshot.save_state` does. Otherwise whole models
            are pickled, as by `Snapshot.save`.
        remove: Whether each snapshot leaves the collection once its file is complete.
        indices: The positions or labels to save. By default, all.

    >>> _ = snapshot_save(Snapshot(model), "snapshots")
    >>> len(snapshot_load("snapshots"))
    1
    """
    path = as_path(folder, "folder")
    if indices is None:
        indices = range(len(snapshot))
    elif isinstance(indices, str) or not isinstance(indices, Iterable):
        indices = [indices]
    chosen = dict.fromkeys(map(snapshot._position, indices))  # each once, in order
    written = []
    for index, entry in [(index, snapshot._entries[index]) for index in chosen]:
        written.append(save_entry(entry, index, path, state))
        if remove:
            snapshot._entries.remove(entry)
    return written


def snapshot_load(folder: FilePath, trust: bool = False) -> Snapshot:
    """Read the snapshots in a folder, in the order they were taken.

    A damaged file is named in a warning, and the others still load.

    Args:
        folder: A folder that `snapshot_save` wrote to.
        trust: Whether to open whole models. They are pickles, which can run any code.

    >>> _ = snapshot_save(Snapshot(model), "snapshots")
    >>> list(snapshot_load("snapshots")[0])
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    return _snapshot_of(load_entries(as_path(folder, "folder"), trust))
