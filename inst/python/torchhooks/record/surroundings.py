"""What the calls around a layer say about its rows: how many, which axis, and the padding."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core.models import unwrap
from ..core.nested import first_tensor
from ..core.stack import enclosing_calls
from ..core.tensors import shape_of

_OTHER_MASK = re.compile(r"(.*pad.*_|token_|input_)?masks?")

Calls = list[tuple[nn.Module, dict[Any, Any]]]


class Surroundings(NamedTuple):
    rows: int | None  # of the model's input, if that is batch-first
    sequence_first: bool
    masks: list[Tensor]  # [row, token], true for real tokens; the layer's own sequence first
    unread_masks: dict[str, Tensor]  # the model's own, under names that we do not know
    image: tuple[int, ...] = ()  # the height and width of the model's input, if that is pictures


def _says_batch_first(module: Any) -> bool | None:
    if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
        module = module.layers[0]
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        module = module.self_attn
    says = vars(module).get("batch_first")
    return says if isinstance(says, bool) else None


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _masks_given(inputs: dict[Any, Any]) -> Iterator[Tensor]:
    own = [inputs.get(name) for name in ("src_key_padding_mask", "tgt_key_padding_mask")]
    if inputs.get("query") is inputs.get("key"):
        own.append(inputs.get("key_padding_mask"))
    yield from (mask == 0 for mask in own if mask is not None and _is_matrix(mask))
    if _is_matrix(inputs.get("attention_mask")):
        yield inputs["attention_mask"] != 0
    elif _is_matrix(inputs.get("input_ids")):
        yield torch.ones_like(inputs["input_ids"], dtype=torch.bool)
    if _is_matrix(inputs.get("encoder_attention_mask")) and "input_ids" in inputs:
        yield inputs["encoder_attention_mask"] != 0  # cross-attention keys follow the encoder


def _nearest_masks(calls: Calls) -> list[Tensor]:
    for _, inputs in calls:
        masks = list(_masks_given(inputs))
        if masks or "pixel_values" in inputs or isinstance(inputs.get("tgt"), Tensor):
            return masks
    return []


def _rows(module: nn.Module, inputs: dict[Any, Any]) -> int | None:
    given = next((value for value in inputs.values() if first_tensor(value) is not None), None)
    if isinstance(given, PackedSequence):
        return int(given.batch_sizes[0])
    tensor = first_tensor(given)
    axis = int(_says_batch_first(module) is False)
    return shape_of(tensor)[axis] if tensor is not None and tensor.ndim > axis else None


def _image(inputs: dict[Any, Any]) -> tuple[int, ...]:
    given = first_tensor(inputs)
    shape = () if given is None else shape_of(given)
    return shape[2:] if len(shape) == 4 and shape[1] in (1, 3) else ()


def surroundings(model: nn.Module | None) -> Surroundings:
    """For the layer that is being called now, inside `model` if that is known."""
    calls = [(unwrap(module), inputs) for module, inputs in enclosing_calls()]
    if not calls:
        return Surroundings(None, False, [], {})
    root = next(
        (call for call in calls if model is not None and call[0] is unwrap(model)), calls[-1]
    )
    orders = (_says_batch_first(module) for module, _ in calls)
    batch_first = next((order for order in orders if order is not None), True)
    masks = _nearest_masks(calls)
    others = {n: v for n, v in root[1].items() if _OTHER_MASK.fullmatch(str(n)) and _is_matrix(v)}
    unread = {} if masks else others
    return Surroundings(_rows(*root), not batch_first, masks, unread, _image(root[1]))
