"""The choice of which rows share a pass, so that each gets the values that it would get alone.

If padding changes any module's values, or a wanted layer's padding cannot be located, texts are
batched by equal lengths; if they differ even then, they run row by row. A job that files by row
gets texts sorted by length, unless a hook or an edit could tell. Then the batches are the user's:
consecutive rows.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from math import inf
from typing import Literal

from torch import nn

from ..hooks.watcher import Watcher
from ..inputs.batch import Batch, without_cache
from ..inputs.source import Source
from ..inspection.axis_trace import axis_trace_of
from ..inspection.facts import stated_fact
from ..inspection.leaks import Leaks, leaks_of
from ..modules.models import type_name, unwrap
from ..operations.names import ATTENTION_PARTS
from ..utils.errors import warn
from ..utils.rows import Rows
from ..values.address import Address
from ..values.selection import Selection

_FEW_TOKENS = 256


def _ids(layers: Iterable[nn.Module]) -> set[int]:
    return {id(unwrap(layer)) for layer in layers}


Padding = Literal["fine", "slower", "never"]


class BatchNeeds:
    """What a job says about how its rows may be batched."""

    any_order = False  # it files its results by row, so rows may be batched for speed
    padding: Padding = "fine"
    reads: Iterable[nn.Module] | None = None  # the layers that it needs; None for the output
    addresses: Iterable[Address] = ()  # those of them that it taps
    takes_rows_apart = False  # it runs some of a batch's rows alone, or several times over
    uses_cache = True  # false if all its passes are `without_cache`, which the dry runs then share
    reads_elements = False  # it reads other tensors of their values than the first

    def scored_layers(self) -> Selection:
        """Return the layers that its target reads, beside those in `reads`."""
        return {}

    def kind_of(self, row: int) -> Hashable:
        """Return something that rows must have in common in order to share a pass."""
        return None


class Batching:
    """The way in which one job's rows are put into batches, and those into passes.

    Texts are ours to pad, or not to. Pictures and sounds share a pass only if equal in size. Any
    other input is run as the user made it.
    """

    def __init__(
        self, source: Source, job: BatchNeeds, watchers: Callable[[], list[Watcher]]
    ) -> None:
        self._source, self._job, self._watchers = source, job, watchers
        self._texts = source.text if source.size != 1 else None
        self._pads = job.padding != "never"
        self._most_rows: int | None = None
        self._must_check_leaks = self._pads and not source.pads_itself
        if self._texts is not None:
            extremes = Batch.of(source.model, *source.extremes(), range(2))
            layout = (extremes if job.uses_cache else without_cache(extremes)).layout
            if any(address.site.is_inside for address in job.addresses):
                axis_trace_of(layout, True)  # first, as it then serves the test for leaks too
            leaks = leaks_of(layout) or Leaks(refuses=True)
            self._pads &= not (leaks.changed or leaks.refuses or self._spoilt(leaks))
            self._pads &= self._texts.takes_mask and not self._reads_operations()
            self._most_rows = 1 if leaks.needs_single_rows else None
        mixes_rows = stated_fact(unwrap(source.model), "mixes_rows")
        if mixes_rows and source.can_be_split:
            self._most_rows = 1 if mixes_rows.value else None

    def _layers(self, for_elements: bool = False) -> set[int]:
        """Return the ids of the layers whose padding the job or a watcher needs to know.

        With `for_elements`, only those count that read a later tensor than the first.
        """
        job, layers = self._job, set[int]()
        if job.reads_elements or not for_elements:
            layers = _ids([self._source.model] if job.reads is None else job.reads)
            layers |= _ids(job.scored_layers().values())
        for watcher in self._watchers():
            if watcher._reads_padding and (watcher._reads_elements or not for_elements):
                layers |= _ids(watcher._selection.values())
        return layers

    def _reads_operations(self) -> bool:
        """Return whether the job or a watcher reads an operation other than attention.

        The dry run for leaks does not show whether the padding of those can be located.
        """
        watched = (a for w in self._watchers() if w._reads_padding for a in w._selection)
        scored = self._job.scored_layers()
        sites = [address.site for address in (*self._job.addresses, *scored, *watched)]
        return any(site.is_inside and site.part not in ATTENTION_PARTS for site in sites)

    def _spoilt(self, leaks: Leaks) -> set[int]:
        """Return the ids of the needed layers whose values padding would spoil."""
        return (leaks.unmasked & self._layers()) | (leaks.changed_elsewhere & self._layers(True))

    def _by_length(self, batch_size: int | None, rows: Rows | None) -> list[Rows] | None:
        """Group texts by length, or return None if the job or a watcher could tell."""
        texts = self._texts
        if not (texts and self._job.any_order) or any(w._minds_batches for w in self._watchers()):
            return None
        rows = self._source.all_rows() if rows is None else rows
        # For a few short texts, a further pass costs more than any padding.
        is_small = (
            len(rows) <= _FEW_TOKENS
            and len(rows) * max(map(texts.length, rows), default=0) <= _FEW_TOKENS
        )
        padded = self._pads and (self._job.padding == "fine" or is_small)
        size = self._most_rows or batch_size
        return [
            part for same in self._by_kind(rows) for part in texts.by_length(same, size, padded)
        ]

    def _by_kind(self, rows: Rows) -> list[Rows]:
        kinds: dict[Hashable, list[int]] = {}
        for row in rows:
            kinds.setdefault(self._job.kind_of(row), []).append(row)
        return [*kinds.values()] if len(kinds) > 1 else [rows]

    @contextmanager
    def batches(self, batch_size: int | None, rows: Rows | None) -> Iterator[Iterator[Batch]]:
        """Provide the user's batches, or texts by length, and read ahead in the background."""
        source, groups = self._source, self._by_length(batch_size, rows)
        is_whole = rows in (None, source.all_rows()) and (batch_size or inf) >= (source.size or 0)
        if not is_whole or self._most_rows or self._job.takes_rows_apart:
            source.check_rows_come_first(batch_size)
        order = chain.from_iterable(groups or [source.all_rows() if rows is None else rows])
        with source.reading_ahead(order, batch_size or source.size or 1):
            yield source.batches(batch_size, rows) if groups is None else source.served(groups)

    def parts(self, batch: Batch) -> list[Batch]:
        """Split a batch into the parts whose rows can share a pass."""
        groups = [same for rows in self._source.groups(batch.rows) for same in self._by_kind(rows)]
        if self._most_rows:
            groups = [[row] for row in batch.rows]
        elif self._texts is not None and not self._pads:
            groups = [part for rows in groups for part in self._texts.by_length(rows, None, False)]
        if len(groups) == 1:
            return [batch]
        return [replace(self._source.take(group), among=batch.rows) for group in groups]

    def mention_leaks(self, batch: Batch) -> None:
        """Warn if padding changes real tokens, judging by the first batch that the user padded."""
        if not self._must_check_leaks:
            return
        if not any(sequence.is_padded for sequence in batch.layout.sequences.values()):
            return
        self._must_check_leaks = False
        leaks = leaks_of(batch.layout)
        if leaks is None:
            return
        changed = leaks.changed if self._job.reads is None else leaks.changed & self._layers()
        if changed or leaks.changed_elsewhere & self._layers(True):
            warn(
                "padding",
                f"{type_name(batch.model)} lets padding change the values of real tokens, so a "
                "padded row differs from the same row alone. Pass texts, which are then batched by "
                "equal lengths, or rows without padding.",
            )
