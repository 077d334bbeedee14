"""The number to be explained for each row: a class's score, or a function of the output."""

import difflib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ArgumentError, check_count, listing, position, shape_text
from ..core.padding import last_token
from ..hub.load import class_names
from ..run.batch import Batch
from ..run.losses import scores_of


def _index_of(label: str, labels: list[str] | None) -> int:
    """By the whole label, or by one of its comma-separated synonyms."""
    if labels is None:
        raise ArgumentError(f"The model has no class labels, so give '{label}' by its index.")
    synonyms = [[part.strip().lower() for part in known.split(",")] for known in labels]
    found = [i for i, known in enumerate(labels) if known == label]
    found = found or [i for i, parts in enumerate(synonyms) if label.lower() in parts]
    if len(found) > 1:
        raise ArgumentError(f"Classes {listing(map(position, found), quote='')} are all '{label}'.")
    if not found:
        near = difflib.get_close_matches(label.lower(), [p for parts in synonyms for p in parts])
        hint = f"Did you mean {listing(near)}?" if near else "class_names() lists them."
        raise ArgumentError(f"No class is labelled '{label}'. {hint}")
    return found[0]


def _per_class(output: Any, batch: Batch) -> Tensor:
    scores = scores_of(output)
    if scores.ndim == 3 and "input_ids" in batch.kwargs:  # the token that would come next
        mask = batch.kwargs.get("attention_mask")
        fits = mask is not None and mask.shape == scores.shape[:2]
        return last_token(
            scores, mask if fits and "decoder_input_ids" not in batch.kwargs else None
        )
    if scores.ndim not in (1, 2) or len(scores) != len(batch.rows):
        raise ArgumentError(
            f"The output has shape {shape_text(scores.shape)}, not one score per row and class. "
            "Give `target` as a function that returns one number per row."
        )
    return scores.reshape(len(scores), -1)


class Target:
    def __init__(self, target: Any, model: Any, rows: int | None) -> None:
        self._fn = target if callable(target) else None
        self._classes: Tensor | None = None
        self.chosen: list[int] = []  # the class of each row so far
        if target is None or callable(target):
            return
        given = np.atleast_1d(target).tolist()
        labels = class_names(model) if any(isinstance(item, str) for item in given) else None
        indices = {
            item: _index_of(item, labels)
            if isinstance(item, str)
            else check_count(item, "target", 0)
            for item in set(given)
        }
        if len(given) not in (1, rows):
            raise ArgumentError(f"`target` has {len(given)} classes for {rows} rows.")
        self._classes = torch.tensor([indices[item] for item in given])

    def total(self, output: Any, batch: Batch) -> Tensor:
        """The sum over rows, whose gradient at each row is that row's own."""
        if self._fn is not None:
            values = self._fn(output)
            if not isinstance(values, Tensor) or not values.requires_grad:
                raise ArgumentError("`target` must compute a tensor from the output it is given.")
            return values.sum()
        scores = _per_class(output, batch)
        if self._classes is None:
            classes = scores.argmax(1).cpu()
        elif len(self._classes) == 1:
            classes = self._classes.expand(len(scores))
        else:
            classes = self._classes[list(batch.rows)]
        if classes.max() >= scores.shape[1]:
            raise ArgumentError(
                f"There is no class {position(int(classes.max()))}; "
                f"the model has {scores.shape[1]}."
            )
        self.chosen += classes.tolist()
        return scores.gather(1, classes.to(scores.device)[:, None]).sum()
