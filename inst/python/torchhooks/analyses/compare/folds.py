"""Nested, grouped cross-validation of one outcome, and its score."""

import warnings

import numpy as np

from ...utils.interrupts import checkpoint
from .linear import Array, Split, predict_classes, predict_numbers, sklearn

INNER_FOLDS = 3


def _splits(outcome: Array, groups: Array | None, count: int, seed: int) -> list[Split]:
    """Split the rows into `count` folds, or fewer if there are not enough rows or groups.

    `outcome` is class numbers, or numbers as [row, column].
    """
    by_class = outcome.ndim == 1
    count = min(count, len(outcome) if groups is None else len(np.unique(groups)))
    if count < 2:
        return []
    name = "KFold" if groups is None else "GroupKFold"
    if by_class and count <= np.bincount(outcome).max():
        name = f"Stratified{name}"
    splitter = getattr(sklearn("model_selection"), name)(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # the score allows for it
        return [split for split in splitter.split(outcome, outcome, groups) if all(map(len, split))]


class Validation:
    """The outer and inner folds for one outcome.

    They are drawn once, so that layers differ by their features alone.
    """

    def __init__(self, outcome: Array, groups: Array | None, folds: int) -> None:
        self.outcome = outcome
        self.outer = _splits(outcome, groups, folds, np.random.randint(2**31))
        self.fold = np.zeros(len(outcome), np.int64)
        self._inner = []
        for number, (train, test) in enumerate(self.outer):
            self.fold[test] = number
            train_groups = None if groups is None else groups[train]
            within = _splits(outcome[train], train_groups, INNER_FOLDS, 0)
            self._inner.append([(train[a], train[b]) for a, b in within])

    def unlearnable(self) -> list[int]:
        """Return the classes whose rows are all in one fold."""
        classes = np.unique(self.outcome) if self.outcome.ndim == 1 else ()
        return [int(c) for c in classes if np.ptp(self.fold[self.outcome == c]) == 0]

    def predictions(self, features: Array) -> Array:
        """Predict each row with a model that has not seen its fold."""
        predict = predict_classes if self.outcome.ndim == 1 else predict_numbers
        predicted = np.empty_like(self.outcome)
        for split, inner in zip(self.outer, self._inner, strict=True):
            checkpoint()
            predicted[split[1]] = predict(features, self.outcome, split, inner)
        return predicted

    def scores(self, predicted: Array, rows: Array | slice = slice(None)) -> Array:
        """Return balanced accuracy, or each column's R squared, over all of `rows` together.

        A mean over folds would be biased by those that lack a class or have little variance.
        """
        truth, predicted = self.outcome[rows], predicted[rows]
        if truth.ndim == 1:
            return np.array([np.mean([(predicted[truth == c] == c).mean() for c in set(truth)])])
        variance = np.where(np.ptp(truth, axis=0) > 0, truth.var(0), np.nan)
        return 1 - np.square(predicted - truth).mean(0) / variance

    def standard_error(self, predicted: Array) -> float:
        """Estimate the score's standard error by the jackknife over folds.

        For a plain mean, that is the folds' sd divided by the square root of their number.
        """
        scores = np.stack([self.scores(predicted, train) for train, _ in self.outer])
        usable = scores[:, ~np.isnan(scores).any(0)]
        return float(usable.mean(1).std() * np.sqrt(len(scores) - 1)) if usable.size else np.nan
