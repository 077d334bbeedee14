"""Ridge regression with a penalty for each column, chosen in inner folds."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ....utils.interrupts import checkpoint
from .folds import Split
from .principal_axes import PrincipalAxes

# Penalties are multiplied by the number of features. The strongest comes first, and wins a tie.
PENALTIES = torch.logspace(4, -5, 19, dtype=torch.float64, device="cpu")
_MANY_COLUMNS = 200  # from which the search is worth making in single precision


def searchable(outcome: Tensor) -> Tensor:
    """Return the outcome on the scale and in the precision in which penalties are compared."""
    centred = outcome - outcome.mean(0)
    centred /= centred.abs().amax(0).clamp_(min=1e-300)
    return centred.float() if outcome.shape[1] >= _MANY_COLUMNS else centred


def best_penalties(outcome: Tensor, inner: Iterable[tuple[Split, PrincipalAxes]]) -> Tensor:
    """Return for each column the penalty with the least squared error in the inner folds."""
    errors = PENALTIES.new_zeros(len(PENALTIES), outcome.shape[1])
    for (train, test), axes in inner:
        products, truth = axes.train.T.to(outcome.dtype) @ outcome[train], outcome[test]
        residuals = torch.empty_like(truth)
        for penalty, error in zip(PENALTIES, errors, strict=True):
            checkpoint()
            shrunk = axes.test / (axes.squares + penalty * axes.penalised)
            torch.addmm(truth, shrunk.to(outcome.dtype), products, alpha=-1, out=residuals)
            error += residuals.square_().mean(0)
    return PENALTIES[errors.argmin(0)]


def fit(axes: PrincipalAxes, outcome: Tensor, penalties: Tensor) -> Tensor:
    """Return the weights [axis, column] for the training cases' `outcome`."""
    mean = outcome.mean(0)  # taken out first, so that a large one costs no digits
    weights = axes.train.T @ (outcome - mean)
    weights /= torch.addr(axes.squares[:, None], axes.penalised, penalties)
    weights[0] += mean
    return weights
