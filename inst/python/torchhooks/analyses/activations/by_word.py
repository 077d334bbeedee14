"""Extraction with a row for each word, whose tokens may be read from several windows."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...hooks.call import Call
from ...inputs.batch import Batch
from ...run.extraction import Extraction
from ...run.pooling import WORD_POOLS, columns_of_tokens
from ...run.results import Results
from ...run.row_reader import Read, RowReader
from ...utils.errors import ArgumentError
from ...utils.rows import Rows, padding_value, widest_float
from ...utils.tensors import widened
from ...utils.types import Nested
from ...values.address import Key
from .word_rows import WordRows

_WAY_OUT = "Choose fewer `layers`, or write to disk with `path`."
# A store's parts are much shorter than a window, so the words of several are computed together.
_WORDS_AHEAD, _BYTES_AHEAD = 8192, 2**27


def word_pools(reader: RowReader) -> set[str]:
    """Return the reader's pools by word, which cannot be mixed with others."""
    by_word = [pool for pool in reader.pools.values() if pool in tuple(WORD_POOLS)]
    if 0 < len(by_word) < len(reader.pools):
        raise ArgumentError(
            "A pool by word gives a row for each word, and any other a row for each text, so one "
            "call cannot have both."
        )
    return set(by_word)


class _WordSums(Results):
    """Results into which each window's tokens are added, with their shares of their words."""

    def __init__(
        self, source: WordRows, reader: RowReader, words: Tensor, max_bytes: float | None
    ) -> None:
        super().__init__(len(words), max_bytes, _WAY_OUT)
        self._source, self._reader = source, reader
        self.place = torch.full((source.size or 0,), -1)  # of each word among the rows here
        self.place[words] = torch.arange(len(words))
        self.row_bytes = 0
        self._sums: dict[Key, Tensor] = {}
        self._shares: dict[Key, Tensor] = {}

    def write(self, places: Rows, values: Mapping[Key, Tensor], keep: bool = False) -> None:
        """Add the tokens that were read from the windows `places`."""
        if new := {key: tokens for key, tokens in values.items() if key not in self._sums}:
            self.row_bytes += sum(t.shape[1] * t.element_size() for t in new.values())
            self.check_room(self.row_bytes)
            self._sums |= {key: t.new_zeros(self._rows, t.shape[1]) for key, t in new.items()}
            self._shares |= {key: torch.zeros(self._rows, dtype=torch.float64) for key in new}
        for key, tokens in values.items():
            reads = [self._source.reads[self._reader.pool_of(key)][window] for window in places]
            rows = self.place[[word for own in reads for word in own.words]]
            shares = torch.DoubleTensor([share for own in reads for share in own.shares])
            wanted = rows >= 0
            self._sums[key].index_add_(
                0, rows[wanted], (tokens * shares[:, None].to(tokens))[wanted]
            )
            self._shares[key].index_add_(0, rows[wanted], shares[wanted])

    def finish(self) -> None:
        """File the sums as rows. A word that lacks any of its tokens becomes padding."""
        for key, sums in self._sums.items():
            sums[self._shares[key] < 1 - 1e-9] = padding_value(sums.dtype)
        super().write(range(self._rows), self._sums, keep=True)

    def of_words(self, words: Tensor) -> Results:
        part = Results(len(words), None, _WAY_OUT)
        part.take_descriptions(self)
        part.write(
            range(len(words)), {k: v[self.place[words]] for k, v in self._sums.items()}, True
        )
        return part


class WordExtraction(Extraction):
    """The extraction for a loop whose source is `WordRows`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert isinstance(self.loop.source, WordRows)
        self._source, self._places = self.loop.source, None
        self._latest: _WordSums | None = None
        self._is_ahead = False  # whether that holds words which are yet to be asked for

    def _read_rows(self, call: Call, value: Nested) -> Read:
        """Return the tokens that the layer's pool takes, one window after another."""
        by_row = self.reader.by_row(call, value, len(self._rows))
        by_row = by_row.tokens_second() if by_row.axes == ("row", "channel", "token") else by_row
        pool, windows = self.reader.pool_of(call.key), self._source.windows
        columns = columns_of_tokens(pool, by_row, [windows.length(window) for window in self._rows])
        reads = [self._source.reads[pool][window].places for window in self._rows]
        rows = [row for row, places in enumerate(reads) for _ in places]
        taken = [columns[row][place] for row, places in enumerate(reads) for place in places]
        tokens = widened(by_row.tensor[rows, taken])
        tokens = tokens if tokens.is_floating_point() else tokens.to(widest_float(tokens.device))
        return Read(tokens, ("row", by_row.axes[-1]), by_row)

    def rows_done(self, batch: Batch) -> int:
        assert self._latest is not None
        reads = next(iter(self._source.reads.values()))
        words = [word for window in batch.rows for word in reads[window].words]
        shares = torch.tensor([share for window in batch.rows for share in reads[window].shares])
        return round(float(shares[self._latest.place[words] >= 0].sum()))

    def _computed(self, words: Tensor) -> _WordSums:
        sums = self._latest = _WordSums(self._source, self.reader, words, self._max_bytes)
        self._fill(sums, self._source.windows_of(words), self._source.windows)
        sums.finish()
        return sums

    def collect(self, rows: Rows | None) -> Results:
        if rows is None:
            return self._computed(torch.arange(self._source.size or 0))
        words, latest, upcoming = torch.tensor(rows), self._latest, self._source.upcoming
        first = bisect_left(upcoming, rows[0])
        if latest is None or upcoming[first : first + len(rows)] != list(rows):
            computed = self._computed(words)
            self._is_ahead = False
            return computed
        if not self._is_ahead or (latest.place[words] < 0).any():
            count = max(min(_WORDS_AHEAD, _BYTES_AHEAD // max(latest.row_bytes, 1)), len(rows))
            latest, self._is_ahead = self._computed(torch.tensor(upcoming[first:][:count])), True
        return latest.of_words(words)
