"""The two kinds of result, `Activations` and `Table`, and the labels that every result carries."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from torch import Tensor

from ..utils.errors import shape_text
from ..utils.packages import require
from ..utils.rows import Rows
from ..utils.tensors import shape_of
from . import tokens
from .layout import Labels
from .tokens import TokenColumns

Result = TypeVar("Result")
Line = TypeVar("Line")

Span = tuple[Labels, Rows]  # some rows of one input


class Labelled:
    """The labels that any result may have. Those that do not apply are None or empty."""

    row_names: list[str] | None = None
    tokens: list[Any] | None = None
    token_columns: TokenColumns | None = None
    own_tokens: Sequence[str] = ()  # the layers whose tokens are not the text's
    other_row_names: dict[str, list[str] | None] | None = None  # of layers that saw other rows
    skipped: dict[int, str] | None = None
    patch_grids: dict[str, list[int]] | None = None
    files: Any = None


_DEFAULTS = {name: getattr(Labelled, name) for name in Labelled.__annotations__}


class Activations(Labelled, dict[str, Any]):
    """A dictionary of values by layer, in call order, with the labels of their rows and axes.

    Padding is NaN. `axes` and `token_table` read more from it. Some functions add attributes of
    their own, which their help describes.

    Attributes:
        row_names: The name of each row, or None.
        tokens: The tokens of each text, unless they were pooled away.
        axis_names: The names of each layer's axes, as `axes` gives them.
        skipped: The rows that could not be read, with the reason for each.
        patch_grids: For each layer of picture patches, the grid's height and width, and the number
            of tokens before it.
        files: The path of each row, if the rows are files of pictures or sounds.
    """

    # These four are of attention maps, and the fifth of a model's input.
    patches: dict[str, int] | None = None
    images: list[Tensor] | None = None
    decoder_tokens: list[list[str]] | None = None
    sides: dict[str, tuple[str, str]] | None = None
    steps: tuple[str, ...] | None = None

    _axes: dict[str, Any] | Callable[[], dict[str, Any]] | None = None
    _pickles_plainly = False

    @property
    def axis_names(self) -> dict[str, Any] | None:
        # Hooks give a function, since naming the axes may take a dry run that nobody needs.
        self._axes = self._axes() if callable(self._axes) else self._axes
        return self._axes

    @axis_names.setter
    def axis_names(self, axes: dict[str, Any] | Callable[[], dict[str, Any]] | None) -> None:
        self._axes = axes

    def labels(self) -> dict[str, Any]:
        """Return the attributes that are set, by name."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {"axis_names": self.axis_names}

    def label_tokens(self) -> None:
        """Set `tokens`, if some layer has an axis for them."""
        has_token_axis = any(getattr(value, "ndim", 0) > 2 for value in self.values())
        if self.token_columns is not None and has_token_axis:
            self.tokens = tokens.labels_by_row(self.token_columns)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickles_plainly:
            return OrderedDict, (), self.labels(), None, iter(self.items())
        return type(self), (), {**vars(self), "_axes": self.axis_names}, None, iter(self.items())

    def __repr__(self) -> str:
        if self.steps is None:
            return super().__repr__()
        lines = [f"{number}. {step}" for number, step in enumerate(self.steps, 1)]
        for name, value in self.items():
            shown = shape_text(shape_of(value)) if isinstance(value, Tensor) else repr(value)
            lines.append(f"{name}: {shown}")
        return "\n".join(lines)


def plain_activations(values: dict[str, Any]) -> Activations:
    """Make a result that is pickled as a plain dictionary, which torch.load() opens untrusted."""
    return with_labels(Activations(values), _pickles_plainly=True)


def _field_names(line: Any) -> tuple[str, ...]:
    """Return the columns of a line, or of a type of line."""
    if is_dataclass(line):
        return tuple(field.name for field in fields(line))
    if isinstance(line, dict):
        return tuple(line)
    return tuple(getattr(line, "_fields", ("text",)))


class Table(Labelled, list[Line]):
    """A list with a line for each finding, which converts to a pandas data frame.

    Lines are named tuples, data classes, dictionaries or texts. What holds for the whole table is
    in attributes, which the help of the function that made it describes.

    Args:
        lines: The lines.
        line_type: The lines' class, which gives even an empty table its columns.
        **labels: The attributes.

    >>> find_ops(resnet, photos, "layer1.*").to_pandas().columns.tolist()
    ['layer', 'op', 'shape']
    """

    _columns: tuple[str, ...] = ()  # not `_fields`, by which pandas would see a named tuple

    def __init__(
        self, lines: Iterable[Line] = (), line_type: type | None = None, **labels: Any
    ) -> None:
        super().__init__(lines)
        if line_type is not None:
            self._columns = _field_names(line_type)
        vars(self).update(labels)

    def to_dict(self) -> dict[str, list[Any]]:
        """Return each column as a list, by its name."""
        if not self:
            return {name: [] for name in self._columns}
        names, lines = _field_names(self[0]), list[Any](self)
        if isinstance(self[0], str):
            return {"text": lines}
        read = dict.get if isinstance(self[0], dict) else getattr
        return {name: [read(line, name) for line in lines] for name in names}

    def to_pandas(self) -> Any:
        """Return the table as a pandas data frame, for which pandas must be installed."""
        return require("pandas").DataFrame(self.to_dict(), index=self.row_names)


def with_labels(result: Result, **labels: Any) -> Result:
    """Set labels as a result's attributes.

    A result that is a tensor stays a plain one, so that it computes and is saved like any other.
    """
    for name, value in labels.items():
        setattr(result, name, value)
    return result


def labels_of(result: object) -> dict[str, Any]:
    """Return all labels of any result, with the defaults for those that it lacks."""
    attributes = result.labels() if isinstance(result, Activations) else vars(result)
    return _DEFAULTS | {name: value for name, value in attributes.items() if name[0] != "_"}


def row_names_of(spans: Sequence[Span]) -> list[str] | None:
    if not any(labels.names for labels, _ in spans):
        return None
    return [labels.names[row] if labels.names else "" for labels, rows in spans for row in rows]


def labelled(result: Result, spans: Sequence[Span]) -> Result:
    """Give a result the names and the tokens of its rows, where they have any."""
    parts, start = [], 0
    for labels, rows in spans:
        if labels.texts is not None:
            parts.append((labels.texts.token_columns(rows), range(start, start + len(rows))))
        start += len(rows)
    if parts:
        with_labels(result, token_columns=tokens.joined(parts))
    if names := row_names_of(spans):
        with_labels(result, row_names=names)
    return result
