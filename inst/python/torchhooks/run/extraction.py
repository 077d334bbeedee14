"""The job that reads layers for each row, for extraction and for attention maps."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from ..hooks import silence
from ..hooks.call import Call
from ..hooks.edits import Edit
from ..inputs.batch import Batch, without_cache
from ..inputs.source import Source
from ..modules.call_stack import StopPass
from ..utils.rows import Rows
from ..utils.transfers import InTransit
from ..utils.types import Nested
from ..values.address import Key
from ..values.by_row import RowValue
from ..values.selection import Selection
from .loop import Job, JobWatcher, Loop
from .passes import without_logits
from .results import Results
from .row_reader import Read, RowReader
from .shortcuts import Shortcuts


class Extraction(JobWatcher, Job):
    """A job that files each wanted call's rows under their place in the input."""

    any_order = True
    way_out = "Shrink each row with `pool`, or write to disk with `path`."  # of too large a result

    def __init__(
        self,
        loop: Loop,
        layers: Selection,
        reader: RowReader,
        what: str,
        shortcuts: Shortcuts,
        max_bytes: float | None,
    ) -> None:
        super().__init__()
        self.loop, self.reader, self._part = loop, reader, what
        self.reads, self.addresses = list(layers.values()), list(layers)
        self.reads_elements = any(element is not None for element in reader.elements.values())
        self.uses_cache = self.reads_elements or bool(loop.watchers)  # who may read it
        self.padding = "fine" if reader.ignores_padding else "slower"
        self._shortcuts, self._max_bytes = shortcuts, max_bytes
        self._causes = silence.structural_causes(None, layers)
        self._read: dict[Key, tuple[int, Tensor]] = {}
        self._attach(layers)

    def _value(self, call: Call, value: Nested) -> None:
        read = self._read_rows(call, value)
        self._results.describe(call.key, read.source, read.axes)
        self._describe(call, read.source)
        is_last = len(self._read) + 1 == self._expected
        # Unless the pass stops here, a later layer may write to this memory.
        rows = read.rows if is_last else read.rows.clone(memory_format=torch.contiguous_format)
        self._read[call.key] = call.order, rows
        if is_last:
            raise StopPass

    def _read_rows(self, call: Call, value: Nested) -> Read:
        return self.reader.read(call, value, len(self._rows))

    def _describe(self, call: Call, value: RowValue) -> None:
        """Take note of a value, in a subclass that needs more than the names of its axes."""

    def _may_stop_early(self) -> bool:
        """Return whether a pass may end at the last wanted call.

        It may not while the user's own hooks watch, or an edit has yet to show that it fires.
        """
        return all(isinstance(w, Edit) and not w.unfired() for w in self.loop.watchers)

    def prepared(self, batch: Batch) -> Batch:
        return batch if self.uses_cache else without_cache(batch)

    def run(self, batch: Batch) -> None:
        self._read, self._rows = {}, batch.rows
        expected = self._shortcuts.calls_for(batch)
        self._expected = expected if expected and self._may_stop_early() else None
        with nullcontext() if self._expected else without_logits(batch, self):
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
        """Write the values that were on their way from the device into the results."""
        while self._in_transit:
            places, values = self._in_transit.pop()
            are_copies = self._expected is None and not values.can_wait  # and not pinned
            self._results.write(places, values.arrived(), keep=are_copies)

    def collect(self, rows: Rows | None) -> Results:
        """Run some rows, or all, and return their values."""
        self._places = None if rows is None else {row: place for place, row in enumerate(rows)}
        size = self.loop.source.size if rows is None else len(rows)
        results = Results(size, self._max_bytes, self.way_out)
        self._fill(results, rows, self.loop.source)
        return results

    def _fill(self, results: Results, rows: Rows | None, source: Source) -> None:
        self._results = results
        self._in_transit: list[tuple[Rows, InTransit[Key]]] = []
        self.loop.run(self, rows, source=source)
        self._file_arrivals()

    def report_silent(self, heard: Iterable[Key]) -> None:
        heard = list(heard)
        silence.report_silent(self._unheard(heard, silence.NOT_CALLED), fatal=not heard)
