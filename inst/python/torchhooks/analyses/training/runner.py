"""`Runner`: evaluate or train a plain torch model batch by batch, with events."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...hooks.conform import as_result
from ...hooks.joining import Gathered
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.loaders import LoaderSource
from ...modules.models import as_module, given_module
from ...run.loop import Job, Loop, forward
from ...run.losses import Loss, Targets
from ...run.output import output_origin
from ...utils.errors import ArgumentError, check_count, check_function, position
from ...utils.interrupts import interruptible
from ...utils.nested import map_tensors

Handlers = OrderedDict[int, Callable[..., Any]]
_RESERVED = ("epoch", "batch", "rows")


class Runner:
    """Evaluates `model`, or trains it when given an optimizer.

    >>> runner = Runner(model, "cross_entropy", torch.optim.SGD(model.parameters(), lr=0.1))
    >>> history = run_batches(runner, x, y, epochs=5)
    >>> history[-1]["loss"] < history[0]["loss"]
    True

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
        groups = getattr(optimizer, "param_groups", ())
        if any(p.is_meta and p.requires_grad for group in groups for p in group["params"]):
            raise ArgumentError("Offloaded and meta parameters cannot be trained.")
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

    def _losses_of(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for name, loss in self._losses.items():
            value = loss(output, batch.target)
            parts = value if isinstance(value, Mapping) else {name: value}
            losses.update({key: as_result(part).mean() for key, part in parts.items()})
        if any(name in losses for name in _RESERVED):
            raise ArgumentError("A loss cannot be named 'epoch', 'batch' or 'rows'.")
        if losses and "loss" not in losses:
            losses = {"loss": torch.stack([p.float() for p in losses.values()]).sum(), **losses}
        return losses

    @interruptible
    def _evaluate(self, loop: Loop, batch: Batch) -> tuple[Any, dict[str, Tensor]]:
        with loop.passes(batch) as parts:
            output = _output(loop, parts)
            losses = self._losses_of(output, batch)
            if self.optimizer is not None:
                if not losses["loss"].requires_grad:
                    raise ArgumentError(
                        "The loss has no gradient: the model is frozen, or the loss function did "
                        "not compute with the tensors it was given."
                    )
                losses["loss"].backward()
        return output, losses

    def _train(self, loop: Loop, batch: Batch) -> tuple[Any, dict[str, Tensor]]:
        first: list[tuple[Any, dict[str, Tensor]]] = []
        repeats = isinstance(self.optimizer, torch.optim.LBFGS)

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            output, losses = self._evaluate(loop, batch.copy() if repeats else batch)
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

    def _run_batch(self, loop: Loop, batch: Batch, epoch: int, done: int) -> dict[str, float]:
        size = len(batch.rows)
        data = _as_loader_output(batch) if self._on_start or self._on_end else None
        _fire(self._on_start, position(epoch), done, size, data)
        output, losses = (self._evaluate if self.optimizer is None else self._train)(loop, batch)
        values = {name: loss.item() for name, loss in losses.items()}
        prediction = map_tensors(Tensor.detach, output)
        _fire(self._on_end, position(epoch), done + size, size, data, prediction, dict(values))
        return values


def _output(loop: Loop, parts: list[Batch]) -> Any:
    if len(parts) == 1:
        return forward(loop.model, parts[0])
    outputs = Gathered(sum(len(part.rows) for part in parts))
    for part in parts:
        outputs.add(output_origin(part), forward(loop.model, part), part.layout.places)
    return outputs.result()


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


class _Epochs(Job):
    keeps_rows = False

    def __init__(self, runner: Runner, targets: Targets) -> None:
        self._runner, self._targets = runner, targets
        self.history: list[dict[str, float]] = []
        self._epoch = self._number = self._done = 0

    def step(self, batch: Batch, loop: Loop) -> None:
        batch.target, rows = self._targets.of(batch), len(batch.rows)
        losses = self._runner._run_batch(loop, batch, self._epoch, self._done)
        self.history.append({"epoch": self._epoch, "batch": self._number, "rows": rows, **losses})
        self._number, self._done = self._number + 1, self._done + rows

    def end_epoch(self) -> None:
        self._epoch, self._number = self._epoch + 1, 0


def run_batches(
    runner: Runner,
    x: Any,
    y: Any = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = False,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> list[dict[str, float]]:
    """Run the batches, and return for each its epoch, number, rows and losses.

    >>> [batch["rows"] for batch in run_batches(Runner(model, "cross_entropy"), x, y, 16)]
    [16, 4]

    A loader that yields its own targets also keeps its own batch size and order.
    """
    if not isinstance(runner, Runner):
        raise ArgumentError(f"`runner` must be a Runner, not {type(runner).__name__}.")
    batch_size, epochs = check_count(batch_size, "batch_size"), check_count(epochs, "epochs")
    source = source_for(runner.model, x, row_names)
    job = _Epochs(runner, Targets(y, source, runner._losses.values()))
    # With any wrapper on, as DistributedDataParallel averages the gradients.
    trained = None if runner.optimizer is None else given_module(runner.model)
    with (
        Loop(source, batch_size, trains=trained, carries_state=True) as loop,
        loop.progress(source.size and source.size * epochs, progress),
    ):
        for _ in range(epochs):
            if y is None and isinstance(source, LoaderSource):
                loop.run(job, batches=source.own_batches())
            else:
                loop.run(job, torch.randperm(source.size or 0).tolist() if shuffle else None)
            job.end_epoch()
    return job.history
