"""The tokens of some texts, as the columns of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..utils.rows import Rows

# The `NUMBERS` are tensors with -1 for none. `token` and any `MARKS` are lists of texts. They are
# plain, so that torch.load() opens a result that holds them.
TokenColumns = dict[str, Any]
NUMBERS = ("row", "position", "id", "word", "start", "end")
MARKS = ("role", "text_id")  # of chats, and of words


class Token(NamedTuple):
    """One token of a text, as a row of `token_table`. All numbers count from 0.

    Attributes:
        row: The text's place in the input.
        position: The token's place in its text, as `positions` counts.
        token: The token's text.
        id: The tokenizer's number for it.
        word: The number of its word in the text, which is split at spaces. Like `start` and `end`,
            it is None for a special token that the tokenizer added.
        start: Where it begins, so that it stands for `text[start:end]`.
        end: Where it ends.
        name: The text's name, or None if it has none.
    """

    row: int
    position: int
    token: str
    id: int
    word: int | None
    start: int | None
    end: int | None
    name: str | None


class MarkedToken(NamedTuple):
    """One token of a chat or of `as_words`, as a row of `token_table`. All numbers count from 0.

    Attributes:
        row: The row of the result that it belongs to: a chat, a text, or a word.
        position: The token's place in its chat or text, as `positions` counts.
        token: The token's text.
        id: The tokenizer's number for it.
        word: Its word's place among all that `as_words` was given, or among the chat's words. Like
            `start` and `end`, it is None for a special token and for those of a chat template.
        start: Where it begins in its text. A chat's text is its messages, joined by spaces.
        end: Where it ends.
        name: The row's name, or None if it has none.
        role: Whose message it is in, such as "user", or None outside of any.
        text_id: The text of `as_words` that it is in, as `by` names it, or None in a chat.
    """

    row: int
    position: int
    token: str
    id: int
    word: int | None
    start: int | None
    end: int | None
    name: str | None
    role: str | None
    text_id: str | None


def text_columns(columns: TokenColumns) -> list[str]:
    """Return the names of the columns that are lists of texts."""
    return [name for name in ("token", *MARKS) if name in columns]


def _texts(columns: TokenColumns, name: str) -> list[str | None]:
    return columns.get(name) or [None] * len(columns["token"])


def joined(parts: Sequence[tuple[TokenColumns, Rows]]) -> TokenColumns:
    """Join tables into one, in the order of its rows.

    Each part comes with the places that its rows have in the result.
    """
    columns = {name: torch.cat([part[name] for part, _ in parts]) for name in NUMBERS}
    columns["row"] = torch.cat([torch.as_tensor(places)[part["row"]] for part, places in parts])
    names = dict.fromkeys(name for part, _ in parts for name in text_columns(part))
    texts = {name: [text for part, _ in parts for text in _texts(part, name)] for name in names}
    return _at(columns | texts, columns["row"].argsort(stable=True))


def of_rows(columns: TokenColumns, rows: Rows) -> TokenColumns:
    """Return the tokens of some rows, which are numbered anew from 0."""
    wanted = torch.as_tensor(rows)
    starts = torch.searchsorted(columns["row"], wanted)
    counts = torch.searchsorted(columns["row"], wanted, right=True) - starts
    row = torch.arange(len(wanted)).repeat_interleave(counts)
    within = torch.arange(len(row)) - (counts.cumsum(0) - counts)[row]
    return _at(columns, starts[row] + within) | {"row": row}


def _at(columns: TokenColumns, index: torch.Tensor) -> TokenColumns:
    places = index.tolist()
    texts = {name: [columns[name][place] for place in places] for name in text_columns(columns)}
    return {name: columns[name][index] for name in NUMBERS} | texts


def by_word(columns: TokenColumns) -> TokenColumns:
    """Turn the table of the texts of `as_words` into one whose rows are the words."""
    words = columns["word"].long()
    order = words.argsort(stable=True)
    return _at(columns | {"row": words}, order[words[order] >= 0])


def rows_are_words(columns: TokenColumns | None) -> bool:
    """Return whether a table is of rows that are words, which `by_word` made."""
    if columns is None or "text_id" not in columns or not len(columns["row"]):
        return False
    is_same_row, is_same_word = (columns[name].diff() == 0 for name in ("row", "word"))
    return bool((columns["word"] >= 0).all()) and torch.equal(is_same_row, is_same_word)


def counts(columns: TokenColumns) -> torch.Tensor:
    """Return how many tokens each row has."""
    return torch.bincount(columns["row"])


def added_at_end(columns: TokenColumns) -> int:
    """Return how many special tokens the tokenizer put after each text."""
    in_text = columns["start"] >= 0
    if not in_text.any():
        return 0
    last = int(in_text.nonzero()[-1])
    return int((columns["row"][last + 1 :] == columns["row"][last]).sum())


def labels_by_row(columns: TokenColumns) -> list[list[str]]:
    ends = counts(columns).cumsum(0).tolist()
    return [columns["token"][start:end] for start, end in zip([0, *ends], ends, strict=False)]


def token_lines(columns: TokenColumns, names: list[str] | None) -> list[Token] | list[MarkedToken]:
    numbers = zip(*(columns[name].tolist() for name in NUMBERS), strict=True)
    table = []
    for token, (row, position, id, *rest) in zip(columns["token"], numbers, strict=True):
        word, start, end = (None if number < 0 else number for number in rest)
        name = names[row] if names else None
        table.append(Token(row, position, token, id, word, start, end, name or None))
    if columns.keys().isdisjoint(MARKS):
        return table
    marks = zip(*(_texts(columns, name) for name in MARKS), strict=True)
    return [MarkedToken(*token, *mark) for token, mark in zip(table, marks, strict=True)]
