"""`attention_maps`: every attention's weights, with what is needed to draw them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hooks.call import Call
from ...hooks.silence import NO_ATTENTION_HINT
from ...hub.pictures import pixels_in
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.facts import remembered
from ...inspection.graph import graph_of
from ...inspection.patch_grid import patch_grid
from ...modules.layers import ROOT, Layers, walk
from ...modules.models import as_module, type_name
from ...run.extraction import Extraction
from ...run.loop import Loop
from ...run.row_reader import RowReader
from ...run.shortcuts import Shortcuts
from ...utils.errors import CaptureError, LayerError, check_count, listing
from ...values.address import Address, Key
from ...values.by_row import RowValue
from ...values.layout import Layout
from ...values.results import Activations
from ...values.selection import select_layers

_LONGEST_SIDE, _MOST_PICTURES = 224, 32


class _Seen(NamedTuple):
    """What a dry run showed."""

    owners: dict[str, set[str]]  # the path of each that attends, with those that it runs under
    is_complete: bool  # so that no other input could reach more layers


def _attentions(layout: Layout) -> _Seen:
    chart, owners = graph_of(layout), dict[str, set[str]]()
    for owner in filter(None, (each.attention_of for each in chart.operations)):
        above = owners.setdefault(owner.key.site.path, {ROOT})
        above.update(call.key.site.path for call in owner.lineage)
    called = {call.key.site.path for call in chart.calls}
    weighted = (path for path, module in walk(layout.model) if list(module.parameters(False)))
    return _Seen(owners, called.issuperset(weighted))


_known_attentions = remembered()(_attentions)


def _addresses(model: Any, seen: _Seen, layers: Layers) -> list[str]:
    """A layer that holds one attention keeps its own path."""
    found = []
    for address in select_layers(model, "(model)" if layers is None else layers):
        if address.part not in ("", "pattern"):
            raise LayerError(f"attention_maps() takes layers, not '{address}'.", address.path)
        paths = [path for path, above in seen.owners.items() if address.path in above]
        keeps_path = len(paths) == 1 and layers is not None
        found += [
            Address(p, "pattern", address.call) for p in ([address.path] if keeps_path else paths)
        ]
    if not found:
        where = type_name(model) if layers is None else listing(select_layers(model, layers))
        raise CaptureError(
            f"No attention was found in {where}: no softmax in it multiplies values "
            f"({NO_ATTENTION_HINT})."
        )
    return list(map(str, found))


def _small(pixels: Tensor, source: Source) -> Tensor:
    image = source.viewable(pixels[None])[0]
    if (scale := _LONGEST_SIDE / max(image.shape[1:])) < 1:
        image = F.interpolate(image[None], scale_factor=scale, mode="area")[0]
    return (image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)).permute(1, 2, 0)


class _Patterns(Extraction):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sides: dict[Key, tuple[str, str]] = {}
        self.patches: dict[str, int] | None = None
        self.images: dict[int, Tensor] = {}
        self._sizes: set[torch.Size] = set()

    def run(self, batch: Batch) -> None:
        if (pixels := pixels_in((batch.args, batch.kwargs))) is not None:
            self._sizes.add(pixels.shape[1:])
            shown = (
                (r, own) for r, own in zip(batch.rows, pixels, strict=False) if r < _MOST_PICTURES
            )
            self.images |= {row: _small(own, self.loop.source) for row, own in shown}
        super().run(batch)

    def _side(self, value: RowValue, place: int) -> str:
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

    @property
    def has_one_grid(self) -> bool:
        return len(self._sizes) == 1


def attention_maps(
    model: Any,
    x: Any,
    layers: Layers = None,
    batch_size: int = 32,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Activations:
    """The weights of each attention in or under `layers`, by default of all. Padding is NaN.

    >>> maps = attention_maps(gpt2, "The cat sat.")
    >>> maps["transformer.h.0.attn:pattern"].shape
    torch.Size([1, 12, 4, 4])

    The values are [row, head, query, key]. The attribute `sides` says of each whose tokens the
    queries and the keys are: "text", "decoder", "patches" or "other". `patches` has the grid's
    height and width, and the number of tokens `before` it. `images` has the first pictures, as
    [height, width, channel] from 0 to 1, and `decoder_tokens` what a decoder was given.
    """
    module, batch_size = as_module(model), check_count(batch_size, "batch_size")
    source = source_for(model, x, row_names)
    with Loop(source, batch_size) as loop:
        layout = next(source.batches(1 if source.can_be_split else None)).layout
        if not ((seen := _known_attentions(layout)) and seen.is_complete):
            seen = _attentions(layout)
        selected = select_layers(module, _addresses(module, seen, layers))
        reader = RowReader(selected, None, None, None)
        job = _Patterns(loop, selected, reader, "output", Shortcuts(), max_bytes)
        with job, loop.progress(source.size, progress):
            results = job.collect(None)
    job.report_silent(results.tables)
    names = job._names(results.tables)
    maps = results.labelled(names, source.labels)
    maps.sides = {name: job.sides[key] for key, name in names.items()}
    if job.patches and job.has_one_grid:
        maps.patches, maps.images = job.patches, [job.images[row] for row in sorted(job.images)]
    maps.decoder_tokens = source.text.decoder_tokens() if source.text else None
    return maps
