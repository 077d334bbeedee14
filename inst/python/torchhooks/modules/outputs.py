"""Finding the prediction in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..utils.errors import ShapeError
from ..utils.nested import Path, get_at, tensor_paths


def scores_path(output: Any) -> Path:
    """Of the tensor that stands for a model's prediction."""
    has_logits = isinstance(output, Mapping) and output.get("logits") is not None
    within = tensor_paths(output["logits"], ("logits",)) if has_logits else tensor_paths(output)
    for path, _ in within:
        return path
    raise ShapeError("The model's output holds no tensor.")


def scores_of(output: Any) -> Tensor:
    scores: Tensor = get_at(output, scores_path(output))
    return scores
