"""Sentences as input."""

import itertools
from array import array
from collections.abc import Iterator, Sequence

from torch import nn

from ..hub.prepare import Sentences
from .batch import Batch, Rows, Source, split

_ENCODED_AT_ONCE = 4096
_PADDING_PER_BATCH = 96  # tokens


class TextSource(Source):
    """Keeps token ids as compact arrays, since batching by length needs them all beforehand."""

    def __init__(self, model: nn.Module, sentences: Sequence[str], prepare: Sentences) -> None:
        super().__init__(model, len(sentences))
        self.prepare = prepare
        self._ids: list[array[int]] = []
        truncated = 0
        for start in range(0, len(sentences), _ENCODED_AT_ONCE):
            encoded, cut = prepare.encode(sentences[start : start + _ENCODED_AT_ONCE])
            self._ids += [array("i", ids) for ids in encoded]
            truncated += cut
        prepare.warn_truncated(truncated, len(sentences))

    def length(self, row: int) -> int:
        return len(self._ids[row])

    def tokens(self) -> list[list[str]]:
        tokenizer = self.prepare.tokenizer
        return [[tokenizer.decode([token]) for token in ids] for ids in self._ids]

    def take(self, rows: Rows) -> Batch:
        batch = self._batch((), self.prepare.pad([self._ids[row] for row in rows]), rows)
        return batch.mapped(lambda tensor: self.placement.move(tensor, copy=False))

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        return super().batches(batch_size if self.prepare.can_pad else 1, rows)

    def efficient_batches(
        self, batch_size: int, rows: Rows | None, padded: bool
    ) -> Iterator[Batch]:
        longest_first = sorted(self.all_rows() if rows is None else rows, key=self.length)[::-1]
        if not self.prepare.can_pad:
            return self.batches(1, longest_first)
        if padded:
            return map(self.take, self._similar_lengths(longest_first, batch_size))
        groups = (list(group) for _, group in itertools.groupby(longest_first, self.length))
        return (self.take(part) for group in groups for part in split(group, batch_size))

    def _similar_lengths(self, longest_first: Rows, batch_size: int) -> Iterator[Rows]:
        """End a batch early once its padding costs more than another pass would."""
        group: list[int] = []
        padding = 0
        for row in longest_first:
            padding += self.length(group[0]) - self.length(row) if group else 0
            if len(group) == batch_size or padding > _PADDING_PER_BATCH:
                yield group
                group, padding = [], 0
            group.append(row)
        yield group

    def contents(self) -> Iterator[bytes | memoryview]:
        return (repr(ids.tolist()).encode() for ids in self._ids)
