"""Readable tokens, with their places in the text and their words."""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch

from ..utils.interrupts import checkpoint
from ..utils.rows import Rows
from ..values.tokens import NUMBERS, TokenColumns
from .tokenizer import Tokenizer

_AT_ONCE = 4096
_WORD = re.compile(r"\S+")
_BROKEN = "\ufffd"  # what a part of a character decodes to
_MOST_BYTES = 4  # of one character
_NOWHERE = (-1, -1)

Span = tuple[int, int]  # a token's start and end in its text
Encoded = tuple[str, list[int], list[Span]]  # a text, its token ids and their spans


def _is_readable(label: str) -> bool:
    return bool(label) and _BROKEN not in label


def _searched_spans(backend: Any, text: str, ids: list[int], special: list[int]) -> list[Span]:
    """Find each token's text from left to right, for a backend that gives no offsets."""
    spans: list[Span] = []
    cursor = 0
    while len(spans) < len(ids):
        first = len(spans)
        # One character may be spread over several tokens, which then share its span.
        runs = [backend.decode(ids[first : first + n]) for n in range(1, _MOST_BYTES + 1)]
        count = next((n for n, run in enumerate(runs, 1) if _is_readable(run)), 1)
        piece = runs[count - 1].removeprefix("##")
        match = re.compile(re.escape(piece), re.IGNORECASE).search(text, cursor) if piece else None
        if special[first] or match is None:
            spans.append(_NOWHERE)
        else:
            spans += [match.span()] * min(count, len(ids) - first)
            cursor = match.end()
    return spans


def encoded_rows(
    tokenizer: Tokenizer, texts: list[str], pairs: list[str] | None, limit: int
) -> list[Encoded]:
    """Return each row's text, its ids as the model gets them, and their spans.

    The two texts of a pair are joined with a space.
    """
    backend = tokenizer.backend
    has_offsets = bool(getattr(backend, "is_fast", False))
    options = {"return_special_tokens_mask": True, "return_offsets_mapping": has_offsets}
    encoded = tokenizer.tokenize(limit, text=texts, text_pair=pairs, **options)
    rows = []
    for row, (first, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
        text = first if pairs is None else f"{first} {pairs[row]}"
        special = encoded["special_tokens_mask"][row]
        if not ids:
            rows.append((text, [tokenizer.lone_id], [_NOWHERE]))
        elif has_offsets:
            spans = encoded["offset_mapping"][row]
            if pairs is not None:
                shifts = [len(first) + 1 if side else 0 for side in encoded.sequence_ids(row)]
                spans = [
                    (start + shift, end + shift)
                    for (start, end), shift in zip(spans, shifts, strict=True)
                ]
            marked = zip(spans, special, strict=True)
            spans = [_NOWHERE if is_special else span for span, is_special in marked]
            rows.append((text, ids, spans))
        else:
            rows.append((text, ids, _searched_spans(backend, text, ids, special)))
    return rows


def readable_label(tokenizer: Tokenizer, id: int, text: str, start: int, end: int) -> str:
    """Return a token's text, or the span that it covers if it does not decode by itself.

    SentencePiece's lone space has no text, and the span of the letter that follows it, so it is
    shown as a space.
    """
    label = tokenizer.label(id)
    if _is_readable(label) or start < 0:
        return label
    is_space = tokenizer.backend.convert_ids_to_tokens(id) == "\u2581"
    return " " if is_space else (text[start:end] or " ")


def decoded_row(tokenizer: Tokenizer, ids: list[int]) -> Encoded:
    """Return the text and spans of ids that were never a text, such as generated ones."""
    special = set(tokenizer.backend.all_special_ids)
    prefixes = [
        tokenizer.backend.decode(ids[:n], skip_special_tokens=True) for n in range(len(ids) + 1)
    ]
    starts = (len(text.rstrip(_BROKEN)) for text in prefixes)
    bounds = zip(ids, starts, map(len, prefixes[1:]), strict=False)
    spans = [_NOWHERE if id in special else (start, end) for id, start, end in bounds]
    return prefixes[-1], ids, spans


def token_columns(
    tokenizer: Tokenizer, rows: Rows, encode: Callable[[Rows], list[Encoded]]
) -> TokenColumns:
    """Build the token table of some rows.

    Words are split at spaces. A token that is only a part of a character shows all of it.
    """
    labels: list[str] = []
    tables = []
    for first in range(0, len(rows), _AT_ONCE):
        checkpoint()
        numbers = []
        for row, (text, ids, spans) in enumerate(encode(rows[first : first + _AT_ONCE]), first):
            ends = [word.end() for word in _WORD.finditer(text)]
            for place, (id, (start, end)) in enumerate(zip(ids, spans, strict=True)):
                label = readable_label(tokenizer, id, text, start, end)
                word = min(bisect_right(ends, start), len(ends) - 1) if start >= 0 else -1
                labels.append(label)
                numbers.append((row, place, id, word, start, end))
        tables.append(torch.tensor(numbers, dtype=torch.int32))
    by_name = zip(NUMBERS, torch.cat(tables).unbind(1), strict=True)
    columns = {name: column.long() if name == "row" else column.clone() for name, column in by_name}
    return columns | {"token": labels}
