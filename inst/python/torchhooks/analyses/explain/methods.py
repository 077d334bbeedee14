"""The methods that use gradients. Each gives a tensor for each part, shaped as its value."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.tensors import widened
from .scoring import Scorer
from .subject import Part

TOLERANCE = 0.01  # of a row's change in score
STEPS = (32, 64, 128, 256, 512)
_ROUNDING = 2e-6

Point = Callable[[int, Tensor, Tensor], Tensor]  # of a part, for some rows and a number for each


def _by_row(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def _weighted(scorer: Scorer, rows: Tensor, weights: Tensor, point: Point) -> list[Tensor]:
    """The weighted sum of the gradients at some points of each of the rows; zero for the others."""
    totals = [torch.zeros_like(widened(part.value)) for part in scorer.parts]
    for picks, numbers in scorer.pairs(rows, len(weights)):
        points = [
            part.held(point(n, picks, numbers).to(part.value.dtype), picks)
            for n, part in enumerate(scorer.parts)
        ]
        for total, slope in zip(totals, scorer.gradients(picks, points), strict=True):
            total.index_add_(0, picks, slope * _by_row(weights.to(total)[numbers], slope))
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
    slopes = zip(gradient(scorer), scorer.parts, strict=True)
    return [slope * _distance(part) for slope, part in slopes]


def _range(part: Part) -> Tensor:
    """Of each row's values that are varied."""
    ends = (part.held(torch.full_like(part.value, end)) for end in (torch.inf, -torch.inf))
    varied = next(ends) != next(ends)
    value = widened(part.value)
    high = value.where(varied, -torch.inf).reshape(len(value), -1).amax(1)
    return (high - value.where(varied, torch.inf).reshape(len(value), -1).amin(1)).clamp(min=0)


def smoothgrad(scorer: Scorer, samples: int, noise: float, seed: int) -> list[Tensor]:
    """Every row gets the same draws, so its result does not depend on the other rows."""
    spreads = [noise * _range(part) for part in scorer.parts]

    def point(n: int, picks: Tensor, numbers: Tensor) -> Tensor:
        value = widened(scorer.parts[n].value[picks])
        distinct, places = numbers.unique(return_inverse=True)
        seeds = (seed + n * samples + number for number in distinct.tolist())
        draws = [np.random.default_rng(own).standard_normal(value.shape[1:]) for own in seeds]
        unit = torch.as_tensor(np.stack(draws)).to(value)[places]
        return value + unit * _by_row(spreads[n][picks], value)

    weights = torch.full((samples,), 1 / samples, dtype=torch.float64)
    return _weighted(scorer, _all_rows(scorer), weights, point)


@cache
def _nodes(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre's, from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2


def _integral(scorer: Scorer, rows: Tensor, steps: int) -> list[Tensor]:
    nodes, weights = map(torch.tensor, _nodes(steps))
    distances = list(map(_distance, scorer.parts))

    def point(n: int, picks: Tensor, numbers: Tensor) -> Tensor:
        far = distances[n][picks]
        return scorer.parts[n].baseline[picks] + far * _by_row(nodes.to(far)[numbers], far)

    slopes = _weighted(scorer, rows, weights, point)
    return [slope * distance for slope, distance in zip(slopes, distances, strict=True)]


class Integral(NamedTuple):
    by_part: list[Tensor]
    steps: Tensor  # of each row
    misses: dict[int, float]  # by place: the gap, as a share of the change in score


def integrated_gradients(
    scorer: Scorer, steps: int | None, scores: Tensor, baseline_scores: Tensor
) -> Integral:
    """Without `steps`, they are doubled for the rows whose sum misses their change in score."""
    rows, change = _all_rows(scorer), scores - baseline_scores
    found = [torch.zeros_like(widened(part.value)) for part in scorer.parts]
    used = torch.zeros_like(rows)
    for count in [steps] if steps else STEPS:
        used[rows] = count
        for total, own in zip(found, _integral(scorer, rows, count), strict=True):
            total[rows] = own[rows]
        flat = torch.cat([own.reshape(len(own), -1) for own in found], 1)
        gap = (flat.sum(1).cpu() - change).abs()
        rounding = _ROUNDING * (scores.abs() + baseline_scores.abs() + flat.abs().sum(1).cpu())
        missed = ~(gap <= TOLERANCE * change.abs() + rounding)
        rows = (missed & gap.isfinite()).nonzero()[:, 0]
        if not len(rows):
            break
    shares = (gap / change.abs()).tolist()
    return Integral(found, used, {row: shares[row] for row in missed.nonzero()[:, 0].tolist()})
