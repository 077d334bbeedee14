"""The number to be explained for each row: a class's score, or a function of the output."""

import difflib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import ArgumentError, check_count, counted, listing, position, shape_text, warn
from ..core.models import as_module
from ..core.nested import get_at
from ..core.rows import take_rows
from ..hub.config import class_names
from ..inputs.batch import Batch
from ..values.masks import Positions
from ..values.value import Value
from .losses import scores_path
from .output import output_origin
from .scored_tokens import default_columns


def _index_of(label: str, labels: list[str] | None) -> int:
    """By the whole label, or by one of its comma-separated synonyms."""
    if labels is None:
        raise ArgumentError(
            f"The model has no class labels, so give '{label}' by its index. A token's index is "
            f"its id{f' plus {position(0)}' if position(0) else ''}."
        )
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


def _has_tokens(scores: Value) -> bool:
    if scores.tensor.ndim != 3 or not scores.has_rows or scores.by_row.hides_padding:
        return False
    return scores.by_row.axes[1] == "token" or (
        scores.by_row.axes[1] is None and scores.origin.has_sequences
    )


class Target:
    def __init__(self, target: Any, model: Any, rows: int | None, positions: Any = None) -> None:
        if callable(target) and positions is not None:
            raise ArgumentError("A `target` that is a function picks its own `positions`.")
        self.module = as_module(model)
        self._positions = None if positions is None else Positions(positions)
        self._warned = False
        self._fn = target if callable(target) else None
        self._classes: Tensor | None = None
        self.chosen: dict[int, int] = {}  # the class of each row so far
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

    def _warn_once(self, kind: str, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(kind, message)

    def _columns(self, scores: Value) -> list[list[int]]:
        if self._positions is not None:
            return self._positions.columns(
                scores.by_row.tokens_on(1), scores.layout, "in the output"
            )
        columns, doubt = default_columns(scores)
        if doubt:
            self._warn_once("positions", f"{doubt}. Choose the token with `positions`.")
        return columns

    def _per_class(self, output: Any, batch: Batch) -> tuple[Tensor, list[int]]:
        """The scores at each place where they are read, and the rows that those places are in."""
        path = scores_path(output)
        scores = Value(output_origin(batch), path, get_at(output, path))
        if _has_tokens(scores):
            columns = [list(dict.fromkeys(own)) for own in self._columns(scores)]
            rows = [row for row, own in enumerate(columns) for _ in own]
            return scores.by_row.tensor[rows, [column for own in columns for column in own]], rows
        shape = shape_text(scores.tensor.shape)
        if scores.tensor.ndim not in (1, 2) or len(scores.tensor) != len(batch.rows):
            raise ArgumentError(
                f"The output has shape {shape}, not one score per row and class. "
                "Give `target` as a function that returns one number per row."
            )
        if self._positions is not None:
            raise ArgumentError(f"The output has shape {shape}, with no tokens for `positions`.")
        return scores.tensor.reshape(len(batch.rows), -1), list(range(len(batch.rows)))

    def total(self, output: Any, batch: Batch) -> Tensor:
        """The sum over rows, whose gradient at each row is that row's own."""
        if self._fn is not None:
            values = self._fn(output)
            if not isinstance(values, Tensor) or not values.requires_grad:
                raise ArgumentError("`target` must compute a tensor from the output it is given.")
            if any(
                s.is_padded and values.shape[:2] == s.real.shape
                for s in batch.layout.sequences.values()
            ):
                self._warn_once(
                    "padding",
                    "`target` gave numbers for each token, and their sum includes the padding. "
                    "Return one number per row, or give a class as `target` with `positions`.",
                )
            elif values.numel() < len(batch.rows) and "Sum" not in type(values.grad_fn).__name__:
                self._warn_once(
                    "target",
                    f"`target` gave {counted(values.numel(), 'number')} for {len(batch.rows)} "
                    "rows. Unless that is a sum over them, a row's gradient depends on its batch. "
                    "Return one number per row.",
                )
            return values.sum()
        scores, places = self._per_class(output, batch)
        rows = [batch.rows[place] for place in places]
        if self._classes is None:
            classes = scores.argmax(1).cpu()
        elif len(self._classes) == 1:
            classes = self._classes.expand(len(scores))
        else:
            classes = take_rows(self._classes, rows)
        if classes.max() >= scores.shape[1]:
            raise ArgumentError(
                f"There is no class {position(int(classes.max()))}; "
                f"the model has {scores.shape[1]}."
            )
        self.chosen.update(zip(rows, classes.tolist(), strict=True))
        return scores.gather(1, classes.to(scores.device)[:, None]).sum()
