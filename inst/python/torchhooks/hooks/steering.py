"""`hook_steer`: adding a direction to what layers give."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.layers import Layers
from ..utils.errors import ArgumentError, ShapeError, listing, shape_text
from ..utils.rows import take_rows
from ..values.address import for_key
from ..values.selection import select_layers
from ..values.value import LayerTensor, Value
from .conform import as_result
from .edits import Edit
from .region import Region


def _spread(vector: Tensor, value: Value) -> Tensor:
    """Along the channels, the heads' features, or else the last axis; for all rows or for each."""
    by_row = value.by_row
    units = [n for n, name in enumerate(by_row.axes) if name in ("head", "channel", "feature")]
    units = units or [by_row.tensor.ndim - 1]
    sizes = tuple(by_row.tensor.shape[axis] for axis in units)
    vector = vector[None] if vector.shape == sizes else vector
    rows = value.layout.rows_among(len(vector)) if value.layout and len(vector) > 1 else [0]
    if vector.shape[1:] != sizes or rows is None:
        raise ShapeError(
            f"`vector` has shape {shape_text(vector.shape)}, but layer '{value.layer}' has "
            f"{shape_text(sizes)} units. Give that many numbers, or that many for each row.",
            value.layer,
        )
    shape = [by_row.tensor.shape[n] if n in units else 1 for n in range(1, by_row.tensor.ndim)]
    own = take_rows(vector, rows).reshape(-1, *shape).to(value.tensor.dtype)
    return value.spread(own.to(value.tensor.device))


def hook_steer(
    model: Any,
    layers: Layers,
    vector: Any,
    scale: float = 1,
    positions: Any = None,
    element: Any = None,
) -> Edit:
    """Add `scale * vector` to the layers' features, at all tokens or at `positions`.

    >>> states = extract_activations(gpt2, ["Love", "Hate"], "transformer.h.3", "last_token")
    >>> love, hate = states["transformer.h.3"]
    >>> with hook_steer(gpt2, "transformer.h.3", love - hate, scale=0.1):
    ...     texts = generate_text(gpt2, "Today I feel", max_tokens=3)

    `vector` may be a mapping by layer, and may have a row for each row of the input.
    """
    if not isinstance(scale, int | float) or scale != scale:
        raise ArgumentError(f"`scale` must be one number, not {scale!r}.")
    region, selected = Region(positions=positions), select_layers(model, layers)
    given = vector if isinstance(vector, Mapping) else dict.fromkeys(map(str, selected), vector)
    if absent := [at for at in selected if str(at) not in given and str(at.site) not in given]:
        raise ArgumentError(f"`vector` must be named by layer, and has no {listing(absent)}.")
    vectors = {name: as_result(own).detach() * scale for name, own in given.items()}
    if not all(own.isfinite().all() for own in vectors.values()):
        raise ArgumentError("`vector` has values that are missing or infinite.")

    def change(raw: LayerTensor) -> Tensor:
        if (direction := for_key(vectors, raw.key, None)) is None:
            return raw.tensor
        value = infer_axes(raw)
        return region.replace(value, value.tensor + _spread(direction, value))

    edit = Edit(model, layers, "steer", change, "output", element)
    edit._settings = region.settings, vectors
    several = any(own.ndim > 1 and len(own) > 1 for own in vectors.values())
    edit._minds_batches = several or (region.positions is not None and region.positions.per_row)
    return edit
