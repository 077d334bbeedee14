"""Attention rollout (Abnar and Zuidema, 2020)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...hooks.conform import as_result
from ...modules.layers import ROOT
from ...utils.errors import ArgumentError, listing, shape_text
from ...utils.rows import padding_value
from ...utils.tensors import widened
from ...utils.types import ArrayLike
from ...values.results import with_labels


def attention_rollout(maps: Mapping[str, ArrayLike]) -> Tensor:
    """Return how much each position after the last layer draws on each before the first.

    Heads are averaged, and half of each layer is taken to be its skip connection.

    Args:
        maps: A result of `attention_maps`, or some of its layers. They must be the self-attention
            of one sequence, so of an encoder-decoder take the encoder's.

    Returns:
        A tensor of [row, query, key], with NaN for padding.

    >>> attention_rollout(attention_maps(gpt2, "The cat sat.")).shape
    torch.Size([1, 4, 4])
    """
    if not isinstance(maps, Mapping) or not maps:
        raise ArgumentError("`maps` must hold one or more patterns, as attention_maps() gives.")
    patterns = [widened(as_result(weights)).cpu() for weights in maps.values()]
    shapes = {(len(weights), *weights.shape[2:]) for weights in patterns}
    sides = {side for name in maps for side in (getattr(maps, "sides", None) or {}).get(name, ())}
    if len(shapes) > 1 or len(sides) > 1 or any(len(s) != 3 or s[1] != s[2] for s in shapes):
        listed = listing(dict.fromkeys(shape_text(pattern.shape) for pattern in patterns), quote="")
        several = " and belong to several sequences" if len(sides) > 1 else ""
        raise ArgumentError(
            f"Rollout needs the self-attention of one sequence, as [row, head, query, key], but "
            f"these are {listed}{several}. Choose some of the layers, such as the encoder's."
        )
    is_padding = patterns[0][:, 0].isnan()
    rolled = identity = torch.eye(is_padding.shape[1], dtype=patterns[0].dtype)
    for pattern in patterns:
        step = pattern.mean(1).masked_fill(is_padding, 0) + identity
        rolled = step / step.sum(-1, keepdim=True) @ rolled
    return with_labels(
        torch.where(is_padding, padding_value(rolled.dtype), rolled),
        axis_names={ROOT: ("row", "query", "key")},
        row_names=getattr(maps, "row_names", None),
        token_columns=getattr(maps, "token_columns", None),
    )
