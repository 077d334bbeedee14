"""Sentences as input."""

import itertools
from array import array
from collections.abc import Iterator, Sequence

from torch import nn

from ..core.models import unwrap
from ..core.rows import Rows
from ..core.stack import accepts
from ..hub.prepare import Sentences
from ..hub.tokens import token_columns
from ..values.tokens import TokenColumns
from .batch import Batch, Source, split

_ENCODED_AT_ONCE = 4096
_PADDING_PER_BATCH = 96  # tokens


class _Texts:
    """What a result needs in order to tell its tokens, without the model."""

    def __init__(self, sentences: Sequence[str], prepare: Sentences, longest: int) -> None:
        self._sentences, self._prepare, self.longest = sentences, prepare, longest

    def token_columns(self, rows: Rows) -> TokenColumns:
        return token_columns(self._prepare, [self._sentences[row] for row in rows])


class TextSource(Source):
    """Keeps token ids as compact arrays, since batching by length needs them all beforehand."""

    def __init__(self, model: nn.Module, sentences: Sequence[str], prepare: Sentences) -> None:
        super().__init__(model, len(sentences))
        self.prepare = prepare
        self.takes_mask = accepts(unwrap(model), "attention_mask")
        self._ids: list[array[int]] = []
        truncated = 0
        for start in range(0, len(sentences), _ENCODED_AT_ONCE):
            encoded, cut = prepare.encode(sentences[start : start + _ENCODED_AT_ONCE])
            self._ids += [array("i", ids) for ids in encoded]
            truncated += cut
        prepare.warn_truncated(truncated, len(sentences))
        self._extremes = [pick(self.all_rows(), key=self.length) for pick in (max, min)]
        self.texts = _Texts(sentences, prepare, self.length(self._extremes[0]))

    def length(self, row: int) -> int:
        return len(self._ids[row])

    def take(self, rows: Rows) -> Batch:
        padded = self.prepare.pad([self._ids[row] for row in rows])
        padded = padded if self.takes_mask else {"input_ids": padded["input_ids"]}
        return self._batch((), {n: self.placement.move(t, False) for n, t in padded.items()}, rows)

    def extremes(self) -> Batch:
        """The longest sentence and the shortest: the most padding that any batch can have."""
        return self.take(self._extremes)

    def by_length(self, rows: Rows, batch_size: int | None, padded: bool) -> Iterator[Rows]:
        """Batches of similar lengths, the longest first; unless `padded`, of equal lengths."""
        longest_first = sorted(rows, key=self.length, reverse=True)
        if padded:
            return self._similar_lengths(longest_first, batch_size)
        groups = (list(group) for _, group in itertools.groupby(longest_first, self.length))
        return (part for group in groups for part in split(group, batch_size))

    def _similar_lengths(self, longest_first: Rows, batch_size: int | None) -> Iterator[Rows]:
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
