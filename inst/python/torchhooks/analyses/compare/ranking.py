"""`Ranking`: each unit's largest values, kept while a layer is read block by block."""

import torch
from torch import Tensor

CONTEXT = 10  # places on each side of a listed one


def _largest(values: Tensor, n: int) -> Tensor:
    """Return the columns of each line's `n` largest values. Ties go to the first, and NaN last."""
    return values.neg().argsort(dim=1, stable=True)[:, :n]


def _nan_max(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the largest values and their places, with NaN only where all are missing."""
    is_absent = values.isnan()
    peaks, places = values.masked_fill(is_absent, -torch.inf).max(axis)
    return peaks.masked_fill(is_absent.all(axis), torch.nan), places


def by_place(block: Tensor, axis: int, along: list[int]) -> Tensor:
    """Return [unit, row, place], whose places are those of the axes `along`.

    Of any other axes, the largest value is kept.
    """
    block = block.movedim([axis, 0, *along], list(range(2 + len(along))))
    block = block[..., None].flatten(2 + len(along))
    peaks = block[..., 0] if block.shape[-1] == 1 else _nan_max(block, -1)[0]
    return peaks.reshape(*peaks.shape[:2], -1)


class Ranking:
    """The `n` best of each unit so far.

    Attributes:
        best: A tensor [unit, rank, fact]. The facts are the value, its row, its place, the row's
            number of places, and with `context` the values around the place. NaN marks a free rank.
    """

    def __init__(self, units: int, n: int, per_place: bool, context: bool) -> None:
        self._n, self._per_place = n, per_place
        self._offsets = torch.arange(-CONTEXT, CONTEXT + 1) if context else torch.arange(0)
        shape = units, 0, 4 + len(self._offsets)
        self.best = torch.empty(shape, dtype=torch.float64, device="cpu")

    def add(self, values: Tensor, listed: Tensor, rows: Tensor) -> None:
        """Rank some `rows` by `listed`, which is their `values` less those that may not be listed.

        Both are [unit, row, place].
        """
        size = values.shape[2]
        peaks, peak_places = _nan_max(listed, 2)
        candidates = listed.flatten(1) if self._per_place else peaks
        free = min(self._n - self.best.shape[1], candidates.shape[1])
        self.best = torch.nn.functional.pad(self.best, (0, 0, 0, free), value=torch.nan)
        # After the first blocks, few units have anything to sort.
        highest = _nan_max(peaks, 1)[0]
        units = (~highest.isnan() & ~(highest <= self.best[:, -1, 0])).nonzero()
        chosen = _largest(candidates[units[:, 0]], self._n)
        row = chosen // size if self._per_place else chosen
        place = chosen % size if self._per_place else peak_places[units, chosen]
        lengths = (~values[units[:, 0]].isnan()).sum(2).gather(1, row)
        around = place[..., None] + self._offsets
        context = values[units[..., None], row[..., None], around.clamp(0, size - 1)]
        context = context.masked_fill((around < 0) | (around >= size), torch.nan)
        facts = torch.stack([candidates[units, chosen].double(), rows[row], place, lengths], 2)
        both = torch.cat([self.best[units[:, 0]], torch.cat([facts, context], 2)], 1)
        order = _largest(both[..., 0], self.best.shape[1])
        self.best[units[:, 0]] = both.take_along_dim(order[..., None], 1)
