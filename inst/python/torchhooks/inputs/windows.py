"""Texts as the runs of tokens that a model is shown, so that a text may be of any length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from ..hooks.ablation import MeanAblation
from ..hooks.lifetime import active_edits
from ..utils.errors import ArgumentError
from ..values.layout import Excerpt, Labels
from .text import IdSource
from .tokenized import Tokenized


class View(NamedTuple):
    """The tokens that the model is shown in one row of a pass, and what is read there."""

    ids: list[int]
    reads: list[tuple[int, int]]  # a column, and the token of the text that it is read for
    places: list[int]  # of its ids, among all that the model is shown of the text


def causal_views(
    text: Tokenized, window: int, context: int | None, to_the_end: bool
) -> Iterator[View]:
    """Yield the windows in which a causal model predicts each token of a text.

    Each overlaps the last by half. With `context`, each token has just that many before it. With
    `to_the_end`, what follows the last token is predicted too.
    """
    start = text.before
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


def _between_special(text: Tokenized, first: int, stop: int, read: Sequence[int]) -> View:
    """Return the view of a run of tokens, with the special ones on both sides."""
    ahead, behind = len(text.before), len(text.before) + len(text.ids)
    places = [*range(ahead), *range(ahead + first, ahead + stop), *range(behind, text.length)]
    reads = [(ahead + token - first, token) for token in read]
    return View(text.before + text.ids[first:stop] + text.after, reads, places)


def _centred(text: Tokenized, token: int, window: int, context: int | None) -> View:
    """Return a view with as much on each side of one token as fits, or as `context` allows."""
    room, count = window - len(text.before) - len(text.after), len(text.ids)
    first = max(min(token - room // 2, count - room), 0, token - (context or count))
    stop = min(first + room, count, token + (context or count) + 1)
    return _between_special(text, first, stop, [token])


def masked_views(text: Tokenized, mask: int, window: int, context: int | None) -> Iterator[View]:
    """Yield a view for each token, masked with the rest of its word (Kauf and Ivanova, 2023)."""
    for token in text.scored:
        view = _centred(text, token, window, context)
        columns = range(view.reads[0][0], len(view.ids) - len(text.after))
        for later, column in enumerate(columns, token):
            if text.masked_with[later] == text.masked_with[token]:
                view.ids[column] = mask
        yield view


def _overlapping(text: Tokenized, window: int) -> Iterator[View]:
    """Yield windows that overlap by half, and read each token where it is nearest the middle."""
    room, count = window - len(text.before) - len(text.after), len(text.ids)
    firsts = [*range(0, count - room, max(room // 2, 1)), count - room]
    done = 0
    for first, following in zip(firsts, [*firsts[1:], None], strict=True):
        stop = count if following is None else (first + following + room + 1) // 2
        yield _between_special(text, first, first + room, range(done, stop))
        done = stop


def is_one_window(text: Tokenized, window: int, context: int | None) -> bool:
    return text.length <= window and len(text.ids) <= (context or window)


def token_views(text: Tokenized, window: int, context: int | None, causal: bool) -> Iterator[View]:
    """Yield the windows from which each token's own values are read.

    A causal model's are those in which it predicts the next token.
    """
    count = len(text.ids)
    if is_one_window(text, window, context):
        yield _between_special(text, 0, count, range(count))
    elif causal:
        for view in causal_views(text, window, context, to_the_end=True):
            yield view._replace(reads=[(at, token - 1) for at, token in view.reads if token])
    elif context:
        yield from (_centred(text, token, window, context) for token in range(count))
    else:
        yield from _overlapping(text, window)


def window_source(model: nn.Module, views: Sequence[View], labels: Labels) -> IdSource:
    """Return a source of views, whose `labels` say which part of which text each is."""
    excerpts: Sequence[Excerpt] = labels.excerpts or ()
    edits = active_edits(model)
    needs_whole_texts = any(e._kind == "patch" or isinstance(e, MeanAblation) for e in edits)
    if needs_whole_texts and len({excerpt.row for excerpt in excerpts}) < len(excerpts):
        raise ArgumentError(
            "A patch or a mean ablation needs one pass for each text, and these take several "
            "passes: the model is masked, there is a `context`, or a text is very long."
        )
    source = IdSource(model, [view.ids for view in views])
    source.labels = labels
    return source
