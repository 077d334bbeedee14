"""Occlusion: what the score loses when a window of cells is set to the baseline."""

import itertools
import math

import torch
from torch import Tensor

from ...utils.errors import ArgumentError, check_count, counted, shape_text
from ...utils.tensors import as_vector
from ...utils.types import ArrayLike
from .scoring import Scorer, as_scores
from .subject import Subject, channel_axis

_WINDOWS_PER_AXIS = {1: 50, 2: 14}  # the default, by the number of axes that the window moves along
_WINDOWS_PER_VOLUME_AXIS = 6

Sides = tuple[int, ...]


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
    differs = subject.cells([(part.value != part.baseline).float() for part in subject.parts]) > 0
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
        points = [p.baseline[picks].where(p.elements(masks), p.value[picks]) for p in subject.parts]
        lost = scores[picks.cpu()] - as_scores(scorer.scores(picks, points))
        total.index_add_(0, picks, masks * lost.to(total).reshape(-1, *[1] * len(subject.shape)))
    return total / covers
