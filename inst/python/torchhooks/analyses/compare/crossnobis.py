"""Cross-validated Mahalanobis distances between conditions (Walther et al. 2016).

The difference of two conditions in one run is multiplied with that in another, so noise adds
nothing on average. Each pair of runs is whitened by the other runs' residuals, as their own would
bias it upward.
"""

from itertools import combinations

import torch
from torch import Tensor

from ...utils.interrupts import checkpoint

FEWEST_RUNS_TO_WHITEN = 4


def _means(trials: Tensor, conditions: Tensor, count: int) -> Tensor:
    """Return the mean of each condition, which is NaN for one without trials."""
    sums = trials.new_zeros(count, trials.shape[1]).index_add_(0, conditions, trials)
    return sums / conditions.bincount(minlength=count)[:, None]


def _shrinkage(scaled: Tensor, gram: Tensor, freedom: int) -> float:
    """Return how far to shrink the units' correlations to zero (Schäfer and Strimmer 2005).

    The sums over pairs of units follow from either Gram matrix, so the smaller one serves.
    """
    count, squares = len(scaled), scaled.square()
    products = float(gram.square().sum() - squares.sum(0).square().sum()) / (count - 1) ** 2
    fourths = float(squares.sum(1).square().sum() - squares.square().sum()) / (count - 1)
    share = count / freedom**2 * (fourths - products) / products if products > 1e-12 else 1
    return min(max(share, 1e-6), 1)


def _products(left: Tensor, right: Tensor, scaled: Tensor, freedom: int) -> Tensor:
    """Multiply two sets of patterns under the precision of the residuals `scaled`.

    All three are in units of the noise's sd.
    """
    is_wide = scaled.shape[1] > len(scaled)
    gram = scaled @ scaled.T if is_wide else scaled.T @ scaled
    shrinkage = _shrinkage(scaled, gram, freedom)
    weight = (1 - shrinkage) / freedom
    gram.mul_(weight).diagonal().add_(shrinkage)
    if not is_wide:
        return left @ torch.linalg.solve(gram, right.T)
    explained = left @ scaled.T @ torch.linalg.solve(gram, scaled @ right.T)  # by Woodbury
    return (left @ right.T - weight * explained) / shrinkage


def crossnobis(trials: Tensor, conditions: Tensor, runs: Tensor) -> tuple[Tensor, int]:
    """Return the distances [condition, condition], and how many varying units have no noise.

    A distance is the mean over the pairs of runs that have both conditions, or NaN if none has.
    """
    count, run_count = int(conditions.max()) + 1, int(runs.max()) + 1
    floor = 1e-6 * trials.std(0) + 1e-12 * trials.abs().amax(0)
    varies, trials = trials.amax(0) > trials.amin(0), trials - trials.mean(0)
    means = [_means(trials[runs == n], conditions[runs == n], count) for n in range(run_count)]
    total, terms = trials.new_zeros(2, count, count)
    is_noiseless = torch.zeros_like(varies)
    for first, second in combinations(range(run_count), 2):
        checkpoint()
        left, right = means[first].nan_to_num(0), means[second].nan_to_num(0)
        if run_count < FEWEST_RUNS_TO_WHITEN:
            kernel = left @ right.T
        else:
            others = (runs != first) & (runs != second)
            known = conditions[others]
            if (freedom := len(known) - len(known.unique())) < 1:
                continue
            residuals = trials[others] - _means(trials[others], known, count)[known]
            sd = (residuals.square().sum(0) / freedom).sqrt_()
            is_noiseless |= sd <= floor
            sd.masked_fill_(sd <= floor, torch.inf)
            kernel = _products(left / sd, right / sd, residuals / sd, freedom)
        in_both = (means[first][:, 0] + means[second][:, 0]).isfinite()
        counted = in_both[:, None] & in_both
        total += (kernel.diagonal()[:, None] + kernel.diagonal() - kernel - kernel.T) * counted
        terms += counted
    distances = (total / terms / trials.shape[1]).fill_diagonal_(0)
    return distances, int((is_noiseless & varies).sum())
