"""`per_sample_grads` and `per_sample_norms`: each row's gradient of its own loss.

The model keeps its own memory layout here. Channels-last convolutions round differently, which tips
a few ReLUs and moves ResNet-18's gradients by a few parts in a thousand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...hooks.lifetime import unobserved
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...modules.layers import ROOT, Layers, named_tensors
from ...modules.models import as_module
from ...run.loop import Job, Loop
from ...run.losses import Loss, Targets
from ...utils.errors import ArgumentError, check_count, listing
from ...utils.memory import check_fits
from ...utils.rows import KeyedRows
from ...utils.types import ArrayLike, Input, Model
from ...values.axes import rows_first
from ...values.results import Activations, labelled, plain_activations, with_labels
from ...values.selection import whole_layers
from .methods import Methods
from .rowwise import Parameters


def _selected(model: nn.Module, params: Layers) -> Parameters:
    """Return the trainable parameters that `params` names. A layer's path stands for all in it."""
    parameters = named_tensors(model)
    if params is not None:
        scopes = {n: [n.rsplit(".", i)[0] for i in range(n.count(".") + 1)] for n in parameters}
        all_scopes = dict.fromkeys(scope for paths in scopes.values() for scope in paths)
        chosen = set(whole_layers(all_scopes, params, "parameter"))
        parameters = {name: p for name, p in parameters.items() if chosen & set(scopes[name])}
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    if not trainable:
        raise ArgumentError("None of these parameters is trainable, so there are no gradients.")
    if absent := [name for name, p in trainable.items() if p.is_meta]:
        raise ArgumentError(
            f"Offloaded and meta parameters have no gradients: {listing(absent)}. Choose others "
            "with `params`."
        )
    return trainable


class _PerSample(Job):
    """The job that collects each row's gradients, or their norms, by parameter."""

    any_order = True
    padding = "never"

    def __init__(
        self, methods: Methods, targets: Targets, rows: int, max_bytes: float | None
    ) -> None:
        self._methods, self._targets = methods, targets
        self.table: KeyedRows[str] = KeyedRows(rows, max_bytes, "Choose fewer `params` or rows.")

    def run(self, batch: Batch) -> None:
        batch.target = self._targets.of(batch)
        self.table.write(batch.rows, self._methods.run(batch), keep=True)


def _per_sample(
    model: Model,
    x: Input,
    y: ArrayLike | None,
    loss: str | Callable[..., Any],
    params: Layers,
    batch_size: int,
    method: str,
    norms: bool,
    max_bytes: float | None,
    row_names: list[str] | None,
    progress: bool,
) -> Activations:
    module = as_module(model)
    parameters = _selected(module, params)
    batch_size = check_count(batch_size, "batch_size")
    methods = Methods(module, parameters, Loss(loss), method, norms)
    source = source_for(model, x, row_names)
    if source.size is None:
        raise ArgumentError("`x` must have a known length, which a streaming loader lacks.")
    targets = Targets(y, source, [methods.loss])
    if not norms:
        size = source.size * sum(parameter.nbytes for parameter in parameters.values())
        check_fits(size, max_bytes, "Choose fewer `params` or rows, or use per_sample_norms().")
    job = _PerSample(methods, targets, source.size, max_bytes)
    with Loop(source, batch_size, grad=True) as loop, unobserved(module):
        loop.run(job, progress=progress)
    by_name = job.table.result()
    result = plain_activations({name: by_name[name] for name in parameters})
    result.axis_names = {name: rows_first(v.ndim) for name, v in result.items()}
    return labelled(result, [(source.labels, source.all_rows())])


def per_sample_grads(
    model: Model,
    x: Input,
    y: ArrayLike | None,
    loss: str | Callable[..., Any],
    params: Layers = None,
    batch_size: int = 32,
    method: str = "auto",
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    *,
    progress: bool = False,
) -> Activations:
    """Return each row's gradient of its own loss, as if the row had been run alone.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        y: The targets, one for each row, or None if a data loader yields them.
        loss: "cross_entropy", "mse", "bce_with_logits", a torch loss, or a function of (output,
            target), which gets a batch of one row.
        params: Paths or globs of parameters, or of layers for all the parameters in them. By
            default, all. Frozen parameters are skipped.
        batch_size: The rows in each pass.
        method: "layers" (from layer inputs and output gradients), "vmap", "loop", or "auto" for the
            fastest that is right.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        progress: Whether to show a progress bar.

    Returns:
        A tensor of [row, ...] for each trainable parameter, by its name.

    >>> per_sample_grads(model, x, y, "cross_entropy")["2.weight"].shape
    torch.Size([20, 3, 8])
    """
    return _per_sample(
        model, x, y, loss, params, batch_size, method, False, max_bytes, row_names, progress
    )


def per_sample_norms(
    model: Model,
    x: Input,
    y: ArrayLike | None,
    loss: str | Callable[..., Any],
    params: Layers = None,
    batch_size: int = 32,
    method: str = "auto",
    row_names: list[str] | None = None,
    max_bytes: float | None = None,
    *,
    progress: bool = False,
) -> Tensor:
    """Return the Euclidean norms of the gradients that `per_sample_grads` would give.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        y: The targets, one for each row, or None if a data loader yields them.
        loss: "cross_entropy", "mse", "bce_with_logits", a torch loss, or a function of (output,
            target), which gets a batch of one row.
        params: Paths or globs of parameters, or of layers for all the parameters in them. By
            default, all. Frozen parameters are skipped.
        batch_size: The rows in each pass.
        method: "layers" (from layer inputs and output gradients), "vmap", "loop", or "auto" for the
            fastest that is right.
        row_names: A name for each row. By default, any names that `x` has.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        progress: Whether to show a progress bar.

    Returns:
        A tensor of [row, parameter], whose attribute `params` names the columns.

    >>> per_sample_norms(model, x, y, "cross_entropy").shape
    torch.Size([20, 4])
    """
    norms = _per_sample(
        model, x, y, loss, params, batch_size, method, True, max_bytes, row_names, progress
    )
    labels = norms.labels() | {"params": list(norms), "axis_names": {ROOT: ("row", None)}}
    return with_labels(torch.stack(list(norms.values()), 1), **labels)
