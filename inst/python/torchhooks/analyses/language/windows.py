"""Texts as the runs of tokens that a model is shown in order to score each of their tokens."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from ...hub.tokenizer import Tokenizer, encoded_rows, readable_label
from ...inputs.described import Texts, as_strings, names_of_rows
from ...utils.errors import InputError, position
from ...utils.types import Input

_WORD = re.compile(r"\S+")
_UNLIMITED = 2**31 - 1


class Tokenized(NamedTuple):
    """One text, without the special tokens, which are `before` and `after` it."""

    ids: list[int]
    labels: list[str]
    words: list[str]
    word_of: list[int]  # for each token, the number of its word
    masked_with: list[Any]  # tokens that are equal in this are one word to a masked model
    before: list[int]
    after: list[int]


class View(NamedTuple):
    """The tokens that the model is shown in one row of a pass, and the predictions read there."""

    ids: list[int]
    reads: list[tuple[int, int]]  # a column, and the token of the text that it predicts
    places: list[int]  # of its ids, among all that the model is shown of the text


def texts_and_words(x: Input) -> tuple[list[str], list[list[str]] | None, list[str] | None]:
    """Return the texts, the user's own words if there are any, and the names of the rows."""
    if isinstance(x, Texts):
        if x.pair or x.decoder or x.max_length:
            raise InputError("Surprisal is of whole single texts, without pairs or a `max_length`.")
        return x.items, None, x.names
    if (texts := as_strings(x)) is not None:
        return texts, None, names_of_rows(x)
    words = [as_strings(item) for item in x] if isinstance(x, list | tuple) else []
    if not words or None in words:
        which = f"; item {position(words.index(None))} is neither" if words else ""
        raise InputError(f"`x` must be texts, or a list with the words of each text{which}.")
    stripped = [[word.strip() for word in row or ()] for row in words]
    return [" ".join(filter(None, row)) for row in stripped], stripped, None


def tokenized(tokenizer: Tokenizer, text: str, words: list[str] | None) -> Tokenized:
    """Tokenize a text, and assign each token to one of `words`, by default split at spaces."""
    ((_, ids, spans),) = encoded_rows(tokenizer, [text], None, _UNLIMITED)
    in_text = [place for place, (start, _) in enumerate(spans) if start >= 0]
    first, stop = (in_text[0], in_text[-1] + 1) if in_text else (len(ids), len(ids))
    if words is None:
        matches = list(_WORD.finditer(text))
        listed, ends = [word[0] for word in matches], [word.end() for word in matches]
    else:
        listed, ends = words, [end - 1 for end in accumulate(len(w) + bool(w) for w in words)]
    starts = list(accumulate((start for start, _ in spans[first:stop]), max))
    word_of = [min(bisect_right(ends, start), len(ends) - 1) for start in starts]
    groups = word_of
    if words is None and getattr(tokenizer.backend, "is_fast", False):
        groups = tokenizer.tokenize(_UNLIMITED, text=text).word_ids()[first:stop]
    pairs = zip(ids[first:stop], spans[first:stop], strict=True)
    labels = [readable_label(tokenizer, token, text, *span) for token, span in pairs]
    return Tokenized(ids[first:stop], labels, listed, word_of, groups, ids[:first], ids[stop:])


def causal_views(
    text: Tokenized, start: list[int], window: int, context: int | None, to_the_end: bool
) -> Iterator[View]:
    """Yield the windows in which a causal model predicts each token of a text.

    Each overlaps the last by half. With `context`, each token has just that many before it. With
    `to_the_end`, what follows the last token is predicted too.
    """
    room = min(window - len(start), context or window)
    step = 1 if context and context <= room else max(room // 2, 1)
    wanted = len(text.ids) + 1 if to_the_end else len(text.ids)
    done = 0 if start else 1  # without a start token, nothing predicts the first
    end = min(room, wanted - 1)
    while done < wanted:
        first = max(end - room, 0)
        reads = [(len(start) + token - first - 1, token) for token in range(done, end + 1)]
        places = [*range(len(start)), *range(len(start) + first, len(start) + end)]
        yield View(start + text.ids[first:end], reads, places)
        done, end = end + 1, min(end + step, wanted - 1)


def masked_views(text: Tokenized, mask: int, window: int, context: int | None) -> Iterator[View]:
    """Yield a view for each token, masked with the rest of its word (Kauf and Ivanova, 2023)."""
    room, count = window - len(text.before) - len(text.after), len(text.ids)
    for token in range(count):
        first = max(min(token - room // 2, count - room), 0, token - (context or count))
        stop = min(first + room, count, token + (context or count) + 1)
        shown = [
            mask
            if at >= token and text.masked_with[at] == text.masked_with[token]
            else text.ids[at]
            for at in range(first, stop)
        ]
        ahead, total = len(text.before), len(text.before) + count + len(text.after)
        places = [*range(ahead), *range(ahead + first, ahead + stop), *range(ahead + count, total)]
        yield View(text.before + shown + text.after, [(ahead + token - first, token)], places)
