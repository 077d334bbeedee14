"""Per-sample gradients by definition: each row is run alone, in a loop or under vmap."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...inputs.batch import Batch
from ...modules.guard import one_pass
from ...run.loop import forward
from ...run.losses import Loss
from ...utils.errors import ArgumentError
from ...utils.nested import map_leaves, map_tensors, tensors
from ...utils.types import Nested

Parameters = dict[str, Tensor]


def row_of(value: Nested, row: int) -> Nested:
    return map_tensors(lambda tensor: tensor[row : row + 1], value)


def as_number(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError("`loss` must compute a tensor from the output it is given.")
    return value.sum()


def one_row(model: nn.Module, wanted: Parameters, batch: Batch, row: int, loss: Loss) -> Parameters:
    """Run one row alone, and return the gradient of its loss for each wanted parameter."""
    alone = replace(batch.copy(row, row + 1), target=row_of(batch.target, row))
    value = as_number(loss(forward(model, alone), alone))
    if not value.requires_grad:
        return {name: torch.zeros_like(parameter) for name, parameter in wanted.items()}
    gradients = torch.autograd.grad(value, list(wanted.values()), materialize_grads=True)
    return {name: gradient.to_dense() for name, gradient in zip(wanted, gradients, strict=True)}


def by_vmap(model: nn.Module, wanted: Parameters, batch: Batch, loss: Loss) -> Parameters:
    """Return each wanted parameter's gradients as [row, ...], with the rows run under vmap."""
    # Checking a target's values cannot be done under vmap, so it is done first.
    with torch.no_grad():
        sample = forward(model, batch.copy(0, 1))
        rows = len(batch.rows)
        stretched = map_tensors(
            lambda t: t.expand(rows, *t.shape[1:]) if t.shape[:1] == (1,) else t, sample
        )
        arguments = (batch.args, batch.kwargs, loss.fit(stretched, batch.target))
    varying = list({id(t): t for t in tensors(arguments) if t.shape[:1] == (rows,)}.values())
    paths = {id(parameter): path for path, parameter in model.named_parameters()}

    def row_loss(parameters: Parameters, row_tensors: list[Tensor]) -> Tensor:
        by_id = {
            id(whole): part[None].clone() for whole, part in zip(varying, row_tensors, strict=True)
        }
        args, kwargs, target = map_leaves(lambda leaf: by_id.get(id(leaf), leaf), arguments)
        by_path = {paths[id(wanted[name])]: value for name, value in parameters.items()}
        output = torch.func.functional_call(model, by_path, args, kwargs)
        return as_number(loss.of_fitted(output, target))

    detached = {name: parameter.detach() for name, parameter in wanted.items()}
    with torch.no_grad(), one_pass(model):
        return dict(torch.func.vmap(torch.func.grad(row_loss), (None, 0))(detached, varying))


def row_losses(output: Nested, batch: Batch, loss: Loss) -> Tensor:
    """Return the sum of each row's own loss, from the output for the whole batch."""
    rows = len(batch.rows)
    target = loss.fit(output, batch.target)
    if rows == 1:  # its output may have been squeezed, and then has no rows to take apart
        return as_number(loss.of_fitted(output, target))
    if loss.is_named:
        terms = loss.of_fitted(output, target, reduction="none").reshape(rows, -1)
        if terms.shape[1] == 1:
            return terms.sum()
        if target.is_floating_point():
            return (terms.sum(1) / terms.shape[1]).sum()
        counted = (target != -100).reshape(rows, -1).sum(1)  # -100 is torch's `ignore_index`
        return (terms.sum(1) / counted).sum()
    if isinstance(output, Tensor) and isinstance(target, Tensor) and loss.vectorises:
        with suppress(RuntimeError):
            by_row = torch.func.vmap(lambda o, t: as_number(loss.of_fitted(o[None], t[None])))
            return by_row(output, target).sum()
    losses = (loss.of_fitted(row_of(output, row), row_of(target, row)) for row in range(rows))
    return torch.stack([as_number(value) for value in losses]).sum()
