"""A check that a result will fit, before a first pass that may itself fill the memory."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from ..hooks.lifetime import unobserved
from ..hub.config import main_input
from ..inputs.described import Texts, as_strings
from ..inputs.source import Source
from ..inspection.dry_run import attempt
from ..inspection.facts import remembered
from ..inspection.watching import watch
from ..modules.copies import ModelCopy
from ..modules.models import as_module, unwrap
from ..utils.errors import TorchhooksError
from ..utils.memory import check_fits
from ..utils.nested import tensors
from ..utils.switches import quietly
from ..utils.tensors import shape_of
from ..utils.types import Input, Model, Nested
from ..values.layout import Layout

_MOST_ROWS_UNTRIED = 64  # a smaller batch tells the size soon enough by itself
_MOST_TEXTS_UNTRIED = 2000


def _bytes(sample: Layout, layers: frozenset[int] | None, model: ModelCopy) -> int:
    sizes: list[int] = []

    def note(module: nn.Module, number: int, inputs: Nested, output: Nested) -> None:
        if id(module) in (layers or {id(sample.model)}):
            kept = tensors(output)[: 1 if layers else None]
            sizes.extend(math.prod(shape_of(tensor)) * tensor.itemsize for tensor in kept)

    watch(sample, model, note)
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


def check_texts_fit(
    model: Model, x: Input, run: Callable[[Input], Nested], max_bytes: float | None, way_out: str
) -> None:
    """Refuse very many texts before they are tokenized, if what `run` gives for one would not fit.

    Every row is padded to the longest, so any one text gives a lower bound for all.
    """
    texts = x.items if isinstance(x, Texts) else as_strings(x)
    is_text = isinstance(x, Texts) or main_input(as_module(model)) == "input_ids"
    if not (is_text and texts and len(texts) > _MOST_TEXTS_UNTRIED):
        return
    row = max(range(len(texts)), key=lambda row: len(str(texts[row])))
    longest: Any = [texts[row]]
    if isinstance(x, Texts):
        longest = copy.copy(x)
        longest.items, longest.names = [texts[row]], None
        longest.pair, longest.decoder = (own and [own[row]] for own in (x.pair, x.decoder))
    size = 0
    with quietly(), unobserved(model, edits_too=True), suppress(TorchhooksError):
        size = sum(tensor.nbytes for tensor in tensors(dict(run(longest))))
    check_fits(len(texts) * size, max_bytes, way_out)  # any other error comes from the real run
