"""The source whose rows are the words of `as_words`, and the windows that they are read from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...hooks.ablation import MeanAblation
from ...hooks.lifetime import active_edits
from ...hub.tokenizer import tokenizer_of
from ...inputs.described import check_name_count
from ...inputs.source import Source
from ...inputs.tokenized import Tokenized, mention_unknown_tokens
from ...inputs.windows import View, is_one_window, token_views, window_source
from ...inputs.word_sources import EncodedTexts, encoded_words, is_causal, started_words
from ...inputs.words import Words
from ...run.pooling import WORD_POOLS
from ...utils.interrupts import checkpoint
from ...utils.rows import Rows
from ...values import tokens
from ...values.layout import Excerpt, Labels
from ...values.tokens import TokenColumns

_TOKENS_IN_A_PASS = 4096


class Reads(NamedTuple):
    """The tokens that one pool takes from one window."""

    places: list[int]  # in the window
    words: list[int]  # the row of the user's table that each counts for
    shares: list[float]  # of that word's mean


def _shares(text: Tokenized, pool: str) -> dict[int, float]:
    """Return each pooled token's share of its word."""
    pooled = (of_word[WORD_POOLS[pool]] for of_word in text.tokens_by_word())
    return {token: 1 / len(of_word) for of_word in pooled for token in of_word}


def _reads(view: View, text: Tokenized, rows: list[int], shares: dict[int, float]) -> Reads:
    taken = [(place, token) for place, token in view.reads if token in shares]
    words = [rows[text.word_of[token]] for _, token in taken]
    return Reads([place for place, _ in taken], words, [shares[token] for _, token in taken])


class _WordTokens:
    """The token table, with the words as its rows."""

    longest = 0

    def __init__(self, columns: TokenColumns) -> None:
        self._columns = tokens.by_word(columns)

    def token_columns(self, rows: Rows) -> TokenColumns:
        return tokens.of_rows(self._columns, rows)


class WordRows(Source):
    """A source with a row for each word. The model runs on `windows`, and not on these rows.

    Attributes:
        windows: The source of the texts, or of windows of those that are too long.
        reads: For each pool, what it takes from each window.
        upcoming: The words that are going to be asked for, in that order.
    """

    def __init__(
        self, model: nn.Module, words: Words, pools: Iterable[str], names: list[str] | None
    ) -> None:
        super().__init__(model, len(words))
        self.names = names or words.names
        check_name_count(self.names, self.size)
        tokenizer, texts = tokenizer_of(model), started_words(model, words)
        mention_unknown_tokens(tokenizer, [text for text, _ in texts])
        limit, context = tokenizer.stated_limit, words.context
        are_whole = all(is_one_window(text, limit, context) for text, _ in texts)
        causal = not are_whole and is_causal(model)
        self.reads: dict[str, list[Reads]] = {pool: [] for pool in pools}
        views, excerpts = [], []
        for number, (text, rows) in enumerate(texts):
            checkpoint()
            shares = {pool: _shares(text, pool) for pool in self.reads}
            for view in token_views(text, limit, context, causal):
                views.append(view)
                excerpts.append(Excerpt(number, view.places, text.length))
                for pool, reads in self.reads.items():
                    reads.append(_reads(view, text, rows, shares[pool]))
        encoded = EncodedTexts(
            tokenizer, [encoded_words(words, n, *t) for n, t in enumerate(texts)]
        )
        labels = Labels(len(texts), words.text_names, encoded, has_our_padding=True)
        if not are_whole:
            labels = Labels(len(texts), has_our_padding=True, excerpts=excerpts)
        self.text = self.windows = window_source(model, views, labels)
        self.texts = _WordTokens(encoded.token_columns(range(len(texts))))
        self.upcoming: list[int] = []
        self._text_names = words.text_names

        every = (enumerate(reads) for reads in self.reads.values())
        pairs = {(word, window) for reads in every for window, own in reads for word in own.words}
        self._words, self._windows = torch.tensor([*pairs], dtype=torch.int64).view(-1, 2).unbind(1)
        unread = set(self.all_rows()).difference(self._words.tolist())
        self.skipped = {
            row: "It has no token of its own." if words.items[row] else "It is missing or empty."
            for row in sorted(unread)
        }

    def batch_size(self, asked: int) -> int:
        """Return how many windows run together: fewer if they are long, to save memory."""
        if any(isinstance(edit, MeanAblation) for edit in active_edits(self.model)):
            return asked  # its mean is over the user's batch
        longest = max(map(self.windows.length, self.windows.all_rows()))
        return min(asked, max(_TOKENS_IN_A_PASS // longest, 1))

    def windows_of(self, words: Tensor) -> list[int]:
        """Return the windows that these words are read from."""
        return list(self._windows[torch.isin(self._words, words)].unique().tolist())

    def faults(self, rows: Rows) -> dict[int, str]:
        return {row: self.skipped[row] for row in rows if self.skipped and row in self.skipped}

    @contextmanager
    def reading_ahead(self, rows: Iterable[int], batch_size: int) -> Iterator[None]:
        self.upcoming = list(rows)
        try:
            yield
        finally:
            self.upcoming = []

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        yield repr(self._text_names).encode()
        yield from self.windows.contents()
        for pool in sorted(self.reads):
            yield from (repr(tuple(reads)).encode() for reads in self.reads[pool])

    def steps(self) -> list[str]:
        return ["Join the words into texts, and run long ones in windows that overlap."]
