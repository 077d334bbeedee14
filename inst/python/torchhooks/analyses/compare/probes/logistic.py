"""Logistic regression in which every class weighs the same, with a penalty from inner folds.

It is fitted by conjugate gradients. On principal axes the Hessian is close to a known diagonal, so
that takes a fraction of the steps that a general solver needs.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ....utils.interrupts import checkpoint
from .folds import Split
from .principal_axes import PrincipalAxes

# Penalties are multiplied by the number of features. The strongest comes first, and wins a tie.
PENALTIES = torch.logspace(2, -3, 6, dtype=torch.float64, device="cpu")
_MOST_STEPS, _MOST_HALVINGS = 2000, 30
# A fit ends when it expects to gain less than this share of its loss.
_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-11}


class _Regression:
    """A multinomial regression whose `weights` [class, axis] carry over from fit to fit."""

    def __init__(self, axes: PrincipalAxes, classes: Tensor, dtype: torch.dtype) -> None:
        self.seen, codes, sizes = classes.unique(return_inverse=True, return_counts=True)
        self._cases, self._squares = axes.train.to(dtype), axes.squares.to(dtype)
        self._transposed = self._cases.T.contiguous()
        self._shares = (len(codes) / len(sizes) / sizes.to(dtype))[codes]
        self._truth = (self.seen[:, None] == classes) * self._shares
        # Two classes have one vector by convention, their difference, and the penalty is on that.
        self._penalised = axes.penalised.to(dtype) * (2 if len(sizes) == 2 else 1)
        self.weights = self._cases.new_zeros(len(sizes), len(self._squares))

    def _loss(self, weights: Tensor, logits: Tensor, penalty: Tensor) -> tuple[float, Tensor]:
        """Return the penalised loss, and the probabilities [class, case]."""
        logs = logits.log_softmax(0)
        loss = (penalty * weights.square()).sum() / 2 - (self._truth * logs).sum()
        return float(loss), logs.exp_()

    def fit(self, strength: float) -> None:
        penalty, logits = strength * self._penalised, self.weights @ self._transposed
        loss, probabilities = self._loss(self.weights, logits, penalty)
        direction, last_gradient, last_size = (torch.zeros_like(self.weights),) * 2 + (torch.inf,)
        for number in range(_MOST_STEPS if len(self.seen) > 1 else 0):
            shares = probabilities * self._shares
            gradient = torch.addmm(penalty * self.weights, shares - self._truth, self._cases)
            if number % 10 == 0:
                checkpoint()
                variance = (shares * (1 - probabilities)).sum(0).mean() / (len(self.seen) - 1)
                curvature = variance.clamp(min=1e-8) * self._squares + penalty
            scaled = gradient / curvature
            size = float((gradient * scaled).sum())
            # Covariates that separate the classes take the loss to zero, but never reach it.
            if size <= _TOLERANCE[logits.dtype] * max(loss, 1):
                return
            momentum = max(0, float((scaled * (gradient - last_gradient)).sum()) / last_size)
            direction, last_gradient, last_size = momentum * direction - scaled, gradient, size
            if (slope := float((gradient * direction).sum())) >= 0:
                direction, slope = -scaled, -size
            # The step is Newton's along the direction, halved until it helps.
            change = direction @ self._transposed
            spread = (change - (probabilities * change).sum(0)).square_()
            bend = float((shares * spread).sum() + (penalty * direction.square()).sum())
            step = -slope / max(bend, -1e-4 * slope)
            for _ in range(_MOST_HALVINGS):
                moved = self.weights.add(direction, alpha=step), logits.add(change, alpha=step)
                new_loss, probabilities = self._loss(*moved, penalty)
                if new_loss < loss:
                    break
                step /= 2
            else:
                return
            (self.weights, logits), loss = moved, new_loss


def path(
    axes: PrincipalAxes, classes: Tensor, count: int, penalties: Tensor, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Yield the weights [axis, class] for each penalty. A class that is absent is impossible."""
    regression = _Regression(axes, classes, dtype)
    for penalty in penalties.tolist():
        regression.fit(penalty)
        weights = axes.train.new_zeros(len(axes.squares), count)
        weights[0] = -torch.inf
        weights[:, regression.seen] = regression.weights.T.double()
        yield weights


def probabilities(axes: PrincipalAxes, weights: Tensor) -> Tensor:
    """Return the held-out cases' probabilities, as [case, class]."""
    return (axes.test[:, 1:] @ weights[1:] + weights[0]).softmax(1)


def best_penalty(classes: Tensor, count: int, inner: Iterable[tuple[Split, PrincipalAxes]]) -> int:
    """Return the place of the penalty with the least balanced log loss in the inner folds."""
    losses = torch.zeros_like(PENALTIES)
    for (train, test), axes in inner:
        truth = classes[test]
        shares = torch.isin(truth, classes[train]).double() / truth.bincount()[truth]
        for place, weights in enumerate(
            path(axes, classes[train], count, PENALTIES, torch.float32)
        ):
            right = probabilities(axes, weights).gather(1, truth[:, None])[:, 0]
            losses[place] -= shares @ right.clamp(min=1e-15).log()
    return int(losses.argmin())


def fit(axes: PrincipalAxes, classes: Tensor, count: int, place: int) -> Tensor:
    """Return the weights [axis, class] under the penalty at `place`."""
    return next(path(axes, classes, count, PENALTIES[place : place + 1], torch.float64))
