"""The table of a sweep: the rows' changes of score by cell, as means or row by row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...inputs.source import Source
from ...utils.means import standard_errors
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.rows import Rows
from ...values.address import Key
from ...values.results import Table
from .cells import Cell
from .donors import gap_between, is_rounding

Line = dict[str, Any]


class Place(NamedTuple):
    """One cell of one call of a layer. `at` is the number of its positions among the user's."""

    key: Key
    at: int
    cell: Cell


class SweepTable:
    """An accumulator of a sweep. Unless `per_row`, it holds four sums for each cell.

    Attributes:
        scores: The scores of `x` and of any source, as [2, row].
        blocks: The number of the block of each layer with heads.
    """

    def __init__(
        self, x: Source, by: list[str], at: list[str], per_row: bool, max_bytes: float | None
    ) -> None:
        self._x, self._by, self._at, self._per_row, self._max_bytes = x, by, at, per_row, max_bytes
        self.scores = np.zeros((2, x.size or 0))
        self.blocks: dict[Key, int | None] = {}
        self._held: dict[Key, dict[Place, np.ndarray]] = {}

    @property
    def keys(self) -> list[Key]:
        return list(self._held)

    def check_size(self, cells: int) -> None:
        lines = cells * (self.scores.shape[1] if self._per_row else 1)
        check_fits(lines * BYTES_PER_LINE, self._max_bytes, "Sweep fewer layers, axes or rows.")

    def add(self, rows: Rows, changes: dict[Place, np.ndarray]) -> None:
        """File the changes of some rows, whose `scores` are known. Other cells do not change."""
        rows = list(rows)
        scores, size = self.scores[0, rows], self.scores.shape[1] if self._per_row else 4
        gaps = self.scores[1, rows] - scores
        for place, change in changes.items():
            of_key = self._held.setdefault(place.key, {})
            held = of_key.setdefault(place, np.zeros(size))
            if self._per_row:
                held[rows] = change
            else:
                held += change.sum(), change @ change, change @ scores, change @ gaps

    def _places(self, names: dict[Key, str]) -> Iterator[tuple[Line, Line, np.ndarray]]:
        """Yield each cell's first and last columns, with what is held of it."""
        for key, of_key in self._held.items():
            for place in sorted(of_key, key=lambda place: place[1:]):
                first = {"layer": names[key], **dict(zip(self._by, place.cell, strict=True))}
                first |= {"at": self._at[place.at]} if self._at else {}
                block = self.blocks.get(key)
                label = None if block is None else f"L{block}H{first.get('head')}"
                yield first, {"label": label} if "head" in first else {}, of_key[place]

    def _means(self, names: dict[Key, str], patched: bool) -> Iterator[Line]:
        own, rows = self.scores[0], self.scores.shape[1]
        gap = gap_between(own.mean(), self.scores[1].mean(), np.abs(own).mean()) if patched else 0
        places = list(self._places(names))
        sums, squares, products, with_gaps = (
            torch.tensor(np.array([held for *_, held in places])).reshape(-1, 4).T
        )
        errors = standard_errors(own.sum() + sums, own @ own + 2 * products + squares, rows)
        # A ratio of two means has the error of what it leaves of each row's change.
        shares, gaps = sums / rows / (gap or 1), self.scores[1] - own
        left = squares - 2 * shares * with_gaps + shares**2 * (gaps @ gaps)
        columns = (
            errors,
            standard_errors(sums, squares, rows),
            standard_errors(0 * sums, left, rows),
        )
        numbers = torch.stack([sums / rows, *columns], 1).tolist()
        for (first, last, _), (change, se, change_se, left_se) in zip(places, numbers, strict=True):
            yield first | {
                "score": float(own.mean()) + change,
                "recovered": change / float(gap) if gap else None,
                "se": se,
                "change": change,
                "change_se": change_se,
                "recovered_se": left_se / abs(float(gap)) if gap else None,
                **last,
            }

    def _rows(self, names: dict[Key, str], patched: bool) -> Iterator[Line]:
        places, row_names = list(self._places(names)), self._x.names
        for row, (score, source_score) in enumerate(self.scores.T.tolist()):
            gap = source_score - score
            has_gap = patched and not is_rounding(gap, abs(score))
            for first, last, changes in places:
                change = float(changes[row])
                yield (
                    {"row": row, "name": row_names[row] if row_names else None}
                    | first
                    | {
                        "score": score + change,
                        "recovered": change / gap if has_gap else None,
                        "change": change,
                        **last,
                    }
                )

    def table(self, names: dict[Key, str], patched: bool) -> Table[Line]:
        texts, (score, source_score) = self._x.texts, self.scores.mean(1).tolist()
        return Table(
            (self._rows if self._per_row else self._means)(names, patched),
            score=score,
            source_score=source_score if patched else None,
            tokens=texts.token_columns([0])["token"] if texts else None,
        )
