"""Which embedding layers stand for an argument's columns. Dry runs with an altered id show it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...inspection.facts import remembered
from ...inspection.watching import runs
from ...modules.layers import walk
from ...modules.models import unwrap
from ...utils.interrupts import checkpoint
from ...utils.nested import Path, first_tensor, get_at, set_at
from ...values.address import Address
from ...values.layout import Layout

_MOST_TRIED_SINGLY = 64  # columns


class Lookup(NamedTuple):
    """One call of a layer that turns ids into vectors."""

    address: Address
    module: nn.Module
    columns: dict[int, int] | None  # of the argument, by place; or else each is `shift` places on
    shift: int = 0

    def columns_for(self, places: int, width: int) -> Tensor:
        if self.columns is not None:
            return torch.tensor([self.columns.get(place, -1) for place in range(places)])
        columns = torch.arange(places) - self.shift
        return columns.where((columns >= 0) & (columns < width), -1)


class _DryRuns:
    def __init__(self, layout: Layout, path: Path) -> None:
        self._sample, self._path = layout.sample([0, 0]), path
        self.ids = get_at(self._sample.inputs, path)
        self.modules = dict(reversed([(path, unwrap(m)) for path, m in walk(layout.model)]))
        self._paths = {id(module): path for path, module in self.modules.items()}
        self._plain = self._looked_up(self.ids)

    def _looked_up(self, ids: Tensor) -> dict[Address, Tensor]:
        found: dict[Address, Tensor] = {}

        def note(module: nn.Module, call: int, inputs: dict[Any, Any], output: Any) -> None:
            index = first_tensor(inputs)
            if index is None or index.is_floating_point() or index.dtype == torch.bool:
                return
            is_leaf = isinstance(module, nn.Embedding) or not any(module.children())
            gives_vectors = isinstance(output, Tensor) and output.shape[:-1] == index.shape
            if is_leaf and gives_vectors and output.is_floating_point() and index.ndim < 3:
                found[Address(self._paths[id(module)], "", call)] = index.clone()

        checkpoint()
        sample = self._sample.with_inputs(set_at(self._sample.inputs, self._path, ids))
        if not runs(sample, note) and not found:
            sample.cache.assume("The model refused a dry run, so no embedding of ids was found.")
        return found

    def reached_by(self, columns: list[int]) -> dict[Address, list[int]]:
        """The places of each look-up that change with these columns of the first row."""
        ids = self.ids.clone()
        row = ids.view(2, -1)[0]
        row[columns] = (row[columns] - 1).abs()
        changed = {
            address: (index != self._plain[address]).nonzero().sum(1).tolist()
            for address, index in self._looked_up(ids).items()
            if address in self._plain and index.shape == self._plain[address].shape
        }
        return {address: places for address, places in changed.items() if places}

    def places(self, address: Address) -> int:
        return self._plain[address].numel() // 2


def _of_sequence(dry_runs: _DryRuns) -> list[Lookup]:
    """The largest id but the last is unlikely to be one that the model treats specially."""
    ids = dry_runs.ids.view(2, -1)[0]
    column = int(ids[: max(len(ids) - 1, 1)].argmax())
    return [
        Lookup(address, dry_runs.modules[address.path], None, places[0] - column)
        for address, places in dry_runs.reached_by([column]).items()
        if len(places) == 1 and dry_runs.places(address) >= len(ids) - 1
    ]


@remembered()
def _shifts(layout: Layout, path: Path) -> list[tuple[Address, int]] | None:
    """They hold for texts of any length."""
    return [(each.address, each.shift) for each in _of_sequence(_DryRuns(layout, path))] or None


def _by_column(dry_runs: _DryRuns, columns: list[int]) -> list[Lookup]:
    found: dict[Address, dict[int, int]] = {}
    for column in columns if dry_runs.reached_by(columns) else ():
        for address, places in dry_runs.reached_by([column]).items():
            if len(places) == 1:
                found.setdefault(address, {})[places[0]] = column
    return [Lookup(address, dry_runs.modules[address.path], own) for address, own in found.items()]


def find_lookups(layout: Layout, path: Path) -> list[Lookup]:
    """Of whole numbers [row] or [row, column], which may be columns of a table of floats."""
    given = get_at(layout.inputs, path)
    if given.ndim > 2:
        return []
    given = given.reshape(len(given), -1)
    if given.is_floating_point():
        whole = ((given.frac() == 0) & (given >= 0)).all(0).nonzero()[:, 0].tolist()
        embeds = any(isinstance(module, nn.Embedding) for module in layout.model.modules())
        return _by_column(_DryRuns(layout, path), whole) if whole and embeds else []
    if layout.sequence_of(path) is not None and (shifts := _shifts(layout, path)):
        modules = dict(walk(layout.model))
        return [Lookup(at, unwrap(modules[at.path]), None, shift) for at, shift in shifts]
    dry_runs, width = _DryRuns(layout, path), given.shape[1]
    found = _of_sequence(dry_runs) if width > _MOST_TRIED_SINGLY else []
    return found or _by_column(dry_runs, list(range(width)))
