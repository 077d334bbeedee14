"""`extract_activations`: chosen layers for a whole data set, in one call."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..core.errors import ArgumentError, check_choice, check_count, listing, warn
from ..core.files import as_path
from ..core.guard import looking
from ..core.layers import Layers, by_call, select_layers
from ..core.memory import check_fits
from ..core.models import as_module
from ..hooks import silence
from ..hooks.call import Call, CallKey
from ..hooks.watcher import Watcher
from ..run.batch import Batch, Rows, Source
from ..run.inputs import source_for
from ..run.loop import StopPass, counted, forward, progress_bar
from ..run.text import TextSource
from .result import Activations
from .resume import extract_to_store, own_shard
from .rows import RowReader
from .surroundings import surroundings
from .survey import Survey, survey
from .table import RowTable

_WAY_OUT = "Shrink each row with `pool`, or write to disk with `path`."


class Extraction(Watcher):
    """Runs batches, and files each wanted call's rows under their place in the input."""

    def __init__(
        self,
        source: Source,
        layers: dict[str, nn.Module],
        reader: RowReader,
        what: str,
        batch_size: int,
        max_bytes: float | None,
    ) -> None:
        super().__init__()
        self.source, self.reader, self.what = source, reader, what
        self.survey = Survey()
        self._batch_size, self._max_bytes = batch_size, max_bytes
        self._causes = silence.structural_causes(None, layers)
        self._read: dict[CallKey, tuple[int, Tensor]] = {}
        self._rows = 0
        self._expected: int | None = None
        self._attach(layers)

    def _start(self, call: Call) -> None:
        call.note = surroundings(self.source.model)
        if self.what == "input":
            self._keep(call, call.inputs)

    def _finish(self, call: Call, output: Any) -> None:
        if self.what == "output":
            self._keep(call, output)

    def _keep(self, call: Call, value: Any) -> None:
        rows = self.reader.read(call, value, call.note, self._rows)
        last = len(self._read) + 1 == self._expected
        self._read[call.key] = call.order, rows if last else rows.clone()
        if last:
            raise StopPass

    def _run(self, batch: Batch) -> dict[CallKey, Tensor]:
        self._read, self._rows = {}, len(batch.rows)
        self._expected = self.survey.calls_for(batch)
        forward(self.source.model, batch)
        in_order = sorted(self._read.items(), key=lambda item: item[1][0])
        self._read = {}
        return {key: rows for key, (_, rows) in in_order}

    def _batches(self, rows: range | None) -> Iterable[Batch]:
        return self.source.efficient_batches(self._batch_size, rows, self.reader.ignores_padding)

    def collect(self, rows: range | None, bar: Any) -> dict[CallKey, Tensor]:
        """The values for a run of rows, or for all."""
        first, size = (rows.start, len(rows)) if rows else (0, self.source.size or 0)
        tables: dict[CallKey, RowTable] = {}
        done = checked = 0
        for batch in counted(self._batches(rows), bar):
            values = self._run(batch)
            done += len(batch.rows)
            needed = max(size, done) * sum(value[0].nbytes for value in values.values())
            if needed > checked:
                check_fits(checked := needed, self._max_bytes, _WAY_OUT)
            for key, value in values.items():
                if key not in tables:
                    tables[key] = RowTable(key[0], max(size, done), value)
                tables[key].write(_shifted(batch.rows, -first), value)
        if partial := [name for name, t in by_call(tables).items() if t.written.sum() < done]:
            warn("skipped_rows", f"Only some batches called {listing(partial)}; other rows are NA.")
        return {key: table.result(done) for key, table in tables.items()}

    def report_silent(self, heard: Iterable[CallKey]) -> None:
        layers = {layer for layer, _ in heard}
        cause = "the model's forward pass does not call it"
        silent = silence.unheard(self.layers, layers, self._causes, cause)
        silence.report_silent(silent, fatal=not layers)


def _shifted(rows: Rows, by: int) -> Rows:
    if isinstance(rows, range):
        return range(rows.start + by, rows.stop + by)
    return [row + by for row in rows]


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
    """
    selected = select_layers(as_module(model), layers)
    reader = RowReader(selected, pool, element, batch_dim)
    what = check_choice(what, "what", ("output", "input"))
    batch_size = check_count(batch_size, "batch_size")
    if path is None and shard is not None:
        raise ArgumentError("Shards write parts of one store, so `shard` needs `path`.")
    destination = None if path is None else (as_path(path), own_shard(shard))
    source = source_for(model, x, row_names)
    with looking(source.model):
        plan = survey(source, selected) if stop_early else Survey()
        with Extraction(source, selected, reader, what, batch_size, max_bytes) as extraction:
            extraction.survey = plan
            if destination is not None:
                return extract_to_store(extraction, *destination, progress)
            with progress_bar(source.size, progress) as bar:
                values = extraction.collect(None, bar)
    extraction.report_silent(values)
    result = Activations(by_call(values))
    result.row_names = source.names
    if isinstance(source, TextSource) and any(value.ndim > 2 for value in values.values()):
        result.tokens = source.tokens()
    return result
