"""A result's row names, axes and tokens, on their way to R and back."""

from typing import Any

import torch

from ..utils.tensors import to_tensor
from ..values.results import Activations
from ..values.tokens import NUMBERS, TokenColumns
from .encode import Column


def axes_for_r(axes: Any) -> Any:
    if isinstance(axes, dict):
        return {key: axes_for_r(member) for key, member in axes.items()}
    if isinstance(axes, list):
        return [axes_for_r(member) for member in axes]
    return None if axes is None else Column(axes)


def tokens_for_r(columns: TokenColumns) -> dict[str, Any]:
    """R numbers them from 1 itself."""
    return columns | {"token": Column(columns["token"])}


def for_r(result: Activations) -> dict[str, Any]:
    others, skipped = result.other_row_names or {}, result.skipped or None
    return {
        "values": result,
        "row_names": result.row_names and Column(result.row_names),
        "other_row_names": {layer: names and Column(names) for layer, names in others.items()},
        "axes": axes_for_r(result.axis_names),
        "tokens": result.token_columns and tokens_for_r(result.token_columns),
        "labels_tokens": result.tokens is not None,
        "skipped": skipped
        and {"row": Column(list(skipped)), "why": Column(list(skipped.values()))},
        "files": result.files and Column(result.files),
        "patch_grids": {n: Column(grid) for n, grid in (result.patch_grids or {}).items()} or None,
        "own_tokens": Column(list(result.own_tokens)),
    }


def from_r(values: dict[str, Any], labelled: dict[str, Any] | None) -> Activations:
    result, given = Activations(values), labelled or {}
    axes = given.get("axes") or {}
    result.axis_names = {layer: tuple(name or None for name in own) for layer, own in axes.items()}
    result.own_tokens = given.get("own_tokens") or ()
    result.patch_grids = given.get("patch_grids") or None
    result.files = given.get("files") or None
    if tokens := given.get("tokens"):
        numbers = {name: to_tensor(tokens[name], torch.int64) for name in NUMBERS}
        result.token_columns = numbers | {"token": list(tokens["token"])}
    return result
