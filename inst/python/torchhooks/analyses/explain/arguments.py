"""The arguments of a model that hold its data, and the kind of data in each."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ...hub.tokenizer import Tokenizer, tokenizer_of
from ...inputs.batch import Batch
from ...inputs.sounds import SoundSource
from ...inputs.source import Source
from ...utils.errors import InputError
from ...utils.nested import Path, tensor_paths
from ...values.sequences import is_waveform

# Arguments with these names, such as masks, only say how the others are to be read.
_AUXILIARY = re.compile(r"(.*_)?(masks?|lengths?|labels|sizes|positions?)|.+_ids|decoder_.*")


def sound_in(source: Source) -> SoundSource | None:
    """Return the source of sounds that `source` is or contains, if there is one."""
    members = getattr(source, "members", {0: source}).values()
    return next((member for member in members if isinstance(member, SoundSource)), None)


def tokenizer_in(batch: Batch) -> Tokenizer | None:
    """Return the tokenizer of the batch's model, if it has one."""
    try:
        return tokenizer_of(batch.model)
    except InputError:
        return None


def _kind(source: Source, batch: Batch, path: Path, tensor: Tensor) -> str:
    if not tensor.is_floating_point() and tensor.ndim == 2 and batch.layout.sequence_of(path):
        return "text"
    if tensor.ndim == 4:
        return "picture" if tensor.is_floating_point() else "array"
    if is_waveform(path, tensor) or (sound_in(source) and tensor.is_floating_point()):
        return "sound"
    return "table" if tensor.ndim <= 2 else "array"


def _with_rows(batch: Batch) -> Iterator[tuple[Path, Tensor]]:
    """Yield the real-valued, non-empty arguments whose first axis is the batch's rows."""
    for path, tensor in tensor_paths(batch.layout.inputs):
        if tensor.shape[:1] == (len(batch.rows),) and tensor.numel() and not tensor.is_complex():
            yield path, tensor


def data_arguments(source: Source, batch: Batch) -> dict[Path, str]:
    """Return the kind of each argument that holds data, by its path.

    The kinds are "text", "picture", "sound", "table" and "array". Masks and a decoder's inputs are
    left out, unless there is nothing else.
    """
    layout = batch.layout
    if not layout.is_dense or layout.size != len(batch.rows):
        raise InputError("To be explained, `x` must be ordinary arrays with the rows first.")
    arguments = dict(_with_rows(batch))
    data = {
        path: tensor
        for path, tensor in arguments.items()
        if path[-1] == "input_ids"
        or not (tensor.dtype == torch.bool or _AUXILIARY.fullmatch(str(path[-1])))
    }
    data = data or arguments
    return {path: _kind(source, batch, path, tensor) for path, tensor in data.items()}
