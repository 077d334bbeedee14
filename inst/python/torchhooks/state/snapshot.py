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
from .entry import Entry
from .files import load_entries, save_entry

Index = int | str  # a position, which may be negative, or a label


class SnapshotRow(NamedTuple):
    label: str | None
    timestamp: datetime
    type: str
    params: int


class Change(NamedTuple):
    parameter: str
    layer: str
    elements: int
    norm: float  # of the earlier values
    distance: float  # Euclidean
    relative: float  # distance / norm
    max_change: float


class Snapshot:
    """Copies on the CPU, without outside hooks, each with a timestamp and an optional label.

    >>> snapshots = Snapshot(model)
    >>> _ = nn.init.zeros_(model[0].weight), snapshots.restore(model)
    >>> model[0].weight.any()
    tensor(True)

    An item is the copied model, or a state dict if it was loaded from a state file.
    """

    @accepts_model_keyword
    def __init__(self, *models: Any) -> None:
        self._entries = [Entry.of(model, None) for model in models]

    def _position(self, index: Any) -> int:
        if isinstance(index, str):
            found = [i for i, entry in enumerate(self._entries) if entry.label == index]
            if len(found) != 1:
                raise SnapshotIndexError(f"{len(found)} snapshots are labelled '{index}'.")
            return found[0]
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
            return _holding(self._entries[index])
        return self._entries[self._position(index)].content

    def __iadd__(self, other: Any) -> "Snapshot":
        added = other._entries if isinstance(other, Snapshot) else [Entry.of(other, None)]
        self._entries = sorted(dict.fromkeys(self._entries + added), key=lambda e: e.timestamp)
        return self

    def __add__(self, other: Any) -> "Snapshot":
        return _holding(self._entries).__iadd__(other)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} models>"

    def select(self, indices: Iterable[Index]) -> "Snapshot":
        """Another collection of some of the same copies."""
        return _holding([self._entries[self._position(index)] for index in indices])

    def add(self, model: Any, label: str | None = None) -> "Snapshot":
        """Keep a copy of the model as it is now.

        >>> snapshots = Snapshot(model)
        >>> _ = snapshot_add(snapshots, model)
        >>> len(snapshots)
        2
        """
        self._entries.append(Entry.of(model, label))
        return self

    def pop(self, index: Index = -1) -> Any:
        """Take a snapshot out, by default the latest.

        >>> snapshots = Snapshot(model)
        >>> type(snapshot_pop(snapshots)).__name__, len(snapshots)
        ('Sequential', 0)
        """
        return self._entries.pop(self._position(index)).content

    def restore(self, model: Any, index: Index = -1) -> Any:
        """Copy parameters and buffers into `model`, whose optimizer stays valid.

        >>> snapshots = Snapshot(model)
        >>> _ = nn.init.zeros_(model[0].weight), snapshot_restore(snapshots, model)
        >>> model[0].weight.any()
        tensor(True)
        """
        self._entries[self._position(index)].restore(model)
        return model

    def rows(self) -> list[SnapshotRow]:
        return [SnapshotRow(e.label, e.timestamp, e.type, _count(e)) for e in self._entries]

    def diff(self, from_: Index = 0, to: Index = -1, buffers: bool = False) -> list[Change]:
        """How far each parameter moved between two snapshots.

        >>> snapshots = Snapshot(model)
        >>> _ = nn.init.zeros_(model[0].weight), snapshots.add(model)
        >>> [change.layer for change in snapshot_diff(snapshots, 0, 1) if change.distance]
        ['0']
        """
        first, second = (self._entries[self._position(index)] for index in (from_, to))
        before, after = (_tensors(entry, buffers) for entry in (first, second))
        shapes = [{(name, t.shape) for name, t in each.items()} for each in (before, after)]
        if different := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
            raise StateError(f"The snapshots are of different models: see {listing(different)}.")
        return [_change(name, before[name], after[name]) for name in before]

    def _save(self, folder: Any, state: bool, remove: bool, indices: Any) -> list[Path]:
        path = as_path(folder, "folder")
        listed = (
            indices if isinstance(indices, Iterable) and not isinstance(indices, str) else [indices]
        )
        chosen = range(len(self)) if indices is None else dict.fromkeys(map(self._position, listed))
        written = []
        for index, entry in [(index, self._entries[index]) for index in chosen]:
            written.append(save_entry(entry, index, path, state))
            if remove:
                self._entries.remove(entry)
        return written

    def save(self, folder: Any, remove: bool = False, indices: Any = None) -> list[Path]:
        """Write whole models. With `remove`, each leaves memory once its file is complete."""
        return self._save(folder, False, remove, indices)

    def save_state(self, folder: Any, remove: bool = False, indices: Any = None) -> list[Path]:
        """Write state dicts, which `torch.load(weights_only=True)` opens."""
        return self._save(folder, True, remove, indices)


class SnapshotIndexError(ArgumentError, IndexError):
    pass


def _holding(entries: list[Entry]) -> Snapshot:
    snapshot = Snapshot()
    snapshot._entries = list(entries)
    return snapshot


def _tensors(entry: Entry, buffers: bool) -> dict[str, Tensor]:
    parameters = set(entry.parameters)
    state = entry.state.items()
    return {n: t for n, t in state if isinstance(t, Tensor) and (buffers or n in parameters)}


def _count(entry: Entry) -> int:
    return sum(tensor.numel() for tensor in _tensors(entry, buffers=False).values())


def _change(name: str, before: Tensor, after: Tensor) -> Change:
    before, after = (dense(t).cpu() for t in (before, after))
    before, after = (t if t.is_complex() else t.double() for t in (before, after))
    step = (after - before).abs()
    distance = step.norm()
    relative = distance / before.norm() if distance else distance
    largest = step.max().item() if step.numel() else 0.0
    layer = name.rpartition(".")[0] or ROOT
    return Change(
        name, layer, step.numel(), before.norm().item(), distance.item(), relative.item(), largest
    )


snapshot_add = Snapshot.add
snapshot_pop = Snapshot.pop
snapshot_restore = Snapshot.restore
snapshot_diff = Snapshot.diff


def snapshot_save(
    snapshot: Snapshot, folder: Any, state: bool = True, remove: bool = False, indices: Any = None
) -> list[Path]:
    """`Snapshot.save_state`, or without `state`, `Snapshot.save`.

    >>> _ = snapshot_save(Snapshot(model), "snapshots")
    >>> len(snapshot_load("snapshots"))
    1
    """
    return snapshot._save(folder, state, remove, indices)


def snapshot_load(folder: Any, trust: bool = False) -> Snapshot:
    """The snapshots in a folder. Whole models are pickles, so they need `trust`.

    >>> _ = snapshot_save(Snapshot(model), "snapshots")
    >>> list(snapshot_load("snapshots")[0])
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    return _holding(load_entries(as_path(folder, "folder"), trust))
