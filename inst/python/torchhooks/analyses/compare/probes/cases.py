"""The cases of a probe: rows, tokens or words, and the user's values for each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....representations.representation import Representation
from ....utils.errors import InputError, counted
from ....values.tokens import rows_are_words
from ..matching import composed, names_for
from ..variables import Array, Variable
from .outcomes import ByCase
from .places import Places, lengths_of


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
    lengths = lengths_of(layer) if values.ndim == 2 and len(values) == len(layer) else None
    if lengths is None or not lengths.min() < lengths.max() == values.shape[1]:
        return outcome
    is_real = np.arange(lengths.max()) < lengths[:, None]
    return replace(outcome, values=values[is_real], lengths=lengths.tolist(), columns=None)


def _check_is_by_token(count: int, layer: Representation) -> None:
    """Refuse an outcome for the words of `as_words`, against a layer that has their texts."""
    tokens = None if layer.has_own_tokens else layer.tokens(layer.order.tolist())
    if not tokens or "text_id" not in tokens:
        return
    is_also_by_token = torch.equal(tokens["word"].long(), torch.arange(count))
    if count == int(tokens["word"].max()) + 1 and not is_also_by_token:
        raise InputError(
            f"`outcome` has a value for each word, but {layer} has the texts' tokens. Extract it "
            "with a `pool` such as 'word_mean', which gives a row for each word."
        )


def _places_within_rows(layer: Representation, count: int) -> Places:
    """Decide from the outcome's length whether the cases are tokens or words."""
    if options := Places.within_rows(layer):
        _check_is_by_token(count, layer)
    for places in options:
        if places.counts.sum() == count:
            return places
    sizes = [counted(layer.size, "row")]
    sizes += [counted(int(places.counts.sum()), places.by) for places in options]
    trials = "" if options else " Several trials of a row must all have that row's name."
    raise InputError(
        f"`outcome` has {counted(count, 'value')}, but {layer} has {' and '.join(sizes)}. There "
        f"must be one for each.{trials}"
    )


def _rows_of_trials(variable: Variable, layer: Representation, argument: str) -> Array | None:
    """Return the row that each value is named after, if some row has several."""
    trials = composed(variable.names or ())
    if variable.lengths is not None or len(set(trials)) == len(trials):
        return None
    names = names_for(layer, trials, f"`{argument}`", variable.is_indexed) or []
    row_of = {name: row for row, name in enumerate(composed(names))}
    if len(row_of) < layer.size or row_of.keys().isdisjoint(trials):
        return None
    if unknown := [name for name in trials if name not in row_of]:
        raise InputError(f"`{argument}` has trials of '{unknown[0]}', which is no row of `x`.")
    return np.array([row_of[name] for name in trials])


class Cases:
    """The cases that a probe learns from or predicts.

    Attributes:
        places: Where the cases lie in a layer.
        rows: The row of each case.
        kept: A mask of the cases that take part.
        noun: What to call a case, as a row may itself be a word.
        texts: The number of each case's text, if the cases are tokens or words.
        trials: The row of each of the outcome's values, if a row may have several.
        is_reordered: Whether names put the outcome into another order, so that it is unclear which
            order a variable without names has.
    """

    def __init__(self, layer: Representation, places: Places, trials: Array | None = None) -> None:
        self._layer, self.places, self.trials = layer, places, trials
        self.rows = np.repeat(layer.order.numpy(), places.counts)
        self.kept = np.ones(len(self.rows), bool)
        self.texts, self.noun = None if places.by == "row" else self.rows, places.by
        self.is_reordered = False

    def find_texts(self, layers: Sequence[Representation]) -> None:
        """Take the rows for words if any of the aligned `layers` says that they are."""
        for layer in {id(layer.result): layer for layer in layers}.values():
            if self.texts is None and (texts := _texts_of_words(layer)) is not None:
                self.texts, self.noun = texts, "word"

    @classmethod
    def of_outcome(cls, layer: Representation, outcome: Variable) -> tuple["Cases", ByCase]:
        """Find the cases that the outcome has values for, and return them with those values."""
        outcome = _without_padding(outcome, layer)
        trials = _rows_of_trials(outcome, layer, "outcome")
        places = Places.of_rows(layer)
        if trials is None and (outcome.lengths is not None or outcome.rows != layer.size):
            places = _places_within_rows(layer, len(outcome.values))
        cases = cls(layer, places, trials)
        if trials is not None:
            cases.is_reordered = len(trials) == layer.size
            return cases, cases._by_trial(outcome, trials, "outcome")
        values = cases.by_case(outcome, "outcome")
        cases.is_reordered = bool(
            (np.diff(values.picks[cases.rows.argsort(kind="stable")]) < 0).any()
        )
        return cases, values

    def labels(self, variable: Variable, argument: str) -> Array:
        """Return the variable's value for each kept case."""
        return self.by_case(variable, argument).of(self.kept).labels()

    def spread(self, values: Tensor) -> Tensor:
        """Return the kept cases' values at their rows, tokens or words, with NaN at the rest."""
        is_by_row = self.places.by == "row"
        size = self._layer.size if is_by_row else len(self.kept)
        spread = values.new_full((size, *values.shape[1:]), torch.nan, dtype=torch.float64)
        spread[self.rows[self.kept] if is_by_row else self.kept] = values.double()
        return spread

    def by_case(self, variable: Variable, argument: str) -> ByCase:
        """Pair the variable's values with all the cases."""
        if (trials := self._trials_of(variable, argument)) is not None:
            return self._by_trial(variable, trials, argument)
        if self.is_reordered and not variable.names:
            raise InputError(
                f"`outcome` is in another order than `x`, so it is unclear which of them "
                f"`{argument}` follows. Give `{argument}` the rows' names too."
            )
        count = len(self.rows)
        return ByCase(
            variable.values, np.arange(count), self._picks(variable, argument), count, argument
        )

    def _by_trial(self, variable: Variable, trials: Array, argument: str) -> ByCase:
        case_of = np.full(self._layer.size, -1)
        case_of[self.rows] = np.arange(len(self.rows))
        picks = np.flatnonzero(case_of[trials] >= 0)
        return ByCase(variable.values, case_of[trials[picks]], picks, len(self.rows), argument)

    def _trials_of(self, variable: Variable, argument: str) -> Array | None:
        """Return the row of each value, if the variable has one for each trial."""
        if self.trials is None:
            return None
        own = _rows_of_trials(variable, self._layer, argument)
        is_by_trial = own is None and variable.rows == len(self.trials) != self._layer.size
        return self.trials if is_by_trial else own

    def _picks(self, variable: Variable, argument: str) -> Array:
        """Return the place of each case's value, for a variable that has no trials."""
        layer, places = self._layer, self.places
        if variable.lengths is None and places.by != "row" and variable.rows == len(self.rows):
            return np.arange(len(self.rows))
        order = variable.order_for(layer, argument)
        if variable.lengths is None:
            return order[self.rows]
        pieces = np.split(np.arange(len(variable.values)), np.cumsum(variable.lengths)[:-1])
        pieces = [pieces[row] for row in order[layer.order.numpy()]]
        for place, (piece, count) in enumerate(zip(pieces, places.counts, strict=True)):
            if len(piece) != count:
                raise InputError(
                    f"`{argument}` has {counted(len(piece), 'value')} for {layer.row_text(place)}, "
                    f"which has {counted(int(count), places.by)}. token_table() lists them."
                )
        return np.concatenate(pieces)
