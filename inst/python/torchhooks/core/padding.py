"""Rows of unequal length: marking, joining and skipping their padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from .errors import CaptureError

# Padding is a NaN with a payload of its own, so that a NaN the layer computed stays distinct.
_PADDING = torch.tensor(0x7FC007A2, dtype=torch.int32, device="cpu").view(torch.float32)


def padding_value(dtype: torch.dtype) -> Tensor:
    """The padding marker, in the narrowest type that holds both it and `dtype`."""
    narrow = dtype.is_floating_point and dtype != torch.float64
    return _PADDING if narrow else _PADDING.double()


def is_padding(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.float64):
        return torch.zeros_like(tensor, dtype=torch.bool)
    bits = torch.int32 if tensor.dtype == torch.float32 else torch.int64
    return tensor.view(bits) == padding_value(tensor.dtype).view(bits).item()


def padded(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return padding_value(dtype).expand(*shape).clone(memory_format=torch.contiguous_format)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)


def join_rows(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first dimension, padding the others to their longest."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(list(batches))
    if len({batch.ndim for batch in batches}) > 1:
        raise CaptureError("Batches with different numbers of dimensions cannot be joined.")
    widest = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches), strict=True)]
    joined = padded([sum(map(len, batches)), *widest], batches[0].dtype).to(batches[0].device)
    for rows, batch in zip(joined.split([len(b) for b in batches]), batches, strict=True):
        rows[corner(batch.shape)] = batch
    return joined


def unpack(sequence: PackedSequence) -> Tensor:
    """A packed sequence as [row, step, ...], padded."""
    return join_rows([row[None] for row in unpack_sequence(sequence)])


def last_token(tokens: Tensor, real: Tensor | None) -> Tensor:
    """Each row's last real position. `real` is [row, token], and None without padding."""
    if real is None:
        return tokens[:, -1]
    return tokens[range(len(tokens)), real.shape[1] - 1 - real.flip(1).int().argmax(1)]
