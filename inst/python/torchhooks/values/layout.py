"""`Layout`: which rows a pass holds, and where their real tokens are.

The loop announces each pass's layout. When users call the model themselves, it is read from the
outermost call on the stack. A pass that has only part of a text, as a window or a step of a
generation does, has an `Excerpt` for each row, by which `positions`, patches and recorders follow
the whole text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..modules.call_stack import Arguments, CallArguments, named_inputs
from ..modules.models import unwrap
from ..utils.errors import ArgumentError
from ..utils.nested import MAX_DEPTH, Path, children, get_at, rebuild, set_at, tensor_paths
from ..utils.private import as_plain_tensors
from ..utils.rows import Rows
from ..utils.tensors import shape_of
from ..utils.types import Nested
from .axes import row_axis, says_batch_first
from .call_cache import CallCache, current_cache
from .sequences import Sequence, sequences_in
from .tokens import TokenColumns

RowDims = Mapping[Path, int]  # by argument, the axis of its rows as `as_rows` has stated it


class Texts(Protocol):
    """The tokenized texts of an input, as far as a layout needs them."""

    longest: int

    def token_columns(self, rows: Rows) -> TokenColumns: ...


class Excerpt(NamedTuple):
    """The tokens that a pass has of one row of the user's input: a window, or a step."""

    row: int
    places: list[int]  # of those tokens in the whole text
    length: int  # of the whole text, from which negative positions count back


@dataclass(frozen=True, eq=False)
class Labels:
    """The facts about the user's whole input. The rows that are run may be `excerpts` of it."""

    size: int | None = None
    names: list[str] | None = None
    texts: Texts | None = None
    has_our_padding: bool = False
    excerpts: list[Excerpt] | None = None
    start_token: tuple[int, str] | None = None  # its id and text, if the user may leave it out
    row_dims: RowDims = field(default_factory=dict)


class Answer(NamedTuple):
    """The tokens that were appended to each row of a pass, in order to score an answer."""

    sequence: Path
    length: int


class Generation(NamedTuple):
    """The place of a pass in a generation."""

    excerpts: list[Excerpt] | None  # None if the passes so far do not add up to one text
    is_cached: bool  # the prompt is in a cache, and not in this pass


def _plain(value: Nested, depth: int = 0) -> Nested:
    """Detach a nested value, and drop objects such as caches, which a dry run would write to."""
    if isinstance(value, Tensor):
        with as_plain_tensors():
            return value.detach()
    members = children(value) if depth < MAX_DEPTH else None
    if members is None:
        return value if isinstance(value, Number | str) else None
    plain = {key: _plain(member, depth + 1) for key, member in members.items()}
    return (
        plain if isinstance(value, Mapping) and not is_dataclass(value) else rebuild(value, plain)
    )


def _count_rows(inputs: dict[Any, Any], axis: int) -> int | None:
    path, tensor = next(tensor_paths(inputs), ((), None))
    if path and isinstance(argument := inputs[path[0]], PackedSequence):
        return int(argument.batch_sizes[0])
    return shape_of(tensor)[axis] if tensor is not None and tensor.ndim > axis else None


class Layout:
    """The rows and tokens of one pass, read from the model's arguments.

    The loop adds `rows`, the rows' places in the user's input, and `batch`, those of the batch that
    the user asked for, of which this pass may hold only some. An argument in `row_dims` has its
    rows first here, and the model gets them along that axis.
    """

    generation: Generation | None = None
    answer: Answer | None = None

    def __init__(
        self,
        arguments: CallArguments,
        rows: Rows | None = None,
        batch: Rows | None = None,
        labels: Labels | None = None,
        row_dims: RowDims | None = None,
    ) -> None:
        self.row_dims = labels.row_dims if labels else row_dims or {}
        self.model = unwrap(arguments.module)
        self.args = _plain(arguments.args)
        self.kwargs = _plain(arguments.kwargs) if arguments.kwargs else {}
        self.inputs = named_inputs(self.model, self.args, self.kwargs)
        self._sequence_first = not self.row_dims and says_batch_first(self.model) is False
        self.size = _count_rows(self.inputs, int(self._sequence_first))
        if rows is None or self.size not in (None, len(rows)):  # a model may take its rows second
            rows, batch, labels = range(self.size or 0), None, None
        self.is_announced = labels is not None
        self.rows = rows
        self.batch = rows if batch is None else batch
        self.labels = labels or Labels(self.size)
        self.cache = current_cache.get() or CallCache()

    @cached_property
    def sequences(self) -> dict[Path, Sequence]:
        return sequences_in(self.inputs)

    @property
    def text(self) -> Path | None:
        """Return the key of the sequence that is the input's text, rather than a decoder's."""
        return next(iter(self.sequences), None)

    @cached_property
    def places(self) -> Rows:
        """Return the rows' places within their batch."""
        if self.batch is self.rows:
            return range(len(self.rows))
        place = {row: place for place, row in enumerate(self.batch)}
        return [place[row] for row in self.rows]

    @property
    def is_part(self) -> bool:
        return len(self.rows) != len(self.batch)

    @cached_property
    def is_whole_input(self) -> bool:
        size = len(self.rows)
        return size == self.labels.size and list(self.input_rows) == list(range(size))

    @cached_property
    def shortfall(self) -> int:
        """Return how many tokens shorter this pass is than the longest text of the input."""
        texts, text = self.labels.texts, self.text
        if texts is None or text is None:
            return 0
        return texts.longest - self.without_answer.sequences[text].length

    @cached_property
    def without_answer(self) -> "Layout":
        """Return the layout that the rows had before any answer was appended to them."""
        if self.answer is None:
            return self
        sequence, inputs = self.sequences[self.answer.sequence], self.inputs
        counts = sequence.real.cumsum(1)
        width = sequence.length - self.answer.length
        is_own = (counts <= counts[:, -1:] - self.answer.length)[:, :width]
        for path in sequence.carriers:
            tensor = get_at(inputs, path)[:, :width]
            inputs = set_at(inputs, path, tensor if path == sequence.ids else tensor * is_own)
        call = CallArguments(self.model, self.args, self.kwargs).with_inputs(inputs)
        layout = Layout(call, self.rows, self.batch, self.labels if self.is_announced else None)
        layout.cache = self.cache
        return layout

    @property
    def excerpts(self) -> list[Excerpt] | None:
        """Return the excerpt that each row of the pass holds, or None if rows are whole texts."""
        if self.generation is None:
            windows = self.labels.excerpts
            return [windows[row] for row in self.rows] if windows else windows
        if self.generation.excerpts is None:
            raise ArgumentError(
                "With these options, the passes of the generation do not add up to one text for "
                "each row, so a Recorder, a patch or `positions` cannot follow it. Leave out "
                "options such as `prompt_lookup_num_tokens` and `guidance_scale`, or generate "
                "first and then run the finished texts."
            )
        return self.generation.excerpts

    @property
    def input_rows(self) -> Rows:
        """Return the rows' places in the user's input. Windows of one text have the same place."""
        windows = self.labels.excerpts
        return self.rows if windows is None else [windows[row].row for row in self.rows]

    def rows_among(self, count: int) -> Rows | None:
        """Return which of `count` items belongs to each row, or None if `count` does not fit.

        There may be an item for each row of the whole input, one for each row of the batch, or one
        for all rows.
        """
        if count == self.labels.size:
            return self.input_rows
        if count == len(self.batch) and self.labels.excerpts is None:
            return self.places
        return [0] * len(self.rows) if count == 1 else None

    def row_axis(self, path: Path, tensor: Tensor) -> int | None:
        """Return the axis of an argument that holds the rows, or None if none does."""
        usual = row_axis(self.model, path, tensor.ndim, self._sequence_first)
        axis = 0 if path in self.row_dims else usual
        return axis if tensor.ndim > axis and tensor.shape[axis] == self.size else None

    def in_models_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Move the rows of arguments like this layout's to the axes where the model takes them."""
        if not self.row_dims:
            return args, kwargs
        call = CallArguments(self.model, args, kwargs)
        inputs = call.inputs
        for path, dim in self.row_dims.items():
            inputs = set_at(inputs, path, get_at(inputs, path).movedim(0, dim).contiguous())
        return call.with_inputs(inputs)[1:]

    def sequence_of(self, path: Path) -> Path | None:
        """Return the key of the sequence whose tokens an argument has, if there is one."""
        return next((name for name, s in self.sequences.items() if path in s.carriers), None)

    @cached_property
    def is_dense(self) -> bool:
        """Return whether the arguments are ordinary tensors, of which a dry run can be made."""
        tensors = [tensor for _, tensor in tensor_paths(self.inputs)]
        special = any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors)
        packed = any(isinstance(value, PackedSequence) for value in self.inputs.values())
        return bool(tensors and self.size) and not (special or packed)

    @cached_property
    def _sampled_inputs(self) -> dict[Any, Any]:
        """Return the arguments without `cache_position`, if the model can work that out itself."""
        if not hasattr(self.model, "can_generate") or "cache_position" not in self.inputs:
            return self.inputs
        return self.inputs | {"cache_position": None}

    @cached_property
    def can_be_cut(self) -> bool:
        """Return whether a sample may leave out rows or tokens.

        It may not if one of several arguments has whole numbers that are no tokens, as those may be
        indices into what is left out.
        """
        tensors = list(tensor_paths(self._sampled_inputs))
        return len(tensors) == 1 or all(
            tensor.is_floating_point() or tensor.dtype == torch.bool or self.sequence_of(path)
            for path, tensor in tensors
        )

    def sample(self, rows: Rows, columns: Mapping[Path, Tensor] | None = None) -> "Layout":
        """Return the layout of a dry run on some rows, and on some `columns` of each sequence.

        The columns are [row, token]. A spectrogram stays whole, as its model takes one length only.
        """
        inputs = self._sampled_inputs
        for path, tensor in tensor_paths(self._sampled_inputs):
            axis = self.row_axis(path, tensor)
            if axis is None:
                continue
            part = tensor.movedim(axis, 0)[torch.as_tensor(rows)]
            name = self._sequence_like(path, part) if columns else None
            if columns and name and name in columns and not self.sequences[name].spectrogram:
                uncached = part[:, part.shape[1] - self.sequences[name].length :]
                part = uncached[torch.arange(len(uncached))[:, None], columns[name]]
            inputs = set_at(inputs, path, part.movedim(0, axis).contiguous())
        return self.with_inputs(inputs)

    def few_rows(self) -> "Layout":
        """Return the layout of a dry run on two whole rows, or on all if none can be left out."""
        size = self.size or 0
        return self.sample(range(min(size, 2) if self.can_be_cut else size))

    def with_inputs(self, inputs: dict[Any, Any]) -> "Layout":
        call = CallArguments(self.model, self.args, self.kwargs).with_inputs(inputs)
        other = Layout(call, row_dims=self.row_dims)
        other.cache = self.cache
        return other

    @cached_property
    def sizes(self) -> tuple[torch.Size, ...]:
        """Return the shape of one row of each argument that is no run of tokens."""
        tensors = tensor_paths(self.inputs) if self.is_dense else ()
        return tuple(tensor.shape[1:] for path, tensor in tensors if not self.sequence_of(path))

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """Return a key that inputs share if they seem to take the same way through the model."""
        options = tuple(  # a number counts as none, one or many, since it may be a counter
            (name, value if isinstance(value, str) else max(min(value, 2), -1))
            for name, value in self.inputs.items()
            if isinstance(value, int | str)
        )
        shapes = tuple(
            (path, tensor.ndim if self.sequence_of(path) else tuple(n > 1 for n in tensor.shape))
            for path, tensor in tensor_paths(self.inputs)
        )
        return options, shapes, tuple(self.row_dims.items())

    def _sequence_like(self, path: Path, part: Tensor) -> Path | None:
        """Return the key of the sequence that an argument belongs to, or else is as long as.

        An argument of another name that is as long as a sequence must stay as long as it.
        """
        fitting = (name for name, s in self.sequences.items() if part.shape[1:2] == (s.length,))
        return self.sequence_of(path) or next(fitting, None)
