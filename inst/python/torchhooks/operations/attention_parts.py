"""One attention's five parts, each as [row, head, ., .], whatever form the model has them in."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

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


class AttentionWatchers(Protocol):
    """Those who watch or edit one attention."""

    rows: int | None  # of the pass

    def wants(self, part: str) -> bool: ...

    def edits(self, part: str) -> bool: ...

    def tell(self, part: str, tensor: Tensor) -> Tensor | None:
        """The tensor that the model must go on with, if it matters which."""

    def refuse(self, part: str, reason: str) -> None: ...


class Heads(NamedTuple):
    """Between the model's own leading dimensions and [row, head]."""

    leading: tuple[int, ...]
    rows: int

    @classmethod
    def of(cls, leading: tuple[int, ...], heads: int | None, rows: int | None) -> "Heads":
        """A lone dimension holds each row's heads, of which there may be only one."""
        if len(leading) == 1 and heads and leading[0] % heads == 0:
            return cls(leading, leading[0] // heads)
        folded = len(leading) == 1 and rows and leading[0] % rows == 0
        return cls(leading, rows if rows and folded else leading[0] if leading else 1)

    def pass_on(self, watchers: AttentionWatchers, part: str, tensor: Tensor) -> Tensor | None:
        if not watchers.wants(part):
            return None
        matrix = tensor.shape[-2:]
        told = tensor.expand(*self.leading, *matrix).reshape(self.rows, -1, *matrix)
        new = watchers.tell(part, told)
        return None if new is None else new.reshape(*self.leading, *matrix)


def refuse_chunks(watchers: AttentionWatchers, leading: tuple[int, ...], value: Tensor) -> bool:
    """Beyond rows and heads there may be only groups of heads, which share their values."""
    steps = value.expand(*leading, -1, -1).stride()
    if in_chunks := len(leading) > 2 and value.shape[-3:-2] != (1,) and all(steps[1:-2]):
        for part in ATTENTION_PARTS:
            watchers.refuse(
                part, "it attends within chunks of the tokens; find_ops() has its steps"
            )
    return in_chunks


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or hasattr(tensor, "fake_mode") or private.in_transform())


def _ungrouped(given: dict[str, Any], is_packed: bool) -> dict[str, Any]:
    """With keys and values for each head. A packed query has a group's heads as its tokens."""
    query, mask = given["query"], given.get("attn_mask")
    own = dict(given)
    if is_packed:
        own["query"] = query.flatten(1, 2).unsqueeze(2)
        if mask is not None:
            own["attn_mask"] = mask.expand(*query.shape[:3], -1).flatten(1, 2).unsqueeze(2)
    for part in ("key", "value") if is_packed or given.get("enable_gqa") else ():
        own[part] = own[part].repeat_interleave(own["query"].shape[-3] // own[part].shape[-3], -3)
    return own


def _pattern(given: dict[str, Any]) -> Tensor:
    query, key, mask = widened(given["query"]), widened(given["key"]), given.get("attn_mask")
    scale = 1 / math.sqrt(query.shape[-1]) if given.get("scale") is None else given["scale"]
    scores = (query * scale) @ key.mT
    if given.get("is_causal"):
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill_(~allowed, -math.inf)
    if mask is None:
        return scores.softmax(-1).to(given["query"].dtype)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = (scores.amax(-1, keepdim=True) == -math.inf).expand_as(scores)  # it gets zeros
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(given["query"].dtype)


def _reproduces(pattern: Tensor, value: Tensor, result: Tensor) -> bool:
    """At a few queries, which is enough to show a mask or a scale that was misread."""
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
    """`scaled_dot_product_attention`, whose kernel never makes the pattern."""
    given = dict(zip(_FUSED_ARGUMENTS, args, strict=False)) | kwargs
    own = _ungrouped(given, is_packed)
    leading = torch.broadcast_shapes(*(own[part].shape[:-2] for part in _FUSED_ARGUMENTS[:3]))
    if refuse_chunks(watchers, tuple(leading), own["value"]):
        return hand_on(function, args, kwargs)
    shaped = Heads.of(tuple(leading), heads, watchers.rows)
    told = {part: shaped.pass_on(watchers, part, own[part]) for part in _FUSED_ARGUMENTS[:3]}
    changed = {part: new for part, new in told.items() if new is not None}
    own |= changed
    original = hand_on(function, (), own) if changed else hand_on(function, args, kwargs)
    result = original = original.reshape(*leading, -1, original.shape[-1])
    if watchers.wants("pattern"):
        pattern, dropout = _pattern(own), own.get("dropout_p", 0.0)
        if not dropout and has_values(result) and not _reproduces(pattern, own["value"], result):
            watchers.refuse("pattern", _NOT_REPRODUCED)
        elif (new := shaped.pass_on(watchers, "pattern", pattern)) is not None:
            result = F.dropout(new, dropout, bool(dropout)) @ own["value"]
            if not (dropout or watchers.edits("pattern")):  # only its gradient is wanted
                result = original.detach() + (result - result.detach())
    new = shaped.pass_on(watchers, "heads", result)
    result = result if new is None else new
    result = result if result is original else laid_out_like(original, result)
    return result.reshape(*given["query"].shape[:-1], -1) if is_packed else result
