"""The forms of a model's values, found once by following a small batch through a copy of it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..core import private
from ..core.guard import unfused_attention
from ..core.layers import walk
from ..core.models import unwrap
from ..core.nested import Path, map_tensors, tensor_paths
from ..core.replica import Replica, bare_copy
from ..core.stack import announcing, named_inputs
from ..core.trial import attempt, log, quietly, trial
from ..operations.session import observed_by
from .declared import names_by_type
from .flow import Flow, input_axis, is_followable, name_strands
from .form import Axis, Form, Sizes, traced_form
from .inner import InnerListener, Numbering
from .layout import Layout
from .sequences import is_waveform
from .strands import Geometry, Memory, is_lost, names_in

# Sizes that few layers have. The lengths of several sequences differ, to tell them apart.
_ROWS, _LENGTHS = 3, (7, 5, 11, 13)
_MOST_TRIES = 3

# A module by its id, whether it is the input or else the part inside it, the number of the call,
# and the place in the value.
Spot = tuple[int, bool | str, int, Path]
Listener = Callable[[nn.Module, int, dict[Any, Any], Any], None]


@contextmanager
def _listening(model: nn.Module, copy: Replica, listener: Listener) -> Iterator[None]:
    counts: Counter[int] = Counter()

    def tell(original: nn.Module, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        counts[id(original)] += 1
        listener(original, counts[id(original)] - 1, named_inputs(module, args, kwargs), output)

    originals = {id(inner): inner for _, m in walk(model) for inner in [unwrap(m)]}
    with ExitStack() as stack:
        for module in originals.values():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = partial(tell, module)
                stack.enter_context(copy.of(module).register_forward_hook(hook, with_kwargs=True))
        yield


def _observing(sample: Layout, copy: Replica, inner: InnerListener) -> AbstractContextManager[None]:
    originals = {id(copy.of(module)): module for module in sample.model.modules()}

    def tell(module: nn.Module, part: str, number: int, value: Any) -> None:
        inner(unwrap(originals.get(id(module), module)), part, number, value)

    return observed_by(Numbering(sample.size, tell))


def watch_trial(
    sample: Layout,
    listener: Listener | None = None,
    flow: Callable[..., Any] | None = None,
    inner: InnerListener | None = None,
) -> bool:
    """Run a sample, and tell `listener` of each call. Returns whether the model got through it.

    `flow` gets the inputs, and returns a context for the pass. `inner` is told of operations.
    """

    def run(copy: Replica) -> bool:
        with (
            torch.inference_mode(False),  # in which operators would come undecomposed
            copy.running(),
            unfused_attention(),
            announcing(None),
            _listening(sample.model, copy, listener) if listener else nullcontext(),
            attempt("a trial") as outcome,
            quietly(),
        ):
            args, kwargs = map_tensors(torch.clone, copy.given((sample.args, sample.kwargs)))
            with (
                flow(named_inputs(sample.model, args, kwargs)) if flow else nullcontext(),
                _observing(sample, copy, inner) if inner else nullcontext(),
            ):
                copy.model(*args, **kwargs)
        return outcome.error is None

    try:
        with private.outside_operator_modes():
            return trial(sample.model, run, bare_copy)
    except RuntimeError as error:  # sharded weights have no storage to share, or memory is short
        log.debug("No trial could be made: %r", error)
        return False


def _begin(flow: Flow, sample: Layout, inputs: dict[Any, Any]) -> Flow:
    """Label the inputs."""
    rows = input_axis(sample.size or 0, "row")
    tokens = {n: input_axis(s.length, "token", n) for n, s in sample.sequences.items()}
    for path, tensor in tensor_paths(inputs):
        axes = [input_axis(size) for size in tensor.shape]
        if (axis := sample.row_axis(path, tensor)) is not None:
            axes[axis] = rows
            if (name := sample.sequence_of(path)) is not None:
                axes[1 - axis] = tokens[name]
                if path == sample.sequences[name].ids:
                    flow.ids[name] = tensor
            elif is_waveform(path, tensor):
                axes[1] = input_axis(tensor.shape[1], "token")
        for name, sequence in sample.sequences.items():
            axes[2:] = [tokens[name]] if path == sequence.spectrogram else axes[2:]
        flow.label(tensor, axes)
    return flow


class _Tracing:
    """One trial. What a tensor's labels mean is read afterwards, when all evidence is in."""

    def __init__(self, sample: Layout, inside: bool) -> None:
        # It outlives the trial, so it keeps neither the model nor any tensor.
        self._sizes = Sizes(sample.size, {n: s.length for n, s in sample.sequences.items()})
        self._seen: dict[Spot, tuple[Memory, Geometry]] = {}
        self._misread = False
        flow = Flow()
        inner = partial(self._note_inner, flow) if inside else None
        self.finished = watch_trial(
            sample, partial(self._note, flow), partial(_begin, flow, sample), inner
        )

    def _note_inner(
        self, flow: Flow, module: nn.Module, part: str, number: int, value: Any
    ) -> None:
        for path, tensor in tensor_paths(value):
            if is_followable(tensor):
                self._seen[id(module), part, number, path] = (
                    flow.memory(tensor),
                    Geometry.of(tensor),
                )

    def _note(
        self, flow: Flow, module: nn.Module, number: int, inputs: dict[Any, Any], output: Any
    ) -> None:
        for on_input, value in ((True, inputs), (False, output)):
            for path, tensor in tensor_paths(value):
                if not is_followable(tensor):
                    continue
                spot = id(module), on_input, number, path
                self._seen[spot] = flow.memory(tensor), Geometry.of(tensor)
                names = names_by_type(module, path, tensor.ndim)
                if any(names):
                    axes = flow.axes(tensor)
                    name_strands(axes, names)
                    batch = axes[names.index("row")]
                    if len(batch) == 1 and is_lost(batch) and batch[0].size == self._sizes.rows:
                        batch[0].strand.name = "row"
                    # The model's input has its tokens first, and nothing said so.
                    self._misread |= any(
                        name == "token" and names_in(parts) == ("row",)
                        for name, parts in zip(names, axes, strict=True)
                    )

    def saw(self, spot: Spot) -> bool:
        return spot in self._seen and not self._misread

    def form(self, spot: Spot) -> Form | None:
        """A call that the trial did not make is taken to be like the first."""
        seen = self._seen.get(spot) or self._seen.get((*spot[:2], 0, spot[3]))
        if seen is None or self._misread:
            return None
        memory, geometry = seen
        return traced_form(memory.read(geometry), geometry.shape, memory.derived, self._sizes)


def _short_sample(layout: Layout, more: int) -> Layout:
    """The fullest row, with its first and last token and some of those between."""
    sequences = layout.sequences
    row = int(next(iter(sequences.values())).current.sum(1).argmax())
    columns = {}
    for place, (name, sequence) in enumerate(sequences.items()):
        real = sequence.current[row].nonzero()[:, 0].cpu()
        real = real if len(real) else torch.zeros(1, dtype=torch.int64)
        length = _LENGTHS[place % len(_LENGTHS)] + more
        columns[name] = real[torch.linspace(0, len(real) - 1, length).round().long()][None]
    return layout.sample([row] * _ROWS, columns)


class Anatomy:
    """Of one model, for one kind of input. Only one that looks `inside` has the operations."""

    def __init__(self, layout: Layout, inside: bool) -> None:
        self._tries, self._inside = 0, inside
        self._trace(layout)

    def _trace(self, layout: Layout) -> None:
        self._forms: dict[Spot, Form | None] = {}
        self._longer: _Tracing | None = None
        self._is_short, self._tries, self._tried = False, self._tries + 1, weakref.ref(layout)
        if layout.can_be_cut and layout.sequences and _has_values(layout):
            self._tracing = _Tracing(_short_sample(layout, 0), self._inside)
            self._is_short = self._tracing.finished
        if not self._is_short:
            self._tracing = _Tracing(layout.few_rows(), self._inside)

    def form(self, spot: Spot, layout: Layout) -> Form | None:
        # A trial that broke off may have been given a faulty input, so the next ones get a turn.
        retry = not self._tracing.finished and self._tries < _MOST_TRIES
        if retry and self._tried() is not layout and not private.in_transform():
            self._trace(layout)
        if spot not in self._forms:
            self._forms[spot] = self._confirmed_form(spot, layout)
        return self._forms[spot]

    def saw(self, spot: Spot) -> bool:
        return self._tracing.saw(spot)

    def _confirmed_form(self, spot: Spot, layout: Layout) -> Form | None:
        form = self._tracing.form(spot)
        followed = [a for a in form.axes if a.sequence and not a.thinned] if form else []
        if not (form and self._is_short and any(a.extra or a.after for a in followed)):
            return form
        self._longer = self._longer or _Tracing(_short_sample(layout, 1), self._inside)
        longer = self._longer.form(spot)
        if longer is None or len(longer.axes) != len(form.axes):
            return form
        return form._replace(axes=tuple(map(_confirmed, form.axes, longer.axes)))


def _has_values(layout: Layout) -> bool:
    return not any(sequence.real.is_meta for sequence in layout.sequences.values())


def _confirmed(axis: Axis, longer: Axis) -> Axis:
    """Added positions are the model's own if a sequence of one more token gets as many.

    If it gets one fewer at its end, they fill it up to a multiple of something, and are padding.
    """
    change = (longer.before - axis.before, longer.after - axis.after, longer.extra - axis.extra)
    if axis.sequence is None or change == (0, 0, 0):
        return axis
    if change == (0, -1, -1):
        return axis._replace(after=0, extra=axis.extra - axis.after)
    return axis._replace(aligned=False, before=0, after=0)


def anatomy_of(layout: Layout, inside: bool = False) -> Anatomy | None:
    """None where no trial can be made."""
    if not layout.is_dense:
        return None
    kind = ("anatomy", inside, layout.kind)
    if kind not in layout.findings:
        if private.in_transform():
            return None
        layout.findings[kind] = Anatomy(layout, inside)
    return layout.findings[kind]
