"""From a layer's value to rows: choose the tensor, find the batch axis, mark padding, pool."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core.errors import CaptureError, check_choice, check_count, position, shape_text, warn
from ..core.images import channel_axis
from ..core.layers import per_layer
from ..core.nested import Path, element_path, get_at
from ..core.padding import is_padding, padding_value, unpack
from ..core.tensors import dense, widened
from ..hooks.call import Call
from ..hooks.conform import as_result
from .pooling import OTHER_POOLS, TOKEN_POOLS
from .surroundings import Surroundings


class RowReader:
    """Each option is one value for all layers, or a mapping by layer."""

    def __init__(self, layers: Iterable[str], pool: Any, element: Any, batch_dim: Any) -> None:
        self.pools = per_layer(pool, layers)
        self.elements = per_layer(element, layers)
        self.batch_dims = per_layer(batch_dim, layers)
        self._mentioned: set[str] = set()
        for layer in layers:
            if self.pools[layer] is not None and not callable(self.pools[layer]):
                check_choice(self.pools[layer], "pool", OTHER_POOLS | TOKEN_POOLS)
            if self.batch_dims[layer] is not None:
                self.batch_dims[layer] = check_count(self.batch_dims[layer], "batch_dim", 0)

    @property
    def ignores_padding(self) -> bool:
        return all(isinstance(pool, str) and pool in TOKEN_POOLS for pool in self.pools.values())

    def read(self, call: Call, value: Any, around: Surroundings, rows: int | None = None) -> Tensor:
        """[row, ...], which may share the layer's memory. `rows` is their number, if certain."""
        path = element_path(value, self.elements[call.layer], call.layer)
        holder, tensor = get_at(value, path[:-1]), get_at(value, path)
        if isinstance(holder, PackedSequence) or tensor.is_nested:
            packed = isinstance(holder, PackedSequence)
            tensor = unpack(holder._replace(data=dense(tensor))) if packed else dense(tensor)
            steps = tensor.flatten(2)[..., 0] if tensor.ndim > 2 else tensor
            masks = [~is_padding(steps)]
        else:
            tensor = dense(tensor)
            tensor = tensor.movedim(self._batch_axis(call, path, tensor, around, rows), 0)
            masks = around.masks
            self._mention_masks(call.layer, tensor, around.unread_masks)
            self._mention_channels(call.layer, tensor, around.image)
        return self._pooled(call.layer, widened(tensor), masks)

    def _warn_once(self, layer: str, kind: str, message: str) -> None:
        if layer not in self._mentioned:
            self._mentioned.add(layer)
            warn(kind, message)

    def _mention_masks(self, layer: str, tensor: Tensor, unread: dict[str, Tensor]) -> None:
        """Such a mask may mark either the padding or the tokens, so guessing could be wrong."""
        pool = self.pools[layer]
        if not isinstance(pool, str) or pool not in TOKEN_POOLS:
            return
        for name, mask in unread.items():
            if tensor.ndim > 2 and mask.shape == tensor.shape[:2] and mask.any() and not mask.all():
                self._warn_once(
                    layer,
                    "unknown_mask",
                    f"'{pool}' of layer '{layer}' includes any padding, as it cannot tell what the "
                    f"argument `{name}` marks. Name it `attention_mask` (1 for a token) or "
                    "`src_key_padding_mask` (true for padding), or use a function as `pool`.",
                )

    def _mention_channels(self, layer: str, tensor: Tensor, image: tuple[int, ...]) -> None:
        pool = self.pools[layer]
        if not image or not isinstance(pool, str) or pool == "flatten":
            return
        axis, kept = channel_axis(tensor.shape, image), 3 if pool in TOKEN_POOLS else 1
        if axis is not None and axis != kept:
            family = "token" if axis == 3 else "spatial"
            self._warn_once(
                layer,
                "pool",
                f"'{pool}' of layer '{layer}' keeps dimension {position(kept)}, but in "
                f"{shape_text(tensor.shape)} the channels seem to be dimension {position(axis)}. "
                f"To keep those, use '{family}_mean' or '{family}_max'.",
            )

    def _batch_axis(
        self, call: Call, path: Path, tensor: Tensor, around: Surroundings, rows: int | None
    ) -> int:
        axis = self.batch_dims[call.layer]
        if axis is None:
            axis = _declared_axis(call.module, path, tensor, around.sequence_first)
            rows = rows or (around.rows if axis == 0 else None)
        if axis >= tensor.ndim or rows not in (None, tensor.shape[axis]):
            raise CaptureError(
                f"Layer '{call.layer}' gave shape {shape_text(tensor.shape)}, whose dimension "
                f"{position(axis)} is not the batch{f' of {rows} rows' if rows else ''}. Say which "
                "dimension is with `batch_dim`, or leave the layer out.",
                call.layer,
            )
        return int(axis)

    def _pooled(self, layer: str, tensor: Tensor, masks: list[Tensor]) -> Tensor:
        pool = self.pools[layer]
        if callable(pool):
            marked = _marked(tensor, _mask_for(tensor, masks))
            # Contiguous, so that view() works whichever layout the model ran in.
            pooled = dense(as_result(pool(marked.clone(memory_format=torch.contiguous_format))))
            if len(tensor) == 1 and pooled.ndim == 1 and len(pooled) > 1:
                pooled = pooled[None]  # as when R drops a dimension of length one
            if pooled.shape[:1] != tensor.shape[:1]:
                raise CaptureError(
                    f"`pool` turned {len(tensor)} rows of layer '{layer}' into shape "
                    f"{shape_text(pooled.shape)}; it must keep the rows first.",
                    layer,
                )
            return widened(pooled)
        if tensor.ndim <= 2:
            return tensor
        real = _mask_for(tensor, masks)
        if pool is not None and not tensor.is_floating_point():
            tensor = tensor.double()
        if pool in TOKEN_POOLS:
            if real is None and masks and not masks[0].all() and not _fits(tensor, masks):
                raise CaptureError(
                    f"Layer '{layer}' gave shape {shape_text(tensor.shape)}, which the padding "
                    f"mask ({shape_text(masks[0].shape)}) does not fit, so '{pool}' would pool the "
                    "padding too. Use a function as `pool`, or batches without padding.",
                    layer,
                )
            return TOKEN_POOLS[pool](tensor.flatten(1, -2), real)
        if pool in (None, "flatten"):
            tensor = _marked(tensor, real)
        elif any(mask.shape == tensor.shape[:2] for mask in masks) and tensor.ndim == 3:
            self._warn_once(
                layer,
                "pool",
                f"'{pool}' of layer '{layer}' keeps dimension {position(1)}, which looks like the "
                "tokens. To pool over tokens, use 'token_mean' or 'token_max'.",
            )
        return tensor if pool is None else OTHER_POOLS[pool](tensor)


def _marked(tensor: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return tensor
    marker = padding_value(tensor.dtype).to(tensor.device)
    return torch.where(real[..., None], tensor.to(marker.dtype), marker)


def _declared_axis(module: nn.Module, path: Path, tensor: Tensor, sequence_first: bool) -> int:
    if isinstance(module, nn.RNNBase) and path[:1] in ((1,), ("hx",)):
        return 1  # hidden states ignore batch_first
    if isinstance(module, nn.MultiheadAttention) and path == (1,):
        return 0  # and so do attention weights
    return int(sequence_first and tensor.ndim >= 3)


def _fits(tensor: Tensor, masks: list[Tensor]) -> list[Tensor]:
    if tensor.ndim != 3:
        return []
    exact = [mask for mask in masks if mask.shape == tensor.shape[:2]]
    # One token per row is a real one: a summary, or the newest when decoding with a cache.
    return exact or [torch.ones(len(tensor), 1, dtype=torch.bool)] * (tensor.shape[1] == 1)


def _mask_for(tensor: Tensor, masks: list[Tensor]) -> Tensor | None:
    """The mask of real tokens, if there is padding."""
    fitting = _fits(tensor, masks)
    return fitting[0].to(tensor.device) if fitting and not fitting[0].all() else None
