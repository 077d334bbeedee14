"""A dry run that shows whether the first axis of an input holds rows, or rather time.

An axis holds rows if changing one entry along it and changing another move separate parts of the
prediction, and if two halves along it give what the whole gives. Every pass
draws the same random numbers, so a noisy model can be judged too.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..modules.copies import ModelCopy
from ..modules.outputs import scores_of
from ..utils.nested import Path, set_at, tensor_paths, tensors
from ..utils.random_state import kept_random_state
from ..utils.tensors import agree, dense
from ..values.axes import says_batch_first
from ..values.layout import Layout
from .dry_run import attempt
from .facts import remembered
from .watching import watch

_ROUNDING = 1e-4  # of the largest change


class RowDimension(NamedTuple):
    """The first axis of an input along which entries do not affect each other, if there is one."""

    axis: int | None


def may_take_time_first(layout: Layout) -> bool:
    """Return whether the input could be a sequence. Tables and pictures are spared the dry run."""
    first = next(iter(tensors(layout.inputs)), None)
    if first is None or first.is_meta or first.ndim < 2 or layout.sequences.keys() - {("src",)}:
        return False
    if first.ndim not in (2, 4) or (first.ndim == 2 and not first.is_floating_point()):
        return True
    if first.ndim == 4 and not any(isinstance(m, nn.Conv2d) for m in layout.model.modules()):
        return True
    return any(
        says_batch_first(module) is False or isinstance(module, nn.RNNBase | nn.RNNCellBase)
        for module in layout.model.modules()
    )


def _changed(tensor: Tensor, axis: int, entry: int) -> Tensor:
    """Return a copy with other values in one entry. Ids become other ids that the model knows."""
    copy = tensor.clone()
    old = copy.select(axis, entry)
    if tensor.dtype == torch.bool:
        old.logical_not_()
    elif tensor.is_floating_point() or tensor.is_complex():
        noise = torch.rand(old.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        old += (noise + 0.5).to(old) * (1 + old.abs())
    else:
        old.copy_(torch.where(old == tensor.max(), tensor.min(), tensor.max()))
    return copy


def _prediction(layout: Layout, path: Path, tensor: Tensor, copy: ModelCopy) -> Tensor:
    with kept_random_state():
        output = watch(layout.with_inputs(set_at(layout.inputs, path, tensor)), copy)
    return dense(scores_of(output)).cpu().to(torch.complex128)


def _find(layout: Layout, first_axis: int, copy: ModelCopy) -> RowDimension | None:
    path, tensor = next(tensor_paths(layout.inputs))
    plain = _prediction(layout, path, tensor, copy)

    def moved_by(axis: int, entry: int) -> Tensor:
        other = _prediction(layout, path, _changed(tensor, axis, entry), copy)
        if other.shape != plain.shape or not plain.numel():  # the values decide the shape
            return torch.zeros(plain.shape, dtype=torch.bool)
        change = (other - plain).abs().nan_to_num(posinf=0)
        return change > _ROUNDING * change.max()

    for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1 or axis == 1):
        if axis < first_axis:
            continue
        if tensor.shape[axis] == 1:  # one row, after an axis whose entries affect each other
            return RowDimension(axis)
        one, other = moved_by(axis, 0), moved_by(axis, 1)
        if not (one & other).any() and (axis == 0 or (one.any() and other.any())):
            return RowDimension(axis)
    return RowDimension(None)


@remembered(by_weights=True)
def row_dimension(layout: Layout) -> RowDimension | None:
    """Find the axis that the model treats as rows, or return None if it refuses a dry run."""
    return attempt(layout.model, partial(_find, layout, 0))


def _halves_differ(layout: Layout, copy: ModelCopy) -> bool:
    def prediction(rows: range) -> Tensor:
        return dense(scores_of(watch(layout.sample(rows), copy))).cpu()

    size = layout.size or 0
    whole, again = (prediction(range(size)) for _ in range(2))
    halves = [prediction(range(size // 2)), prediction(range(size // 2, size))]
    if not agree(whole, again) or any(half.shape[1:] != whole.shape[1:] for half in halves):
        return False  # it is random, or has no entry for each of ours
    return whole.ndim > 0 and not agree(whole, torch.cat(halves))


@remembered(by_weights=True)
def row_dimension_in_halves(layout: Layout) -> RowDimension | None:
    """Check the first axis on many entries, since two miss a dilation or a slow build-up."""
    differ = layout.can_be_cut and attempt(layout.model, partial(_halves_differ, layout))
    return attempt(layout.model, partial(_find, layout, 1)) if differ else RowDimension(0)
