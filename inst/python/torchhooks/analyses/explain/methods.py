"""The attribution methods that use gradients. Each gives a tensor for each part, in its shape."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.tensors import moved, widened
from .scoring import Scorer
from .subject import Part

TOLERANCE = 0.01  # as a share of a row's change in score
STEPS = (32, 64, 128, 256, 512)
_ROUNDING = 2e-6

# Gives a part's values from the part's index, some rows, and which point is wanted of each row.
Point = Callable[[int, Tensor, Tensor], Tensor]


def _by_row(numbers: Tensor, like: Tensor) -> Tensor:
    """Shape one number for each row so that it broadcasts against `like`."""
    return numbers.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def _weighted(scorer: Scorer, rows: Tensor, weights: Tensor, point: Point) -> list[Tensor]:
    """Sum the gradients at several points of each of `rows`, with a weight for each point.

    The batch's other rows get zero.
    """
    totals = [torch.zeros_like(widened(part.value)) for part in scorer.parts]
    for picks, numbers in scorer.pairs(rows, len(weights)):
        points = [
            part.held(point(n, picks, numbers).to(part.value.dtype), picks)
            for n, part in enumerate(scorer.parts)
        ]
        for total, grad in zip(totals, scorer.gradients(picks, points), strict=True):
            total.index_add_(0, picks, grad * _by_row(moved(weights, grad.device)[numbers], grad))
    return totals


def _all_rows(scorer: Scorer) -> Tensor:
    return torch.arange(len(scorer.batch.rows))


def _distance(part: Part) -> Tensor:
    return widened(part.value) - widened(part.baseline)


def gradient(scorer: Scorer) -> list[Tensor]:
    return _weighted(
        scorer, _all_rows(scorer), torch.ones(1), lambda n, picks, _: scorer.parts[n].value[picks]
    )


def gradient_x_input(scorer: Scorer) -> list[Tensor]:
    gradients = gradient(scorer)
    return [grad * _distance(part) for grad, part in zip(gradients, scorer.parts, strict=True)]


def _range(part: Part) -> Tensor:
    """Return each row's largest value less its smallest, among those that are varied."""
    infinite = torch.full_like(part.value, torch.inf)
    varied = part.held(infinite) != part.held(-infinite)
    value = widened(part.value)
    high = value.where(varied, -torch.inf).reshape(len(value), -1).amax(1)
    low = value.where(varied, torch.inf).reshape(len(value), -1).amin(1)
    return (high - low).clamp(min=0)


def smoothgrad(scorer: Scorer, samples: int, noise: float, seed: int) -> list[Tensor]:
    """Average the gradients at noisy copies of each row.

    Every row gets the same draws, so its result does not depend on the other rows.
    """
    spreads = [noise * _range(part) for part in scorer.parts]

    def point(n: int, picks: Tensor, numbers: Tensor) -> Tensor:
        value = widened(scorer.parts[n].value[picks])
        distinct, places = numbers.unique(return_inverse=True)
        seeds = (seed + n * samples + number for number in distinct.tolist())
        draws = [rng.standard_normal(value.shape[1:]) for rng in map(np.random.default_rng, seeds)]
        unit = torch.as_tensor(np.stack(draws), dtype=value.dtype).to(value.device)[places]
        return value + unit * _by_row(spreads[n][picks], value)

    weights = torch.full((samples,), 1 / samples, dtype=torch.float64)
    return _weighted(scorer, _all_rows(scorer), weights, point)


@cache
def _nodes(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of Gauss-Legendre quadrature from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2


def _integral(scorer: Scorer, rows: Tensor, steps: int) -> list[Tensor]:
    nodes, weights = map(torch.tensor, _nodes(steps))
    distances = list(map(_distance, scorer.parts))

    def point(n: int, picks: Tensor, numbers: Tensor) -> Tensor:
        distance = distances[n][picks]
        fractions = _by_row(moved(nodes, distance.device)[numbers], distance)
        return scorer.parts[n].baseline[picks] + distance * fractions

    gradients = _weighted(scorer, rows, weights, point)
    return [grad * distance for grad, distance in zip(gradients, distances, strict=True)]


class Integral(NamedTuple):
    """The integrated gradients of a batch, and how well they converged."""

    by_part: list[Tensor]
    steps: Tensor  # the number used for each row
    misses: dict[int, float]  # for rows that did not converge, the gap over the change in score


def integrated_gradients(
    scorer: Scorer, steps: int | None, scores: Tensor, baseline_scores: Tensor
) -> Integral:
    """Integrate the gradients along the straight line from the baseline to the value.

    Without `steps`, their number is doubled for the rows whose sum misses their change in score.
    """
    rows = _all_rows(scorer)
    change = scores - baseline_scores
    totals = [torch.zeros_like(widened(part.value)) for part in scorer.parts]
    used = torch.zeros_like(rows)
    for count in [steps] if steps else STEPS:
        used[rows] = count
        for total, integral in zip(totals, _integral(scorer, rows, count), strict=True):
            total[rows] = integral[rows]
        flat = torch.cat([total.reshape(len(total), -1) for total in totals], 1)
        gap = (flat.sum(1).cpu() - change).abs()
        rounding = _ROUNDING * (scores.abs() + baseline_scores.abs() + flat.abs().sum(1).cpu())
        missed = ~(gap <= TOLERANCE * change.abs() + rounding)
        rows = (missed & gap.isfinite()).nonzero()[:, 0]
        if not len(rows):
            break
    shares = (gap / change.abs()).tolist()
    return Integral(totals, used, {row: shares[row] for row in missed.nonzero()[:, 0].tolist()})
