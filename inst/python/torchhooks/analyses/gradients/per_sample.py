"""`per_sample_grads` and `per_sample_norms`: each row's gradient of its own loss.

The model keeps its own memory layout here. Channels-last convolutions round differently, which tips
a few ReLUs and moves ResNet-18's gradients by a few parts in a thousand.
"""

import warnings
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from ...hooks.lifetime import unobserved
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...modules.layers import ROOT, Layers, named_tensors
from ...modules.models import as_module
from ...run.loop import Job, Loop
from ...run.losses import Loss, Targets
from ...utils.errors import (
    ArgumentError,
    ModelError,
    TorchhooksError,
    check_choice,
    check_count,
    listing,
    warn,
)
from ...utils.interrupts import checkpoint
from ...utils.memory import check_fits
from ...utils.rows import KeyedRows
from ...utils.types import ArrayLike, Input, Model
from ...values.axes import rows_first
from ...values.results import Activations, labelled, plain_activations, with_labels
from ...values.selection import whole_layers
from .from_layers import LayerPath
from .rowwise import Parameters, by_vmap, one_row
from .rules import row_norms

_MOST_VMAP_BYTES = 1 << 30
_VMAP_FAILURES = (TorchhooksError, RuntimeError, ValueError, TypeError, IndexError, AssertionError)
_MIXED = (
    "a row run alone gives another gradient, so the model mixes its rows, or rounding has tipped "
    "a value across a kink such as ReLU's"
)


def _rounding(gradient: Tensor) -> float:
    """Return the relative difference that another order of summation can explain."""
    if gradient.dtype == torch.float64:
        return 1e-9
    return 2e-4 if gradient.is_cpu else 1e-2  # GPUs may round to TF32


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
    """The job that collects each row's gradients, or their norms, by parameter.

    It tries the ways to them in turn: layers' rules, vmap, and a loop. Each fast way is compared
    with a row run alone, in the first batch that has rows to mix.
    """

    any_order = True
    padding = "never"
    takes_rows_apart = True

    def __init__(self, model: Model, params: Layers, loss: Loss, method: str, norms: bool) -> None:
        self.model, self.loss, self.norms = as_module(model), loss, norms
        self.wanted = _selected(self.model, params)
        self.method = check_choice(method, "method", ("auto", "layers", "vmap", "loop"))
        self._layers = LayerPath(self.model, self.wanted) if method in ("auto", "layers") else None
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        self._vmap = method == "vmap" or (method == "auto" and loss.vectorises and not recurrent)
        self._checked: set[tuple[str, bool]] = set()

    def _differing(self, way: str, results: Parameters, batch: Batch) -> list[str]:
        """Return the parameters whose results for the last row differ from that row run alone."""
        case = way, len(batch.rows) > 1  # one row shows no mixing, so it does not count for more
        if case in self._checked or not results:
            return []
        self._checked.add(case)
        wanted = {name: self.wanted[name] for name in results}
        alone = one_row(self.model, wanted, batch, len(batch.rows) - 1, self.loss)
        sizes = torch.stack([vector_norm(gradient).cpu() for gradient in alone.values()])
        last = [results[name][-1] for name in alone]
        if self.norms:
            errors = (torch.stack([norm.cpu() for norm in last]) - sizes).abs()
        else:
            errors = torch.stack([d.cpu() for d in map(torch.dist, last, alone.values())])
        tolerance = _rounding(next(iter(alone.values())))
        return list(compress(alone, (errors > tolerance * (sizes + sizes.max() / 10)).tolist()))

    def _blame(self, layers: LayerPath, differing: list[str], results: Parameters) -> None:
        """Bar all of these parameters from the fast path, as none of its results can be trusted.

        The reason names a user's rule if only such rules differ.
        """
        ruled = layers.by_users_rules()
        reason = _MIXED
        if ruled.keys() >= set(differing):
            types = listing(dict.fromkeys(ruled[name] for name in differing), quote="")
            reason = f"the rule for {types} disagrees with a row run alone"
            if self.method == "auto":
                warn("rule", f"A slower method was used, as {reason}.")
        layers.reasons.update(dict.fromkeys([*differing, *results], reason))

    def _from_layers(self, layers: LayerPath, batch: Batch) -> Parameters:
        results = layers.run(batch, self.loss, self.norms)
        # A user's rule can be wrong even on one row.
        in_doubt = len(batch.rows) > 1 or bool(layers.by_users_rules())
        if in_doubt and (differing := self._differing("layers", results, batch)):
            self._blame(layers, differing, results)
            results = {}
        if self.method == "layers" and layers.reasons:
            name, reason = next(iter(layers.reasons.items()))
            raise ModelError(f"method 'layers' cannot do '{name}': {reason}. Use 'auto'.", name)
        return results

    def _vectorised(self, wanted: Parameters, batch: Batch) -> Parameters | None:
        """Return the results by vmap, or None if the loop has to take over."""
        size = len(batch.rows) * sum(parameter.nbytes for parameter in wanted.values())
        if not self._vmap or (self.method == "auto" and size > _MOST_VMAP_BYTES):
            return None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                results = by_vmap(self.model, wanted, batch, self.loss)
            if self.norms:
                results = {name: row_norms(gradients) for name, gradients in results.items()}
            if len(batch.rows) == 1 or not self._differing("vmap", results, batch):
                return results
            failure = _MIXED
        except _VMAP_FAILURES as error:
            if self.method == "vmap" and isinstance(error, TorchhooksError):
                raise
            failure = str(error)  # if the fault is not vmap's, the loop meets it too
        if self.method == "vmap":
            raise ModelError(f"method 'vmap' cannot run this model; use 'auto'. Cause: {failure}")
        self._vmap = False
        return None

    def _looped(self, wanted: Parameters, batch: Batch) -> Parameters:
        rows = len(batch.rows)
        results = {
            name: parameter.new_empty((rows,) if self.norms else (rows, *parameter.shape))
            for name, parameter in wanted.items()
        }
        for row in range(rows):
            checkpoint()
            for name, gradient in one_row(self.model, wanted, batch, row, self.loss).items():
                results[name][row] = gradient.norm() if self.norms else gradient
        return results

    def run(self, batch: Batch) -> None:
        batch.target = self._targets.of(batch)
        results = {} if self._layers is None else self._from_layers(self._layers, batch)
        if rest := {name: p for name, p in self.wanted.items() if name not in results}:
            results |= self._vectorised(rest, batch) or self._looped(rest, batch)
        self._table.write(batch.rows, results, keep=True)

    def collect(
        self, source: Source, y: ArrayLike, batch_size: int, max_bytes: float | None, progress: bool
    ) -> Activations:
        """Return each wanted parameter's gradients as [row, ...], or their norms as [row]."""
        batch_size = check_count(batch_size, "batch_size")
        if source.size is None:
            raise ArgumentError("`x` must have a known length, which a streaming loader lacks.")
        self._targets = Targets(y, source, [self.loss])
        if self.loss.target_dim or any(source.row_dims.values()):  # the fast ways need rows first
            if self.method in ("layers", "vmap"):
                raise ArgumentError(f"method '{self.method}' cannot follow as_rows(). Use 'auto'.")
            self._layers, self._vmap = None, False
        if not self.norms:
            size = source.size * sum(parameter.nbytes for parameter in self.wanted.values())
            check_fits(size, max_bytes, "Choose fewer `params` or rows, or use per_sample_norms().")
        self._table = KeyedRows[str](source.size, max_bytes, "Choose fewer `params` or rows.")
        with Loop(source, batch_size, grad=True) as loop, unobserved(self.model):
            loop.run(self, progress=progress)
        by_name = self._table.result()
        result = plain_activations({name: by_name[name] for name in self.wanted})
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
    job = _PerSample(model, params, Loss(loss), method, norms=False)
    return job.collect(source_for(model, x, row_names), y, batch_size, max_bytes, progress)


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
    job = _PerSample(model, params, Loss(loss), method, norms=True)
    norms = job.collect(source_for(model, x, row_names), y, batch_size, max_bytes, progress)
    labels = norms.labels() | {"params": list(norms), "axis_names": {ROOT: ("row", None)}}
    return with_labels(torch.stack(list(norms.values()), 1), **labels)
