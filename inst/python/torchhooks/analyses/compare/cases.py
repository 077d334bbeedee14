"""The cases of a probe: rows, tokens or words, each with an outcome and a group."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError, InputError, counted, warn
from ...utils.memory import check_fits
from ...utils.rows import is_padding
from ...utils.tensors import as_vector
from ...utils.types import ArrayLike
from ...values.tokens import rows_are_words
from .representation import Representation, places_of
from .validation import Array


@dataclass
class Variable:
    """A probe's outcome or its groups, as one array.

    If it came as one vector for each row, `values` has them joined and `lengths` has their lengths.
    """

    values: Array
    names: list[str] | None = None
    lengths: list[int] | None = None

    @classmethod
    def of(cls, values: "Variable | ArrayLike") -> "Variable":
        """Convert an array, or a list with one vector for each row."""
        if isinstance(values, Variable):
            return values
        if isinstance(values, list | tuple) and values and all(np.ndim(row) for row in values):
            flat = [value for row in values for value in as_vector(row).tolist()]
            return cls(np.asarray(flat), lengths=[len(row) for row in values])
        return cls(as_vector(values))

    def is_missing(self) -> Array:
        is_nan = self.values != self.values
        if self.values.dtype == object:
            return is_nan | (self.values == np.array(None))
        return is_nan


def _real_places(block: Tensor) -> Tensor:
    """Return a mask [row, place] that is false at padding."""
    return ~is_padding(block.flatten(2)).all(2)


def _lengths(layer: Representation) -> Array | None:
    """Return each row's unpadded length, or None if the layer is not [row, token or word, ...]."""
    if len(layer.shape) < 2 or layer.axes[1:2] not in ((), (None,), ("token",), ("word",)):
        return None
    return torch.cat([_real_places(block).sum(1) for _, block in layer.blocks()]).numpy()


def _texts_of_words(layer: Representation) -> Array | None:
    """Return the number of each row's text, if the rows are the words of `as_words`."""
    if not rows_are_words(layer.tokens(layer.order[:1].tolist())):
        return None
    columns = layer.tokens(layer.order.tolist())
    if columns is None or not rows_are_words(columns):
        return None
    text_of = dict(zip(columns["row"].tolist(), columns["text_id"], strict=True))
    return np.unique([text_of.get(row, "") for row in range(len(layer))], return_inverse=True)[1]


def _without_padding(outcome: Variable, layer: Representation) -> Variable:
    """Drop the padding from an outcome that is [row, token] and padded like the layer.

    Such an outcome cannot be a matrix of numbers by row, as a padded layer has no features by row.
    """
    values = outcome.values
    lengths = _lengths(layer) if values.ndim == 2 and len(values) == len(layer) else None
    if lengths is None or not lengths.min() < lengths.max() == values.shape[1]:
        return outcome
    is_real = np.arange(lengths.max()) < lengths[:, None]
    return Variable(values[is_real], outcome.names, lengths.tolist())


def _check_is_by_token(words: Tensor, outcome: Variable, layer: Representation) -> None:
    """Refuse an outcome for the words of `as_words`, against a layer that has their texts."""
    count = len(outcome.values)
    is_also_by_token = torch.equal(words.long(), torch.arange(count))
    if count == int(words.max()) + 1 and not is_also_by_token:
        raise InputError(
            f"`outcome` has a value for each word, but {layer} has the texts' tokens. Extract it "
            "with a `pool` such as 'word_mean', which gives a row for each word."
        )


class Cases:
    """The cases that a probe learns from, which `by` says are rows, tokens or words.

    `rows` has the row of each case, and `kept` marks those with an outcome. `outcome` and `groups`
    cover only the kept cases. `noun` is what to call a case, as a row may itself be a word.
    """

    def __init__(self, layer: Representation, outcome: Variable, groups: Variable | None) -> None:
        self.by = "row"
        self._places: Array | None = None  # each row's unpadded length on its second axis
        self._words: Tensor | None = None  # each token's case, if tokens are averaged into words
        self._counts = np.ones(len(layer), np.int64)  # the number of cases in each row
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
        self.noun = self.by
        if self.by == "row" and (texts := _texts_of_words(layer)) is not None:
            self.noun, self.groups = "word", texts[self.kept]
        if groups is not None:
            groups = self._by_case(layer, groups, "groups")[0]
            if groups.values.ndim != 1 or groups.is_missing()[self.kept].any():
                raise ArgumentError("`groups` must be a vector without missing values.")
            self.groups = np.unique(groups.values[self.kept], return_inverse=True)[1]

    def _find_places(self, layer: Representation, outcome: Variable) -> None:
        """Decide from the outcome's length whether the cases are tokens or words.

        The layer's own second axis is tried first, and then the words that its tokens make up.
        """
        self._places = places = _lengths(layer)
        options = {}
        if places is not None:
            options["word" if "word" in layer.axes else "token"] = places
            tokens = None if layer.has_own_tokens else layer.tokens(layer.order.tolist())
            if tokens and "text_id" in tokens:
                _check_is_by_token(tokens["word"], outcome, layer)
            elif tokens and "word" not in options and len(tokens["word"]) == places.sum():
                word_counts = torch.zeros(len(layer), dtype=torch.int64)
                word_counts.scatter_reduce_(0, tokens["row"], tokens["word"].long() + 1, "amax")
                options["word"] = word_counts.numpy()
        for by, counts_by_row in options.items():
            if counts_by_row.sum() == len(outcome.values):
                self.by, self._counts = by, counts_by_row
                if counts_by_row is not places and tokens:
                    first_word = (word_counts.cumsum(0) - word_counts)[tokens["row"]]
                    self._words = torch.where(tokens["word"] < 0, -1, first_word + tokens["word"])
                return
        sizes = [counted(layer.size, "row")]
        sizes += [counted(int(n.sum()), by) for by, n in options.items()]
        raise InputError(
            f"`outcome` has {counted(len(outcome.values), 'value')}, but {layer} has "
            f"{' and '.join(sizes)}. There must be one for each."
        )

    def _by_case(
        self, layer: Representation, variable: Variable, argument: str
    ) -> tuple[Variable, bool]:
        """Return a value for each case in the layer's order, and whether names reordered them."""
        rows = len(variable.values if variable.lengths is None else variable.lengths)
        if variable.lengths is None and self.by != "row" and rows == len(self.rows):
            return variable, False
        if rows != layer.size:
            raise InputError(
                f"`{argument}` has {counted(rows, 'row')}, but `x` has {layer.size:,}."
            )
        order = np.arange(rows)
        if variable.names and layer.names:
            order = places_of(layer.names, variable.names, "`x`", f"`{argument}`").numpy()
        was_moved = bool((np.diff(order) < 0).any())
        if variable.lengths is None:
            return Variable(variable.values[order[self.rows]]), was_moved
        pieces = np.split(variable.values, np.cumsum(variable.lengths)[:-1])
        pieces = [pieces[row] for row in order[layer.order.numpy()]]
        for place, (piece, count) in enumerate(zip(pieces, self._counts, strict=True)):
            if len(piece) != count:
                raise InputError(
                    f"`{argument}` has {counted(len(piece), 'value')} for {layer.row_text(place)}, "
                    f"which has {counted(int(count), self.by)}. token_table() lists them."
                )
        return Variable(np.concatenate(pieces)), was_moved

    def _complete(self, outcome: Variable) -> Array:
        """Return a mask of the cases whose outcome is not missing."""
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
        """Return the kept cases' features as [case, feature] in doubles.

        The check of memory counts them twice, as fitting takes a copy.
        """
        width = layer.width // (1 if self._places is None else layer.shape[0])
        check_fits(16 * len(self.rows) * width, max_bytes, f"Pool {layer}, or take fewer rows.")
        if self._places is None:
            layer.check_numbers()
            return layer.matrix(slice(None)).numpy()[self.kept]
        if not np.array_equal(np.asarray(_lengths(layer)), self._places):
            raise InputError(f"The {self.by}s of {layer} are not the first layer's. Use `layers`.")
        features = torch.cat([b[_real_places(b)].flatten(1) for _, b in layer.blocks()]).double()
        if self._words is not None:
            in_word = self._words >= 0
            words = self._words[in_word]
            sums = features.new_zeros(len(self.rows), width)
            features = sums.index_add_(0, words, features[in_word])
            features /= words.bincount(minlength=len(features))[:, None]
        features = features[self.kept]
        if not features.isfinite().all():
            raise InputError(f"There are missing or infinite values in {layer}.")
        return features.numpy()
