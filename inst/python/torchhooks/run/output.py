"""`run_model`: the job that keeps the model's output."""

from torch import Tensor

from ..hooks.joining import WAY_OUT, Gathered, axes_in, check_output_fits
from ..inputs.batch import Batch
from ..inputs.choose import source_for
from ..inspection.infer_axes import infer_axes, unsqueezed
from ..modules.layers import ROOT
from ..modules.outputs import scores_of, scores_path
from ..utils.errors import InputError, check_count
from ..utils.nested import tensor_paths
from ..utils.rows import Rows
from ..utils.types import Input, Model, Nested
from ..values.address import Key, Site
from ..values.origin import Origin
from ..values.results import Activations, labelled, plain_activations, with_labels
from ..values.value import LayerTensor
from .loop import Job, Loop, forward
from .size_check import check_will_fit


def output_origin(batch: Batch) -> Origin:
    return Origin(Key(Site(ROOT), 0), batch.model, batch.layout)


def outputs_of(output: Nested, batch: Batch) -> list[LayerTensor]:
    return [LayerTensor(output_origin(batch), path, t) for path, t in tensor_paths(output)]


def raw_scores(output: Nested, batch: Batch) -> LayerTensor:
    """Return the tensor that stands for the model's prediction."""
    return LayerTensor(output_origin(batch), scores_path(output), scores_of(output))


def scores_by_row(output: Nested, batch: Batch) -> Tensor:
    """Return the model's prediction with its rows first, also if it dropped or moved that axis."""
    scores = raw_scores(output, batch)
    return infer_axes(scores).by_row.tensor if batch.layout.row_dims else unsqueezed(scores)


class _Outputs(Job):
    """The job that joins the passes' outputs. The output of a single pass is handed on as it is."""

    def __init__(self, rows: int | None, max_bytes: float | None) -> None:
        self._rows, self._max_bytes = rows, max_bytes
        self._gathered: Gathered | None = None
        self.first: tuple[Origin, Nested, Rows] | None = None

    def run(self, batch: Batch) -> None:
        current = output_origin(batch), forward(batch.model, batch), batch.rows
        first = self.first = self.first or current
        if current is first and self._rows in (None, len(batch.rows)):
            return check_output_fits(current[1], self._max_bytes)
        if self._gathered is None:
            in_one_batch = len(batch.among or ()) == self._rows
            self._gathered = Gathered(self._rows, self._max_bytes, needs_rows=not in_one_batch)
            self._gathered.add(*first)
        if current is not first:
            self._gathered.add(*current)

    def result(self) -> Nested:
        if self.first is None:
            raise InputError("`x` has no rows.")
        return self.first[1] if self._gathered is None else self._gathered.result()


def model_output(
    model: Model,
    x: Input,
    batch_size: int | None = None,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    progress: bool = False,
) -> Activations:
    """Return `run_model`'s result under the model's own name, with the labels of its rows."""
    batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
    source = source_for(model, x, row_names)
    job = _Outputs(source.size, max_bytes)
    with Loop(source, batch_size) as loop:
        check_will_fit(source, batch_size, None, max_bytes, WAY_OUT)
        loop.run(job, progress=progress)
    result = plain_activations({ROOT: job.result()})
    if (source.names or source.texts) and job.first is not None:
        result.axis_names = {ROOT: axes_in(*job.first[:2], joined=source.size != 1)}
        origin, output, _ = job.first
        values = (infer_axes(LayerTensor(origin, *own)) for own in tensor_paths(output))
        own = (v for v in values if source.texts and v.has_rows and v.by_row.has_own_tokens)
        named = (v.path[0] if v.path and isinstance(v.path[0], str) else ROOT for v in own)
        result.own_tokens = [*dict.fromkeys(named)]  # the output's elements, or else all of it
    return labelled(result, [(source.labels, source.all_rows())])


def run_model(
    model: Model,
    x: Input,
    batch_size: int | None = None,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    *,
    progress: bool = False,
) -> Nested:
    """Return the model's output for `x`, run in eval mode and without gradients.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        batch_size: The rows in each pass. By default all rows, or as many as a data loader serves.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        progress: Whether to show a progress bar.

    Returns:
        The output. At padding it has what the model computed, and NaN where it computed nothing. If
        `x` is texts or has names, and the output can have attributes, `axes` and `token_table` work
        on it.

    >>> run_model(resnet, photos).shape
    torch.Size([4, 1000])
    """
    result = model_output(model, x, batch_size, max_bytes, row_names, progress)
    output = result[ROOT]
    if result.axis_names and hasattr(output, "__dict__"):
        with_labels(output, **result.labels())
    return output
