"""Results by layer, and the labels that every result carries."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..utils.rows import Rows
from . import tokens
from .layout import Labels
from .tokens import TokenColumns

T = TypeVar("T")

Span = tuple[Labels, Rows]  # some rows of one input


class Activations(dict[str, Any]):
    """Values by layer, in call order. Padding is NaN. See `axes` and `token_table` for more."""

    row_names: list[str] | None = None
    tokens: list[list[str]] | None = None  # of each sentence, when tokens are not pooled away
    token_columns: TokenColumns | None = None
    own_tokens: Sequence[str] = ()  # the layers whose tokens are not the text's
    other_row_names: dict[str, list[str] | None] | None = None  # of layers that saw other rows
    skipped: dict[int, str] | None = None  # rows that could not be read, and why
    patch_grids: dict[str, list[int]] | None = None  # by layer: height, width, tokens before
    files: list[str] | None = None  # the path of each row, if the rows are picture files
    _axes: dict[str, Any] | Callable[[], dict[str, Any]] | None = None

    @property
    def axis_names(self) -> dict[str, Any] | None:
        """Found when first asked for, since that may take a dry run."""
        self._axes = self._axes() if callable(self._axes) else self._axes
        return self._axes

    @axis_names.setter
    def axis_names(self, axes: dict[str, Any] | Callable[[], dict[str, Any]] | None) -> None:
        self._axes = axes

    def labels(self) -> dict[str, Any]:
        """Its attributes, as plain values."""
        public = {name: value for name, value in vars(self).items() if name != "_axes"}
        return public | {"axis_names": self.axis_names}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_axes": self.axis_names}

    def label_tokens(self) -> None:
        """Set `tokens`, if some layer has an axis for them."""
        ranked = any(getattr(value, "ndim", 0) > 2 for value in self.values())
        if self.token_columns is not None and ranked:
            self.tokens = tokens.labels_by_row(self.token_columns)


class PlainActivations(Activations):
    """Pickled as a plain dictionary with attributes, which torch.load() opens without trust."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), self.labels(), None, iter(self.items())


def row_names_of(spans: Sequence[Span]) -> list[str] | None:
    if not any(labels.names for labels, _ in spans):
        return None
    return [labels.names[row] if labels.names else "" for labels, rows in spans for row in rows]


def labelled(result: T, spans: Sequence[Span]) -> T:
    """Give a result the names and tokens of its rows, as attributes."""
    parts, start = [], 0
    for labels, rows in spans:
        if labels.texts is not None:
            parts.append((labels.texts.token_columns(rows), range(start, start + len(rows))))
        start += len(rows)
    found = {
        "row_names": row_names_of(spans),
        "token_columns": tokens.joined(parts) if parts else None,
    }
    vars(result).update({name: value for name, value in found.items() if value is not None})
    return result
