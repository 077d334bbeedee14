"""Nested, grouped cross-validation of a probe's linear models, and its score.

The training features are standardised and turned onto their principal axes. That changes no fit
under an L2 penalty, makes a ridge path a division, and lets a layer be wider than its rows.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from ...utils.interrupts import checkpoint
from ...utils.packages import require

Array = np.ndarray
Split = tuple[Array, Array]  # the rows to learn from, and those to test on

# Penalties are multiplied by the number of features. The strongest comes first, and wins a tie.
RIDGE_PENALTIES = np.logspace(4, -5, 19)
LOGISTIC_PENALTIES = np.logspace(2, -3, 6)
INNER_FOLDS = 3


def sklearn(module: str) -> Any:
    """Import a module of scikit-learn, which is an optional package."""
    return require(f"sklearn.{module}", "scikit-learn")


@cache
def _thread_pools() -> Any:
    return require("threadpoolctl", "scikit-learn").ThreadpoolController()


def _fit(model: Any, penalty: float, features: Array, classes: Array) -> None:
    has_alpha = "alpha" in model.get_params()  # from scikit-learn 1.10
    model.set_params(**{"alpha": penalty} if has_alpha else {"C": 1 / penalty})
    # The steps are small, and NumPy's and SciPy's threads would spend them fighting for cores.
    with _thread_pools().limit(limits=1, user_api="blas"):
        model.fit(features, classes)


class Rotated:
    """Standardised features on their principal axes.

    A ridge penalty is blind to rotation, so the fits are those on the features themselves, with no
    more columns than there are rows.
    """

    def __init__(self, features: Array, split: Split) -> None:
        checkpoint()
        scaler = sklearn("preprocessing").StandardScaler(copy=False)
        train = torch.from_numpy(scaler.fit_transform(features[split[0]]))
        test = torch.from_numpy(scaler.transform(features[split[1]]))
        is_wide = train.shape[1] > len(train)
        squares, axes = torch.linalg.eigh(train @ train.T if is_wide else train.T @ train)
        kept = squares > 1e-12 * squares[-1]
        squares, axes = squares[kept], axes[:, kept]
        if is_wide:
            train, test = axes * squares.sqrt(), (test @ train.T) @ (axes / squares.sqrt())
        else:
            train, test = train @ axes, test @ axes
        self.train, self.test, self.squares = train.numpy(), test.numpy(), squares.numpy()
        self.width = features.shape[1]

    def ridge(self, outcome: Array, penalties: Sequence[float | Array] | Array) -> Iterator[Array]:
        """Yield the test rows' predictions as [row, column], for each penalty in turn.

        A penalty is one number, or one for each column.
        """
        mean = outcome.mean(0)
        products = self.train.T @ (outcome - mean)
        for penalty in penalties:
            yield mean + self.test @ (products / (self.squares[:, None] + penalty * self.width))

    def logistic(self, classes: Array, class_count: int, penalties: Array) -> Iterator[Array]:
        """Yield the test rows' probabilities as [row, class], for each penalty in turn.

        Every class weighs the same in the fit.
        """
        seen = np.unique(classes)
        model = sklearn("linear_model").LogisticRegression(
            class_weight="balanced", max_iter=2000, warm_start=True
        )
        for penalty in penalties:
            checkpoint()
            probabilities = np.zeros((len(self.test), class_count))
            probabilities[:, seen] = 1 / len(seen)
            if len(seen) > 1 and len(self.squares):
                _fit(model, penalty * self.width, self.train, classes)
                probabilities[:, seen] = model.predict_proba(self.test)
            yield probabilities


def predict_numbers(features: Array, outcome: Array, split: Split, inner: list[Split]) -> Array:
    """Predict the test rows by ridge regression.

    Each column gets the penalty with the least squared error in the inner folds.
    """
    errors = np.zeros((len(RIDGE_PENALTIES), outcome.shape[1]))
    for train, test in inner:
        path = Rotated(features, (train, test)).ridge(outcome[train], RIDGE_PENALTIES)
        errors += [np.square(predicted - outcome[test]).mean(0) for predicted in path]
    best = RIDGE_PENALTIES[errors.argmin(0)]
    return next(Rotated(features, split).ridge(outcome[split[0]], [best]))


def predict_classes(features: Array, classes: Array, split: Split, inner: list[Split]) -> Array:
    """Predict the test rows' classes by logistic regression.

    The penalty is the one with the least balanced log loss in the inner folds.
    """
    count = int(classes.max()) + 1
    losses = np.zeros(len(LOGISTIC_PENALTIES))
    for train, test in inner:
        truth = classes[test]
        weights = np.isin(truth, classes[train]) / np.bincount(truth)[truth]
        path = Rotated(features, (train, test)).logistic(classes[train], count, LOGISTIC_PENALTIES)
        losses += [-weights @ np.log(p[np.arange(len(test)), truth].clip(1e-15)) for p in path]
    best = LOGISTIC_PENALTIES[[losses.argmin()]]
    return next(Rotated(features, split).logistic(classes[split[0]], count, best)).argmax(1)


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
