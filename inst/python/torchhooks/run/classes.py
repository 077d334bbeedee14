"""The classes and tokens that a target names, as indices of a model's scores, and their labels."""

import difflib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hub.config import class_names
from ..hub.tokenizer import WORD_START, Tokenizer, tokenizer_if_any, tokenizer_of
from ..modules.models import as_module
from ..utils.errors import ArgumentError, check_count, listing, position, warn
from ..utils.tensors import as_vector
from ..utils.types import ArrayLike, Model

Classes = int | str | Sequence[int | str] | np.ndarray | Tensor  # one for all rows, or one for each
AND = " and "  # between the labels of a row's positions


def _index_of(label: str, labels: list[str]) -> int:
    """Find a class by its whole label, or by one of its comma-separated synonyms."""
    synonyms = [[part.strip().lower() for part in whole.split(",")] for whole in labels]
    matches = [i for i, whole in enumerate(labels) if whole == label]
    matches = matches or [i for i, parts in enumerate(synonyms) if label.lower() in parts]
    if len(matches) > 1:
        numbers = listing(map(position, matches), quote="")
        raise ArgumentError(f"Classes {numbers} are all '{label}'.")
    if not matches:
        all_synonyms = [part for parts in synonyms for part in parts]
        near = [part for part in all_synonyms if label.lower() in part.split()]
        near = near or difflib.get_close_matches(label.lower(), all_synonyms)
        hint = f"Did you mean {listing(near)}?" if near else "class_names() lists them."
        raise ArgumentError(f"No class is labelled '{label}'. {hint}")
    return matches[0]


def _piece_within_a_word(tokenizer: Tokenizer, token: int) -> int | None:
    """Return the id of the piece that reads as a word's first piece does, but within a word."""
    backend = tokenizer.backend
    piece = backend.convert_ids_to_tokens(token) or ""
    if len(piece) < 2 or not piece.startswith(WORD_START):
        return None
    other = int(backend.convert_tokens_to_ids(piece[1:]) or 0)
    return other if backend.convert_ids_to_tokens(other) == piece[1:] else None


def token_labeller(model: Model) -> Callable[[int], str]:
    """Return a function from a predicted token's id to its text, or `str` without a tokenizer.

    SentencePiece decodes a token without its space, which is put back where it tells two apart.
    """
    if (tokenizer := tokenizer_if_any(model)) is None:
        return str

    @cache
    def label(token: int) -> str:
        text = tokenizer.output_label(token)
        return (
            text
            if text.startswith(" ") or _piece_within_a_word(tokenizer, token) is None
            else f" {text}"
        )

    return label


def _tokens_of(text: str, model: Model) -> list[int]:
    """Return the ids by which the model would predict `text`."""
    if (tokenizer := tokenizer_if_any(model)) is None:
        raise ArgumentError(
            f"The model has no class labels, so give '{text}' by its index. A token's index is "
            f"its id{f' plus {position(0)}' if position(0) else ''}."
        )
    ids, backend = tokenizer.output_ids(text), tokenizer.backend
    if not ids or (backend.unk_token_id in ids and backend.unk_token not in text):
        raise ArgumentError(
            f"The target '{text}' is not one token or several that the model knows: it splits into "
            f"{listing(map(tokenizer.output_label, ids), 12) or 'none'}."
        )
    return ids


def answer_tokens(text: str, model: Model, opens_a_text: bool) -> list[int]:
    """Return the ids of an answer. SentencePiece gives it a space that it may not have."""
    ids, backend = _tokens_of(text, model), tokenizer_of(as_module(model)).backend
    first = backend.convert_ids_to_tokens(ids[0])
    if opens_a_text or text[0].isspace() or not first.startswith(WORD_START):
        return ids
    if first == WORD_START:
        return ids[1:]
    warn(
        "token",
        f"The tokenizer puts a space before the answer '{text}', so it is scored as a new word. "
        f"Write ' {text}' to say so.",
    )
    return ids


def _token_of(text: str, model: Model) -> int:
    """Return the id of the one token that `text` is."""
    ids, tokenizer = _tokens_of(text, model), tokenizer_of(as_module(model))
    label = tokenizer.output_label
    if (
        len(ids) == 1
        and not text.startswith(" ")
        and (twin := _piece_within_a_word(tokenizer, ids[0]))
    ):
        warn(
            "token",
            f"'{text}' is taken for the token that begins a word, which ' {text}' says plainly. "
            f"For the one within a word, give its index, {position(twin)}.",
        )
    if len(ids) == 2 and not label(ids[0]):  # SentencePiece puts a space first
        ids = ids[1:]
    if len(ids) != 1:
        hint = "" if text.startswith(" ") else " Within a text, most words begin with a space."
        raise ArgumentError(
            f"The target '{text}' is not one token: it splits into {listing(map(label, ids), 12)}."
            f"{hint} target_log_prob() scores several tokens."
        )
    return ids[0]


def _by_row(target: ArrayLike, rows: int | None, places: int) -> list[list[Any]]:
    """Return the items of a target for each row: one, or with several `places`, one for each."""
    if isinstance(target, list | tuple) and any(np.ndim(item) for item in target):
        return [as_vector(item).tolist() for item in target]
    items = as_vector(target).tolist()
    if items and np.ndim(items[0]):
        return list(items)
    if len(items) == places > 1 and rows == 1:
        return [items]
    return [
        item.split(AND) if isinstance(item, str) and item.count(AND) + 1 == places else [item]
        for item in items
    ]


def class_indices(target: ArrayLike, model: Model, rows: int | None, places: int = 1) -> Tensor:
    """Return the indices of a target's classes or tokens, as [row, position] with -1 for none.

    One row serves all rows, and one class all of a row's positions, of which it has up to `places`.
    """
    by_row = _by_row(target, rows, places)
    items = dict.fromkeys(item for items in by_row for item in items)
    labels = class_names(model) if any(isinstance(item, str) for item in items) else None

    def index(item: object) -> int:
        if not isinstance(item, str):
            return check_count(item, "target", 0)
        return _token_of(item, model) if labels is None else _index_of(item, labels)

    indices = {item: index(item) for item in items}
    if len(by_row) not in (1, rows):
        raise ArgumentError(f"`target` has {len(by_row)} classes for {rows} rows.")
    width = max(map(len, by_row))
    if width > places or not all(by_row):
        raise ArgumentError("`target` must have one class for a row, or one for each position.")
    return torch.tensor([[indices[i] for i in row] + [-1] * (width - len(row)) for row in by_row])
