"""Ridge regression with a penalty for each column, chosen in inner folds."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ....representations.representation import slices
from ....utils.interrupts import checkpoint
from .folds import Split
from .principal_axes import PrincipalAxes

# Penalties are multiplied by the number of features. The strongest comes first, and wins a tie.
PENALTIES = torch.logspace(4, -5, 19, dtype=torch.float64, device="cpu")
_CELLS_AT_ONCE = 8_000_000
_MANY_COLUMNS = 200  # from which the search is worth making in single precision


def searchable(outcome: Tensor) -> Tensor:
    """Return the outcome on the scale and in the precision in which penalties are compared."""
    centred = outcome - outcome.mean(0)
    centred /= centred.abs().amax(0).clamp_(min=1e-300)
    return centred.float() if outcome.shape[1] >= _MANY_COLUMNS else centred


def _errors(axes: PrincipalAxes, train: Tensor, test: Tensor) -> Tensor:
    """Return the held-out squared errors [penalty, column], less those of predicting zero.

    The penalties shrink the axes by smooth curves, which are mixtures of fewer. So only those few
    are used to predict, and each penalty's error follows from their inner products.
    """
    curves = axes.squares / torch.addr(axes.squares[None], PENALTIES, axes.penalised)
    mixtures, sizes, bases = torch.linalg.svd(curves, full_matrices=False)
    needed = sizes > 200 * torch.finfo(train.dtype).eps * sizes[0]
    mixtures, bases = (mixtures * sizes)[:, needed], (bases[needed] / axes.squares).to(train.dtype)
    learned, held_out = axes.train.to(train.dtype), axes.test.to(train.dtype)
    errors = []
    for columns in slices(train.shape[1], max(1, _CELLS_AT_ONCE // len(bases) // len(test))):
        products = train[:, columns].T @ learned
        predicted = train.new_empty(len(products), len(bases), len(test))
        for place, basis in enumerate(bases):
            checkpoint()
            torch.mm(products, (held_out * basis).T, out=predicted[:, place])
        with_truth = (predicted @ test[:, columns].T.contiguous()[..., None]).double()
        mixed = (predicted @ predicted.mT).double() @ mixtures.T - 2 * with_truth
        errors.append((mixed * mixtures.T).sum(1).T)
    return torch.cat(errors, 1) / len(test)


def best_penalties(outcome: Tensor, inner: Iterable[tuple[Split, PrincipalAxes]]) -> Tensor:
    """Return for each column the penalty with the least squared error in the inner folds."""
    errors = PENALTIES.new_zeros(len(PENALTIES), outcome.shape[1])
    for (train, test), axes in inner:
        errors += _errors(axes, outcome[train], outcome[test])
    return PENALTIES[errors.argmin(0)]


def fit(axes: PrincipalAxes, outcome: Tensor, penalties: Tensor) -> Tensor:
    """Return the weights [axis, column] for the training cases' `outcome`."""
    mean = outcome.mean(0)  # taken out first, so that a large one costs no digits
    weights = axes.train.T @ (outcome - mean)
    weights /= torch.addr(axes.squares[:, None], axes.penalised, penalties)
    weights[0] += mean
    return weights
