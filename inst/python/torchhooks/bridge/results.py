"""The one way by which results cross to R, and by which their labels come back."""

from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..utils.nested import children
from ..utils.tensors import to_tensor
from ..utils.types import Nested
from ..values.results import Activations, Table, labels_of
from ..values.tokens import NUMBERS, text_columns
from .arrays import with_padding
from .encode import SCALARS, Column


def _is_result(value: object) -> TypeGuard[Activations | Table[Any] | Tensor]:
    is_labelled_tensor = isinstance(value, Tensor) and "axis_names" in vars(value)
    return is_labelled_tensor or isinstance(value, Activations | Table)


def as_vectors(value: object) -> Any:
    """Turn each list of scalars in a nested value into one R vector.

    A dictionary by row becomes two vectors, `row` and `value`.
    """
    if isinstance(value, dict) and value and all(isinstance(key, int) for key in value):
        return {"row": Column(list(value)), "value": Column(list(value.values()))}
    if isinstance(value, dict):
        return {name: as_vectors(member) for name, member in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if all(member is None or isinstance(member, SCALARS) for member in value):
        return Column(value)
    return [as_vectors(member) for member in value]


def axes_for_r(axes: Nested) -> Any:
    """Turn each tuple of axis names into a vector, in whatever lists and dictionaries it is."""
    if isinstance(axes, dict):
        return {key: axes_for_r(member) for key, member in axes.items()}
    if isinstance(axes, list):
        return [axes_for_r(member) for member in axes]
    return None if axes is None else Column(axes)


def _column(name: str, cells: list[Any]) -> Any:
    if name == "other_shapes":
        return [list(map(torch.Size, shapes)) for shapes in cells]
    if name.endswith("shape") and not any(isinstance(cell, str) for cell in cells):
        return [None if shape is None else torch.Size(shape) for shape in cells]
    return as_vectors(cells)


def for_r(returned: object) -> Any:
    """Put a result, or each result in a container, into R's form. Anything else goes as it is."""
    if _is_result(returned):
        return with_its_labels(returned)
    members = children(returned) or {}
    has_results = any(map(_is_result, members.values()))
    return {name: for_r(member) for name, member in members.items()} if has_results else returned


def with_its_labels(result: Activations | Table[Any] | Tensor) -> dict[str, Any]:
    """Return the result's `values`, which for a table are its columns, beside all its labels."""
    labels = labels_of(result)
    axes = axes_for_r(labels.pop("axis_names", None))
    labels["cell_axes"] = axes_for_r(labels.get("cell_axes"))
    labels.pop("given", None)  # R keeps its own form of a baseline
    if isinstance(result, Activations):  # R makes its own lists of tokens from their table
        labels["tokens"] = labels["tokens"] is not None
    values: object = result
    if isinstance(result, Table):
        values = {name: _column(name, cells) for name, cells in result.to_dict().items()}
    return {"values": values, "axis_names": axes, **as_vectors(labels)}


def from_r(argument: object) -> Any:
    """Rebuild the result that R's `as_labelled()` took apart. Other arguments go as they are."""
    if not isinstance(argument, dict) or ".values" not in argument:
        return argument
    result, labels = Activations(argument[".values"]), argument[".labels"] or {}
    for name, value in result.items():
        result[name] = with_padding(value) if isinstance(value, np.ndarray) else value
    result.sides = labels.get("sides")
    axes = labels.get("axes") or {}
    result.axis_names = {layer: tuple(n or None for n in names) for layer, names in axes.items()}
    result.own_tokens = labels.get("own_tokens") or ()
    result.patch_grids = labels.get("patch_grids") or None
    result.files = labels.get("files") or None
    skipped = zip(labels.get("skipped") or (), labels.get("reasons") or (), strict=True)
    result.skipped = dict(skipped) or None
    if tokens := labels.get("tokens"):
        numbers = {name: to_tensor(tokens[name], torch.int64) for name in NUMBERS}
        result.token_columns = numbers | {name: list(tokens[name]) for name in text_columns(tokens)}
    return result
