"""Finding the prediction in what a model returns."""

from collections.abc import Mapping

from torch import Tensor

from ..utils.errors import ShapeError
from ..utils.nested import Path, get_at, tensor_paths
from ..utils.types import Nested


def scores_path(output: Nested) -> Path:
    """Return the path of a model's prediction: its `logits`, or else its first tensor."""
    has_logits = isinstance(output, Mapping) and output.get("logits") is not None
    candidates = tensor_paths(output["logits"], ("logits",)) if has_logits else tensor_paths(output)
    for path, _ in candidates:
        return path
    raise ShapeError("The model's output holds no tensor.")


def scores_of(output: Nested) -> Tensor:
    """Return the tensor that stands for a model's prediction."""
    scores: Tensor = get_at(output, scores_path(output))
    return scores
