"""`extract_activations`: chosen layers for a whole data set, in one call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import ArgumentError, check_choice, check_count, listing, warn
from ..core.files import as_path
from ..core.layers import Layers
from ..core.models import as_module
from ..core.rows import Rows
from ..core.stack import StopPass
from ..core.transit import InTransit
from ..hooks import silence
from ..hooks.call import Call
from ..hooks.edits import Edit
from ..inputs.batch import Batch, Source
from ..inputs.choose import source_for
from ..run.loop import Job, JobWatcher, Loop
from ..values.address import PARTS, Key
from ..values.by_row import RowValue
from ..values.result import Activations
from ..values.selection import Selection, select_layers
from ..values.sinks import Results
from .resume import extract_to_store, own_shard
from .rows import RowReader
from .survey import Survey, survey

_WAY_OUT = "Shrink each row with `pool`, or write to disk with `path`."


class Extraction(JobWatcher, Job):
    """Files each wanted call's rows under their place in the input."""

    any_order = True

    def __init__(
        self,
        loop: Loop,
        layers: Selection,
        reader: RowReader,
        what: str,
        plan: Survey,
        max_bytes: float | None,
    ) -> None:
        super().__init__()
        self.loop, self.reader, self._part = loop, reader, what
        self.reads, self.addresses = list(layers.values()), list(layers)
        self.reads_elements = any(element is not None for element in reader.elements.values())
        self.padding = "fine" if reader.ignores_padding else "slower"
        self._plan, self._max_bytes = plan, max_bytes
        self._causes = silence.structural_causes(None, layers)
        self._read: dict[Key, tuple[int, Tensor]] = {}
        self._attach(layers)

    def _value(self, call: Call, value: Any) -> None:
        found = self.reader.read(call, value, self._rows)
        self._results.describe(call.key, found.source, found.axes)
        self._describe(call, found.source)
        last = len(self._read) + 1 == self._expected
        own = found.rows if last else found.rows.clone(memory_format=torch.contiguous_format)
        self._read[call.key] = call.order, own
        if last:
            raise StopPass

    def _describe(self, call: Call, value: RowValue) -> None:
        """For a subclass that needs more than the axes' names."""

    def _may_stop_early(self) -> bool:
        """Not while the user's own hooks watch, or an edit has yet to show that it fires."""
        return all(isinstance(w, Edit) and not w.unfired() for w in self.loop.watchers)

    def run(self, batch: Batch) -> None:
        self._read, self._rows = {}, len(batch.rows)
        expected = self._plan.calls_for(batch)
        self._expected = expected if expected and self._may_stop_early() else None
        self.forward(batch.model, batch)
        in_order = sorted(self._read.items(), key=lambda item: item[1][0])
        self._read = {}
        places = batch.rows if self._places is None else [self._places[r] for r in batch.rows]
        values = InTransit({key: value for key, (_, value) in in_order})
        self._file_arrivals()  # of the batch before, now that the device has this one to work on
        self._in_transit.append((places, values))
        if not values.can_wait:
            self._file_arrivals()

    def _file_arrivals(self) -> None:
        while self._in_transit:
            places, values = self._in_transit.pop()
            are_copies = self._expected is None and not values.can_wait  # and not pinned
            self._results.write(places, values.arrived(), keep=are_copies)

    def collect(self, rows: Rows | None) -> Results:
        """The values for some rows, or for all."""
        self._places = None if rows is None else {row: place for place, row in enumerate(rows)}
        size = self.loop.source.size if rows is None else len(rows)
        self._results = Results(size, self._max_bytes, _WAY_OUT)
        self._in_transit: list[tuple[Rows, InTransit[Key]]] = []
        self.loop.run(self, rows)
        self._file_arrivals()
        return self._results

    def report_silent(self, heard: Iterable[Key]) -> None:
        heard = list(heard)
        silence.report_silent(self._unheard(heard, silence.NOT_CALLED), fatal=not heard)


def extract_activations(
    model: Any,
    x: Any,
    layers: Layers = None,
    pool: Any = None,
    batch_size: int = 32,
    what: str = "output",
    path: Any = None,
    shard: tuple[int, int] | None = None,
    progress: bool = False,
    element: Any = None,
    batch_dim: Any = None,
    max_bytes: float | None = None,
    stop_early: bool = True,
    row_names: list[str] | None = None,
    on_error: str = "stop",
) -> Activations | Path:
    """Each layer's values for every row of `x`, in input order.

    >>> extract_activations(resnet, photos, "layer4", pool="spatial_mean")["layer4"].shape
    torch.Size([4, 512])

    With `path` they go to a store on disk, whose path is returned; the same call resumes an
    unfinished one. `shard=(i, n)` writes share i of n, by default this process's under torchrun.
    With `on_error="skip"`, files that cannot be read give rows of NaN, and are in `skipped`.
    """
    selected = select_layers(as_module(model), layers)
    reader = RowReader(selected, pool, element, batch_dim)
    what = check_choice(what, "what", PARTS[::-1])
    batch_size = check_count(batch_size, "batch_size")
    if path is None and shard is not None:
        raise ArgumentError("Shards write parts of one store, so `shard` needs `path`.")
    destination = None if path is None else (as_path(path), own_shard(shard))
    skips = check_choice(on_error, "on_error", ("stop", "skip")) == "skip"
    source = source_for(model, x, row_names, skips)
    with Loop(source, batch_size) as loop:
        plan = survey(source, selected) if stop_early else Survey()
        with Extraction(loop, selected, reader, what, plan, max_bytes) as extraction:
            if destination is not None:
                stored = extract_to_store(extraction, *destination, progress)
            else:
                with loop.progress(source.size, progress):
                    results = extraction.collect(None)
    _mention_skipped(source)
    if destination is not None:
        return stored
    extraction.report_silent(results.tables)
    found = results.labelled(Activations, extraction._names(results.tables), source.labels)
    found.skipped = dict(sorted(source.skipped.items())) if source.skipped else None
    found.files = source.picture_paths(source.all_rows())
    return found


def _mention_skipped(source: Source) -> None:
    if not source.skipped:
        return
    if len(source.skipped) == source.size:
        raise source.none_readable()
    files = listing((source.files(row)[0] for row in sorted(source.skipped)), 10)
    warn(
        "skipped",
        f"{len(source.skipped)} of {source.size} rows could not be read, and are NA: {files}. The "
        "result's or the store's `skipped` lists them all, with the reasons.",
    )
