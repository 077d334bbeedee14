"""`Layout`: which rows a pass holds, and where their real tokens are."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..modules.call_stack import CallArguments, named_inputs
from ..modules.models import unwrap
from ..utils.errors import ArgumentError
from ..utils.nested import MAX_DEPTH, Path, children, rebuild, set_at, tensor_paths
from ..utils.private import as_plain_tensors
from ..utils.rows import Rows
from ..utils.tensors import shape_of
from .axes import row_axis, says_batch_first
from .call_cache import CallCache, current_cache
from .sequences import Sequence, sequences_in
from .tokens import TokenColumns


class Texts(Protocol):
    longest: int

    def token_columns(self, rows: Rows) -> TokenColumns: ...


class Excerpt(NamedTuple):
    """The tokens that a pass has of one row of the user's input: a window, or a step."""

    row: int
    places: list[int]  # of those tokens in the whole text
    length: int  # from which negative positions count back


@dataclass(frozen=True, eq=False)
class Labels:
    """What is known of the user's whole input, of which the rows that are run may be `excerpts`."""

    size: int | None = None
    names: list[str] | None = None
    texts: Texts | None = None
    has_our_padding: bool = False
    excerpts: list[Excerpt] | None = None
    start_token: tuple[int, str] | None = None  # its id and text, if the user may leave it out


class Generation(NamedTuple):
    """Where a pass stands in a generation."""

    excerpts: list[Excerpt] | None  # None if the passes so far do not add up to one text
    is_cached: bool  # the prompt is in a cache, and not in this pass


def _plain(value: Any, depth: int = 0) -> Any:
    """Without the graph, and without objects such as caches, which a dry run would write to."""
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


def _count_rows(model: nn.Module, inputs: dict[Any, Any]) -> int | None:
    path, tensor = next(tensor_paths(inputs), ((), None))
    if path and isinstance(given := inputs[path[0]], PackedSequence):
        return int(given.batch_sizes[0])
    axis = int(says_batch_first(model) is False)
    return shape_of(tensor)[axis] if tensor is not None and tensor.ndim > axis else None


class Layout:
    """Of one pass, read from the model's arguments.

    The loop adds `rows`, the rows' places in the user's input, and `batch`, those of the batch
    that the user asked for, of which this pass may hold only some.
    """

    generation: Generation | None = None

    def __init__(
        self,
        given: CallArguments,
        rows: Rows | None = None,
        batch: Rows | None = None,
        labels: Labels | None = None,
    ) -> None:
        self.model = unwrap(given.module)
        self.args, self.kwargs = _plain(given.args), _plain(given.kwargs) if given.kwargs else {}
        self.inputs = named_inputs(self.model, self.args, self.kwargs)
        self.size = _count_rows(self.model, self.inputs)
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
        """Which of the sequences is the input's text, rather than a decoder's."""
        return next(iter(self.sequences), None)

    @cached_property
    def places(self) -> Rows:
        """Of the rows within their batch."""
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
        """How many tokens shorter this pass is than the longest text of the input."""
        texts, text = self.labels.texts, self.text
        return 0 if texts is None or text is None else texts.longest - self.sequences[text].length

    @property
    def excerpts(self) -> list[Excerpt] | None:
        """For each row of the pass, if it need not be a whole text."""
        if self.generation is None:
            return self.labels.excerpts and [self.labels.excerpts[row] for row in self.rows]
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
        """The rows' places in the user's input. Windows of one text have the same."""
        windows = self.labels.excerpts
        return self.rows if windows is None else [windows[row].row for row in self.rows]

    def rows_among(self, count: int) -> Rows | None:
        """Our rows, among `count` that stand for the whole input, or for the batch, or for all."""
        if count == self.labels.size:
            return self.input_rows
        if count == len(self.batch) and self.labels.excerpts is None:
            return self.places
        return [0] * len(self.rows) if count == 1 else None

    def row_axis(self, path: Path, tensor: Tensor) -> int | None:
        """Of one of the arguments."""
        sequence_first = says_batch_first(self.model) is False
        axis = row_axis(self.model, path, tensor.ndim, sequence_first)
        return axis if tensor.ndim > axis and tensor.shape[axis] == self.size else None

    def sequence_of(self, path: Path) -> Path | None:
        return next((name for name, s in self.sequences.items() if path in s.carriers), None)

    @cached_property
    def is_dense(self) -> bool:
        """Whether the arguments are ordinary tensors, from which a dry run can be made."""
        given = [tensor for _, tensor in tensor_paths(self.inputs)]
        special = any(tensor.is_nested or tensor.layout != torch.strided for tensor in given)
        packed = any(isinstance(value, PackedSequence) for value in self.inputs.values())
        return bool(given and self.size) and not (special or packed)

    @cached_property
    def can_be_cut(self) -> bool:
        """Other whole numbers may be indices into the rows or tokens that a sample leaves out."""
        given = list(tensor_paths(self.inputs))
        return len(given) == 1 or all(
            tensor.is_floating_point() or tensor.dtype == torch.bool or self.sequence_of(path)
            for path, tensor in given
        )

    def sample(self, rows: Rows, columns: Mapping[Path, Tensor] | None = None) -> "Layout":
        """Of a dry run on some rows, with the [row, token] `columns` of each sequence.

        A spectrogram stays whole, as its model takes one length only.
        """
        inputs = self.inputs
        for path, tensor in tensor_paths(self.inputs):
            axis = self.row_axis(path, tensor)
            if axis is None:
                continue
            part = tensor.movedim(axis, 0)[torch.as_tensor(rows)]
            name: Any = columns and self._sequence_like(path, part)
            if columns and name in columns and not self.sequences[name].spectrogram:
                own = part[:, part.shape[1] - self.sequences[name].length :]
                part = own[torch.arange(len(own))[:, None], columns[name]]
            inputs = set_at(inputs, path, part.movedim(0, axis).contiguous())
        return self.with_inputs(inputs)

    def few_rows(self) -> "Layout":
        """Of a dry run on two whole rows, or on all if none can be left out."""
        size = self.size or 0
        return self.sample(range(min(size, 2) if self.can_be_cut else size))

    def with_inputs(self, inputs: dict[Any, Any]) -> "Layout":
        other = Layout(CallArguments(self.model, self.args, self.kwargs).with_inputs(inputs))
        other.cache = self.cache
        return other

    @cached_property
    def sizes(self) -> tuple[torch.Size, ...]:
        """Of one row of each argument that is no run of tokens."""
        given = tensor_paths(self.inputs) if self.is_dense else ()
        return tuple(tensor.shape[1:] for path, tensor in given if not self.sequence_of(path))

    @cached_property
    def kind(self) -> tuple[Any, ...]:
        """Inputs of one kind take the same way through the model, as far as can be told."""
        options = tuple((n, v) for n, v in self.inputs.items() if isinstance(v, bool | str))
        shapes = tuple(
            (path, tensor.ndim if self.sequence_of(path) else tuple(n > 1 for n in tensor.shape))
            for path, tensor in tensor_paths(self.inputs)
        )
        return options, shapes

    def _sequence_like(self, path: Path, part: Tensor) -> Any:
        """An argument of another name that is as long as a sequence must stay as long as it."""
        fitting = (name for name, s in self.sequences.items() if part.shape[1:2] == (s.length,))
        return self.sequence_of(path) or next(fitting, None)
