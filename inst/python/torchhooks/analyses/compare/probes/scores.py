"""The scores of held-out predictions, for any weighting of the cases.

All held-out cases are scored together. A mean over folds would be biased by those that lack a class
or have little variance. Weights serve the jackknife and the bootstrap.
"""

import math

import torch
from torch import Tensor

FOR_CLASSES, FOR_NUMBERS = ("balanced_accuracy",), ("r_squared", "r")


def _centred(values: Tensor, present: Tensor) -> Tensor:
    values = values.where(present, torch.nan)
    return values.sub_(values.nanmean(0)).nan_to_num_(0)


def _spread(values: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums, and the sums of squares about the mean, which are NaN if only rounding."""
    sums, squares = weights @ values, weights @ values.square()
    spread = squares - sums.square() / counts
    return sums, spread.where(spread > 1e-10 * squares, torch.nan)


def scores(metric: str, truth: Tensor, predicted: Tensor, weights: Tensor) -> Tensor:
    """Return the scores [sample, column], where `weights` [sample, case] counts each case.

    `truth` and `predicted` are [case, column], with NaN where a case does not count. For classes,
    `truth` is one column of their numbers and `predicted` has their probabilities.
    """
    if metric in FOR_CLASSES:
        members = (truth == torch.arange(predicted.shape[1])) & predicted.isfinite()
        right = members & (predicted.argmax(1, keepdim=True) == truth)
        return (weights @ right.double() / (weights @ members.double())).nanmean(1, keepdim=True)
    errors = truth - predicted
    present = errors.isfinite()
    counts, truth = weights @ present.double(), _centred(truth, present)
    sums, spread = _spread(truth, weights, counts)
    if metric == "r_squared":
        return 1 - weights @ errors.nan_to_num_(0).square_() / spread
    predicted = _centred(predicted, present)
    other_sums, other_spread = _spread(predicted, weights, counts)
    products = weights @ (truth * predicted) - sums * other_sums / counts
    return products / (spread.sqrt() * other_spread.sqrt())


def standard_error(left_out: Tensor) -> float:
    """Estimate the mean score's standard error from the scores [fold, column] without each fold.

    For a plain mean, this jackknife is the folds' sd divided by the square root of their number.
    """
    usable = left_out[:, left_out.isfinite().all(0)]
    if not usable.numel():
        return math.nan
    return float(usable.mean(1).std(correction=0)) * math.sqrt(len(left_out) - 1)
