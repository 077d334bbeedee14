"""The embedding layers that look up an argument's columns, found by dry runs with altered ids.

Whole numbers have no gradient, so the embedding that looks them up is explained in their place.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...inspection.facts import remembered
from ...inspection.watching import runs
from ...modules.layers import layer_names, walk
from ...modules.models import unwrap
from ...utils.interrupts import checkpoint
from ...utils.nested import Path, first_tensor, get_at, set_at
from ...utils.types import Nested
from ...values.address import Address
from ...values.layout import Layout
from ...values.selection import Selection

_MOST_COLUMNS_TRIED_SINGLY = 64  # with more columns, the argument is first tried as a sequence


class Lookup(NamedTuple):
    """One call of a layer that turns ids into vectors.

    `columns` maps each place in the layer's input to a column of the argument. If it is None, every
    column is at the place `shift` further on.
    """

    address: Address
    module: nn.Module
    columns: dict[int, int] | None
    shift: int = 0

    def columns_for(self, places: int, width: int) -> Tensor:
        """Return the argument's column for each of the layer's places, or -1 for none."""
        if self.columns is not None:
            return torch.tensor([self.columns.get(place, -1) for place in range(places)])
        columns = torch.arange(places) - self.shift
        return columns.where((columns >= 0) & (columns < width), -1)


def embeddings_of(lookups: dict[Path, list[Lookup]]) -> Selection:
    """Select the layers of all the arguments' look-ups."""
    return {lookup.address: lookup.module for group in lookups.values() for lookup in group}


class _DryRuns:
    """Dry runs on two copies of the first row, which show where an argument's ids go."""

    def __init__(self, layout: Layout, path: Path) -> None:
        self._sample, self._path = layout.sample([0, 0]), path
        self._ids = get_at(self._sample.inputs, path)
        self._modules = {name: unwrap(module) for name, module in walk(layout.model)}
        self._paths = layer_names(layout.model)
        self._unaltered = self._looked_up(self._ids)

    def _looked_up(self, ids: Tensor) -> dict[Address, Tensor]:
        """Run with these ids, and return the indices that each embedding call receives."""
        indices: dict[Address, Tensor] = {}

        def note(module: nn.Module, call: int, inputs: Nested, output: Nested) -> None:
            index = first_tensor(inputs)
            if index is None or index.is_floating_point() or index.dtype == torch.bool:
                return
            is_leaf = isinstance(module, nn.Embedding) or not any(module.children())
            gives_vectors = isinstance(output, Tensor) and output.shape[:-1] == index.shape
            if is_leaf and gives_vectors and output.is_floating_point() and index.ndim < 3:
                indices[Address(self._paths[id(module)], "", call)] = index.clone()

        checkpoint()
        sample = self._sample.with_inputs(set_at(self._sample.inputs, self._path, ids))
        if not runs(sample, note) and not indices:
            sample.cache.assume("The model refused a dry run, so no embedding of ids was found.")
        return indices

    def _reached_by(self, columns: list[int]) -> dict[Address, list[int]]:
        """Return the places of each look-up that change with these columns of the first row."""
        ids = self._ids.clone()
        row = ids.view(2, -1)[0]
        row[columns] = (row[columns] - 1).abs()
        changed = {
            address: (index != self._unaltered[address]).nonzero().sum(1).tolist()
            for address, index in self._looked_up(ids).items()
            if address in self._unaltered and index.shape == self._unaltered[address].shape
        }
        return {address: places for address, places in changed.items() if places}

    def of_sequence(self) -> list[Lookup]:
        """Find the look-ups that take the whole argument as a sequence, by altering one id.

        That is the largest id before the last place, which the model is unlikely to treat
        specially.
        """
        ids = self._ids.view(2, -1)[0]
        column = int(ids[: max(len(ids) - 1, 1)].argmax())
        return [
            Lookup(address, self._modules[address.path], None, places[0] - column)
            for address, places in self._reached_by([column]).items()
            if len(places) == 1 and self._unaltered[address].numel() // 2 >= len(ids) - 1
        ]

    def by_column(self, columns: list[int]) -> list[Lookup]:
        """Find the look-ups of these columns, by altering one column at a time."""
        if not self._reached_by(columns):
            return []
        by_address: dict[Address, dict[int, int]] = {}
        for column in columns:
            for address, places in self._reached_by([column]).items():
                if len(places) == 1:
                    by_address.setdefault(address, {})[places[0]] = column
        return [
            Lookup(address, self._modules[address.path], by_place)
            for address, by_place in by_address.items()
        ]


@remembered()
def _shifts(layout: Layout, path: Path) -> list[tuple[Address, int]] | None:
    """Return the address and shift of each look-up of a sequence, which hold for any length."""
    lookups = _DryRuns(layout, path).of_sequence()
    return [(lookup.address, lookup.shift) for lookup in lookups] or None


def find_lookups(layout: Layout, path: Path) -> list[Lookup]:
    """Find the embedding calls that look up an argument's whole numbers.

    The argument is [row] or [row, column]. The numbers may be columns of a table of floats.
    """
    argument = get_at(layout.inputs, path)
    if argument.ndim > 2:
        return []
    argument = argument.reshape(len(argument), -1)
    if argument.is_floating_point():
        whole_columns = ((argument.frac() == 0) & (argument >= 0)).all(0).nonzero()[:, 0].tolist()
        embeds = any(isinstance(module, nn.Embedding) for module in layout.model.modules())
        return _DryRuns(layout, path).by_column(whole_columns) if whole_columns and embeds else []
    if layout.sequence_of(path) is not None and (shifts := _shifts(layout, path)):
        modules = dict(walk(layout.model))
        return [Lookup(at, unwrap(modules[at.path]), None, shift) for at, shift in shifts]
    dry_runs = _DryRuns(layout, path)
    width = argument.shape[1]
    lookups = dry_runs.of_sequence() if width > _MOST_COLUMNS_TRIED_SINGLY else []
    return lookups or dry_runs.by_column(list(range(width)))
