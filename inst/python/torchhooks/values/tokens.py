"""The tokens of some texts, as the columns of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..utils.rows import Rows

# Tensors of whole numbers, with -1 for none, and `token`, a list. They are plain, so that
# torch.load() opens a result that holds them.
TokenColumns = dict[str, Any]
NUMBERS = ("row", "position", "id", "word", "start", "end")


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


def joined(parts: Sequence[tuple[TokenColumns, Rows]]) -> TokenColumns:
    """Join tables into one, in the order of its rows.

    Each part comes with the places that its rows have in the result.
    """
    columns = {name: torch.cat([part[name] for part, _ in parts]) for name in NUMBERS}
    columns["row"] = torch.cat([torch.as_tensor(places)[part["row"]] for part, places in parts])
    labels = [label for part, _ in parts for label in part["token"]]
    return _at(columns | {"token": labels}, columns["row"].argsort(stable=True))


def of_rows(columns: TokenColumns, rows: Rows) -> TokenColumns:
    """Return the tokens of some rows, which are numbered anew from 0."""
    wanted = torch.as_tensor(rows)
    starts = torch.searchsorted(columns["row"], wanted)
    counts = torch.searchsorted(columns["row"], wanted, right=True) - starts
    row = torch.arange(len(wanted)).repeat_interleave(counts)
    within = torch.arange(len(row)) - (counts.cumsum(0) - counts)[row]
    return _at(columns, starts[row] + within) | {"row": row}


def _at(columns: TokenColumns, index: torch.Tensor) -> TokenColumns:
    labels = [columns["token"][i] for i in index.tolist()]
    return {name: columns[name][index] for name in NUMBERS} | {"token": labels}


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


def token_lines(columns: TokenColumns, names: list[str] | None) -> list[Token]:
    numbers = zip(*(columns[name].tolist() for name in NUMBERS), strict=True)
    table = []
    for token, (row, position, id, *rest) in zip(columns["token"], numbers, strict=True):
        word, start, end = (None if number < 0 else number for number in rest)
        name = names[row] if names else None
        table.append(Token(row, position, token, id, word, start, end, name or None))
    return table
