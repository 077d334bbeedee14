"""Keeping the padding that this package adds away from users' functions.

Such a function is called on the padded batch, and then once for each length, on values that are cut
to that many tokens. Those keep all their rows, since the function may have data for each row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.blame import is_out_of_memory
from ..core.errors import ShapeError, warn
from ..core.nested import Path, set_at, tensors
from ..operations.parts import laid_out_like
from ..values.flow import is_followable
from ..values.layout import Layout
from ..values.value import Value


def has_our_padding(layout: Layout | None) -> bool:
    is_ours = layout is not None and layout.labels.has_our_padding
    return bool(layout and is_ours and any(s.is_padded for s in layout.sequences.values()))


def _rows_by_length(layout: Layout) -> list[list[int]]:
    masks = torch.cat([sequence.real for sequence in layout.sequences.values()], 1).cpu().numpy()
    groups: dict[bytes, list[int]] = {}
    for row, mask in enumerate(masks):
        groups.setdefault(mask.tobytes(), []).append(row)
    return list(groups.values())


def _cut(value: Value, row: int) -> Tensor:
    """With only those tokens that are real in one row."""
    tensor = value.tensor
    by_row = tensor if value.is_shared else value.arrange(tensor, len(value.by_row.tensor))
    return value.restore(value.by_row.at_tokens_of(row, by_row))


def spliced(value: Value, whole: Tensor, part: Tensor, rows: list[int]) -> Tensor:
    """`whole` is laid out as the value, and gets the real positions of some rows from `part`."""
    if not (is_followable(whole) and value.has_rows):
        return whole
    if whole.shape != value.tensor.shape or part.shape != _cut(value, rows[0]).shape:
        raise ShapeError("its result has another shape than its input")
    size, real = len(value.by_row.tensor), value.by_row.real()
    target, source = (value.arrange(tensor, size) for tensor in (whole, part))
    chosen = torch.zeros((size, *[1] * (target.ndim - 1)), dtype=torch.bool, device=whole.device)
    chosen[rows] = True
    joined = target.masked_scatter(chosen if real is None else chosen & real, source[rows])
    return laid_out_like(whole, value.restore(joined))


def by_length(
    what: str,
    whole: Any,
    values: dict[Path, Value],
    function: Callable[[Any, list[int]], Any],
    merge: Callable[[Any, Any, list[int]], Any],
    start: Any,
) -> Any:
    """Merge into `start` what `function` gives for the rows of each length; None if it cannot.

    `values` are the tensors in `whole`, which is the function's argument.
    """
    padded = {p: v for p, v in values.items() if is_followable(v.tensor) and v.real() is not None}
    layout = next((value.layout for value in padded.values()), None)
    if layout is None:
        return None

    def call(rows: list[int], change: Callable[[Value], Tensor]) -> Any:
        given = whole
        for path, value in padded.items():
            given = set_at(given, path, change(value))
        return function(given, rows)

    try:
        for rows in _rows_by_length(layout):
            start = merge(start, call(rows, partial(_cut, row=rows[0])), rows)
        return start
    except Exception as error:  # it was written for the padded shape, and may know of the padding
        if is_out_of_memory(error):
            raise
        cause = error
    masks: Any = {value.tensor.shape: value.real() for value in padded.values()}
    found = tensors(call(list(range(len(layout.rows))), _with_nan_as_padding))
    if any((tensor.isnan() & masks.get(tensor.shape, True)).any() for tensor in found):
        warn(
            "padding",
            f"{what} reads the padding of shorter texts, and fails without it ({cause}). So a "
            "row's result may depend on the other rows. Use `batch_size = 1`.",
        )
    return None


def _with_nan_as_padding(value: Value) -> Tensor:
    tensor, real = value.tensor, value.real()
    return (
        tensor if real is None or not tensor.is_floating_point() else tensor.where(real, torch.nan)
    )
