"""`layer_gradients`: how each row's score depends on each layer's value."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..core.errors import check_count
from ..core.layers import Layers
from ..core.models import as_module
from ..core.rows import join_rows
from ..hooks import silence
from ..inputs.batch import Batch, Source
from ..inputs.choose import source_for
from ..run.changes import Changes
from ..run.foresight import check_will_fit
from ..run.loop import Job, Loop
from ..run.targets import Target
from ..values.address import Key, names_of
from ..values.by_row import RowValue
from ..values.infer import infer_axes
from ..values.result import Activations, PlainActivations
from ..values.selection import Selection, select_layers
from ..values.sinks import Results
from ..values.value import Value

_NO_PATH = "the target does not depend on it through differentiable operations"
_WAY_OUT = "Choose fewer `layers` or rows."


class Explained(NamedTuple):
    gradient: Value
    value: Tensor | None  # if the job keeps it
    packing: PackedSequence | None  # of which the tensor is the data


def _differentiable(tensor: Tensor) -> Tensor:
    """On a frozen model, a graph from the input on spares the layers a copy of their own."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    return tensor.detach().requires_grad_().clone()


class TargetGradients(Job):
    """The base of jobs that work on the gradients of a target."""

    keeps_values = False

    def __init__(self, layers: Selection, target: Target, element: Any = None) -> None:
        self.layers, self.target, self._element = layers, target, element
        self.reads_elements = element is not None
        self.reads, self.addresses = [*layers.values(), target.module], list(layers)
        self._called: dict[Key, bool] = {}  # whether a gradient has reached it

    def explain(self, batch: Batch) -> Iterator[Explained]:
        """The gradient of each call that the target depends on."""
        batch = batch.mapped(_differentiable)
        with Changes(self.layers, self.keeps_values, grad=True, element=self._element) as found:
            found.backward(self.target.total(found.forward(batch.model, batch), batch))
        for key in (call.key for call in sorted(found.calls, key=lambda call: call.order)):
            self._called[key] = self._called.get(key, False) or key in found.gradients
            if key in found.gradients:
                value = found.values[key].tensor if self.keeps_values else None
                yield Explained(infer_axes(found.gradients[key]), value, found.packings.get(key))

    def names(self) -> dict[Key, str]:
        return names_of(self._called, self.layers)

    def report_silent(self) -> None:
        causes = silence.structural_causes(None, self.layers)
        silent = silence.unheard(self.layers, self._called, causes, silence.SKIPPED)
        silent |= {name: _NO_PATH for key, name in self.names().items() if not self._called[key]}
        silence.report_silent(silent, fatal=not any(self._called.values()))


class _Gradients(TargetGradients):
    def __init__(self, layers: Selection, target: Target, element: Any, results: Results) -> None:
        super().__init__(layers, target, element)
        self.results = results
        self._rowless: dict[Key, list[Tensor]] = {}

    def run(self, batch: Batch) -> None:
        by_row = {}
        for value, _, packing in self.explain(batch):
            rows: RowValue | None
            if packing is not None:
                rows = RowValue.ragged(value.origin, packing._replace(data=value.tensor))
            else:
                rows = value.by_row if value.has_rows else None
            if rows is not None and len(rows.tensor) == len(batch.rows):
                self.results.describe(value.key, rows, rows.axes)
                by_row[value.key] = rows.closed_up(marked=False)
            else:
                self.results.count_others(value.tensor.nbytes)
                self._rowless.setdefault(value.key, []).append(torch.atleast_1d(value.tensor).cpu())
        self.results.write(batch.rows, by_row)

    def result(self, source: Source) -> Activations:
        self.report_silent()
        rowless = {key: join_rows(parts) for key, parts in self._rowless.items()}
        return self.results.labelled(PlainActivations, self.names(), source.labels, rowless)


def layer_gradients(
    model: Any,
    x: Any,
    layers: Layers = None,
    target: Any = None,
    batch_size: int | None = None,
    element: Any = None,
    positions: Any = None,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
) -> Activations:
    """The gradient of each row's target score at each layer's output.

    >>> layer_gradients(model, x, "1", target=2)["1"].shape
    torch.Size([20, 8])

    `target` is a class index or label (one, or one per row), a function of the output, or None
    for the predicted class. A score for each token is read at `positions`: by default at the mask
    of a masked language model, and otherwise at the last real token.
    """
    selected = select_layers(as_module(model), layers)
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    source = source_for(model, x, row_names)
    results = Results(source.size, max_bytes, _WAY_OUT)
    job = _Gradients(selected, Target(target, model, source.size, positions), element, results)
    with Loop(source, batch_size, grad=True) as loop:
        whole = [m for at, m in selected.items() if at.part in ("", "output") and at.call is None]
        if whole and element is None:
            check_will_fit(source, batch_size, whole, max_bytes, _WAY_OUT)
        loop.run(job)
    return job.result(source)
