"""Class activation maps, for the feature maps or patch tokens of signals, pictures and volumes."""

import math
import re
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hub.config import class_names, transformers_config
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.patch_grid import Grid, Size, patch_grid
from ...modules.layers import ROOT
from ...modules.models import as_module, is_learner
from ...modules.outputs import scores_of
from ...run.loop import Loop
from ...run.picture_terms import is_detector
from ...run.score import Score
from ...run.target_gradients import TargetGradients
from ...run.targets import Target
from ...run.terms import ClassTerm, ScoredClasses
from ...utils.errors import (
    ArgumentError,
    InputError,
    ShapeError,
    check_choice,
    check_count,
    listing,
    shape_text,
    warn,
)
from ...utils.nested import Path
from ...utils.rows import KeyedRows
from ...utils.tensors import widened
from ...utils.types import Input, Model, Nested
from ...values.axes import Names, spatial_names
from ...values.by_row import RowValue
from ...values.results import with_labels
from ...values.selection import Selection, select_layers
from ...values.value import Value
from .arguments import argument_axes, channel_axis, data_arguments, real_places
from .default_layer import default_layer

_RESHAPES = re.compile(r"\w*(View|queeze|Select|Reshape|Alias|Clone|ToCopy)\w*")
_MOST_AXES = 3
_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}

# What multiplies the values, from their gradients [row, channel, ...].
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "gradcam": lambda gradients: gradients.mean(tuple(range(2, gradients.ndim)), keepdim=True),
    "hirescam": lambda gradients: gradients,
    "layercam": torch.relu,
}


def _is_probability(scores: Tensor) -> bool:
    """Return whether the scores come from a sigmoid, apart from reshaping and copying."""
    node = scores.grad_fn
    while node is not None and _RESHAPES.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith("Sigmoid")


def _is_regression(model: Model) -> bool:
    if is_learner(model):
        return class_names(model) is None and "BCE" not in type(model.loss_func).__name__
    return getattr(transformers_config(model), "problem_type", None) == "regression"


class _Predicted(ClassTerm):
    """The logit of the predicted class, even where there is only one logit.

    A single logit below zero is negated, so that the negative class is explained.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model, None)
        self._may_negate = not _is_regression(model)
        self._negative: dict[int, bool] = {}

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        scores = super().per_row(output, batch)
        if not (self._may_negate and self.class_count == 1):
            return scores
        negative = scores < (0.5 if _is_probability(scores_of(output)) else 0)
        self._negative.update(zip(batch.rows, negative.tolist(), strict=True))
        return scores.where(~negative, -scores)

    def negative_rows(self) -> list[bool] | None:
        """Return whether each row's logit was negated, or None if that does not apply."""
        return [self._negative[row] for row in sorted(self._negative)] or None

    def described(self) -> ScoredClasses:
        chosen, labels = super().described()
        if (negative := self.negative_rows()) is None:
            return ScoredClasses(chosen, labels)
        names = class_names(self.model) or ["negative class", "positive class"]
        sides = names if len(names) == 2 else [f"not {names[0]}", names[0]]
        return ScoredClasses(chosen, [sides[not is_negative] for is_negative in negative])


def _channels_second(tensor: Tensor, axes: Names) -> tuple[Tensor, Names]:
    """Move the channels to the second axis, and return the names of the axes after it too."""
    channel = channel_axis(axes, tensor.shape) or (2 if axes[1:] == ("token", None) else 1)
    others = tuple(name for place, name in enumerate(axes) if place not in (0, channel))
    return tensor.movedim(channel, 1), others


class _OntoInput:
    """An arranger of layers' values as maps over the argument at `path`.

    `guessed` is the grid of patches, if that had to be guessed.
    """

    def __init__(self, batch: Batch, path: Path) -> None:
        self._input = batch.argument(path)
        self._axes = argument_axes(batch, path)
        self.guessed: Grid | None = None

    def arranged_input(self, rank: int) -> tuple[Tensor, Names]:
        """Return the input as [row, channel, ...] with `rank` further axes, and their names."""
        if self._input.ndim == rank + 1:
            return self._input[:, None], self._axes[1:]
        return _channels_second(self._input, self._axes)

    def maps(self, like: Value, tensor: Tensor) -> Tensor:
        """Turn a tensor laid out as `like` into [row, channel, ...], in the input's axis order."""
        by_row = like.by_row
        tensor = widened(like.arrange(tensor, len(by_row.tensor)))
        axes = by_row.axes
        if (real := by_row.real()) is not None:
            tensor = tensor.where(real, 0)
        if axes == ("row", "head", "token", "feature"):
            tensor, axes = tensor.movedim(1, 2).flatten(2), ("row", "token", "feature")
        maps = None
        if len(axes) == 3:
            maps = self._from_tokens(tensor, axes, by_row)
        elif 3 < len(axes) <= _MOST_AXES + 2:
            maps = self._from_maps(tensor, axes)
        if maps is None or "query" in axes or maps.ndim - self._input.ndim not in (0, 1):
            raise ShapeError(
                f"Layer '{like.layer}' gave shape {shape_text(like.tensor.shape)}, which is "
                "neither feature maps nor patch tokens. "
                + ("Use attention_maps()." if "query" in axes else "Choose an earlier layer."),
                like.layer,
            )
        return maps

    def certain_maps(self, value: Value) -> Tensor | None:
        """Return a value as maps, or None if it is split into heads or its grid is a guess."""
        self.guessed = None
        maps = self.maps(value, value.tensor)
        return None if "head" in value.axes or self.guessed else maps

    def _from_maps(self, tensor: Tensor, axes: Names) -> Tensor:
        tensor, names = _channels_second(tensor, axes)
        wanted = self.arranged_input(len(names))[1]
        if len(set(names)) == len(names) == len(wanted) and set(names) == set(wanted):
            return tensor.permute(0, 1, *(2 + names.index(name) for name in wanted))
        return tensor

    def _from_tokens(self, tensor: Tensor, axes: Names, value: RowValue) -> Tensor | None:
        """Lay tokens along a signal or on their grid of patches. Return None if there is none."""
        usual_place = 2 if axes[1] == "channel" else 1
        place = value.token_axes[0] if value.token_axes else usual_place
        tokens = value.details[place]
        if self._input.ndim < 3 or (self._input.ndim == 3 and "height" not in self._axes):
            tensor = _channels_second(tensor, axes)[0]
            return tensor[:, :, max(tokens.before, 0) : tensor.shape[2] - tokens.after]
        tensor = tensor if axes[1] == "channel" or axes[2] == "token" else tensor.mT
        pixels, _ = self.arranged_input(max(self._input.ndim - 2, 2))
        grid = patch_grid(value, place, pixels.shape[2:])
        if grid is None:
            return None
        self.guessed = grid if grid.is_guessed else None
        return tensor.narrow(2, grid.before, math.prod(grid.sides)).unflatten(2, grid.sides)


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
    """The job that turns a layer's values and gradients into a map for each row.

    If no layer is selected, it chooses one at the first batch.
    """

    keeps_values = True

    def __init__(
        self, layer: Selection, score: Score, source: Source, method: str, max_bytes: float | None
    ) -> None:
        super().__init__(layer, score)
        self._source, self._weights = source, _WEIGHTS[method]
        self.guessed_grid: Grid | None = None
        self.table = KeyedRows[str](source.size, max_bytes, "Explain fewer rows at a time.")
        self.has_gradient = False
        self.chosen_layer: str | None = None

    def run(self, batch: Batch) -> None:
        path = _explained_argument(self._source, batch)
        if not self.layers:
            as_maps = _OntoInput(batch.copy(0, 1), path).certain_maps
            self.chosen_layer, self.layers = default_layer(
                self.score.terms[0][1].continued(batch), as_maps
            )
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
        onto = _OntoInput(batch, path)
        maps, gradients = (onto.maps(gradient, tensor) for tensor in (value, gradient.tensor))
        self.guessed_grid = self.guessed_grid or onto.guessed
        self.has_gradient |= bool(gradients.any())
        arranged = onto.arranged_input(maps.ndim - 2)[0]
        heat = _heat(maps, self._weights(gradients), arranged.shape[2:])
        if heat.ndim == 2 and (real := real_places(batch.layout, path)) is not None:
            heat = heat.where(real.flatten(1).cpu(), torch.nan)
        results = {"maps": heat, "image": self._source.viewable(arranged)}
        self.table.write(batch.rows, results | self.score.marks(batch), True)


def grad_cam(
    model: Model,
    x: Input,
    layer: str | None = None,
    target: Target | None = None,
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
        layer: The address of one layer that gives feature maps or patch tokens. By default, the
            last one on which the prediction depends; the result's `layer` says which. In a vision
            transformer, that is one before the last attention.
        target: What is scored: a class or token, by its label or its index from 0, for all rows or
            for each; any `target_*` function or `versus`; or a function from the model's
            output to one number for each row. By default, each row's predicted class. Where a
            single logit predicts the negative class, that class is explained.
        batch_size: The rows in each pass.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        method: What multiplies each value: for "gradcam" its channel's mean gradient, for
            "hirescam" its own gradient, and for "layercam" that gradient where it is positive.
        progress: Whether to show a progress bar.

    Returns:
        A tensor shaped as the input without its channels. Its attributes are `image` (what the
        model saw, from 0 to 1), `row_names`, `layer`, `method`, and for class targets `target` and
        `label`. For a single logit, `negative` says for each row whether the negative class is
        explained. For a detector, `box` has each row's left, top, right and bottom as shares of the
        picture, and for a segmenter, `region` has its mask.

    >>> maps = grad_cam(resnet, photos[:1])
    >>> maps.shape, maps.layer, maps.label
    (torch.Size([1, 224, 224]), 'layer4', ['Egyptian cat'])
    """
    if not isinstance(layer, str | None):
        raise ArgumentError("`layer` must be the path of one layer.")
    selected = {} if layer is None else select_layers(as_module(model), layer)
    source = source_for(model, x, row_names)
    score, predicted = Score(target, model, source), _Predicted(model)
    if target is None and not is_detector(model):
        score.terms = [(1, predicted)]
    job = _Maps(selected, score, source, check_choice(method, "method", _WEIGHTS), max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job, progress=progress)
    job.report_silent()
    layer = layer or job.chosen_layer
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
    classes, labels = score.described(len(results["maps"]))
    return with_labels(
        results["maps"],
        image=results["image"],
        row_names=source.names,
        layer=layer,
        method=method,
        axis_names={ROOT: ("row", *spatial_names(results["maps"].ndim - 1))},
        target=classes,
        label=labels,
        negative=predicted.negative_rows(),
        box=results.get("box"),
        region=results.get("region"),
    )
