"""`as_words`: a column of words, and the texts that they make up."""

import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..utils.errors import ArgumentError, InputError, check_count, position
from ..utils.types import ArrayLike, Input
from .described import Described, Texts, names_of_rows

_OUTER_SPACES = re.compile(r"\A[^\S\n]+|[^\S\n]+\Z")  # line breaks are not among them
_INNER_SPACES = re.compile(r"[ \t]+")


class JoinedWords(NamedTuple):
    """One text, with the row in the user's table and the span of each word that is not missing."""

    text: str
    rows: list[int]
    spans: list[tuple[int, int]]


def joined_words(
    words: Sequence[str | None], rows: list[int], space: Sequence[bool]
) -> JoinedWords:
    """Join the words at `rows` into a text."""
    rows = [row for row in rows if words[row]]
    pieces, spans, end = [], [], 0
    for row in rows:
        gap, word = " " if space[row] and end else "", words[row] or ""
        pieces.append(gap + word)
        spans.append((end + len(gap), end + len(gap) + len(word)))
        end = spans[-1][1]
    return JoinedWords("".join(pieces), rows, spans)


class Words(Described):
    """Words as a model's input, which `as_words` makes. `len()` counts them.

    Attributes:
        items: Each word without its stray spaces, or None if it is missing.
        names: The name of each word, or None.
        text_of: For each word, the number of its text. Texts count from 0, as they first appear.
        text_names: The name of each text, or None.
        space: For each word, whether a space comes before it.
        context: The most tokens that the model may see at once for a word, or None.
        start_token: Whether a causal model gets its start token before each text.
    """

    kind = "words"
    text_of: list[int]
    text_names: list[str] | None = None
    space: list[bool]
    context: int | None = None
    start_token = True

    def texts(self) -> list[JoinedWords]:
        """Return each text, with the places and the spans of its words."""
        by_text: list[list[int]] = [[] for _ in range(max(self.text_of) + 1)]
        for row, text in enumerate(self.text_of):
            by_text[text].append(row)
        return [joined_words(self.items, rows, self.space) for rows in by_text]

    def as_texts(self) -> Texts:
        """Return the texts alone, which know nothing of their words."""
        return Texts([joined.text for joined in self.texts()], self.text_names)


def _is_column(x: object) -> bool:
    return isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) == 1


def _column(x: Any, name: str) -> list[Any]:
    if getattr(x, "ndim", 0) > 1 or isinstance(x, Mapping):
        raise InputError(f"`{name}` must be one column, not a table.")
    if not _is_column(x):
        return [x]
    return list(x.tolist() if hasattr(x, "tolist") else x)


def _is_missing(value: object) -> bool:
    is_nan = isinstance(value, Real) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"  # that is pandas'


def _as_text(value: object) -> str:
    """Write a number as a table shows it, although a column with gaps holds 3 as 3.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _cleaned(word: object, row: int) -> str | None:
    if _is_missing(word):
        return None
    if not isinstance(word, str | Real) or isinstance(word, bool):
        raise InputError(f"Word {position(row)} of `x` is {word!r}, which is no text.")
    return _INNER_SPACES.sub(" ", _OUTER_SPACES.sub("", _as_text(word)))


def _for_each_word(values: list[Any], name: str, count: int) -> list[Any]:
    if len(values) not in (1, count):
        raise InputError(f"`{name}` has {len(values)} values for {count} words.")
    if (row := next((n for n, value in enumerate(values) if _is_missing(value)), None)) is not None:
        raise InputError(f"`{name}` is missing for word {position(row)}.")
    return values * (count // len(values))


def _spaces(space: ArrayLike, count: int) -> list[bool]:
    flags = _column(space, "space")
    if flags and all(map(_is_column, flags)):
        flags = [flag for of_text in flags for flag in _column(of_text, "space")]
    flags = _for_each_word(flags, "space", count)
    if not all(isinstance(flag, Real | np.bool_) and flag in (0, 1) for flag in flags):
        raise ArgumentError("`space` must be true or false, for all words or for each.")
    return list(map(bool, flags))


def as_words(
    x: Input,
    by: ArrayLike | None = None,
    space: bool | ArrayLike = True,
    context: int | None = None,
    start_token: bool = True,
) -> Words:
    """Describe a table's column of words as the texts that they make up.

    `surprisal`, and `extract_activations` with a pool by word, then give a row for each word, in
    the order of `x`, for texts of any length. Anything else gives a row for each text.

    Args:
        x: The words, or regions of several words. Stray spaces are dropped, and line breaks kept. A
            missing or empty word is left out of its text, and gets None or NaN. `x` may also be a
            list or a mapping with the words of each text.
        by: For each word, the name or number of its text. The texts may be interleaved. By default,
            all words are one text.
        space: Whether a space comes before each word, as one flag or one for each word. It is
            ignored for the first word of a text.
        context: The most tokens that the model may see for a word, as in `surprisal`. By default,
            as many as fit.
        start_token: Whether a causal model gets its start token before each text.

    Returns:
        An input that can be the `x` of any function that takes texts.

    >>> words = as_words(["I", "did", "n't", "go", "."], space=[True, True, False, True, False])
    >>> words.texts()[0].text
    "I didn't go."
    """
    items = list(x.values()) if isinstance(x, Mapping) else _column(x, "x")
    ids = [0] if by is None else _column(by, "by")
    names, is_named = None, by is not None
    if isinstance(x, Mapping) or any(map(_is_column, items)):
        if by is not None:
            raise ArgumentError("`x` already has the words of each text, so leave out `by`.")
        is_named = isinstance(x, Mapping)
        texts = zip(x if is_named else range(len(items)), items, strict=True)
        columns = {text: _column(of_text, "x") for text, of_text in texts}
        if not all(columns.values()):
            raise InputError("Each text of `x` must have some words.")
        ids = [text for text, column in columns.items() for _ in column]
        items = [word for column in columns.values() for word in column]
    else:
        names = names_of_rows(x)
    words = Words([_cleaned(word, row) for row, word in enumerate(items)], names)
    if not any(words.items):
        raise InputError("Every word of `x` is missing or empty.")
    labels = [_as_text(id).strip() for id in _for_each_word(ids, "by", len(items))]
    if "" in labels:
        raise InputError(f"`by` is empty for word {position(labels.index(''))}.")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    words.text_of = [numbers[label] for label in labels]
    words.text_names = list(numbers) if is_named else None
    words.space = _spaces(space, len(items))
    words.context = None if context is None else check_count(context, "context")
    words.start_token = bool(start_token)
    return words
