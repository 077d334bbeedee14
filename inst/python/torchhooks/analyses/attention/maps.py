"""`attention_maps`: every attention's weights, with what is needed to draw them."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...hooks.call import Call
from ...hooks.silence import NO_ATTENTION_HINT
from ...hub.pictures import pixels_in
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.facts import remembered
from ...inspection.graph import outline_of
from ...inspection.patch_grid import patch_grid
from ...modules.layers import ROOT, Layers, walk
from ...modules.models import as_module, type_name
from ...run.extraction import Extraction
from ...run.loop import Loop
from ...run.row_reader import RowReader
from ...run.shortcuts import Shortcuts
from ...run.size_check import check_texts_fit
from ...utils.errors import CaptureError, LayerError, check_count, listing
from ...utils.types import Input, Model
from ...values.address import Address, Key
from ...values.by_row import RowValue
from ...values.layout import Layout
from ...values.results import Activations
from ...values.selection import select_layers

_LONGEST_SIDE, _MOST_PICTURES = 224, 32


class _Attentions(NamedTuple):
    """The attentions that a dry run showed."""

    owners: dict[str, set[str]]  # for each layer that attends, the paths that it runs under
    is_complete: bool  # all layers with weights ran, so no other input could reach more


def _find_attentions(layout: Layout) -> _Attentions:
    graph = outline_of(layout)
    owners: dict[str, set[str]] = {}
    for owner in filter(None, (operation.attention_of for operation in graph.operations)):
        above = owners.setdefault(owner.key.site.path, {ROOT})
        above.update(call.key.site.path for call in owner.lineage)
    called = {call.key.site.path for call in graph.calls}
    weighted = (path for path, module in walk(layout.model) if list(module.parameters(False)))
    return _Attentions(owners, called.issuperset(weighted))


_cached_attentions = remembered()(_find_attentions)


def _pattern_addresses(model: nn.Module, attentions: _Attentions, layers: Layers) -> list[str]:
    """Return the address of each attention pattern in or under `layers`.

    A layer that holds just one attention keeps its own path.
    """
    patterns = []
    for address in select_layers(model, "(model)" if layers is None else layers):
        if address.part not in ("", "pattern"):
            raise LayerError(f"attention_maps() takes layers, not '{address}'.", address.path)
        paths = [path for path, above in attentions.owners.items() if address.path in above]
        keeps_path = len(paths) == 1 and layers is not None
        patterns += [
            Address(p, "pattern", address.call) for p in ([address.path] if keeps_path else paths)
        ]
    if not patterns:
        where = type_name(model) if layers is None else listing(select_layers(model, layers))
        raise CaptureError(
            f"No attention was found in {where}: no softmax in it multiplies values "
            f"({NO_ATTENTION_HINT})."
        )
    return list(map(str, patterns))


def _thumbnail(pixels: Tensor, source: Source) -> Tensor:
    """Return a small copy of a picture to draw on, as [height, width, channel]."""
    image = source.viewable(pixels[None])[0]
    if (scale := _LONGEST_SIDE / max(image.shape[1:])) < 1:
        image = F.interpolate(image[None], scale_factor=scale, mode="area")[0]
    return (image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)).permute(1, 2, 0)


class _Patterns(Extraction):
    """An extraction of patterns that also notes whose tokens they join, and keeps some pictures."""

    way_out = "Choose fewer rows or `layers`, or shorter texts."

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sides: dict[Key, tuple[str, str]] = {}
        self.patches: dict[str, int] | None = None
        self.images: dict[int, Tensor] = {}
        self.sizes: set[torch.Size] = set()  # pictures of one size have one grid

    def run(self, batch: Batch) -> None:
        if (pixels := pixels_in((batch.args, batch.kwargs))) is not None:
            self.sizes.add(pixels.shape[1:])
            for row, picture in zip(batch.rows, pixels, strict=False):
                if row < _MOST_PICTURES:
                    self.images[row] = _thumbnail(picture, self.loop.source)
        super().run(batch)

    def _side(self, value: RowValue, place: int) -> str:
        """Return whose tokens are on the axis at `place`, and note the grid if they are patches."""
        axis, layout = value.details[place], value.origin.layout
        if axis.sequence is not None and layout is not None:
            if axis.own or str(axis.sequence[-1]).startswith("decoder"):
                return "decoder"
            return "text" if axis.sequence == layout.text and layout.labels.texts else "other"
        if (grid := patch_grid(value, place)) is None:
            return "other"
        self.patches = {"height": grid.sides[0], "width": grid.sides[1], "before": grid.before}
        return "patches"

    def _describe(self, call: Call, value: RowValue) -> None:
        if call.key not in self.sides:
            self.sides[call.key] = self._side(value, 2), self._side(value, 3)


def attention_maps(
    model: Model,
    x: Input,
    layers: Layers = None,
    batch_size: int = 32,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Activations:
    """Return the weights of each attention in or under `layers`.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        layers: Paths or globs of layers, each of which stands for the attentions in or under it. By
            default, all.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, those that `x` carries, if any.

    Returns:
        A tensor of [row, head, query, key] for each attention, by address, with NaN for padding.
        The attribute `sides` says of each whose tokens the queries and the keys are: "text",
        "decoder", "patches" or "other". `patches` has the grid's height and width, and the number
        of tokens `before` it. `images` has the first pictures, as [height, width, channel] from 0
        to 1, and `decoder_tokens` what a decoder was given.

    >>> maps = attention_maps(gpt2, "The cat sat.")
    >>> maps["transformer.h.0.attn:pattern"].shape
    torch.Size([1, 12, 4, 4])
    """
    module, batch_size = as_module(model), check_count(batch_size, "batch_size")
    check_texts_fit(
        model, x, partial(attention_maps, model, layers=layers), max_bytes, _Patterns.way_out
    )
    source = source_for(model, x, row_names)
    with Loop(source, batch_size) as loop:
        layout = next(source.batches(1 if source.can_be_split else None)).layout
        attentions = _cached_attentions(layout)
        if not (attentions and attentions.is_complete):
            attentions = _find_attentions(layout)
        selected = select_layers(module, _pattern_addresses(module, attentions, layers))
        reader = RowReader(selected, None, None, None)
        job = _Patterns(loop, selected, reader, "output", Shortcuts(), max_bytes)
        with job, loop.progress(source.size, progress):
            results = job.collect(None)
    job.report_silent(results.tables)
    names = job._names(results.tables)
    maps = results.labelled(names, source.labels)
    maps.sides = {name: job.sides[key] for key, name in names.items()}
    if job.patches and len(job.sizes) == 1:
        maps.patches, maps.images = job.patches, [job.images[row] for row in sorted(job.images)]
    maps.decoder_tokens = source.text.decoder_tokens() if source.text else None
    return maps
