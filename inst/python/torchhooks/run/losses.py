"""Losses by name, and targets in the type and shape that a loss takes."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..inputs.arrays import as_array
from ..inputs.batch import Batch
from ..inputs.row_array import RowArray
from ..inputs.source import Source
from ..inspection.infer_axes import infer_axes
from ..modules.outputs import scores_of
from ..utils.errors import (
    InputError,
    ShapeError,
    check_choice,
    check_function,
    position,
    shape_text,
)
from ..utils.nested import map_tensors
from ..utils.rows import take_rows
from ..utils.tensors import as_vector, borrow, is_whole, moved
from ..utils.types import ArrayLike, Nested
from .output import raw_scores

_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "mse": F.mse_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
}
_TAKES_CLASSES = re.compile(r"cross_entropy|nll_loss|CrossEntropyLoss.*|NLLLoss|MultiMarginLoss")


class Coded:
    """Targets that stand for classes. `check` is told how many the loss takes, and why."""

    def __init__(self, codes: ArrayLike, check: Callable[[int, str], None]) -> None:
        self.codes, self.check = codes, check


class Loss:
    """A loss function, by name or as it is, that brings its targets into the form it takes.

    torch's losses get the prediction and a fitting target. Other functions get the whole output.
    """

    check: Callable[[int, str], None] | None = None  # of coded targets, for the first prediction
    target_dim = 0  # the axis along which the user's targets have their rows

    def __init__(self, loss: Any) -> None:
        self.is_named = isinstance(loss, str)
        self._fn = _BY_NAME[check_choice(loss, "loss", _BY_NAME)] if self.is_named else loss
        check_function(self._fn, "loss")
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        self._takes_classes = bool(_TAKES_CLASSES.fullmatch(name))
        self._takes_chances = name.startswith(("binary_cross_entropy", "BCE"))
        home = str(getattr(self._fn, "__module__", ""))
        self._is_torchs = self._takes_classes or home.startswith("torch.")
        self.vectorises = getattr(self._fn, "vectorises", True)

    def fit(self, output: Nested, target: Nested) -> Any:
        """Return the target in the type and shape that the loss takes."""
        if target is None and self._is_torchs:
            raise InputError("This loss needs targets: give `y`, or a loader that yields them.")
        scores = scores_of(output)
        target = map_tensors(lambda tensor: moved(tensor, scores.device), target)
        if not isinstance(target, Tensor):
            return target
        if self._is_torchs:  # fastai's images and categories refuse to meet in one function
            target = Tensor.as_subclass(target, Tensor)
        if self._takes_classes and (target.shape != scores.shape or scores.ndim == 1):
            count = scores.shape[min(1, scores.ndim - 1)]
            classes = _classes(target, scores, count)
            self._check_classes(count, f"the model has {count} classes")
            return classes
        if not self._is_torchs:
            return target.to(scores.dtype) if target.is_floating_point() else target
        if target.numel() != scores.numel():  # torch would broadcast, and fit nonsense
            raise ShapeError(
                f"The targets have shape {shape_text(target.shape)}, but the predictions "
                f"{shape_text(scores.shape)}."
            )
        if self._takes_chances and ((target < 0) | (target > 1)).any():
            raise InputError(
                "This loss needs targets from 0 to 1, but this batch has "
                f"{target.min().item():g} to {target.max().item():g}. A factor must have exactly "
                "two levels, with no unused one."
            )
        self._check_classes(2, "this loss takes numbers, for which only two levels have a meaning")
        return target.to(scores.dtype).reshape(scores.shape)

    def _check_classes(self, wanted: int, because: str) -> None:
        check, self.check = self.check, None
        if check is not None:
            check(wanted, because)

    def of_fitted(self, output: Nested, target: Nested, **options: Any) -> Any:
        """Compute the loss for a target that `fit` has returned."""
        return self._fn(scores_of(output) if self._is_torchs else output, target, **options)

    def __call__(self, output: Nested, batch: Batch) -> Any:
        """Compute a batch's loss. A user's function gets the axes in the user's own order."""
        target = batch.target
        if not self._is_torchs and self.target_dim:
            target = target.movedim(0, self.target_dim)
        elif self._is_torchs and (self.target_dim or batch.layout.row_dims):
            scores = infer_axes(raw_scores(output, batch))
            output = scores.by_row.tensor
            has_steps = scores.form.row_axis == 1 or scores.by_row.axes[1:2] == ("token",)
            if self._takes_classes and output.ndim == 3 and has_steps:  # torch wants classes second
                target = target.mT if getattr(target, "shape", None) == output.shape else target
                output = output.mT
        return self.of_fitted(output, self.fit(output, target))


def _classes(target: Tensor, scores: Tensor, count: int) -> Tensor:
    """Check that the target holds classes below `count`, and return it as the loss takes those."""
    outside = ((target < 0) | (target >= count)) & (target != -100)  # torch's "ignore"
    if not is_whole(target) or outside.any():
        raise InputError(
            f"The model has {count} classes, so labels must be whole numbers from 0 to "
            f"{count - 1}, or a factor with {count} levels. This batch has labels from "
            f"{target.min().item():g} to {target.max().item():g}."
        )
    if scores.ndim == 1 and target.numel() == 1:  # the model squeezed a batch of one row
        return target.reshape(()).long()
    return (target.squeeze(1) if target.ndim == scores.ndim > 1 else target).long()


def _check_rows_come_first(y: ArrayLike, source: Source) -> None:
    """Refuse plain targets that could have their rows where `x` has."""
    shape = getattr(y, "shape", ())
    for dim in filter(None, source.row_dims.values()):
        if len(shape) > dim and shape[dim] == source.size and source.size != 1:
            raise InputError(
                f"`y` has the shape {shape_text(shape)}, and `x` has {source.size} rows along "
                f"dimension {position(dim)}. Say where `y` has them, with as_rows(y, dim)."
            )


class Targets:
    """The targets of each batch: from `y` if it is given, and otherwise from the loader."""

    def __init__(self, y: ArrayLike | Coded | None, source: Source, losses: Iterable[Loss]) -> None:
        y, check = (y.codes, y.check) if isinstance(y, Coded) else (y, None)
        for loss in losses:
            loss.check, loss.target_dim = check, y.dim if isinstance(y, RowArray) else 0
        if not isinstance(y, RowArray):
            _check_rows_come_first(as_array(y), source)
        y = y.rows if isinstance(y, RowArray) else as_array(y)
        self._all = y if y is None or isinstance(y, Tensor) else borrow(as_vector(y))
        if self._all is not None and len(self._all) != source.size:
            raise InputError(f"`x` has {source.size} rows, but `y` has {len(self._all)}.")

    def of(self, batch: Batch) -> Any:
        if self._all is None:
            return batch.target
        part = take_rows(self._all, batch.rows).clone(memory_format=torch.contiguous_format)
        return part.long() if part.dtype == torch.int32 else part
