"""The five parts of an attention as 4-D tensors [row, head, ...], however the model holds them.

Fused attention never makes its weights. They are rebuilt from the kernel's arguments, and must
reproduce its output at a few queries. The model goes on with the kernel's own result unless the
weights are edited.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..modules.blame import hand_on
from ..utils import private
from ..utils.tensors import agree, laid_out_like, widened
from .names import ATTENTION_PARTS

_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_NOT_REPRODUCED = (
    "the rebuilt weights do not give the layer's own output; load the model with "
    '`attn_implementation = "eager"`'
)


class AttentionWatchers:
    """The watchers and editors of one attention, which are told of its parts. These want none."""

    rows: int | None  # of the pass

    def wants(self, part: str) -> bool:
        return False

    def edits(self, part: str) -> bool:
        return False

    def tell(self, part: str, tensor: Tensor) -> Tensor | None:
        """Show a part, and return the tensor that the model must go on with, if that matters."""
        return None

    def refuse(self, part: str, reason: str) -> None:
        """Say why a part cannot be had. A dry run ignores that, as the real run will be told."""


class HeadLayout(NamedTuple):
    """A conversion between the model's own leading dimensions and [row, head]."""

    leading: tuple[int, ...]
    rows: int

    @classmethod
    def of(cls, leading: tuple[int, ...], heads: int | None, rows: int | None) -> "HeadLayout":
        """Find the rows in the leading dimensions.

        A lone dimension holds each row's heads, of which there may be only one.
        """
        if len(leading) == 1 and heads and leading[0] % heads == 0:
            return cls(leading, leading[0] // heads)
        if len(leading) == 1 and rows and leading[0] % rows == 0:
            return cls(leading, rows)
        return cls(leading, leading[0] if leading else 1)

    def pass_on(self, watchers: AttentionWatchers, part: str, tensor: Tensor) -> Tensor | None:
        """Show a part to the watchers, and return any replacement in the model's own shape."""
        if not watchers.wants(part):
            return None
        matrix = tensor.shape[-2:]
        by_head = tensor.expand(*self.leading, *matrix).reshape(self.rows, -1, *matrix)
        new = watchers.tell(part, by_head)
        return None if new is None else new.reshape(*self.leading, *matrix)


def refuse_chunks(watchers: AttentionWatchers, leading: tuple[int, ...], value: Tensor) -> bool:
    """Refuse every part if the attention is within chunks of tokens, and return whether it is.

    Beyond rows and heads there may be only groups of heads, which share their values.
    """
    strides = value.expand(*leading, -1, -1).stride()
    in_chunks = len(leading) > 2 and value.shape[-3:-2] != (1,) and all(strides[1:-2])
    if in_chunks:
        for part in ATTENTION_PARTS:
            watchers.refuse(
                part, "it attends within chunks of the tokens; find_ops() has its steps"
            )
    return in_chunks


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or hasattr(tensor, "fake_mode") or private.in_transform())


def _triangle(bias: Any, device: torch.device) -> Tensor:
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    shift = keys - queries if bias.variant.name == "LOWER_RIGHT" else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(shift)


def _ungrouped(arguments: dict[str, Any], is_packed: bool) -> dict[str, Any]:
    """Return the arguments of a fused attention with keys and values for each head.

    A packed query has a group's heads as its tokens.
    """
    query, mask = arguments["query"], arguments.get("attn_mask")
    ungrouped = dict(arguments)
    if type(mask).__name__ == "CausalBias":  # it stands for a triangle, and holds no values
        ungrouped["attn_mask"] = mask = _triangle(mask, query.device)
    if is_packed:
        ungrouped["query"] = query.flatten(1, 2).unsqueeze(2)
        if mask is not None:
            ungrouped["attn_mask"] = mask.expand(*query.shape[:3], -1).flatten(1, 2).unsqueeze(2)
    for part in ("key", "value") if is_packed or arguments.get("enable_gqa") else ():
        ungrouped[part] = ungrouped[part].repeat_interleave(
            ungrouped["query"].shape[-3] // ungrouped[part].shape[-3], -3
        )
    return ungrouped


def _pattern(arguments: dict[str, Any]) -> Tensor:
    """Compute the attention weights that the fused kernel uses for these arguments."""
    query, key, mask = (
        widened(arguments["query"]),
        widened(arguments["key"]),
        arguments.get("attn_mask"),
    )
    scale = 1 / math.sqrt(query.shape[-1]) if arguments.get("scale") is None else arguments["scale"]
    scores = (query * scale) @ key.mT
    if arguments.get("is_causal"):
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill_(~allowed, -math.inf)
    if mask is None:
        return scores.softmax(-1).to(arguments["query"].dtype)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    # A query whose keys are all masked gets zeros.
    sees_nothing = (scores.amax(-1, keepdim=True) == -math.inf).expand_as(scores)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return weights.to(arguments["query"].dtype)


def _reproduces(pattern: Tensor, value: Tensor, result: Tensor) -> bool:
    """Return whether the pattern and the values give the kernel's result.

    A few queries are checked, which is enough to show a mask or a scale that was misread.
    """
    step = max((pattern.shape[-2] - 1) // 2, 1)
    with torch.no_grad():
        return agree(result[..., ::step, :], widened(pattern[..., ::step, :]) @ widened(value))


def fused(
    function: Callable[..., Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    watchers: AttentionWatchers,
    heads: int | None,
    is_packed: bool,
) -> Tensor:
    """Run `scaled_dot_product_attention`, and show its parts to the watchers.

    The kernel never makes the pattern, so that is rebuilt if it is wanted.
    """
    arguments = dict(zip(_FUSED_ARGUMENTS, args, strict=False)) | kwargs
    ungrouped = _ungrouped(arguments, is_packed)
    leading = torch.broadcast_shapes(*(ungrouped[part].shape[:-2] for part in _FUSED_ARGUMENTS[:3]))
    if refuse_chunks(watchers, tuple(leading), ungrouped["value"]):
        return hand_on(function, args, kwargs)
    layout = HeadLayout.of(tuple(leading), heads, watchers.rows)
    replacements = {
        part: layout.pass_on(watchers, part, ungrouped[part]) for part in _FUSED_ARGUMENTS[:3]
    }
    changed = {part: new for part, new in replacements.items() if new is not None}
    ungrouped |= changed
    original = hand_on(function, (), ungrouped) if changed else hand_on(function, args, kwargs)
    original = original.reshape(*leading, -1, original.shape[-1])
    result = original
    if watchers.wants("pattern"):
        pattern, dropout = _pattern(ungrouped), ungrouped.get("dropout_p", 0.0)
        if (
            not dropout
            and has_values(result)
            and not _reproduces(pattern, ungrouped["value"], result)
        ):
            watchers.refuse("pattern", _NOT_REPRODUCED)
        elif (new := layout.pass_on(watchers, "pattern", pattern)) is not None:
            result = F.dropout(new, dropout, bool(dropout)) @ ungrouped["value"]
            if not (dropout or watchers.edits("pattern")):  # only its gradient is wanted
                result = original.detach() + (result - result.detach())
    new = layout.pass_on(watchers, "heads", result)
    result = result if new is None else new
    result = result if result is original else laid_out_like(original, result)
    return result.reshape(*arguments["query"].shape[:-1], -1) if is_packed else result
