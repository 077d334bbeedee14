"""Recorded values by layer."""

from typing import Any


class Activations(dict[str, Any]):
    """Tensors of [row, ...] by layer, in call order. Padding is NaN."""

    row_names: list[str] | None = None
    tokens: list[list[str]] | None = None  # of each sentence, when tokens are not pooled away
