"""Class activation maps, for the feature maps or patch tokens of signals, pictures and volumes."""

from collections.abc import Callable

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
from ...run.targets import Classes, Versus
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
from ...utils.rows import KeyedRows
from ...utils.types import Input, Model
from ...values.axes import spatial_names
from ...values.results import with_labels
from ...values.selection import Selection, select_layers
from .arguments import data_arguments
from .onto_input import OntoInput
from .predicted import Predicted
from .subject import real_places

_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}

# What multiplies the values, from their gradients [row, channel, ...].
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "gradcam": lambda gradients: gradients.mean(tuple(range(2, gradients.ndim)), keepdim=True),
    "hirescam": lambda gradients: gradients,
    "layercam": torch.relu,
}


def _explained_argument(source: Source, batch: Batch) -> Path:
    """Return the path of the argument that the maps lie over: the fitting one of highest rank."""
    data = {path: batch.argument(path) for path in data_arguments(source, batch)}
    fitting = [
        path for path, tensor in data.items() if tensor.is_floating_point() or tensor.ndim > 3
    ]
    if not fitting:
        raise InputError("Grad-CAM needs images, signals or volumes. For texts, use attribution().")
    return max(fitting, key=lambda path: data[path].ndim)


def _heat(maps: Tensor, weights: Tensor, size: Size) -> Tensor:
    """Sum the weighted maps over their channels, resize them to `size`, and scale them to 1."""
    coarse = (maps * weights).sum(1, keepdim=True).relu()
    fine = F.interpolate(coarse, size, mode=_MODES[len(size)], align_corners=False)[:, 0].cpu()
    peak = fine.amax(tuple(range(1, fine.ndim)), keepdim=True)
    return fine / peak.masked_fill(peak == 0, 1)


class _Maps(TargetGradients):
    """The job that turns a layer's values and gradients into a map for each row."""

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
        self.guessed_grid: Grid | None = None
        self.table: KeyedRows[str] = KeyedRows(
            source.size, max_bytes, "Explain fewer rows at a time."
        )
        self.has_gradient = False

    def run(self, batch: Batch) -> None:
        path = _explained_argument(self._source, batch)
        explained = list(self.explain(batch.copy()))
        if len(explained) > 1:
            names = self.names()
            calls = listing(names[call.gradient.key] for call in explained)
            raise ArgumentError(f"`layer` must name one call; it could be {calls}.")
        if not explained:
            self.report_silent()
            raise ArgumentError("`layer` must be called, and bear on the target, in every batch.")
        gradient, value, _ = explained[0]
        assert value is not None
        onto = OntoInput(batch, path)
        maps, gradients = (onto.maps(gradient, tensor) for tensor in (value, gradient.tensor))
        self.guessed_grid = self.guessed_grid or onto.guessed
        self.has_gradient |= bool(gradients.any())
        arranged = onto.arranged_input(maps.ndim - 2)[0]
        heat = _heat(maps, self._weights(gradients), arranged.shape[2:])
        if heat.ndim == 2 and (real := real_places(batch.layout, path)) is not None:
            heat = heat.where(real.flatten(1).cpu(), torch.nan)
        self.table.write(batch.rows, {"maps": heat, "image": self._source.viewable(arranged)}, True)


def grad_cam(
    model: Model,
    x: Input,
    layer: str,
    target: Classes | Versus | Callable[..., Tensor] | None = None,
    batch_size: int = 32,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    method: str = "gradcam",
    *,
    progress: bool = False,
) -> Tensor:
    """Return a map of where each picture, signal or volume supports its target, from 0 to 1.

    Args:
        model: A module or a fastai Learner.
        x: The input: pictures, or arrays or a data loader of signals, pictures or volumes.
        layer: The address of one layer that gives feature maps or patch tokens. In a vision
            transformer, choose one before the last attention.
        target: What is scored: a class or token, by its label or its index from 0, for all rows or
            for each; a `versus`; or a function from the model's output to one number for each row.
            By default, each row's predicted class. Where a single logit predicts the negative
            class, that class is explained.
        batch_size: The rows in each pass.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        method: What multiplies each value: for "gradcam" its channel's mean gradient, for
            "hirescam" its own gradient, and for "layercam" that gradient where it is positive.
        progress: Whether to show a progress bar.

    Returns:
        A tensor shaped as the input without its channels. Its attributes are `image` (what the
        model saw, from 0 to 1), `row_names`, `method`, and for class targets `target` and `label`.
        For a single logit, `negative` says for each row whether the negative class is explained.

    >>> maps = grad_cam(resnet, photos[:1], "layer4")
    >>> maps.shape, maps.label
    (torch.Size([1, 224, 224]), ['Egyptian cat'])
    """
    if not isinstance(layer, str):
        raise ArgumentError("`layer` must be the path of one layer.")
    selected = select_layers(as_module(model), layer)
    source = source_for(model, x, row_names)
    explained = Predicted(target, model, source.size)
    job = _Maps(selected, explained, source, check_choice(method, "method", _WEIGHTS), max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job, progress=progress)
    job.report_silent()
    if job.guessed_grid and len(set(job.guessed_grid.sides)) > 1:
        warn(
            "grid",
            f"No convolution shows where the patches of layer '{layer}' lie. They are taken to be "
            f"squares, line by line on a grid of {shape_text(job.guessed_grid.sides)}.",
        )
    if not job.has_gradient:
        warn(
            "blank_map",
            f"The target does not depend on any position of layer '{layer}', so the map is blank. "
            "In a vision transformer, choose a layer before the last attention.",
        )
    results = job.table.result()
    classes, labels = explained.described()
    return with_labels(
        results["maps"],
        image=results["image"],
        row_names=source.names,
        method=method,
        axis_names={ROOT: ("row", *spatial_names(results["maps"].ndim - 1))},
        target=classes,
        label=labels,
        negative=explained.negative_rows(),
    )
