"""What a probe's cases are: rows, tokens or words, each with an outcome and a group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError, InputError, counted, warn
from ...utils.memory import check_fits
from ...utils.rows import is_padding
from ...utils.tensors import to_array
from .linear import Array
from .matching import places_of
from .representation import Representation


@dataclass
class Variable:
    """An outcome or the groups. With `lengths`, it came as one vector for each row."""

    values: Array
    names: list[str] | None = None
    lengths: list[int] | None = None

    @classmethod
    def of(cls, given: Any) -> "Variable":
        if isinstance(given, Variable):
            return given
        if isinstance(given, list | tuple) and given and all(np.ndim(own) for own in given):
            flat = [value for own in given for value in _array(own).tolist()]
            return cls(np.asarray(flat), lengths=[len(own) for own in given])
        return cls(np.atleast_1d(_array(given)))

    def is_missing(self) -> Array:
        values = self.values
        return (values != values) | (values == np.array(None) if values.dtype == object else False)


def _array(given: Any) -> Array:
    return to_array(given) if isinstance(given, Tensor) else np.asarray(given)


def _real_places(block: Tensor) -> Tensor:
    return ~is_padding(block.flatten(2)).all(2)


def _lengths(layer: Representation) -> Array | None:
    """Of each row, if the layer can be [row, token or word, ...]."""
    if len(layer.shape) < 2 or layer.axes[1:2] not in ((), (None,), ("token",), ("word",)):
        return None
    return torch.cat([_real_places(block).sum(1) for _, block in layer.blocks()]).numpy()


def _without_padding(outcome: Variable, layer: Representation) -> Variable:
    """If it is [row, token] and padded like the layer, which then has no features by row."""
    values = outcome.values
    lengths = _lengths(layer) if values.ndim == 2 and len(values) == len(layer) else None
    if lengths is None or not lengths.min() < lengths.max() == values.shape[1]:
        return outcome
    is_real = np.arange(lengths.max()) < lengths[:, None]
    return Variable(values[is_real], outcome.names, lengths.tolist())


class Cases:
    def __init__(self, layer: Representation, outcome: Variable, groups: Variable | None) -> None:
        self.by = "row"
        self._places: Array | None = None  # how many real ones each row has on its second axis
        self._words: Tensor | None = None  # of each token, if those are averaged
        self._counts = np.ones(len(layer), np.int64)  # of cases in each row
        outcome = _without_padding(outcome, layer)
        if outcome.lengths is not None or len(outcome.values) != layer.size:
            self._find_places(layer, outcome)
        self.rows = np.repeat(layer.order.numpy(), self._counts)
        outcome, was_moved = self._by_case(layer, outcome, "outcome")
        if was_moved and groups is not None and not groups.names:
            raise InputError(
                "`outcome` is in another order than `x`, so it is unclear which of them `groups` "
                "follows. Give `groups` the rows' names too."
            )
        self.kept = self._complete(outcome)
        self.outcome = outcome.values[self.kept]
        self.groups = None if self.by == "row" else self.rows[self.kept]
        if groups is not None:
            groups = self._by_case(layer, groups, "groups")[0]
            if groups.values.ndim != 1 or groups.is_missing()[self.kept].any():
                raise ArgumentError("`groups` must be a vector without missing values.")
            self.groups = np.unique(groups.values[self.kept], return_inverse=True)[1]

    def _find_places(self, layer: Representation, outcome: Variable) -> None:
        """By the length of the outcome: the layer's own places, or else the words of its tokens."""
        self._places = places = _lengths(layer)
        options = {}
        if places is not None:
            options["word" if "word" in layer.axes else "token"] = places
            tokens = None if layer.has_own_tokens else layer.tokens(layer.order.tolist())
            if tokens and "word" not in options and len(tokens["word"]) == places.sum():
                counts = torch.zeros(len(layer), dtype=torch.int64)
                counts.scatter_reduce_(0, tokens["row"], tokens["word"].long() + 1, "amax")
                options["word"] = counts.numpy()
        for by, counts_by_row in options.items():
            if counts_by_row.sum() == len(outcome.values):
                self.by, self._counts = by, counts_by_row
                if counts_by_row is not places and tokens:
                    first = (counts.cumsum(0) - counts)[tokens["row"]]
                    self._words = torch.where(tokens["word"] < 0, -1, first + tokens["word"])
                return
        known = [counted(layer.size, "row")] + [
            counted(int(n.sum()), by) for by, n in options.items()
        ]
        raise InputError(
            f"`outcome` has {counted(len(outcome.values), 'value')}, but {layer} has "
            f"{' and '.join(known)}. There must be one for each."
        )

    def _by_case(self, layer: Representation, given: Variable, what: str) -> tuple[Variable, bool]:
        """In the layer's order, and whether names changed it."""
        rows = len(given.values if given.lengths is None else given.lengths)
        if given.lengths is None and self.by != "row" and rows == len(self.rows):
            return given, False
        if rows != layer.size:
            raise InputError(f"`{what}` has {counted(rows, 'row')}, but `x` has {layer.size:,}.")
        order = np.arange(rows)
        if given.names and layer.names:
            order = places_of(layer.names, given.names, "`x`", f"`{what}`").numpy()
        was_moved = bool((np.diff(order) < 0).any())
        if given.lengths is None:
            return Variable(given.values[order[self.rows]]), was_moved
        pieces = np.split(given.values, np.cumsum(given.lengths)[:-1])
        pieces = [pieces[row] for row in order[layer.order.numpy()]]
        for place, (piece, count) in enumerate(zip(pieces, self._counts, strict=True)):
            if len(piece) != count:
                raise InputError(
                    f"`{what}` has {counted(len(piece), 'value')} for {layer.row_text(place)}, "
                    f"which has {counted(int(count), self.by)}. token_table() lists them."
                )
        return Variable(np.concatenate(pieces)), was_moved

    def _complete(self, outcome: Variable) -> Array:
        missing = outcome.is_missing().reshape(len(outcome.values), -1)
        if (missing.any(1) & ~missing.all(1)).any():
            raise InputError(
                "Some rows of `outcome` have missing values in only some columns. Leave out those "
                "rows or columns."
            )
        if self.by == "row" and missing.any():
            count = counted(int(missing[:, 0].sum()), "row")
            warn("skipped", f"Left out {count} with a missing outcome.")
        return ~missing[:, 0]

    def features(self, layer: Representation, max_bytes: float | None) -> Array:
        """[case, feature] in doubles. Fitting takes a copy."""
        width = layer.width // (1 if self._places is None else layer.shape[0])
        check_fits(16 * len(self.rows) * width, max_bytes, f"Pool {layer}, or take fewer rows.")
        if self._places is None:
            layer.check_numbers()
            return layer.matrix(slice(None)).numpy()[self.kept]
        if not np.array_equal(np.asarray(_lengths(layer)), self._places):
            raise InputError(f"The {self.by}s of {layer} are not the first layer's. Use `layers`.")
        found = torch.cat([b[_real_places(b)].flatten(1) for _, b in layer.blocks()]).double()
        if self._words is not None:
            words, sums = self._words[self._words >= 0], found.new_zeros(len(self.rows), width)
            found = sums.index_add_(0, words, found[self._words >= 0])
            found /= words.bincount(minlength=len(found))[:, None]
        if not (found := found[self.kept]).isfinite().all():
            raise InputError(f"There are missing or infinite values in {layer}.")
        return found.numpy()
