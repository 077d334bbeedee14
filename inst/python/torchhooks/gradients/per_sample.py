"""`per_sample_grads` and `per_sample_norms`: each row's gradient of its own loss."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, check_count
from ..core.guard import looking
from ..core.layers import Layers, match, named_tensors
from ..core.memory import check_fits
from ..core.models import as_module
from ..hooks.lifetime import unobserved
from ..run.inputs import source_for
from ..run.losses import Loss, Targets
from .methods import Methods
from .rowwise import Parameters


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
    methods = Methods(module, wanted, Loss(loss), method, norms)
    source = source_for(model, x)
    if source.size is None:
        raise ArgumentError("`x` must have a known length, which a streaming loader lacks.")
    targets = Targets(y, source, [methods.loss])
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
