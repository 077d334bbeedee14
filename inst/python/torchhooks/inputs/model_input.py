"""`model_input`: what a model would be given, and the steps that led to it."""

import math
from typing import Any

import numpy as np

from ..hub.framing import WHOLE
from ..hub.pictures import pixels_in
from ..modules.call_stack import named_inputs
from ..modules.layers import ROOT
from ..modules.models import unwrap
from ..utils.errors import InputError
from ..utils.nested import Path, get_at, map_tensors, set_at, tensor_paths
from ..utils.random_state import kept_random_state
from ..utils.rows import KeyedRows
from ..utils.tensors import dense, shape_of
from ..utils.types import Input, Model
from ..values.axes import rows_first
from ..values.call_cache import one_call
from ..values.results import Activations, labelled, with_labels
from .choose import source_for
from .images import ImageSource
from .row_array import RowArray
from .sounds import SoundSource
from .source import Source

_SHOWN_ROWS, _THUMBNAIL, _WAVE_POINTS = 12, (256, 256), 600
_BATCH_SIZE = 32


def thumbnail(image: Any) -> np.ndarray:
    """Shrink a Pillow image, and return it as [height, width, channel] from 0 to 1."""
    small = image.convert("RGB")
    small.thumbnail(_THUMBNAIL)
    return np.asarray(small) / np.float32(255)


def _picture_preview(source: ImageSource, row: int) -> dict[str, Any]:
    image = source.image(row)
    pixels, box = pixels_in(source.pictures(image)), source.pictures.box(image.size)
    preview: dict[str, Any] = {"original": thumbnail(image), "box": np.array(box or WHOLE)}
    if pixels is not None:
        step = math.ceil(max(pixels.shape) / _THUMBNAIL[0])
        viewable = source.pictures.viewable(pixels[0])[:, ::step, ::step]
        preview["given"] = viewable.expand(3, -1, -1).permute(1, 2, 0).contiguous()
    return preview


def _sound_preview(source: SoundSource, row: int) -> dict[str, Any]:
    samples = source.samples(source.items[row])
    spans = np.array_split(samples, min(_WAVE_POINTS, len(samples)))
    envelope = np.array([(span.min(), span.max()) for span in spans])
    return {"envelope": envelope, "seconds": len(samples) / source.rate}


def _previews(source: Source) -> tuple[dict[str, Any], ...]:
    for member in getattr(source, "members", {ROOT: source}).values():
        rows = member.all_rows()[:_SHOWN_ROWS]
        if isinstance(member, ImageSource):
            return tuple(_picture_preview(member, row) for row in rows)
        if isinstance(member, SoundSource):
            return tuple(_sound_preview(member, row) for row in rows)
    return ()


def _arguments(source: Source, max_bytes: float | None) -> dict[Any, Any]:
    """Return the model's arguments for all rows, as one batch.

    Rows that differ in shape go into the model by themselves, and are padded here with NaN.
    """
    table: KeyedRows[Path] = KeyedRows(source.size, max_bytes, "Look at fewer rows.")
    inputs: dict[Any, Any] = {}
    for whole in source.batches(_BATCH_SIZE if source.is_made_by_row else None):
        groups = source.groups(whole.rows)
        for batch in [whole] if len(groups) == 1 else map(source.take, groups):
            inputs = named_inputs(unwrap(source.model), batch.args, batch.kwargs)
            by_row = {
                path: dense(tensor)
                for path, tensor in tensor_paths(inputs)
                if shape_of(tensor)[:1] == (len(batch.rows),)
            }
            table.write(batch.rows, by_row)
    if not inputs:
        raise InputError("`x` has no rows.")
    for path, tensor in table.result().items():
        inputs = set_at(inputs, path, tensor.movedim(0, source.row_dims.get(path, 0)))
    return inputs


def model_input(
    model: Model, x: Input, max_bytes: float | None = None, row_names: list[str] | None = None
) -> Activations:
    """Return what the model would be given for `x`, by the name of each argument.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.

    Returns:
        The arguments, as for one batch. The attribute `steps` has the steps that led to them, which
        printing shows too, and `previews` has the first pictures or sounds, made small.

    >>> model_input(gpt2, "The cat sat.")["input_ids"]
    tensor([[ 464, 3797, 3332,   13]])
    """
    source = source_for(model, x, row_names)
    with kept_random_state(), one_call():
        result = Activations({str(name): v for name, v in _arguments(source, max_bytes).items()})
        with_labels(result, steps=tuple(source.steps()), previews=_previews(source))
    if source.row_dims:
        result.axis_names = map_tensors(lambda tensor: rows_first(tensor.ndim), dict(result))
    for path, dim in source.row_dims.items():
        path = (str(path[0]), *path[1:])
        names = tuple("row" if axis == dim else None for axis in range(get_at(result, path).ndim))
        result.axis_names = set_at(result.axis_names, path, names)
    return labelled(result, [(source.labels, source.all_rows())])


def first_rows(model: Model, x: Input, rows: int) -> dict[str, Any]:
    """Return the kind of `x`, how it is prepared, and the arguments for a few of its rows."""
    source = source_for(model, x)
    kinds = {"sounds": isinstance(source, SoundSource), "texts": source.text is source}
    kinds["images"] = source.pictures is not None and not hasattr(source, "members")
    with kept_random_state(), one_call():
        batch = next(source.batches(rows if source.can_be_split else None))
        steps = source.steps()
    arguments = named_inputs(unwrap(source.model), batch.args, batch.kwargs)
    for path, dim in source.row_dims.items():
        arguments = set_at(arguments, path, RowArray(get_at(arguments, path), dim))
    return {
        "kind": next((kind for kind, holds in kinds.items() if holds), "arrays"),
        "size": source.size,
        "steps": steps,
        "input": arguments if batch.kwargs else list(arguments.values()),
    }
