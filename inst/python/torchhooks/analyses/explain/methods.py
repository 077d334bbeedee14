"""The methods of attribution.

Those that use gradients give a tensor for each part, in its shape. Occlusion gives what the score
loses when a window of cells is set to the baseline.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...utils.errors import ArgumentError, check_count, counted, shape_text
from ...utils.tensors import as_vector, moved, widened
from ...utils.types import ArrayLike
from .arguments import channel_axis
from .subject import Part, Scorer, Subject

TOLERANCE = 0.01  # as a share of a row's change in score
STEPS = (32, 64, 128, 256, 512)
_ROUNDING = 2e-6

# Gives a part's values from the part's index, some rows, and which point is wanted of each row.
Point = Callable[[int, Tensor, Tensor], Tensor]
_WINDOWS_PER_AXIS = {1: 50, 2: 14}  # the default, by the number of axes that the window moves along
_WINDOWS_PER_VOLUME_AXIS = 6

Sides = tuple[int, ...]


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


def _distance(part: Part) -> Tensor:
    return widened(part.value) - widened(part.baseline)


def gradient(scorer: Scorer) -> list[Tensor]:
    return _weighted(
        scorer, scorer.rows, torch.ones(1), lambda n, picks, _: scorer.parts[n].value[picks]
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
    return _weighted(scorer, scorer.rows, weights, point)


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


def integrated_gradients(
    scorer: Scorer,
    steps: int | None,
    scores: Tensor,
    baseline_scores: Tensor,
    say: Callable[[str], None],
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Integrate the gradients along the straight line from the baseline to the value.

    Without `steps`, their number is doubled for the rows whose sum misses their change in score.

    Returns:
        A tensor for each part, the number of steps for each row, and by how much each row's sum
        misses its change in score, or 0 if it has converged.
    """
    rows = scorer.rows
    change = scores - baseline_scores
    totals = [torch.zeros_like(widened(part.value)) for part in scorer.parts]
    used = torch.zeros_like(rows)
    for count in [steps] if steps else STEPS:
        used[rows] = count
        if not steps and count > STEPS[0]:
            missing = f"{counted(len(rows), 'sum')} off by over {TOLERANCE:.0%}"
            say(f"{missing}: doubling to {count} steps; set `steps` to fix their number")
        for total, integral in zip(totals, _integral(scorer, rows, count), strict=True):
            total[rows] = integral[rows]
        flat = torch.cat([total.reshape(len(total), -1) for total in totals], 1)
        gap = flat.sum(1).cpu() - change
        rounding = _ROUNDING * (scores.abs() + baseline_scores.abs() + flat.abs().sum(1).cpu())
        missed = ~(gap.abs() <= TOLERANCE * change.abs() + rounding)
        rows = (missed & gap.isfinite()).nonzero()[:, 0]
        if not len(rows):
            break
    if used.max() > STEPS[0]:
        say("")
    return totals, used, gap.where(missed, 0)


def as_sides(sides: ArrayLike, name: str) -> Sides | None:
    """Check the argument called `name`, and return it as a tuple of positive whole numbers."""
    if sides is None:
        return None
    return tuple(check_count(side, name) for side in as_vector(sides).tolist())


def _spread(sides: Sides, subject: Subject, along: list[int], name: str) -> Sides:
    """Return a side for every axis. Axes that the window does not move `along` are taken whole."""
    if len(sides) == len(subject.shape):
        return sides
    if len(sides) not in (1, len(along)):
        raise ArgumentError(
            f"`{name}` has {counted(len(sides), 'number')}, but a row of {subject.name} is "
            f"{shape_text(subject.shape)}. Give one number, or one for each axis."
        )
    by_axis = dict(zip(along, itertools.cycle(sides)))
    return tuple(by_axis.get(axis, size) for axis, size in enumerate(subject.shape))


def _default_window(subject: Subject, along: list[int]) -> Sides:
    has_units = subject.kind == "layer" and len(along) == 1
    if subject.kind in ("text", "table") or has_units:
        return (1,)
    count = _WINDOWS_PER_AXIS.get(len(along), _WINDOWS_PER_VOLUME_AXIS)
    return tuple(math.ceil(subject.shape[axis] / count) for axis in along)


def _windows(
    subject: Subject, window: Sides | None, stride: Sides | None
) -> list[tuple[slice, ...]]:
    """Return every position of the window, as a slice for each axis of a row."""
    whole = channel_axis(subject.axes, (0, *subject.shape)) if len(subject.shape) > 1 else None
    along = [axis for axis in range(len(subject.shape)) if axis + 1 != whole]
    window = _spread(window or _default_window(subject, along), subject, along, "window")
    stride = window if stride is None else _spread(stride, subject, along, "stride")
    runs = []
    for size, side, step in zip(subject.shape, window, stride, strict=True):
        if step > side and side < size:
            raise ArgumentError("`stride` must not exceed `window`, or some cells are left out.")
        runs.append([slice(at, at + side) for at in range(0, max(size - side, 0) + step, step)])
    return list(itertools.product(*runs))


def occlusion(
    scorer: Scorer, subject: Subject, scores: Tensor, window: Sides | None, stride: Sides | None
) -> Tensor:
    """Return each cell's mean loss of score, over the windows that cover it.

    `scorer` must have the subject's parts. Windows in which a row equals its baseline are not run.
    """
    windows = _windows(subject, window, stride)
    differs = subject.differs()
    covers = torch.zeros(subject.shape, device=scorer.device)
    pairs = []  # of a row and a window's number
    for number, cells in enumerate(windows):
        covers[cells] += 1
        rows = differs[(slice(None), *cells)].reshape(len(differs), -1).any(1).nonzero()
        pairs.append(torch.cat([rows, torch.full_like(rows, number)], 1))
    total = torch.zeros_like(differs, dtype=scores.dtype)
    passes = torch.cat(pairs).split(scorer.at_once) if differs.any() else ()
    for pass_pairs in passes:
        picks = pass_pairs[:, 0]
        numbers, places = pass_pairs[:, 1].unique(return_inverse=True)
        masks = differs.new_zeros(len(numbers), *subject.shape)
        for mask, number in zip(masks, numbers.tolist(), strict=True):
            mask[windows[number]] = True
        masks = masks[places]
        lost = scores[picks.cpu()] - scorer.without([subject], picks, [masks])
        total.index_add_(0, picks, masks * _by_row(lost.to(total), total))
    return total / covers
