"""`hook_ablate`: units or directions set to a constant, or to their mean."""

from torch import Tensor

from ...hooks.ablation import MeanAblation, Subspace, constants_for
from ...hooks.conform import as_result
from ...hooks.edits import Edit
from ...hooks.lifetime import unobserved
from ...hooks.region import DEFAULT_DIM, Region
from ...inputs.choose import source_for
from ...inspection.infer_axes import infer_axes
from ...modules.layers import Layers
from ...run.loop import Loop
from ...utils.errors import ArgumentError, ShapeError, check_choice, check_count, shape_text
from ...utils.types import ArrayLike, Element, Input, Model
from ...values.address import Key
from ...values.selection import select_layers
from ...values.value import LayerTensor, Value
from .donors import UnitMeans


def _reference_means(
    model: Model,
    layers: Layers,
    element: Element,
    reference: Input,
    batch_size: int,
    progress: bool,
) -> dict[Key, Tensor]:
    source, job = (
        source_for(model, reference),
        UnitMeans(select_layers(model, layers), None, element),
    )
    with Loop(source, check_count(batch_size, "batch_size")) as loop, unobserved(source.model):
        loop.run(job, progress=progress)
    return {key: mean.value.cpu().double() for key, mean in job.of.items()}


def _mean_for(value: Value, means: dict[Key, Tensor]) -> Tensor:
    mean, shape = means.get(value.key), value.by_row.tensor.shape
    if (
        mean is None
        or mean.ndim != len(shape)
        or any(n not in (1, m) for n, m in zip(mean.shape, shape, strict=True))
    ):
        found = "never called it" if mean is None else f"has means of {shape_text(mean.shape)}"
        raise ShapeError(
            f"Layer '{value.layer}' gave shape {shape_text(shape)}, but `reference` {found}.",
            value.layer,
        )
    return value.spread(mean.to(value.tensor.dtype).to(value.tensor.device))


def hook_ablate(
    model: Model,
    layers: Layers,
    units: ArrayLike | None = None,
    dim: int | str = DEFAULT_DIM,
    value: ArrayLike | str = 0,
    element: Element = None,
    positions: ArrayLike | None = None,
    *,
    direction: ArrayLike | None = None,
    reference: Input | None = None,
    batch_size: int = 32,
    progress: bool = False,
) -> Edit:
    """Set whole layers, some of their units, or some directions to constants or to their mean.

    Args:
        model: A module or a fastai Learner.
        layers: Addresses or globs of the layers to change, such as "layer1.0.relu#2" or "fc:input".
        units: The indices to change along `dim`, from 0. By default, all.
        dim: The axis that `units` counts along: a number, or a name such as "channel" or "feature".
            In a transformer the default, 1, holds the tokens.
        value: A number, one number for each unit, a vector for each head as [head, feature], or
            "mean". Without a `reference`, that is one number for each unit: its mean over the real
            positions of all rows in the batch, whichever `positions` are changed.
        element: The name or position of the tensor to change in a nested value. By default, its
            first.
        positions: Where to edit: the tokens to change, counted among each row's real tokens from 0,
            or back from -1. One list serves all rows, and a list of lists has one for each row. By
            default, all tokens are changed.
        direction: A vector over the layer's features or channels, or several as [feature,
            direction]. Only the part of the value that they span is changed: to zero, or to that of
            the mean over a `reference`.
        reference: An input, which is run now. With `value="mean"`, each feature, channel or head
            gets its mean over that input's rows and real positions.
        batch_size: The number of rows of `reference` in each forward pass.
        progress: Whether to show a progress bar for those.

    Returns:
        The edit, which lasts until it is removed or its `with` block ends.

    >>> with hook_ablate(model, "2", units=[0, 1]):
    ...     run_model(model, x)[0, :2]
    tensor([0., 0.])
    >>> with hook_ablate(model, "2", direction=[1.0, 1.0, 1.0]):
    ...     bool(run_model(model, x).sum(1).abs().max() < 1e-6)
    True
    """
    by_mean = isinstance(value, str) and check_choice(value, "value", ("mean",)) == "mean"
    if reference is not None and not by_mean:
        raise ArgumentError('`reference` gives the means, so set `value` to "mean".')
    if by_mean and reference is None and direction is None:
        return MeanAblation(model, layers, Region(units, dim, positions, by_unit=True), element)
    constants = as_result(0 if by_mean else value).detach().clone()
    if direction is not None and (constants.any() or (by_mean and reference is None)):
        raise ArgumentError(
            'A `direction` is set to 0, or with `value` "mean" to its mean over a `reference`. To '
            "move along it, use hook_steer()."
        )
    region = Region(units, dim, positions, by_unit=constants.numel() > 1)
    subspace = None if direction is None else Subspace(direction, region)
    means = None
    if reference is not None:
        means = _reference_means(model, layers, element, reference, batch_size, progress)

    def change(layer_tensor: LayerTensor) -> Tensor:
        if constants.numel() == 1 and means is None and subspace is None:
            return region.replace(layer_tensor, constants.reshape(()))
        old = infer_axes(layer_tensor)
        if subspace is None:
            new = constants_for(old, region, constants) if means is None else _mean_for(old, means)
        else:
            new = subspace.replaced(old, None if means is None else _mean_for(old, means))
        return region.replace(old, new)

    edit = Edit(model, layers, "ablate", change, "output", element)
    extras = [*(means or {}).values(), *([subspace.basis] if subspace else [])]
    edit._settings = (region.settings, constants, *extras)
    edit._minds_batches = region.positions is not None and region.positions.per_row
    return edit
