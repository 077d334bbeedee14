"""`as_chat`: conversations, and their tokens in a model's own chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ..hub.spans import AT_ONCE, NOWHERE, Encoded, Span, encoded_rows
from ..hub.tokenizer import UNCUT, Tokenizer, tokenizer_of
from ..modules.models import type_name, unwrap
from ..utils.errors import InputError, listing, position, warn
from ..utils.interrupts import checkpoint
from ..utils.types import Input
from .described import Described, Texts, as_strings, items_and_names, matched_by_name

Message = dict[str, str]  # its `role` and its `content`

_ROLES = ("system", "user", "assistant", "developer", "tool")
# It stands in for a message's content, so that the template shows where that goes.
_PLACEHOLDER = "\ue000{}\ue001"
_ANY_PLACEHOLDER = re.compile(_PLACEHOLDER.format(r"(\d+)"))


class Chats(Described):
    """Conversations as a model's input, which `as_chat` makes. `len()` counts them.

    Attributes:
        items: Each row's messages, as dictionaries with `role` and `content`. They include the
            system prompt and the reply.
        names: The name of each row, or None.
        has_replies: Whether each row's last message is a `reply`.
    """

    kind = "chats"
    has_replies = False


def _messages(chat: Any, row: int) -> list[Message]:
    if isinstance(chat, str):
        return [{"role": "user", "content": chat}]
    turns = chat.to_dict("records") if hasattr(chat, "columns") else chat
    is_listed = isinstance(turns, list | tuple) and all(isinstance(t, Mapping) for t in turns)
    fields = ("role", "content")
    if not (is_listed and turns and all(isinstance(t.get(f), str) for t in turns for f in fields)):
        raise InputError(
            f"Chat {position(row)} must be a text, or a table of messages that each have a `role` "
            "and a `content` as text."
        )
    return [{"role": turn["role"].strip(), "content": turn["content"]} for turn in turns]


def _for_each_row(
    x: Input, name: str, rows: list[str] | None
) -> tuple[list[Any], list[str] | None]:
    """Return an argument's texts and their names. `rows` has the names of the chats."""
    items, names = items_and_names(x)
    if (texts := as_strings(items, name)) is None:
        raise InputError(f"`{name}` must be one or more texts, not {type(x).__name__}.")
    if rows and 1 not in (len(rows), len(texts)):
        mismatch = f"`{name}` has some names of the rows of `x`, but not each one once."
        texts = matched_by_name(texts, names, rows, mismatch)
    return texts, names


def as_chat(
    x: Input, system: str | Sequence[str] | None = None, reply: str | Sequence[str] | None = None
) -> Chats:
    """Describe conversations, which a model gets in its own chat template.

    A chat that does not end with the assistant's turn ends with the template's cue for it. One `x`,
    `system` or `reply` serves all rows.

    Args:
        x: The user's message for each row. Or a list of chats, each a data frame or a list of
            dictionaries with `role` and `content`. A mapping names the rows.
        system: The system prompt. Without one, the template may put in its own.
        reply: The assistant's answer, which is then all that `surprisal` scores.

    Returns:
        An input that can be the `x` of any function that takes texts.

    >>> as_chat("How was your day?", reply=["It was great.", "Blue."])
    <chats: 2>
    """
    if isinstance(x, Texts):
        x, names = x.items, x.names
    elif isinstance(x, Described):
        raise InputError(f"`x` must be texts or tables of messages, not {x.kind}.")
    elif hasattr(x, "columns"):
        x, names = [x], None
    else:
        x, names = items_and_names(x)
    listed = [x] if isinstance(x, str) or not hasattr(x, "__iter__") else list(x)
    listed = [listed] if listed and isinstance(listed[0], Mapping) else listed
    columns = {"x": ([_messages(chat, row) for row, chat in enumerate(listed)], names)}
    for name, texts in (("system", system), ("reply", reply)):
        if texts is not None:
            columns[name] = _for_each_row(texts, name, names)
    if odd := {turn["role"] for chat in columns["x"][0] for turn in chat}.difference(_ROLES):
        warn(
            "role",
            f"Models are rarely trained on the role {listing(sorted(odd))}. The usual ones are "
            "'system', 'user' and 'assistant', in lower case.",
        )
    rows = max(len(column) for column, _ in columns.values())
    for name, (column, _) in columns.items():
        if len(column) not in (1, rows):
            raise InputError(f"`{name}` has {len(column)} items for {rows} rows.")
    chats = []
    for row in range(rows):
        own: dict[str, Any] = {
            name: column[row % len(column)] for name, (column, _) in columns.items()
        }
        messages = list(own["x"])
        for name, role, end in (("system", "system", 0), ("reply", "assistant", -1)):
            if name in own and messages[end]["role"] == role:
                raise InputError(f"Chat {position(row)} has its own turn in the place of `{name}`.")
            if name in own:
                messages.insert(len(messages) if end else 0, {"role": role, "content": own[name]})
        chats.append(messages)
    result = Chats(chats, next((n for _, n in columns.values() if n and len(n) == rows), None))
    result.has_replies = reply is not None
    return result


class _Template:
    """A model's chat template, which also tells where it has put each message."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._frames: dict[tuple[str, ...], list[str]] = {}
        if not getattr(self._backend, "chat_template", None):
            name = getattr(unwrap(model), "name_or_path", None)
            raise InputError(
                f"{type_name(model)}{f' ({name})' if name else ''} has no chat template. Load a "
                "model that was tuned for chat, or give plain texts."
            )

    def rendered(self, messages: list[Message], row: int) -> str:
        asks = messages[-1]["role"] != "assistant"
        try:
            text = self._backend.apply_chat_template(
                messages, add_generation_prompt=asks, tokenize=False
            )
        except Exception as error:
            if not type(error).__module__.startswith("jinja2"):
                raise
            raise InputError(f"The chat template refuses chat {position(row)}: {error}") from error
        return str(text)

    def _frame(self, messages: list[Message], row: int) -> list[str]:
        """Return the template's own text in pieces, with a message's number between each two."""
        roles = tuple(message["role"] for message in messages)
        if roles not in self._frames:
            blank = [{"role": r, "content": _PLACEHOLDER.format(n)} for n, r in enumerate(roles)]
            self._frames[roles] = _ANY_PLACEHOLDER.split(self.rendered(blank, row))
        return self._frames[roles]

    def located(self, messages: list[Message], text: str, row: int) -> dict[int, Span]:
        """Return where each message stands in the rendered `text`. Templates may trim them."""
        frame = self._frame(messages, row)
        numbers = [int(number) for number in frame[1::2]]
        if lost := [m["role"] for n, m in enumerate(messages) if n not in numbers]:
            raise InputError(
                f"The chat template leaves out the role '{lost[0]}' of chat {position(row)}."
            )
        spans, start = {}, len(frame[0])
        for number, after in zip(numbers, frame[2::2], strict=True):
            content = messages[number]["content"]
            forms = (content, content.strip(), content.lstrip(), content.rstrip())
            form = next((form for form in forms if text.startswith(form + after, start)), None)
            if form is None:
                raise InputError(
                    f"The chat template rewrites chat {position(row)} around its message "
                    f"{position(number)}, so its tokens cannot be told from the template's."
                )
            spans[number] = start, start + len(form)
            start += len(form) + len(after)
        return spans


def _by_message(encoded: Encoded, messages: list[Message], places: dict[int, Span]) -> Encoded:
    """Give the tokens their roles, and spans in the messages joined by spaces.

    The template's own tokens get neither, as special tokens do.
    """
    contents, spans = [], [NOWHERE] * len(encoded.ids)
    roles: list[str | None] = [None] * len(spans)
    length = 0
    for number, (first, stop) in sorted(places.items()):
        for token, (start, end) in enumerate(encoded.spans):
            if first < stop and start < stop and (first < end or first == start):
                spans[token] = max(start, first) - first + length, min(end, stop) - first + length
                roles[token] = messages[number]["role"]
        contents.append(encoded.text[first:stop])
        length += stop - first + 1
    return Encoded(" ".join(contents), encoded.ids, spans, marks={"role": roles})


def encoded_chats(model: nn.Module, chats: Chats) -> list[tuple[Encoded, int]]:
    """Return each chat's tokens, and where its last message begins in its text.

    The template has any start token, so the tokenizer adds none.
    """
    tokenizer = tokenizer_of(model)
    template, rows = _Template(model, tokenizer), []
    for first in range(0, len(chats), AT_ONCE):
        checkpoint()
        some = list(enumerate(chats.items[first : first + AT_ONCE], first))
        texts = [template.rendered(messages, row) for row, messages in some]
        whole = encoded_rows(tokenizer, texts, None, UNCUT, adds_special=False)
        for (row, messages), encoded in zip(some, whole, strict=True):
            places = template.located(messages, encoded.text, row)
            chat = _by_message(encoded, messages, places)
            start, stop = places[len(messages) - 1]
            rows.append((chat, len(chat.text) - (stop - start)))
    return rows
