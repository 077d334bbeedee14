"""Probes against himalaya and scikit-learn, with the same folds and penalties."""

import warnings

import numpy as np
from himalaya.ridge import RidgeCV
from sklearn import metrics
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import KFold, PredefinedSplit, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import torchhooks as th
from measure import compare_slow, peak, seconds

ROWS, WIDTH = 1000, 768
random = np.random.default_rng(0)
causes = random.standard_normal((ROWS, 40))
# As in a real layer, a few directions hold most of the variance.
mixing = random.standard_normal((40, WIDTH)) / np.arange(1, 41)[:, None] ** 0.5
features = causes @ mixing + random.standard_normal((ROWS, WIDTH))


def voxels(count: int) -> np.ndarray:
    outcome = random.standard_normal((ROWS, count))
    for start in range(0, count, 5000):
        outcome[:, start : start + 5000] += causes @ random.standard_normal((40, 5000)) / 10
    return outcome


def our_folds(outcome: np.ndarray) -> list[int]:
    th.set_seed(0)
    return th.probe_layers(features[:, :1], outcome, permutations=0).fold


def held_out(model: object, outcome: np.ndarray, folds: list[int], dtype: type) -> np.ndarray:
    predicted = np.empty_like(outcome)
    for train, test in PredefinedSplit(folds).split():
        scaled = StandardScaler().fit(features[train]).transform(features).astype(dtype)
        predicted[test] = model.fit(scaled[train], outcome[train]).predict(scaled[test])
    return predicted


def ours(outcome: np.ndarray, permutations: int) -> float:
    th.set_seed(0)
    return th.probe_layers(features, outcome, permutations=permutations)[0].score


def check(*scores: float) -> None:
    np.testing.assert_allclose(scores, scores[0], atol=0.005)


def ridge() -> None:
    outcome = voxels(5000)
    folds = our_folds(outcome)

    def himalaya(dtype: type) -> float:
        inner = KFold(3, shuffle=True, random_state=0)
        model = RidgeCV(np.logspace(4, -5, 19) * WIDTH, fit_intercept=True, cv=inner)
        return metrics.r2_score(outcome, held_out(model, outcome.astype(dtype), folds, dtype))

    jobs = {
        "himalaya, float32": lambda: himalaya(np.float32),
        "torchhooks": lambda: ours(outcome, 1),
        "torchhooks, no control": lambda: ours(outcome, 0),
    }
    compare_slow("Ridge on 5,000 columns", jobs, check, warm_up=False)


def logistic() -> None:
    outcome = (causes[:, :10] + 0.5 * random.standard_normal((ROWS, 10))).argmax(1)
    folds = our_folds(outcome)

    def scikit_learn(threads: int | None) -> float:
        model = LogisticRegressionCV(
            Cs=1 / (np.logspace(2, -3, 6) * WIDTH),
            cv=StratifiedKFold(3, shuffle=True, random_state=0),
            scoring="neg_log_loss",
            class_weight="balanced",
            max_iter=2000,
        )
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            threadpool_limits(threads),
        ):
            return metrics.balanced_accuracy_score(
                outcome, held_out(model, outcome, folds, np.float64)
            )

    jobs = {
        "scikit-learn": lambda: scikit_learn(None),
        "scikit-learn, on one thread": lambda: scikit_learn(1),
        "torchhooks": lambda: ours(outcome, 1),
        "torchhooks, no control": lambda: ours(outcome, 0),
    }
    compare_slow("Ten classes", jobs, check, 2, warm_up=False)


def many_columns() -> None:
    outcome, took = voxels(100_000), []
    used = peak(lambda: took.append(seconds(lambda: ours(outcome, 1))))
    print(f"\nRidge on 100,000 columns: {took[0]:.0f} s, and {used:.0f} MB beyond the outcome.")


if __name__ == "__main__":
    ridge()
    logistic()
    many_columns()
