"""The linear models behind a probe, which learn from the training rows alone.

The training features are standardised and turned onto their principal axes. That changes no fit
under an L2 penalty, makes a ridge path a division, and lets a layer be wider than its rows.
"""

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
