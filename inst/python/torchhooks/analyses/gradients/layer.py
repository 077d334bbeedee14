"""`layer_gradients`: how each row's score depends on each layer's value."""

import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...modules.layers import Layers
from ...modules.models import as_module
from ...run.loop import Loop
from ...run.results import Results
from ...run.score import Score
from ...run.size_check import check_will_fit
from ...run.target_gradients import TargetGradients
from ...run.targets import Target
from ...utils.errors import check_count, listing, warn
from ...utils.rows import join_rows
from ...utils.types import ArrayLike, Element, Input, Model
from ...values.address import Key
from ...values.by_row import RowValue
from ...values.results import Activations, plain_activations, with_labels
from ...values.selection import Selection, select_layers

_WAY_OUT = "Choose fewer `layers` or rows."


class _Gradients(TargetGradients):
    """The job that collects each layer's gradients, by row where the layer's value has rows."""

    def __init__(self, layers: Selection, score: Score, element: Element, results: Results) -> None:
        super().__init__(layers, score, element)
        self.results = results
        self._rowless: dict[Key, list[Tensor]] = {}
        self._summed: dict[str, None] = {}  # the layers whose one value served several rows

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
                if value.is_shared and len(batch.rows) > 1:
                    self._summed[value.layer] = None
                self.results.count_others(value.tensor.nbytes)
                self._rowless.setdefault(value.key, []).append(torch.atleast_1d(value.tensor).cpu())
        self.results.write(batch.rows, by_row)

    def result(self, source: Source) -> Activations:
        self.report_silent()
        if self._summed:
            warn(
                "shared",
                f"All rows share the value of {listing(self._summed)}, so its gradient is summed "
                "over each batch. For each row's own, use `batch_size = 1`.",
            )
        rowless = {key: join_rows(parts) for key, parts in self._rowless.items()}
        result = self.results.labelled(self.names(), source.labels, rowless)
        return with_labels(plain_activations(result), **result.labels())


def layer_gradients(
    model: Model,
    x: Input,
    layers: Layers = None,
    target: Target | None = None,
    batch_size: int | None = None,
    element: Element = None,
    positions: ArrayLike | None = None,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    *,
    progress: bool = False,
) -> Activations:
    """Return the gradient of each row's target score at each layer's output.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        layers: Addresses or globs of the layers, such as "layer1.0.relu#2" or "fc:input". By
            default, the model's direct children.
        target: What is scored: a class or token, by its label or its index from 0, for all rows or
            for each; any `target_*` function or `versus`; or a function from the model's
            output to one number for each row. By default, each row's predicted class.
        batch_size: The rows in each pass. By default all rows, or as many as a data loader serves.
        element: The name or position of the tensor to take from a nested value. By default, its
            first.
        positions: Where a score for each token is read, among each row's real tokens from 0, or
            back from -1. One list serves all rows, and a list of lists has one for each row.
            Several scores are added. By default, at the mask of a masked language model, and
            otherwise at the last real token.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        progress: Whether to show a progress bar.

    >>> layer_gradients(model, x, "1", target=2)["1"].shape
    torch.Size([20, 8])
    """
    selected = select_layers(as_module(model), layers)
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    source = source_for(model, x, row_names)
    results = Results(source.size, max_bytes, _WAY_OUT)
    job = _Gradients(selected, Score(target, model, source, positions), element, results)
    with Loop(source, batch_size, grad=True) as loop:
        whole_outputs = [
            m for at, m in selected.items() if at.part in ("", "output") and at.call is None
        ]
        if whole_outputs and element is None:
            check_will_fit(source, batch_size, whole_outputs, max_bytes, _WAY_OUT)
        loop.run(job, progress=progress)
    return job.result(source)
