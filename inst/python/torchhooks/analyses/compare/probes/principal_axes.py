"""A training set's features, standardised and turned onto their principal axes.

That changes no fit under an L2 penalty. It makes a ridge path a division, gives logistic regression
its preconditioner, and lets a layer be wider than it has rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....utils.interrupts import checkpoint
from .folds import Split

_IF_DEAD, _IF_ALIVE = 10, 300
_EPSILON = torch.finfo(torch.float64).eps


class Weights(NamedTuple):
    """A linear model on the scale of the layer and the covariates, with its outputs last."""

    features: Tensor
    covariates: Tensor
    intercept: Tensor


def _standardise(train: Tensor) -> tuple[Tensor, Tensor]:
    """Standardise the columns in place, and return their means and scales.

    A constant column has an infinite scale, so that it is zero wherever it is met.
    """
    mean = train.mean(0)
    sd = sum((part.square().sum(0) for part in train.sub_(mean).split(64)), torch.zeros_like(mean))
    sd.div_(len(train)).sqrt_()
    scale = sd.masked_fill_(sd <= len(train) * _EPSILON * mean.abs(), torch.inf)
    train.div_(scale)
    return mean, scale


def tamed(features: Tensor, mean: Tensor, reach: Tensor, most: Tensor) -> Tensor:
    """Move the values that are further than `most` from their `mean` to a distance of `reach`.

    A unit that is nearly dead in training can be millions of sds out in a new case, and would
    decide its prediction alone.
    """
    offsets = features - mean
    return torch.where(offsets.abs() > most, offsets.sign().mul_(reach).add_(mean), features)


def _tolerances(standardised: Tensor) -> Tensor:
    """Return how many times its reach each feature may be out, which is more for a long tail."""
    deviations = (standardised - standardised.median(0).values).abs_()
    return torch.where(deviations.median(0).values < 1e-3, _IF_DEAD, _IF_ALIVE)


def _eigen(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors that are more than rounding."""
    squares, axes = torch.linalg.eigh(gram)
    kept = squares > (1e-12 * squares[-1:]).clamp(min=1e-12)
    return squares[kept], axes[:, kept]


class PrincipalAxes:
    """The cases of a split on axes that are orthogonal in its training set.

    The first axes are the intercept and the covariates. The others are the principal axes of what
    those leave of the features, and only they are penalised.

    Attributes:
        train: The training cases, as [case, axis].
        test: The held-out cases likewise.
        squares: Each axis's sum of squares in the training set.
        penalised: What a penalty of 1 comes to on each axis: the number of features, or 0.
    """

    def __init__(self, features: Tensor, covariates: Tensor, split: Split) -> None:
        checkpoint()
        self._features, self._cases = features, split[0]
        count, width = len(split[0]), features.shape[1]
        known, known_test = (covariates[cases] for cases in split)
        self._known_mean, scale = _standardise(known)
        squares, axes = _eigen(known.T @ known / count)
        self._to_known = axes / squares.sqrt() / scale[:, None]
        known = known @ (axes / squares.sqrt())
        known_test = (known_test - self._known_mean) @ self._to_known

        train, test = (features[cases] for cases in split)
        self._mean, self._scale = _standardise(train)
        self._reach = math.sqrt(count) * self._scale  # no training value is further from the mean
        self._most = _IF_DEAD * self._reach
        # Medians are slow, so they are taken only where they matter: here, or for later cases.
        is_far = ((test - self._mean).abs_() > self._most).any(0) | (len(test) == 0)
        if is_far.any():
            self._most[is_far] = self._reach[is_far] * _tolerances(train[:, is_far])
            test = tamed(test, *self.limits())
        test.sub_(self._mean).div_(self._scale)
        self._loadings = known.T @ train / count
        if known.shape[1]:
            train.addmm_(known, self._loadings, alpha=-1)
            test.addmm_(known_test, self._loadings, alpha=-1)

        is_wide = width > count
        squares, axes = _eigen(train @ train.T if is_wide else train.T @ train)
        self._axes = None if is_wide or len(test) else axes  # only a fit to all gives weights
        if is_wide:
            train, test = axes * squares.sqrt(), (test @ train.T) @ (axes / squares.sqrt())
        else:
            train, test = train @ axes, test @ axes
        self.train = torch.cat([train.new_ones(count, 1), known, train], 1)
        self.test = torch.cat([test.new_ones(len(test), 1), known_test, test], 1)
        self._free = 1 + known.shape[1]
        self.squares = torch.cat([squares.new_full((self._free,), count), squares])
        self.penalised = torch.full_like(self.squares, width)
        self.penalised[: self._free] = 0

    def limits(self) -> Tensor:
        """Return the arguments of `tamed` for these features, as [3, feature]."""
        return torch.stack([self._mean, self._reach, self._most])

    def weights(self, on_axes: Tensor) -> Weights:
        """Turn the weights [axis, output] of a fit to all cases back to the features' own scale."""
        free = self._free
        if self._axes is None:
            on_cases = self.train[:, free:] @ (on_axes[free:] / self.squares[free:, None])
            standard = self._features[self._cases].sub_(self._mean).div_(self._scale).T @ on_cases
        else:
            standard = self._axes @ on_axes[free:]
        covariates = self._to_known @ (on_axes[1:free] - self._loadings @ standard)
        features = standard / self._scale[:, None]
        offset = self._mean @ features + self._known_mean @ covariates
        return Weights(features, covariates, on_axes[0] - offset)
