"""`extract_activations`: chosen layers for a whole data set, in one call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ..core.errors import ArgumentError, check_choice, check_count
from ..core.files import as_path
from ..core.layers import Layers
from ..core.models import as_module
from ..core.stack import StopPass
from ..hooks import silence
from ..hooks.call import Call
from ..hooks.edits import Edit
from ..inputs.batch import Batch
from ..inputs.choose import source_for
from ..run.loop import Job, JobWatcher, Loop
from ..values.address import PARTS, Key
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
        self.reads = list(layers.values())
        self.reads_elements = any(element is not None for element in reader.elements.values())
        self.padding = "fine" if reader.ignores_padding else "slower"
        self._plan, self._max_bytes = plan, max_bytes
        self._causes = silence.structural_causes(None, layers)
        self._read: dict[Key, tuple[int, Tensor]] = {}
        self._attach(layers)

    def _value(self, call: Call, value: Any) -> None:
        found = self.reader.read(call, value, self._rows)
        self._results.describe(call.key, found.source, found.axes)
        last = len(self._read) + 1 == self._expected
        self._read[call.key] = call.order, found.rows if last else found.rows.clone()
        if last:
            raise StopPass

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
        rows, first = batch.rows, self._first
        shifted = isinstance(rows, range) and range(rows.start - first, rows.stop - first)
        places = shifted or [row - first for row in rows]
        self._results.write(places, {key: value for key, (_, value) in in_order})

    def collect(self, rows: range | None) -> Results:
        """The values for a run of rows, or for all."""
        self._first, size = (rows.start, len(rows)) if rows else (0, self.loop.source.size)
        self._results = Results(size, self._max_bytes, _WAY_OUT)
        self.loop.run(self, rows)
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
) -> Activations | Path:
    """Each layer's values for every row of `x`, in input order.

    With `path` they go to a store on disk, whose path is returned; the same call resumes an
    unfinished one. `shard=(i, n)` writes share i of n, by default this process's under torchrun.

        extract_activations(model, sentences, ["encoder", "pooler:input"], pool="token_mean")
    """
    selected = select_layers(as_module(model), layers)
    reader = RowReader(selected, pool, element, batch_dim)
    what = check_choice(what, "what", PARTS[::-1])
    batch_size = check_count(batch_size, "batch_size")
    if path is None and shard is not None:
        raise ArgumentError("Shards write parts of one store, so `shard` needs `path`.")
    destination = None if path is None else (as_path(path), own_shard(shard))
    source = source_for(model, x, row_names)
    with Loop(source, batch_size) as loop:
        plan = survey(source, selected) if stop_early else Survey()
        with Extraction(loop, selected, reader, what, plan, max_bytes) as extraction:
            if destination is not None:
                return extract_to_store(extraction, *destination, progress)
            with loop.progress(source.size, progress):
                results = extraction.collect(None)
    extraction.report_silent(results.tables)
    return results.labelled(Activations, extraction._names(results.tables), source.labels)
