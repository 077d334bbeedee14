"""`Runner`: evaluate or train a plain torch model batch by batch, with events."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..core.errors import ArgumentError, check_count, check_function, position
from ..core.guard import eagerly, in_mode, looking
from ..core.models import as_module, given_module
from ..core.nested import map_tensors
from ..hooks.conform import as_result
from ..hooks.lifetime import list_hooks
from .batch import Batch, Source
from .inputs import source_for
from .loaders import LoaderSource
from .loop import counted, forward, progress_bar
from .losses import Loss, Targets

Handlers = OrderedDict[int, Callable[..., Any]]
_RESERVED = ("epoch", "batch", "rows")


class Runner:
    """Evaluates `model`, or trains it when given an optimizer.

    `loss` is a name, a function of (output, target), or a mapping of those by name; a function
    may also return a mapping. Several losses are added up.
    """

    def __init__(self, model: Any, loss: Any = None, optimizer: Any = None) -> None:
        as_module(model)
        if optimizer is not None and not hasattr(optimizer, "zero_grad"):
            raise ArgumentError(
                f"`optimizer` must be an optimizer, not {type(optimizer).__name__}."
            )
        if optimizer is not None and loss is None:
            raise ArgumentError("Training needs a `loss` as well as an `optimizer`.")
        self.model, self.optimizer = model, optimizer
        named = loss if isinstance(loss, Mapping) else {} if loss is None else {"loss": loss}
        self._losses = {name: Loss(each) for name, each in named.items()}
        self._on_start: Handlers = OrderedDict()
        self._on_end: Handlers = OrderedDict()

    def register_batch_start_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(counter, step_count, batch_size, data)`: epoch, rows run so far, rows, batch."""
        return _register(self._on_start, hook)

    def register_batch_end_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(counter, step_count, batch_size, data, pred, losses)`, after the update."""
        return _register(self._on_end, hook)

    def _evaluate(self, model: nn.Module, batch: Batch) -> tuple[Any, dict[str, Tensor]]:
        output = forward(model, batch)
        losses: dict[str, Tensor] = {}
        for name, loss in self._losses.items():
            value = loss(output, batch.target)
            parts = value if isinstance(value, Mapping) else {name: value}
            losses.update({key: as_result(part).mean() for key, part in parts.items()})
        if any(name in losses for name in _RESERVED):
            raise ArgumentError("A loss cannot be named 'epoch', 'batch' or 'rows'.")
        if losses and "loss" not in losses:
            losses = {"loss": torch.stack([p.float() for p in losses.values()]).sum(), **losses}
        return output, losses

    def _train(self, model: nn.Module, batch: Batch) -> tuple[Any, dict[str, Tensor]]:
        first: list[tuple[Any, dict[str, Tensor]]] = []
        repeats = isinstance(self.optimizer, torch.optim.LBFGS)

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            output, losses = self._evaluate(model, batch.copy() if repeats else batch)
            if not losses["loss"].requires_grad:
                raise ArgumentError(
                    "The loss has no gradient: the model is frozen, or the loss function did not "
                    "compute with the tensors it was given."
                )
            losses["loss"].backward()
            groups = self.optimizer.param_groups
            if not first and all(p.grad is None for group in groups for p in group["params"]):
                raise ArgumentError(
                    "The loss depends on none of the optimizer's parameters, so nothing would "
                    "train. Was the optimizer made for another model, or are they all frozen?"
                )
            first[:] = first or [(output, losses)]
            return losses["loss"]

        if repeats:
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()
        return first[0]

    def _run_batch(self, model: nn.Module, batch: Batch, epoch: int, done: int) -> dict[str, float]:
        size = len(batch.rows)
        data = _as_loader_output(batch) if self._on_start or self._on_end else None
        _fire(self._on_start, position(epoch), done, size, data)
        output, losses = (self._evaluate if self.optimizer is None else self._train)(model, batch)
        values = {name: loss.item() for name, loss in losses.items()}
        prediction = map_tensors(Tensor.detach, output)
        _fire(self._on_end, position(epoch), done + size, size, data, prediction, dict(values))
        return values


def _register(handlers: Handlers, hook: Callable[..., Any]) -> RemovableHandle:
    check_function(hook, "hook")
    handle = RemovableHandle(handlers)
    handlers[handle.id] = hook
    return handle


def _fire(handlers: Handlers, *args: Any) -> None:
    for key, hook in list(handlers.items()):
        if key in handlers:  # an earlier hook may have removed it
            hook(*args)


def _as_loader_output(batch: Batch) -> Any:
    if batch.data is not None:
        return batch.data
    own = batch.copy()
    inputs = [own.kwargs] if own.kwargs else list(own.args)
    return inputs if batch.target is None else [*inputs, batch.target]


def _epoch(source: Source, batch_size: int, shuffle: bool, own: bool) -> Iterable[Batch]:
    if own and isinstance(source, LoaderSource):
        return source.own_batches()
    return source.batches(
        batch_size, torch.randperm(source.size or 0).tolist() if shuffle else None
    )


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    with (
        in_mode(model, True),
        torch.enable_grad(),
        eagerly() if list_hooks(model) else nullcontext(),
    ):
        yield


def run_batches(
    runner: Runner,
    x: Any,
    y: Any = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = False,
    progress: bool = False,
) -> list[dict[str, float]]:
    """Run the batches, and return for each its epoch, number, rows and losses.

    A loader that yields its own targets also keeps its own batch size and order.
    """
    if not isinstance(runner, Runner):
        raise ArgumentError(f"`runner` must be a Runner, not {type(runner).__name__}.")
    batch_size, epochs = check_count(batch_size, "batch_size"), check_count(epochs, "epochs")
    source = source_for(runner.model, x)
    targets = Targets(y, source, runner._losses.values())
    trains = runner.optimizer is not None
    model = given_module(runner.model) if trains else source.model  # DDP averages the gradients
    history: list[dict[str, float]] = []
    done = 0
    with (
        _training(model) if trains else looking(model),
        progress_bar(source.size and source.size * epochs, progress) as bar,
    ):
        for epoch in range(epochs):
            batches = _epoch(source, batch_size, shuffle, own=y is None)
            for number, batch in enumerate(counted(batches, bar)):
                batch.target = targets.of(batch)
                losses = runner._run_batch(model, batch, epoch, done)
                done += len(batch.rows)
                history.append({"epoch": epoch, "batch": number, "rows": len(batch.rows), **losses})
    return history
