"""Where each token stands in its text, which word it belongs to, and how it reads."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..utils.interrupts import checkpoint
from ..utils.rows import Rows
from ..values.tokens import NUMBERS, TokenColumns
from .tokenizer import WORD_START, Tokenizer

WORD = re.compile(r"\S+")
NOWHERE = (-1, -1)  # the span of a token that stands for no part of the text
AT_ONCE = 4096  # texts in one call of the tokenizer
_BROKEN = "\ufffd"  # what a part of a character decodes to
_MOST_BYTES = 4  # of one character

Span = tuple[int, int]  # a token's start and end in its text


class Encoded(NamedTuple):
    """A text with its token ids. The other fields have an item for each token."""

    text: str
    ids: list[int]
    spans: list[Span]
    own_words: Sequence[int | None] | None = None  # as the tokenizer splits the text
    words: list[int] | None = None  # as the user does, if not at spaces; -1 for none
    marks: Mapping[str, Sequence[str | None]] = {}  # more columns of the token table


def word_numbers(ends: list[int], starts: Iterable[int]) -> list[int]:
    """Return the word of each token, or -1. What lies between two words counts for the second."""
    return [min(bisect_right(ends, start), len(ends) - 1) if start >= 0 else -1 for start in starts]


def _is_readable(label: str) -> bool:
    return bool(label) and _BROKEN not in label


def _searched_spans(
    tokenizer: Tokenizer, text: str, ids: list[int], special: list[int], of_output: bool
) -> list[Span]:
    """Find each token's text from left to right, for a backend that gives no offsets."""
    spans: list[Span] = []
    cursor = 0
    while len(spans) < len(ids):
        first = len(spans)
        # One character may be spread over several tokens, which then share its span.
        ends = range(first + 1, first + _MOST_BYTES + 1)
        runs = [tokenizer.decoded(ids[first:end], of_output) for end in ends]
        count = next((n for n, run in enumerate(runs, 1) if _is_readable(run)), 1)
        piece = runs[count - 1].removeprefix("##")
        match = re.compile(re.escape(piece), re.IGNORECASE).search(text, cursor) if piece else None
        if special[first]:
            spans.append(NOWHERE)
        elif match is None:  # such as an unknown token, which stands for what comes next
            spans.append((cursor, cursor))
        else:
            spans += [match.span()] * min(count, len(ids) - first)
            cursor = match.end()
    return spans


def encoded_rows(
    tokenizer: Tokenizer,
    texts: list[str],
    pairs: list[str] | None,
    limit: int,
    of_output: bool = False,
    adds_special: bool = True,
) -> list[Encoded]:
    """Return each row's text, its ids as the model gets them, and their spans.

    The two texts of a pair are joined with a space. With `of_output`, the texts are a decoder's.
    """
    has_offsets = bool(getattr(tokenizer.backend, "is_fast", False))
    encoded = tokenizer.tokenize(
        limit,
        return_special_tokens_mask=True,
        return_offsets_mapping=has_offsets,
        add_special_tokens=adds_special,
        **({"text_target": texts} if of_output else {"text": texts, "text_pair": pairs}),
    )
    rows = []
    for row, (first, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        text = first if pairs is None else f"{first} {pairs[row]}"
        special = encoded["special_tokens_mask"][row]
        if not ids:
            rows.append(Encoded(text, [tokenizer.lone_id], [NOWHERE]))
        elif has_offsets:
            spans = encoded["offset_mapping"][row]
            if pairs is not None:
                shifts = [len(first) + 1 if side else 0 for side in encoded.sequence_ids(row)]
                spans = [
                    (start + shift, end + shift)
                    for (start, end), shift in zip(spans, shifts, strict=True)
                ]
            marked = zip(spans, special, strict=True)
            spans = [NOWHERE if is_special else span for span, is_special in marked]
            rows.append(Encoded(text, ids, spans, encoded.word_ids(row)))
        else:
            spans = _searched_spans(tokenizer, text, ids, special, of_output)
            rows.append(Encoded(text, ids, spans))
    return rows


def readable_label(
    tokenizer: Tokenizer, id: int, text: str, span: Span, of_output: bool = False
) -> str:
    """Return a token's text, or the span that it covers if it does not decode by itself.

    SentencePiece's lone space has no text, and the span of the letter that follows it, so it is
    shown as a space.
    """
    label = tokenizer.output_label(id) if of_output else tokenizer.label(id)
    if _is_readable(label) or span == NOWHERE:
        return label
    is_space = tokenizer.backend.convert_ids_to_tokens(id) == WORD_START
    return " " if is_space else (text[slice(*span)] or " ")


def decoded_row(tokenizer: Tokenizer, ids: list[int]) -> Encoded:
    """Return the text and spans of ids that were never a text, such as generated ones."""
    special = set(tokenizer.backend.all_special_ids)
    prefixes = [
        tokenizer.backend.decode(ids[:n], skip_special_tokens=True) for n in range(len(ids) + 1)
    ]
    starts = (len(text.rstrip(_BROKEN)) for text in prefixes)
    bounds = zip(ids, starts, map(len, prefixes[1:]), strict=False)
    spans = [NOWHERE if id in special else (start, end) for id, start, end in bounds]
    return Encoded(prefixes[-1], ids, spans)


def token_columns(
    tokenizer: Tokenizer,
    rows: Rows,
    encode: Callable[[Rows], list[Encoded]],
    of_output: bool = False,
) -> TokenColumns:
    """Build the token table of some rows.

    A token that is only a part of a character shows all of it.
    """
    texts: dict[str, list[str | None]] = {"token": []}
    tables = []
    for first in range(0, len(rows), AT_ONCE):
        checkpoint()
        numbers = []
        for row, encoded in enumerate(encode(rows[first : first + AT_ONCE]), first):
            text, ids, spans = encoded[:3]
            ends = [word.end() for word in WORD.finditer(text)]
            words = encoded.words or word_numbers(ends, (start for start, _ in spans))
            for place, (id, word, span) in enumerate(zip(ids, words, spans, strict=True)):
                texts["token"].append(readable_label(tokenizer, id, text, span, of_output))
                numbers.append((row, place, id, word, *span))
            for name, marks in encoded.marks.items():
                texts.setdefault(name, []).extend(marks)
        tables.append(torch.tensor(numbers, dtype=torch.int32))
    by_name = zip(NUMBERS, torch.cat(tables).unbind(1), strict=True)
    columns = {name: column.long() if name == "row" else column.clone() for name, column in by_name}
    return columns | texts
