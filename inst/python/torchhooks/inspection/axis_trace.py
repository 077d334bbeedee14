"""The forms of a model's values, found once by following a small batch through a copy of it.

This shows where the rows went, which axis holds which sequence, and how many positions the model
put before and after it. A second dry run, one token longer, tells a model's own tokens from its
filling up to a block size.
"""

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..modules.copies import ModelCopy
from ..utils import private
from ..utils.nested import Path, tensor_paths
from ..utils.tensors import is_followable
from ..utils.types import Nested
from ..values.axes import Axis, Form, Names, names_by_type
from ..values.layout import Layout
from ..values.sequences import is_waveform
from .axis_tracer import Axes, AxisTracer, input_axis, name_dimensions
from .dry_run import attempt_narrow
from .facts import known_in_call, remembered
from .memory_labels import Geometry, Memory, Parts, as_one, is_lost, names_in
from .watching import watch

# Sizes that few layers have. The lengths of several sequences differ, to tell them apart.
_ROWS = 3
_LENGTHS = (7, 5, 11, 13)

# One tensor of a pass: the module's id; True for its input, False for its output, or the name of a
# part inside it; the number of the call; and the tensor's path in that value.
TensorId = tuple[int, bool | str, int, Path]

_USUAL = (("row", "feature"), ("row", "channel", "height", "width"))


class _Sizes(NamedTuple):
    """The number of rows in a dry run's input, and the length of each of its sequences."""

    rows: int | None
    lengths: dict[Path, int]


def _axis(parts: Parts, size: int, sample: _Sizes) -> Axis:
    if not parts:
        return Axis()
    part = as_one(parts, size)
    dimension = part.dimension
    if dimension.name == "row":
        return Axis("row" if size == sample.rows else None)
    if is_lost(parts):
        fitting = [name for name, length in sample.lengths.items() if length == size]
        return Axis("token", fitting[0], guessed=True) if fitting else Axis()
    extra = 0 if dimension.sequence is None else size - sample.lengths[dimension.sequence]
    added = (part.before, part.after) if dimension.name == "token" else (0, 0)
    axis = Axis(
        dimension.name, dimension.sequence, dimension.aligned, dimension.of_decoder, *added, extra
    )
    return axis._replace(thinned=dimension.thinned and not any(added), grid=dimension.grid)


def _is_fold(parts: Parts) -> bool:
    """Return whether an axis holds the rows and one more dimension, or rows, height and width."""
    names = names_in(parts)
    if any(part.dimension.whole and part.dimension.name for part in parts):
        return False  # windows
    return ("row" in names and len(names) == 2) or names == ("row", "height", "width")


def _in_context(names: list[str | None], has_size_one: list[bool]) -> list[str | None]:
    """Fill in the names that follow from the others.

    An axis of size one has no dimension to follow, so only the others can name it.
    """
    unit_axis = next((i for i, name in enumerate(names) if name in ("feature", "channel")), None)
    if "height" in names or "width" in names:
        if unit_axis is not None:
            names[unit_axis] = "channel"
    elif unit_axis == len(names) - 1 and "token" in names:
        names[unit_axis] = "feature"
    tokens = [place for place, name in enumerate(names) if name == "token"]
    if len(tokens) == 2:
        names[tokens[0]], names[tokens[1]] = "query", "key"
        if names == ["row", None, "query", "key"]:
            names[1] = "head"
    filled = [
        name or ("1" if is_one else "") for name, is_one in zip(names, has_size_one, strict=True)
    ]
    for usual in _USUAL:
        if len(usual) == len(names) and all(
            n in (u, "1") for n, u in zip(filled, usual, strict=True)
        ):
            return list(usual)
    if filled == ["row", "token", "1"]:
        names[2] = "feature"
    return names


def _labelled_form(
    axes: list[Parts], shape: tuple[int, ...], derived: bool, sample: _Sizes
) -> Form | None:
    """Return a tensor's form from its labels in a dry run, or None if they contradict its sizes."""
    form_axes: list[Axis] = []
    has_size_one: list[bool] = []
    fold = None
    for parts, size in zip(axes, shape, strict=True):
        pieces = [(parts, size)]
        if fold is None and _is_fold(parts):
            fold = len(form_axes)
            pieces = [(parts[:1], parts[0].size), (parts[1:], size // parts[0].size)]
        form_axes += [_axis(*piece, sample) for piece in pieces]
        has_size_one += [length == 1 for _, length in pieces]
    names = [axis.name for axis in form_axes]
    if "row" not in names and shape[:1] == (sample.rows,):
        if not is_lost(axes[0]):
            return None  # the labels and the sizes disagree, so neither is evidence
        names[0] = "row"
        form_axes[0] = Axis(guessed=any(part.dimension.whole for part in axes[0]))
    named = zip(form_axes, _in_context(names, has_size_one), strict=True)
    return Form(tuple(axis._replace(name=name) for axis, name in named), fold, not derived, True)


def _label_inputs(tracer: AxisTracer, sample: Layout, inputs: dict[Any, Any]) -> AxisTracer:
    """Label the axes of the inputs, and return the tracer as the context for the pass."""
    rows = input_axis(sample.size or 0, "row")
    tokens = {n: input_axis(s.length, "token", n) for n, s in sample.sequences.items()}
    for path, tensor in tensor_paths(inputs):
        axes = [input_axis(size) for size in tensor.shape]
        if (axis := sample.row_axis(path, tensor)) is not None:
            axes[axis] = rows
            if (name := sample.sequence_of(path)) is not None:
                axes[1 - axis] = tokens[name]
                if path == sample.sequences[name].ids:
                    tracer.ids[name] = tensor
            elif is_waveform(path, tensor):
                axes[1] = input_axis(tensor.shape[1], "token")
        for name, sequence in sample.sequences.items():
            if path == sequence.spectrogram:
                axes[2:] = [tokens[name]]
        tracer.label(tensor, axes)
    return tracer


class AxisTrace:
    """The axis labels of every layer's tensors in one dry run.

    What a tensor's labels mean is read afterwards, when all evidence is in. Only a trace that looks
    `inside` has the operations. It `is_short` if its texts were cut down.
    """

    def __init__(self, sample: Layout, inside: bool, is_short: bool, copy: ModelCopy) -> None:
        # It outlives the dry run, so it keeps neither the model nor any tensor.
        self._sizes = _Sizes(sample.size, {n: s.length for n, s in sample.sequences.items()})
        self._seen: dict[TensorId, tuple[Memory, Geometry]] = {}
        self._forms: dict[TensorId, Form | None] = {}
        self._inside, self._is_short = inside, is_short
        self._is_misread = False  # the input's tokens were taken for its rows
        self.input_sizes = sample.sizes
        self.map_sizes: list[tuple[int, ...]] = []  # the spatial size of each convolution's output
        tracer = AxisTracer()
        inner = partial(self._note, tracer) if inside else None
        note_call = partial(self._note_call, tracer)
        watch(sample, copy, note_call, partial(_label_inputs, tracer, sample), inner)

    def _note(
        self, tracer: AxisTracer, module: nn.Module, part: bool | str, number: int, value: Nested
    ) -> None:
        """Keep the labels of a value's tensors. Its `part` is as in a `TensorId`."""
        for path, tensor in tensor_paths(value):
            if not is_followable(tensor):
                continue
            self._seen[id(module), part, number, path] = tracer.memory(tensor), Geometry.of(tensor)
            if isinstance(part, bool) and any(names := names_by_type(module, path, tensor.ndim)):
                self._name(tracer.axes(tensor), names)

    def _note_call(
        self, tracer: AxisTracer, module: nn.Module, number: int, inputs: Nested, output: Nested
    ) -> None:
        if isinstance(module, private.Convolution) and isinstance(output, torch.Tensor):
            self.map_sizes.append(tuple(output.shape[2:]))
        self._note(tracer, module, True, number, inputs)
        self._note(tracer, module, False, number, output)

    def _name(self, axes: Axes, names: Names) -> None:
        """Give a tensor's axes the names that its module's type has for them."""
        name_dimensions(axes, names)
        batch = axes[names.index("row")]
        if len(batch) == 1 and is_lost(batch) and batch[0].size == self._sizes.rows:
            batch[0].dimension.name = "row"
        # The model's input has its tokens first, and nothing said so.
        self._is_misread |= any(
            name == "token" and names_in(parts) == ("row",)
            for name, parts in zip(names, axes, strict=True)
        )

    def saw(self, tensor_id: TensorId) -> bool:
        """Return whether the dry run has usable labels for this very tensor."""
        return tensor_id in self._seen and not self._is_misread

    def _traced_form(self, tensor_id: TensorId) -> Form | None:
        """Read a tensor's form. A call that the dry run did not make counts as the first call."""
        module_id, part, _, path = tensor_id
        seen = self._seen.get(tensor_id) or self._seen.get((module_id, part, 0, path))
        if seen is None or self._is_misread:
            return None
        memory, geometry = seen
        return _labelled_form(memory.read(geometry), geometry.shape, memory.derived, self._sizes)

    def form(self, tensor_id: TensorId, layout: Layout) -> Form | None:
        """Return a tensor's form. A second dry run checks any positions that the model added."""
        if tensor_id not in self._forms:
            form = self._traced_form(tensor_id)
            followed = [a for a in form.axes if a.sequence and not a.thinned] if form else []
            if form and self._is_short and any(a.extra or a.after for a in followed):
                trace = _one_token_longer(layout, self._inside)
                if trace is None:
                    return form
                longer = trace._traced_form(tensor_id)
                if longer is not None and len(longer.axes) == len(form.axes):
                    form = form._replace(axes=tuple(map(_confirmed, form.axes, longer.axes)))
            self._forms[tensor_id] = form
        return self._forms[tensor_id]


def _short_sample(layout: Layout, extra_tokens: int) -> Layout:
    """Return copies of the fullest row, cut to its first and last token and some between."""
    sequences = layout.sequences
    row = int(next(iter(sequences.values())).current.sum(1).argmax())
    columns = {}
    for place, (name, sequence) in enumerate(sequences.items()):
        real = sequence.current[row].nonzero()[:, 0].cpu()
        real = real if len(real) else torch.zeros(1, dtype=torch.int64)
        length = _LENGTHS[place % len(_LENGTHS)] + extra_tokens
        columns[name] = real[torch.linspace(0, len(real) - 1, length).round().long()][None]
    return layout.sample([row] * _ROWS, columns)


def _confirmed(axis: Axis, longer: Axis) -> Axis:
    """Correct an axis by what it became in a dry run on one more token.

    Added positions are the model's own if the longer sequence gets as many. If it gets one fewer at
    its end, they fill it up to a multiple of something, and are padding.
    """
    change = (longer.before - axis.before, longer.after - axis.after, longer.extra - axis.extra)
    if axis.sequence is None or change == (0, 0, 0):
        return axis
    if change == (0, -1, -1):
        return axis._replace(after=0, extra=axis.extra - axis.after)
    return axis._replace(aligned=False, before=0, after=0)


@remembered()
def _one_token_longer(layout: Layout, inside: bool) -> AxisTrace | None:
    return attempt_narrow(layout.model, partial(AxisTrace, _short_sample(layout, 1), inside, True))


@remembered()
def axis_trace_of(layout: Layout, inside: bool, *sizes: torch.Size) -> AxisTrace | None:
    """Trace the axes on the smallest sample that the model takes, or return None if it takes none.

    With `sizes`, the trace serves inputs of those sizes alone.
    """
    if not inside and (fuller := known_in_call(axis_trace_of, layout, True, *sizes)):
        return cast(AxisTrace, fuller)
    few = layout.few_rows()
    samples = [(few, False)]
    if few.size != layout.size:
        samples.append((layout, False))
    has_values = not any(sequence.real.is_meta for sequence in layout.sequences.values())
    if layout.can_be_cut and layout.sequences and has_values:
        samples.insert(0, (_short_sample(layout, 0), True))
    for sample, is_short in samples:
        if trace := attempt_narrow(layout.model, partial(AxisTrace, sample, inside, is_short)):
            return trace
    layout.cache.assume("The model refused a dry run, so its rows are taken to come first.")
    return None
