"""Attention rollout (Abnar and Zuidema, 2020)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...hooks.conform import as_result
from ...modules.layers import ROOT
from ...utils.errors import ArgumentError, listing, shape_text
from ...utils.rows import padding_value
from ...utils.tensors import widened
from ...values.results import with_labels


def attention_rollout(maps: Mapping[str, Any]) -> Tensor:
    """[row, query, key]: how much each position at the end draws on each at the start.

    >>> attention_rollout(attention_maps(gpt2, "The cat sat.")).shape
    torch.Size([1, 4, 4])

    Heads are averaged, and half of each layer is taken to be its skip connection.
    """
    if not isinstance(maps, Mapping) or not maps:
        raise ArgumentError("`maps` must hold one or more patterns, as attention_maps() gives.")
    patterns = [widened(as_result(own)) for own in maps.values()]
    shapes = {(len(own), *own.shape[2:]) for own in patterns}
    sides = {side for name in maps for side in (getattr(maps, "sides", None) or {}).get(name, ())}
    if len(shapes) > 1 or len(sides) > 1 or any(len(s) != 3 or s[1] != s[2] for s in shapes):
        found = listing(dict.fromkeys(shape_text(own.shape) for own in patterns), quote="")
        raise ArgumentError(
            f"Rollout needs the self-attention of one sequence, as [row, head, query, key], but "
            f"these are {found}{' and belong to several sequences' * (len(sides) > 1)}. Choose "
            "some of the layers, such as the encoder's."
        )
    absent = patterns[0][:, 0].isnan()
    rolled = unit = torch.eye(absent.shape[1], dtype=patterns[0].dtype)
    for pattern in patterns:
        step = pattern.mean(1).masked_fill(absent, 0) + unit
        rolled = step / step.sum(-1, keepdim=True) @ rolled
    return with_labels(
        torch.where(absent, padding_value(rolled.dtype), rolled),
        axis_names={ROOT: ("row", "query", "key")},
        row_names=getattr(maps, "row_names", None),
        token_columns=getattr(maps, "token_columns", None),
    )
