"""`per_sample_grads` and `per_sample_norms`: each row's gradient of its own loss."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, ModelError, TorchhooksError, check_choice, check_count
from ..core.guard import looking
from ..core.layers import Layers, as_module, match, named_tensors
from ..core.memory import check_fits
from ..hooks.lifetime import unobserved
from ..run.batch import Batch
from ..run.inputs import source_for
from ..run.losses import Loss, Targets
from .from_layers import LayerPath
from .rowwise import Parameters, by_vmap, one_row

METHODS = ("auto", "layers", "vmap", "loop")
_MOST_VMAP_BYTES = 1 << 30
_MIXED = "a row run alone gives another gradient, so the model mixes its rows"


def _selected(model: nn.Module, params: Layers) -> Parameters:
    """A layer's path stands for all the parameters in it."""
    parameters = named_tensors(model)
    if params is not None:
        scopes = {n: [n.rsplit(".", i)[0] for i in range(n.count(".") + 1)] for n in parameters}
        chosen = set(match((s for each in scopes.values() for s in each), params, "parameter"))
        parameters = {name: p for name, p in parameters.items() if chosen & set(scopes[name])}
    trainable = {name: p for name, p in parameters.items() if p.requires_grad}
    if not trainable:
        raise ArgumentError("None of these parameters is trainable, so there are no gradients.")
    return trainable


def _norms(gradients: Parameters) -> Parameters:
    return {name: value.reshape(len(value), -1).norm(dim=1) for name, value in gradients.items()}


def _rounding(gradient: Tensor) -> float:
    """The relative difference that another order of summation can explain."""
    if gradient.dtype == torch.float64:
        return 1e-9
    return 2e-4 if gradient.is_cpu else 1e-2  # GPUs may round to TF32


class _Methods:
    """Takes each parameter by the fastest way that agrees with a row run alone."""

    def __init__(
        self, model: nn.Module, wanted: Parameters, loss: Loss, method: str, norms: bool
    ) -> None:
        self.model, self.wanted, self.loss, self.method, self.norms = (
            model,
            wanted,
            loss,
            method,
            norms,
        )
        self._layers = LayerPath(model, wanted) if method in ("auto", "layers") else None
        recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self._vmap = method == "vmap" or (method == "auto" and loss.vectorises and not recurrent)
        self._checked: set[str] = set()

    def _agrees(self, way: str, found: Parameters, batch: Batch) -> bool:
        """Compares the last row, once, in the first batch that has rows to mix."""
        if way in self._checked or len(batch.rows) < 2 or not found:
            return True
        self._checked.add(way)
        wanted = {name: self.wanted[name] for name in found}
        alone = one_row(self.model, wanted, batch, len(batch.rows) - 1, self.loss)
        sizes = {name: gradient.norm() for name, gradient in alone.items()}
        tolerance = _rounding(next(iter(alone.values())))
        slack = tolerance / 10 * max(sizes.values())
        expected = sizes if self.norms else alone
        return not any(
            torch.dist(found[name][-1], expected[name]) > tolerance * sizes[name] + slack
            for name in found
        )

    def _from_layers(self, layers: LayerPath, batch: Batch) -> Parameters:
        found = layers.run(batch, self.loss, self.norms)
        if not self._agrees("layers", found, batch):
            layers.reasons.update(dict.fromkeys(found, _MIXED))
            found = {}
        if self.method == "layers" and layers.reasons:
            name, reason = next(iter(layers.reasons.items()))
            raise ModelError(f"method 'layers' cannot do '{name}': {reason}. Use 'auto'.", name)
        return found

    def _vectorised(self, wanted: Parameters, batch: Batch) -> Parameters | None:
        size = len(batch.rows) * sum(parameter.nbytes for parameter in wanted.values())
        if not self._vmap or (self.method == "auto" and size > _MOST_VMAP_BYTES):
            return None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                found = by_vmap(self.model, wanted, batch, self.loss)
            found = _norms(found) if self.norms else found
            if self._agrees("vmap", found, batch):
                return found
            failure = _MIXED
        except TorchhooksError:
            raise
        except (RuntimeError, ValueError, TypeError, NotImplementedError) as error:
            failure = str(error)
        if self.method == "vmap":
            raise ModelError(f"method 'vmap' cannot run this model; use 'auto'. Cause: {failure}")
        self._vmap = False
        return None

    def _looped(self, wanted: Parameters, batch: Batch) -> Parameters:
        rows = len(batch.rows)
        found = {n: p.new_empty(rows, *(() if self.norms else p.shape)) for n, p in wanted.items()}
        for row in range(rows):
            for name, gradient in one_row(self.model, wanted, batch, row, self.loss).items():
                found[name][row] = gradient.norm() if self.norms else gradient
        return found

    def run(self, batch: Batch) -> Parameters:
        found = {} if self._layers is None else self._from_layers(self._layers, batch)
        if rest := {name: p for name, p in self.wanted.items() if name not in found}:
            found |= self._vectorised(rest, batch) or self._looped(rest, batch)
        return found


def _per_sample(
    model: Any,
    x: Any,
    y: Any,
    loss: Any,
    params: Layers,
    batch_size: int,
    method: str,
    norms: bool,
    max_bytes: float | None = None,
) -> Parameters:
    module = as_module(model)
    wanted, batch_size = _selected(module, params), check_count(batch_size, "batch_size")
    methods = _Methods(module, wanted, Loss(loss), check_choice(method, "method", METHODS), norms)
    source = source_for(model, x)
    if source.size is None:
        raise ArgumentError("`x` must have a known length, which a streaming loader lacks.")
    targets = Targets(y, source)
    if not norms:
        size = source.size * sum(parameter.nbytes for parameter in wanted.values())
        check_fits(size, max_bytes, "Choose fewer `params` or rows, or use per_sample_norms().")
    results: Parameters = {}
    with looking(module, grad=True), unobserved(module):
        for batch in source.efficient_batches(batch_size, None, padded=False):
            batch.target = targets.of(batch)
            for name, value in methods.run(batch).items():
                if batch.rows == source.all_rows():
                    results[name] = value.cpu()
                    continue
                if name not in results:
                    results[name] = torch.empty(source.size, *value.shape[1:], dtype=value.dtype)
                results[name][torch.as_tensor(batch.rows)] = value.cpu()
    return {name: results[name] for name in wanted}


def per_sample_grads(
    model: Any,
    x: Any,
    y: Any,
    loss: Any,
    params: Layers = None,
    batch_size: int = 32,
    method: str = "auto",
    max_bytes: float | None = None,
) -> dict[str, Tensor]:
    """For each trainable parameter, [row, ...]: the gradient of each row's loss, run alone.

    `method` is "layers" (from layer inputs and output gradients), "vmap", "loop", or "auto" for
    the fastest that is right.
    """
    return _per_sample(model, x, y, loss, params, batch_size, method, False, max_bytes)


def per_sample_norms(
    model: Any,
    x: Any,
    y: Any,
    loss: Any,
    params: Layers = None,
    batch_size: int = 32,
    method: str = "auto",
) -> Tensor:
    """[row, parameter]: the norms of `per_sample_grads`. Its `params` names the columns."""
    norms = _per_sample(model, x, y, loss, params, batch_size, method, True)
    result: Any = torch.stack(list(norms.values()), 1)
    result.params = list(norms)
    return result
