"""Reading a store again and again, a few rows of one layer at a time."""

from typing import Any

import torch
from torch import Tensor

from ..core.rows import join_rows
from ..values.result import Activations
from .io import check_written, opened, read_rows


class StoredRows:
    """It keeps each layer's latest part, so that rows in order are read from disk once."""

    def __init__(self, path: Any) -> None:
        self.store = store = opened(path)
        self._parts = store.parts()
        check_written(store, self._parts, "Run the same extraction again.")
        self.names = [
            name for part in self._parts for name in store.read(part, [])[1] or ()
        ] or None
        self.skipped = [row for part in self._parts for row in store.skipped(part)]
        self._latest: dict[str, tuple[int, Tensor]] = {}

    def _part(self, layer: str, number: int) -> Tensor:
        if layer not in self._latest or self._latest[layer][0] != number:
            self._latest[layer] = number, self.store.read(self._parts[number], [layer])[0][layer]
        return self._latest[layer][1]

    def fetch(self, layer: str, rows: Tensor) -> Tensor:
        size, (ordered, order) = self.store.rows_per_part, rows.sort()
        numbers, counts = (ordered // size).unique_consecutive(return_counts=True)
        by_part = zip(numbers.tolist(), (ordered % size).split(counts.tolist()), strict=True)
        found = join_rows([self._part(layer, number)[within] for number, within in by_part])
        return found if torch.equal(ordered, rows) else found[order.argsort()]

    def labels(self, rows: list[int]) -> Activations:
        """No layers, but the tokens and files of some rows."""
        return read_rows(self.store, [], rows, None)
