"""Whole texts as tokens, each with its word, for the analyses that report by word."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn

from ..hub.spans import AT_ONCE, NOWHERE, WORD, Encoded, Span, encoded_rows, word_numbers
from ..hub.tokenizer import UNCUT, Tokenizer
from ..modules.models import unwrap
from ..utils.errors import InputError, counted, listing, position, warn
from ..utils.interrupts import checkpoint
from .chats import Chats, encoded_chats
from .source import split
from .words import JoinedWords, Words


class Tokenized(NamedTuple):
    """One text, without the special tokens, which are `before` and `after` it."""

    text: str
    ids: list[int]
    spans: list[Span]
    words: list[str]
    word_of: list[int]  # for each token, the number of its word, or -1
    masked_with: Sequence[Any]  # tokens that are equal in this are one word to a masked model
    before: list[int]
    after: list[int]
    scored: Sequence[int]  # the tokens that count, which in a chat are not all

    @property
    def length(self) -> int:
        return len(self.before) + len(self.ids) + len(self.after)

    def tokens_by_word(self) -> list[list[int]]:
        tokens: list[list[int]] = [[] for _ in self.words]
        for token, word in enumerate(self.word_of):
            if word >= 0:
                tokens[word].append(token)
        return tokens


def tokenized(encoded: Encoded, word_spans: list[Span] | None = None) -> Tokenized:
    """Set the special tokens apart, and give each other token its word.

    Without `word_spans`, words are split at spaces.
    """
    text, ids, spans = encoded[:3]
    in_text = [place for place, span in enumerate(spans) if span != NOWHERE]
    first, stop = (in_text[0], in_text[-1] + 1) if in_text else (len(ids), len(ids))
    starts = list(accumulate((start for start, _ in spans[first:stop]), max))
    at_spaces = [word.span() for word in WORD.finditer(text)]
    word_spans = at_spaces if word_spans is None else word_spans
    word_of = word_numbers([end for _, end in word_spans], starts)
    own_words = encoded.own_words[first:stop] if encoded.own_words else None
    own_words = own_words or word_numbers([end for _, end in at_spaces], starts)
    return Tokenized(
        text,
        ids[first:stop],
        spans[first:stop],
        [text[start:end] for start, end in word_spans],
        word_of,
        list(zip(word_of, own_words, strict=True)),
        ids[:first],
        ids[stop:],
        range(stop - first),
    )


def tokenized_texts(
    tokenizer: Tokenizer, texts: Sequence[str | JoinedWords], of_output: bool = False
) -> Iterator[Tokenized]:
    """Tokenize texts without cutting them. With `of_output`, they are a decoder's."""
    for rows in split(range(len(texts)), AT_ONCE):
        checkpoint()
        some = [texts[row] for row in rows]
        strings = [text if isinstance(text, str) else text.text for text in some]
        encoded = encoded_rows(tokenizer, strings, None, UNCUT, of_output)
        for text, tokens in zip(some, encoded, strict=True):
            yield tokenized(tokens, None if isinstance(text, str) else text.spans)


def tokenized_words(
    tokenizer: Tokenizer, words: Words, of_output: bool = False
) -> list[tuple[Tokenized, list[int]]]:
    """Return each text with the rows of its words, and warn of words that get no result."""
    joined = words.texts()
    texts = list(tokenized_texts(tokenizer, joined, of_output))
    crossed, without_tokens, indented = [], [], []
    for text, (_, rows, spans) in zip(texts, joined, strict=True):
        for word, tokens in enumerate(text.tokens_by_word()):
            if not tokens:
                without_tokens.append(rows[word])
            elif word + 1 < len(spans) and text.spans[tokens[-1]][1] > spans[word + 1][0]:
                crossed.append(rows[word])
            if text.text.endswith("\n ", 0, spans[word][0]):
                indented.append(rows[word])

    def named(rows: list[int]) -> str:
        return listing((f"{position(row)} ({words.items[row]!r})" for row in sorted(rows)), 10, "")

    if missing := [position(row) for row, word in enumerate(words.items) if not word]:
        warn(
            "missing_words",
            f"`x` has {counted(len(missing), 'missing or empty word')}, in row "
            f"{listing(missing, 10, '')}. Those are left out of their texts, and get NA.",
        )
    if crossed:
        warn(
            "shared_token",
            f"The last token of word {named(crossed)} reaches into the next word, and counts for "
            "the first of the two alone. To keep them together, make them one word.",
        )
    if indented:
        warn(
            "spaces",
            f"Word {named(indented)} begins a line, and gets a space before it. Unless that is "
            "meant, set its `space` to false.",
        )
    if without_tokens:
        warn("no_token", f"Word {named(without_tokens)} has no token of its own, and is NA.")
    return [(text, rows) for text, (_, rows, _) in zip(texts, joined, strict=True)]


def tokenized_chats(model: nn.Module, tokenizer: Tokenizer, chats: Chats) -> Iterator[Tokenized]:
    """Yield each chat up to the end of its last message.

    Its words and scored tokens are those of its reply, or without one, of all its messages.
    """
    for (text, ids, spans, *_), last_start in encoded_chats(model, chats):
        origin = last_start if chats.has_replies else 0
        first = int(ids[0] == tokenizer.backend.bos_token_id and spans[0] == NOWHERE)
        scored = [place - first for place, (start, _) in enumerate(spans) if start >= origin]
        stop = first + scored[-1] + 1 if scored else first
        words = list(WORD.finditer(text, origin))
        starts = (start if start >= origin else -1 for start, _ in spans[first:stop])
        word_of = word_numbers([word.end() for word in words], starts)
        listed = [word[0] for word in words]
        kept = slice(first, stop)
        yield Tokenized(
            text, ids[kept], spans[kept], listed, word_of, word_of, ids[:first], [], scored
        )


def _start_of(model: nn.Module, tokenizer: Tokenizer) -> list[int]:
    """Return the start token for a causal model whose tokenizer adds none."""
    table = getattr(model, "get_input_embeddings", lambda: None)()
    if tokenizer.lone_id >= getattr(table, "num_embeddings", UNCUT):
        raise InputError(
            f"The tokenizer's start token {tokenizer.label(tokenizer.lone_id)!r} has no embedding "
            "in this model. Set `start_token` to false, and nothing predicts the first token."
        )
    return [tokenizer.lone_id]


def with_start_token(
    model: nn.Module, tokenizer: Tokenizer, texts: list[Tokenized], wanted: bool
) -> list[Tokenized]:
    """Give each text of a causal model a start token, or none. An empty text stays as it is."""
    lacks_one = wanted and any(text.ids and not text.before for text in texts)
    start = _start_of(unwrap(model), tokenizer) if lacks_one else []
    return [
        text._replace(before=(text.before or start) if wanted else []) if text.ids else text
        for text in texts
    ]


def mention_unknown_tokens(tokenizer: Tokenizer, texts: Sequence[Tokenized]) -> None:
    """Warn of words for which the model gets the token that stands for anything unknown."""
    unknown, written = tokenizer.backend.unk_token_id, tokenizer.backend.unk_token
    words = dict.fromkeys(
        text.words[text.word_of[token]]
        for text in texts
        if unknown in text.ids and written not in text.text
        for token in text.scored
        if text.ids[token] == unknown and text.word_of[token] >= 0
    )
    if words:
        warn(
            "unknown_token",
            f"The tokenizer cannot spell {listing(words, 10)}, so the results there are those of "
            f"{written}, which stands for anything unknown.",
        )


def mention_second_starts(tokenizer: Tokenizer, beginnings: Sequence[Sequence[int]]) -> None:
    """Warn of rows that begin with the start token twice."""
    start = tokenizer.backend.bos_token_id
    start = tokenizer.backend.cls_token_id if start is None else start
    if rows := [position(row) for row, ids in enumerate(beginnings) if [*ids[:2]] == [start] * 2]:
        warn(
            "start_token",
            f"Row {listing(rows, quote='')} begins with the start token, and gets a second one. "
            f"Leave {tokenizer.label(start)!r} out of the text, or for a chat, use as_chat().",
        )
