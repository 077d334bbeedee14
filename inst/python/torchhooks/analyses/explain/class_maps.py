"""Class activation maps, for the feature maps or patch tokens of signals, pictures and volumes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.patch_grid import Grid, Size
from ...modules.layers import ROOT
from ...modules.models import as_module
from ...run.loop import Loop
from ...run.target_gradients import TargetGradients
from ...utils.errors import (
    ArgumentError,
    InputError,
    check_choice,
    check_count,
    listing,
    shape_text,
    warn,
)
from ...utils.nested import Path
from ...values.axes import spatial_names
from ...values.keyed_rows import KeyedRows
from ...values.results import with_labels
from ...values.selection import Selection, select_layers
from .arguments import data_arguments
from .onto_input import OntoInput
from .predicted import Predicted
from .subject import real_places

_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}

# What multiplies the values, from their gradients [row, channel, ...].
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "gradcam": lambda slopes: slopes.mean(tuple(range(2, slopes.ndim)), keepdim=True),
    "hirescam": lambda slopes: slopes,
    "layercam": torch.relu,
}


def _explained_argument(source: Source, batch: Batch) -> Path:
    data = {path: batch.argument(path) for path in data_arguments(source, batch)}
    fitting = [path for path, own in data.items() if own.is_floating_point() or own.ndim > 3]
    if not fitting:
        raise InputError("Grad-CAM needs images, signals or volumes. For texts, use attribution().")
    return max(fitting, key=lambda path: data[path].ndim)


def _heat(maps: Tensor, weights: Tensor, size: Size) -> Tensor:
    coarse = (maps * weights).sum(1, keepdim=True).relu()
    fine = F.interpolate(coarse, size, mode=_MODES[len(size)], align_corners=False)[:, 0].cpu()
    peak = fine.amax(tuple(range(1, fine.ndim)), keepdim=True)
    return fine / peak.masked_fill(peak == 0, 1)


class _Maps(TargetGradients):
    keeps_values = True

    def __init__(
        self,
        layer: Selection,
        target: Predicted,
        source: Source,
        method: str,
        max_bytes: float | None,
    ) -> None:
        super().__init__(layer, target)
        self._source, self._weights = source, _WEIGHTS[method]
        self.guessed: Grid | None = None
        self.table: KeyedRows[str] = KeyedRows(
            source.size, max_bytes, "Explain fewer rows at a time."
        )
        self.responded = False

    def run(self, batch: Batch) -> None:
        path = _explained_argument(self._source, batch)
        found = list(self.explain(batch.copy()))
        if len(found) > 1:
            names = self.names()
            calls = listing(names[each.gradient.key] for each in found)
            raise ArgumentError(f"`layer` must name one call; it could be {calls}.")
        if not found:
            self.report_silent()
            raise ArgumentError("`layer` must be called, and bear on the target, in every batch.")
        gradient, value, _ = found[0]
        assert value is not None
        onto = OntoInput(batch, path)
        maps, slopes = (onto.maps(gradient, tensor) for tensor in (value, gradient.tensor))
        self.guessed = self.guessed or onto.guessed
        self.responded |= bool(slopes.any())
        given = onto.given(maps.ndim - 2)[0]
        heat = _heat(maps, self._weights(slopes), given.shape[2:])
        if heat.ndim == 2 and (real := real_places(batch.layout, path)) is not None:
            heat = heat.where(real.flatten(1).cpu(), torch.nan)
        self.table.write(batch.rows, {"maps": heat, "image": self._source.viewable(given)}, True)


def grad_cam(
    model: Any,
    x: Any,
    layer: str,
    target: Any = None,
    batch_size: int = 32,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    method: str = "gradcam",
    *,
    progress: bool = False,
) -> Tensor:
    """Where each picture, signal or volume supports its target, scaled to at most 1.

    >>> maps = grad_cam(resnet, photos[:1], "layer4")
    >>> maps.shape, maps.label
    (torch.Size([1, 224, 224]), ['Egyptian cat'])

    The result is shaped as the input without its channels. `method` is "gradcam", "hirescam" or
    "layercam". The tensor has more attributes: `image` (what the model saw, from 0 to 1),
    `row_names`, `method`, and for class targets `target` and `label`. Where a single logit
    predicts the negative class, that is explained, and `negative` says so for each row.
    """
    if not isinstance(layer, str):
        raise ArgumentError("`layer` must be the path of one layer.")
    selected = select_layers(as_module(model), layer)
    source = source_for(model, x, row_names)
    wanted = Predicted(target, model, source.size)
    job = _Maps(selected, wanted, source, check_choice(method, "method", _WEIGHTS), max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job, progress=progress)
    job.report_silent()
    if job.guessed and len(set(job.guessed.sides)) > 1:
        warn(
            "grid",
            f"No convolution shows where the patches of layer '{layer}' lie. They are taken to be "
            f"squares, line by line on a grid of {shape_text(job.guessed.sides)}.",
        )
    if not job.responded:
        warn(
            "blank_map",
            f"The target does not depend on any position of layer '{layer}', so the map is blank. "
            "In a vision transformer, choose a layer before the last attention.",
        )
    found = job.table.result()
    classes, labels = wanted.described()
    return with_labels(
        found["maps"],
        image=found["image"],
        row_names=source.names,
        method=method,
        axis_names={ROOT: ("row", *spatial_names(found["maps"].ndim - 1))},
        target=classes,
        label=labels,
        negative=wanted.negative_rows(),
    )
