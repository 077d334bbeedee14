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
_BROKEN = "\ufffd"
_MOST_BYTES = 4  # of one character
_NOWHERE = (-1, -1)

Span = tuple[int, int]
Encoded = tuple[str, list[int], list[Span]]


def _is_readable(label: str) -> bool:
    return bool(label) and _BROKEN not in label


def _searched_spans(backend: Any, text: str, ids: list[int], special: list[int]) -> list[Span]:
    """For a tokenizer that gives no offsets: each token's text, looked up from left to right."""
    spans: list[Span] = []
    cursor = 0
    while len(spans) < len(ids):
        first = len(spans)
        runs = [backend.decode(ids[first : first + n]) for n in range(1, _MOST_BYTES + 1)]
        count = next((n for n, run in enumerate(runs, 1) if _is_readable(run)), 1)
        piece = runs[count - 1].removeprefix("##")
        found = re.compile(re.escape(piece), re.IGNORECASE).search(text, cursor) if piece else None
        if special[first] or found is None:
            spans.append(_NOWHERE)
        else:
            spans += [found.span()] * min(count, len(ids) - first)
            cursor = found.end()
    return spans


def encoded_rows(
    tokenizer: Tokenizer, texts: list[str], pairs: list[str] | None, limit: int
) -> list[Encoded]:
    """Each row's text, its ids as the model gets them, and their spans. A pair follows a space."""
    backend = tokenizer.backend
    has_offsets = bool(getattr(backend, "is_fast", False))
    asked = {"return_special_tokens_mask": True, "return_offsets_mapping": has_offsets}
    found = tokenizer.tokenize(limit, text=texts, text_pair=pairs, **asked)
    rows = []
    for row, (first, ids) in enumerate(zip(texts, found["input_ids"], strict=True)):
        text = first if pairs is None else f"{first} {pairs[row]}"
        special = found["special_tokens_mask"][row]
        if not ids:
            rows.append((text, [tokenizer.lone_id], [_NOWHERE]))
        elif has_offsets:
            spans = found["offset_mapping"][row]
            if pairs is not None:
                shifts = [len(first) + 1 if side else 0 for side in found.sequence_ids(row)]
                spans = [
                    (a + shift, b + shift) for (a, b), shift in zip(spans, shifts, strict=True)
                ]
            marked = zip(spans, special, strict=True)
            rows.append((text, ids, [_NOWHERE if added else span for span, added in marked]))
        else:
            rows.append((text, ids, _searched_spans(backend, text, ids, special)))
    return rows


def readable_label(tokenizer: Tokenizer, id: int, text: str, start: int, end: int) -> str:
    """SentencePiece's lone space has no text, and the span of the letter that follows it."""
    label = tokenizer.label(id)
    if _is_readable(label) or start < 0:
        return label
    is_space = tokenizer.backend.convert_ids_to_tokens(id) == "\u2581"
    return " " if is_space else text[start:end] or " "


def decoded_row(tokenizer: Tokenizer, ids: list[int]) -> Encoded:
    """For ids that were never a text, such as generated ones."""
    special = set(tokenizer.backend.all_special_ids)
    texts = [
        tokenizer.backend.decode(ids[:n], skip_special_tokens=True) for n in range(len(ids) + 1)
    ]
    starts = (len(text.rstrip(_BROKEN)) for text in texts)
    spans = zip(ids, starts, map(len, texts[1:]), strict=False)
    return texts[-1], ids, [_NOWHERE if id in special else (start, end) for id, start, end in spans]


def token_columns(
    tokenizer: Tokenizer, rows: Rows, encode: Callable[[Rows], list[Encoded]]
) -> TokenColumns:
    """Words are split at spaces. A token that is only a part of a character shows all of it."""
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
    columns = torch.cat(tables).unbind(1)
    return {
        n: c.long() if n == "row" else c.clone() for n, c in zip(NUMBERS, columns, strict=True)
    } | {"token": labels}
