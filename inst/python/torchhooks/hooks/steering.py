"""`hook_steer`, which adds a direction to what layers give."""

from collections.abc import Mapping

from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.layers import Layers
from ..utils.errors import ArgumentError, ShapeError, listing, shape_text
from ..utils.rows import take_rows
from ..utils.types import ArrayLike, Element, Model
from ..values.address import for_key
from ..values.selection import select_layers
from ..values.value import LayerTensor, Value
from .conform import as_result
from .edits import Edit
from .region import Region


def _spread(vector: Tensor, value: Value) -> Tensor:
    """Shape a vector, one for all rows or one for each, to broadcast against the value.

    It goes along the channels, the heads' features, or else the last axis.
    """
    by_row = value.by_row
    unit_axes = [n for n, name in enumerate(by_row.axes) if name in ("head", "channel", "feature")]
    unit_axes = unit_axes or [by_row.tensor.ndim - 1]
    sizes = tuple(by_row.tensor.shape[axis] for axis in unit_axes)
    is_column = vector.shape == (*sizes, 1) and sizes != (1,)  # as a probe's weights are
    vector = vector.reshape(1, *sizes) if vector.shape == sizes or is_column else vector
    rows = value.layout.rows_among(len(vector)) if value.layout and len(vector) > 1 else [0]
    if vector.shape[1:] != sizes or rows is None:
        raise ShapeError(
            f"`vector` has shape {shape_text(vector.shape)}, but layer '{value.layer}' has "
            f"{shape_text(sizes)} units. Give that many numbers, or that many for each row.",
            value.layer,
        )
    shape = [by_row.tensor.shape[n] if n in unit_axes else 1 for n in range(1, by_row.tensor.ndim)]
    direction = take_rows(vector, rows).reshape(-1, *shape).to(value.tensor.dtype)
    return value.spread(direction.to(value.tensor.device))


def hook_steer(
    model: Model,
    layers: Layers,
    vector: ArrayLike | Mapping[str, ArrayLike],
    scale: float = 1,
    positions: ArrayLike | None = None,
    element: Element = None,
) -> Edit:
    """Add `scale * vector` to the layers' features, at all tokens or only at `positions`.

    Args:
        model: A module or a fastai Learner.
        layers: Addresses or globs of the layers to change, such as "layer1.0.relu#2" or "fc:input".
        vector: One number for each feature or channel, or [head, feature] for `:heads`. It may have
            a row of those for each row of the input, and may be a mapping by layer.
        scale: What to multiply `vector` by.
        positions: Where to edit: the tokens to change, counted among each row's real tokens from 0,
            or back from -1. One list serves all rows, and a list of lists has one for each row. By
            default, all tokens are changed.
        element: The name or position of the tensor to change in a nested value. By default, its
            first.

    Returns:
        The edit, which lasts until it is removed or its `with` block ends.

    >>> states = extract_activations(gpt2, ["Love", "Hate"], "transformer.h.3", "last_token")
    >>> love, hate = states["transformer.h.3"]
    >>> with hook_steer(gpt2, "transformer.h.3", love - hate, scale=0.1):
    ...     texts = generate_text(gpt2, "Today I feel", max_tokens=3)
    """
    if not isinstance(scale, int | float) or scale != scale:
        raise ArgumentError(f"`scale` must be one number, not {scale!r}.")
    region = Region(positions=positions)
    selected = select_layers(model, layers)
    by_layer = vector if isinstance(vector, Mapping) else dict.fromkeys(map(str, selected), vector)
    absent = [at for at in selected if str(at) not in by_layer and str(at.site) not in by_layer]
    if absent:
        raise ArgumentError(f"`vector` must be named by layer, and has no {listing(absent)}.")
    vectors = {name: as_result(entry).detach() * scale for name, entry in by_layer.items()}
    if not all(entry.isfinite().all() for entry in vectors.values()):
        raise ArgumentError("`vector` has values that are missing or infinite.")

    def change(layer_tensor: LayerTensor) -> Tensor:
        if (direction := for_key(vectors, layer_tensor.key, None)) is None:
            return layer_tensor.tensor
        value = infer_axes(layer_tensor)
        return region.replace(value, value.tensor + _spread(direction, value))

    edit = Edit(model, layers, "steer", change, "output", element)
    edit._settings = region.settings, vectors
    is_by_row = any(entry.ndim > 1 and len(entry) > 1 for entry in vectors.values())
    edit._minds_batches = is_by_row or (region.positions is not None and region.positions.per_row)
    return edit
