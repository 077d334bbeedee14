"""The order in which a map has the parts of each row deleted.

A "unit" is what is deleted at once: a cell, a pixel with all its channels, or a group. Units and
ranks are tensors [row, cell] over the cells of all subjects, with -1 for a cell that always stays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inputs.source import Source
from ...run.terms import ScoredClasses
from ...utils.errors import ArgumentError, InputError, listing, shape_text
from ...utils.rows import corner
from ...utils.tensors import to_tensor
from .arguments import channel_axis
from .subject import Subject


def _channel(subject: Subject) -> int | None:
    return channel_axis(subject.axes, (0, *subject.shape)) if len(subject.shape) > 1 else None


def _places(wanted: list[str] | None, names: list[str] | None, what: str) -> list[int] | None:
    """Return the places of a map's rows or columns, which are matched if both sides have names."""
    if not wanted or not names or wanted == names:
        return None
    if len(set(names)) < len(names) or not set(wanted) <= set(names):
        raise InputError(f"{what} are {listing(names)}, but those of `x` are {listing(wanted)}.")
    places = {name: place for place, name in enumerate(names)}
    return [places[name] for name in wanted]


def _ranks_of(keys: Tensor, units: Tensor) -> Tensor:
    """Return each cell's rank, from keys [row, unit] of which the lowest goes first."""
    is_absent = torch.arange(keys.shape[1]) > units.amax(1, keepdim=True)
    order = keys.argsort(dim=1, stable=True)
    order = order.gather(1, is_absent.gather(1, order).byte().argsort(dim=1, stable=True))
    return order.argsort(1).gather(1, units.clamp(min=0)).where(units >= 0, -1)


def _shuffles(units: Tensor, seeds: list[list[int]]) -> Tensor:
    """Return a random permutation of each row's units, as [row, unit]."""
    counts = (units.amax(1) + 1).tolist()
    keys = torch.zeros(len(units), max(*counts, 1), dtype=torch.float64)
    for own, count, seed in zip(keys, counts, seeds, strict=True):
        own[:count] = torch.from_numpy(np.random.default_rng(seed).permutation(count))
    return keys


def random_ranks(units: Tensor, rows: list[int], seed: int) -> Tensor:
    return _ranks_of(_shuffles(units, [[seed, row] for row in rows]), units)


class RankedMap:
    """One of the user's maps, with its rows in the order of the input's.

    Attributes:
        rows: For each row of the input, its place in the map.
    """

    def __init__(self, name: str, given: Any, source: Source, columns: list[str] | None) -> None:
        self._name, self._members = name, given if isinstance(given, Mapping) else {None: given}
        if self.label("kind") == "layer":
            raise ArgumentError(f"Map '{name}' is of a layer, and only the input can be deleted.")
        self._values = {
            key: torch.atleast_1d(to_tensor(own, torch.float32)).cpu()
            for key, own in self._members.items()
        }
        self.size = len(next(iter(self._values.values())))
        places = _places(source.names, self.label("row_names"), f"The rows of map '{name}'")
        self.rows = places or list(range(self.size))
        if len(self.rows) != (source.size or len(self.rows)):
            raise InputError(f"Map '{name}' must have a row for each of the {source.size} of `x`.")
        named = self.label("columns" if self.label("groups") is None else "cell_columns")
        self._columns = _places(columns, named, f"The columns of map '{name}'") or slice(None)

    def label(self, name: str) -> Any:
        first = next(iter(self._members.values()))
        return vars(first).get(name) if isinstance(first, Tensor) else None

    def by_row(self, name: str) -> list[Any] | None:
        """Return a label that has an item for each row."""
        items = self.label(name)
        return None if items is None else [items[row] for row in self.rows]

    def explains(self, scores: Tensor, scored: ScoredClasses, tolerance: float) -> bool:
        """Return whether it is of these scores, as far as it says."""
        if (own := self.by_row("score")) is not None:
            slack = tolerance * float(scores.abs().mean())
            return torch.allclose(torch.stack(own).float(), scores.float(), tolerance, slack)
        if self.label("method") is None or self.label("negative") is not None:
            return True
        return (self.by_row("target"), self.by_row("label")) == scored

    def _member(self, subject: Subject) -> Any:
        key = None if None in self._members else subject.name
        if key not in self._members:
            raise ArgumentError(f"Map '{self._name}' has nothing for argument '{subject.name}'.")
        return key

    def _fitted(self, tensor: Tensor, subject: Subject) -> Tensor:
        """Cut off the padding of other batches, and give a class map an axis for the channels."""
        channel, shape = _channel(subject), (len(tensor), *subject.shape)
        if channel is not None and tensor.ndim == len(subject.shape):
            tensor = tensor.unsqueeze(channel).repeat_interleave(shape[channel], channel)
        cut = tensor[corner(shape)] if tensor.ndim == len(shape) else tensor
        if cut.shape != shape or (~cut.isnan()).sum() != (~tensor.isnan()).sum():
            raise InputError(
                f"Map '{self._name}' has rows of {shape_text(tensor.shape[1:])}, but those of `x` "
                f"are {shape_text(subject.shape)}."
            )
        return cut

    def groups(self, subject: Subject, rows: list[int]) -> Tensor | None:
        """Return each cell's group, with -1 for none, if the map is by group."""
        groups = getattr(self._members[self._member(subject)], "__dict__", {}).get("groups")
        if groups is None:
            return None
        groups = groups[[self.rows[row] for row in rows]][:, self._columns]
        return self._fitted(groups, subject).nan_to_num(-1).long()

    def _cells(self, subject: Subject, rows: list[int]) -> Tensor:
        values = self._values[self._member(subject)][[self.rows[row] for row in rows]]
        if (groups := self.groups(subject, rows)) is None:
            values = values[:, self._columns] if values.ndim > 1 else values[:, None]
            return self._fitted(values, subject).flatten(1)
        groups = groups.flatten(1)
        return values.gather(1, groups.clamp(min=0)).where(groups >= 0, torch.nan)

    def ranks(self, subjects: list[Subject], rows: list[int], units: Tensor) -> Tensor:
        """Rank the units by the mean of their cells. Missing values go last."""
        if len(subjects) > 1 and None in self._members:
            names = listing(subject.name for subject in subjects)
            raise ArgumentError(f"Map '{self._name}' must have an array for each of {names}.")
        values = torch.cat([self._cells(subject, rows) for subject in subjects], 1).double()
        ties = _shuffles(units, [[0]] * len(rows))  # or else the top of a picture would go first
        means = ties.new_zeros(len(rows), ties.shape[1] + 1)
        means = means.scatter_reduce(1, units + 1, values, "mean", include_self=False)[:, 1:]
        shuffled = ties.argsort(dim=1, stable=True)
        order = shuffled.gather(1, means.gather(1, shuffled).neg().argsort(dim=1, stable=True))
        return _ranks_of(order.argsort(1), units)


def shared_groups(subject: Subject, rows: list[int], maps: list[RankedMap]) -> Tensor | None:
    """Return each cell's group, if all maps have the same."""
    first, *others = (own.groups(subject, rows) for own in maps)
    is_shared = first is not None and all(own is not None and own.equal(first) for own in others)
    return first if is_shared else None


def units_of(subjects: list[Subject], groups: list[Tensor | None]) -> Tensor:
    """Return each cell's unit, numbered from 0 within its row."""
    labels, offset = [], 0
    for subject, own in zip(subjects, groups, strict=True):
        differs = subject.differs().cpu()
        cells = torch.arange(differs[0].numel()).view(1, *subject.shape)
        if own is not None:
            cells = own.cpu().view(differs.shape)
        elif subject.kind == "picture" and (channel := _channel(subject)):
            cells = cells.narrow(channel, 0, 1)
        # A text's special tokens stay, and are no share of it.
        counts = differs if subject.kind == "text" else torch.ones_like(differs)
        counts = counts if subject.has_result is None else counts & subject.has_result.cpu()
        labels.append((cells + offset).where(counts & (cells >= 0), -1).flatten(1))
        offset += max(int(cells.max()) + 1, 0)
    joined = torch.cat(labels, 1) + 1
    is_used = torch.zeros(len(joined), offset + 1, dtype=torch.int64).scatter(1, joined, 1)
    is_used[:, 0] = 0
    return (is_used.cumsum(1) - 1).gather(1, joined)
