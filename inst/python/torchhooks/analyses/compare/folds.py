"""Nested, grouped cross-validation of one outcome, and its score."""

import warnings

import numpy as np

from ...utils.interrupts import checkpoint
from .linear import Array, Split, predict_classes, predict_numbers, sklearn

INNER_FOLDS = 3


def _splits(outcome: Array, groups: Array | None, count: int, seed: int) -> list[Split]:
    """Fewer if the groups do not reach. `outcome` is class numbers, or [row, column]."""
    by_class = outcome.ndim == 1
    count = min(count, len(outcome) if groups is None else len(np.unique(groups)))
    if count < 2:
        return []
    stratified = by_class and count <= np.bincount(outcome).max()
    name = "Stratified" * bool(stratified) + "Group" * (groups is not None) + "KFold"
    splitter = getattr(sklearn("model_selection"), name)(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # the score allows for it
        return [split for split in splitter.split(outcome, outcome, groups) if all(map(len, split))]


class Validation:
    """The folds are drawn once, so that layers differ by their features alone."""

    def __init__(self, outcome: Array, groups: Array | None, folds: int) -> None:
        self.outcome = outcome
        self.outer = _splits(outcome, groups, folds, np.random.randint(2**31))
        self.fold = np.zeros(len(outcome), np.int64)
        self._inner = []
        for number, (train, test) in enumerate(self.outer):
            self.fold[test] = number
            within = _splits(
                outcome[train], groups if groups is None else groups[train], INNER_FOLDS, 0
            )
            self._inner.append([(train[a], train[b]) for a, b in within])

    def unlearnable(self) -> list[int]:
        """The classes that are all in one fold."""
        classes = np.unique(self.outcome) if self.outcome.ndim == 1 else ()
        return [int(c) for c in classes if np.ptp(self.fold[self.outcome == c]) == 0]

    def predictions(self, features: Array) -> Array:
        """For each row, by a model that has not seen its fold."""
        predict = predict_classes if self.outcome.ndim == 1 else predict_numbers
        found = np.empty_like(self.outcome)
        for split, inner in zip(self.outer, self._inner, strict=True):
            checkpoint()
            found[split[1]] = predict(features, self.outcome, split, inner)
        return found

    def scores(self, predicted: Array, rows: Array | slice = slice(None)) -> Array:
        """Balanced accuracy, or each column's R squared, of these rows' predictions together.

        A mean over folds would be biased by those that lack a class or have little variance.
        """
        truth, predicted = self.outcome[rows], predicted[rows]
        if truth.ndim == 1:
            return np.array([np.mean([(predicted[truth == c] == c).mean() for c in set(truth)])])
        spread = np.where(np.ptp(truth, axis=0) > 0, truth.var(0), np.nan)
        return 1 - np.square(predicted - truth).mean(0) / spread

    def standard_error(self, predicted: Array) -> float:
        """The jackknife over folds, which for a plain mean is their sd over their number's root."""
        each = np.stack([self.scores(predicted, train) for train, _ in self.outer])
        usable = each[:, ~np.isnan(each).any(0)]
        return float(usable.mean(1).std() * np.sqrt(len(each) - 1)) if usable.size else np.nan
