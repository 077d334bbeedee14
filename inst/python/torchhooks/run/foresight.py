"""Refusing a result that would not fit before its first pass, which may itself fill the memory."""

import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..core.memory import check_fits
from ..core.models import unwrap
from ..core.nested import tensors
from ..core.tensors import shape_of
from ..inputs.batch import Source
from ..values.anatomy import watch_trial
from ..values.layout import Layout

_MOST_ROWS_UNTRIED = 64  # a smaller batch tells the size soon enough by itself


def _bytes(layout: Layout, layers: set[int] | None) -> int | None:
    sizes: list[int] = []

    def note(module: nn.Module, number: int, inputs: Any, output: Any) -> None:
        if id(module) in (layers or {id(layout.model)}):
            kept = tensors(output)[: 1 if layers else None]
            sizes.extend(math.prod(shape_of(tensor)) * tensor.itemsize for tensor in kept)

    return sum(sizes) if watch_trial(layout, note) else None


def check_will_fit(
    source: Source,
    batch_size: int | None,
    layers: Iterable[nn.Module] | None,
    max_bytes: float | None,
    way_out: str,
) -> None:
    """The outputs of `layers`, or else the model's, by what a second row adds to a trial."""
    rows = source.size or 0
    if min(batch_size or rows, rows) <= _MOST_ROWS_UNTRIED or not source.can_be_split:
        return
    layout = source.take(source.first_rows(1)).layout
    if layout.size != 1 or not (layout.is_dense and layout.can_be_cut):
        return
    ids = None if layers is None else {id(unwrap(layer)) for layer in layers}
    shapes = tuple(tensor.shape for tensor in tensors(layout.inputs))
    question = "bytes of a row", ids and frozenset(ids), shapes
    if question not in layout.findings:
        one, two = (_bytes(layout.sample([0] * count), ids) for count in (1, 2))
        layout.findings[question] = 0 if one is None or two is None else two - one
    check_fits(rows * layout.findings[question], max_bytes, way_out)
