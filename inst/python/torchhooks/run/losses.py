"""Losses by name, and targets in the type and shape that a loss takes."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import InputError, ShapeError, check_choice, check_function, shape_text, warn
from ..core.nested import first_tensor, map_tensors
from ..core.tensors import borrow, is_whole
from .arrays import as_array, take_rows
from .batch import Batch, Source

_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "mse": F.mse_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
}
_TAKES_CLASSES = re.compile(r"cross_entropy|nll_loss|CrossEntropyLoss.*|NLLLoss|MultiMarginLoss")


def scores_of(output: Any) -> Tensor:
    """The tensor that stands for a model's prediction."""
    scores = output.get("logits") if isinstance(output, Mapping) else None
    scores = first_tensor(output if scores is None else scores)
    if scores is None:
        raise ShapeError("The model's output holds no tensor.")
    return scores


class Factor:
    """Targets that are positions among some levels, which only means classes if none is missing."""

    def __init__(self, codes: Any, levels: int) -> None:
        self.codes, self.levels = codes, levels


class Loss:
    """torch's losses get the prediction and a fitting target; other functions the raw output."""

    levels: int | None = None  # of a factor, until the first prediction shows whether they fit

    def __init__(self, loss: Any) -> None:
        self.is_named = isinstance(loss, str)
        self._fn = _BY_NAME[check_choice(loss, "loss", _BY_NAME)] if self.is_named else loss
        check_function(self._fn, "loss")
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        self._takes_classes = bool(_TAKES_CLASSES.fullmatch(name))
        self._takes_chances = name.startswith(("binary_cross_entropy", "BCE"))
        home = str(getattr(self._fn, "__module__", ""))
        self._is_torchs = self._takes_classes or home.startswith("torch.")
        # Another language would keep vmap's temporary tensors, and report its refusals as errors.
        self.vectorises = not getattr(self._fn, "foreign", False)

    def fit(self, output: Any, target: Any) -> Any:
        """The target as the loss takes it."""
        if target is None and self._is_torchs:
            raise InputError("This loss needs targets: give `y`, or a loader that yields them.")
        scores = scores_of(output)
        target = map_tensors(lambda tensor: tensor.to(scores.device), target)
        if not isinstance(target, Tensor):
            return target
        if self._is_torchs:  # fastai's images and categories refuse to meet in one function
            target = Tensor.as_subclass(target, Tensor)
        if self._takes_classes and (target.shape != scores.shape or scores.ndim == 1):
            count = scores.shape[min(1, scores.ndim - 1)]
            classes = _classes(target, scores, count)
            self._check_levels(count, f"the model has {count} classes")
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
        self._check_levels(2, "this loss takes numbers, for which only two levels have a meaning")
        return target.to(scores.dtype).reshape(scores.shape)

    def _check_levels(self, wanted: int, because: str) -> None:
        levels, self.levels = self.levels, None
        if levels is not None and levels != wanted:
            warn(
                "levels",
                f"`y` is a factor with {levels} level{'s' * (levels != 1)}, numbered from 0, but "
                f"{because}. Give it all its levels in the model's order, or pass numbers.",
            )

    def of_fitted(self, output: Any, target: Any, **options: Any) -> Any:
        return self._fn(scores_of(output) if self._is_torchs else output, target, **options)

    def __call__(self, output: Any, target: Any) -> Any:
        return self.of_fitted(output, self.fit(output, target))


def _classes(target: Tensor, scores: Tensor, count: int) -> Tensor:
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


class Targets:
    """`y` if it is given, and otherwise what the loader yields."""

    def __init__(self, y: Any, source: Source, losses: Iterable[Loss]) -> None:
        y, levels = (y.codes, y.levels) if isinstance(y, Factor) else (y, None)
        for loss in losses:
            loss.levels = levels
        y = as_array(y)
        self._all = y if y is None or isinstance(y, Tensor) else borrow(np.atleast_1d(y))
        if self._all is not None and len(self._all) != source.size:
            raise InputError(f"`x` has {source.size} rows, but `y` has {len(self._all)}.")

    def of(self, batch: Batch) -> Any:
        if self._all is None:
            return batch.target
        part = take_rows(self._all, batch.rows).clone(memory_format=torch.contiguous_format)
        return part.long() if part.dtype == torch.int32 else part
