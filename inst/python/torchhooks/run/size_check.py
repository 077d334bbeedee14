"""A check that a result will fit, before a first pass that may itself fill the memory."""

import math
from collections.abc import Iterable
from functools import partial

from torch import nn

from ..inputs.source import Source
from ..inspection.dry_run import attempt
from ..inspection.facts import remembered
from ..inspection.watching import watch
from ..modules.copies import ModelCopy
from ..modules.models import unwrap
from ..utils.memory import check_fits
from ..utils.nested import tensors
from ..utils.tensors import shape_of
from ..utils.types import Nested
from ..values.layout import Layout

_MOST_ROWS_UNTRIED = 64  # a smaller batch tells the size soon enough by itself


def _bytes(sample: Layout, layers: frozenset[int] | None, copy: ModelCopy) -> int:
    sizes: list[int] = []

    def note(module: nn.Module, number: int, inputs: Nested, output: Nested) -> None:
        if id(module) in (layers or {id(sample.model)}):
            kept = tensors(output)[: 1 if layers else None]
            sizes.extend(math.prod(shape_of(tensor)) * tensor.itemsize for tensor in kept)

    watch(sample, copy, note)
    return sum(sizes)


@remembered()
def _bytes_of_a_row(layout: Layout, layers: frozenset[int] | None, *lengths: int) -> int | None:
    """Return what a second row adds to a dry run. The `lengths` only serve as a cache key."""
    one, two = (
        attempt(layout.model, partial(_bytes, layout.sample([0] * n), layers)) for n in (1, 2)
    )
    return None if one is None or two is None else two - one


def check_will_fit(
    source: Source,
    batch_size: int | None,
    layers: Iterable[nn.Module] | None,
    max_bytes: float | None,
    way_out: str,
) -> None:
    """Refuse to run if the outputs of `layers`, or else the model's, would exceed `max_bytes`.

    A row's size is what a second row adds to a dry run.
    """
    rows = source.size or 0
    if min(batch_size or rows, rows) <= _MOST_ROWS_UNTRIED or not source.can_be_split:
        return
    layout = source.take(source.first_rows(1)).layout
    if layout.size == 1 and layout.can_be_cut:
        ids = None if layers is None else frozenset(id(unwrap(layer)) for layer in layers)
        size = _bytes_of_a_row(
            layout, ids, *(sequence.length for sequence in layout.sequences.values())
        )
        check_fits(rows * (size or 0), max_bytes, way_out)
