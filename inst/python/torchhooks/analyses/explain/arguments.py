"""The arguments of a model that hold its data, and the kind of data and the axes of each."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inputs.sounds import SoundSource
from ...inputs.source import Source
from ...inspection.infer_axes import infer_axes
from ...modules.layers import ROOT
from ...utils.errors import InputError
from ...utils.nested import Path, get_at, tensor_paths
from ...values.address import Key, Site
from ...values.axes import Names
from ...values.layout import Layout
from ...values.origin import Origin
from ...values.sequences import is_waveform
from ...values.value import LayerTensor

# Arguments with these names, such as masks, only say how the others are to be read.
_AUXILIARY = re.compile(r"(.*_)?(masks?|lengths?|labels|sizes|positions?)|.+_ids|decoder_.*")
_WHOLE_AXES = ("channel", "feature")


def sound_in(source: Source) -> SoundSource | None:
    """Return the source of sounds that `source` is or contains, if there is one."""
    members = getattr(source, "members", {0: source}).values()
    return next((member for member in members if isinstance(member, SoundSource)), None)


def _kind(source: Source, batch: Batch, path: Path, tensor: Tensor) -> str:
    if not tensor.is_floating_point() and tensor.ndim == 2 and batch.layout.sequence_of(path):
        return "text"
    if tensor.ndim == 4:
        return "picture" if tensor.is_floating_point() else "array"
    if is_waveform(path, tensor) or (sound_in(source) and tensor.is_floating_point()):
        return "sound"
    return "table" if tensor.ndim <= 2 else "array"


def data_arguments(source: Source, batch: Batch) -> dict[Path, str]:
    """Return the kind of each argument that holds data, by its path.

    The kinds are "text", "picture", "sound", "table" and "array". Masks and a decoder's inputs are
    left out, unless there is nothing else.
    """
    layout = batch.layout
    if not layout.is_dense or layout.size != len(batch.rows):
        raise InputError("To be explained, `x` must be ordinary arrays with the rows first.")
    arguments = {
        path: tensor
        for path, tensor in tensor_paths(layout.inputs)
        if tensor.shape[:1] == (layout.size,) and tensor.numel() and not tensor.is_complex()
    }
    data = {
        path: tensor
        for path, tensor in arguments.items()
        if path[-1] == "input_ids"
        or not (tensor.dtype == torch.bool or _AUXILIARY.fullmatch(str(path[-1])))
    }
    data = data or arguments
    return {path: _kind(source, batch, path, tensor) for path, tensor in data.items()}


def channel_axis(axes: Names, shape: Sequence[int]) -> int | None:
    """Return the axis of [row, ...] that a window takes whole and a map sums over.

    A lone channel has no name, as a dry run cannot follow an axis of size one.
    """
    named = (place for place, name in enumerate(axes) if name in _WHOLE_AXES)
    lone = (place for place, name in enumerate(axes) if name is None and shape[place] == 1)
    usual = 1 if len(axes) > 3 and axes[1] is None else None
    return next(named, next(lone, usual))


def argument_axes(batch: Batch, path: Path) -> Names:
    """Name an argument's axes, judging by the layers that it reaches."""
    origin = Origin(Key(Site(ROOT), 0), batch.model, batch.layout, on_input=True)
    dim = batch.layout.row_dims.get(path, 0)
    axes = infer_axes(LayerTensor(origin, path, batch.argument(path).movedim(0, dim)), dim).axes
    return (axes[dim], *axes[:dim], *axes[dim + 1 :])


def real_places(layout: Layout, path: Path) -> Tensor | None:
    """Return a mask that is false at an argument's padding, or None if it has no padding.

    The mask broadcasts against the argument.
    """
    name = layout.sequence_of(path)
    if name is None or not layout.sequences[name].is_padded:
        return None
    real = layout.sequences[name].current
    return real.reshape(*real.shape, *[1] * (get_at(layout.inputs, path).ndim - 2))


def picture_in(batch: Batch, path: Path) -> Tensor:
    """Return an argument of rank 4 as [row, channel, height, width]."""
    pixels = batch.argument(path)
    return pixels.movedim(channel_axis(argument_axes(batch, path), pixels.shape) or 1, 1)
