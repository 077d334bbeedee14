"""`Runner` and `run_batches`: a small loop that evaluates or trains a model, with events."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...hooks.conform import as_result
from ...hooks.joining import Gathered
from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.loaders import LoaderSource, is_loader
from ...inputs.source import Source
from ...modules.models import as_module, given_module
from ...run.loop import Job, Loop, forward
from ...run.losses import Loss, Targets
from ...run.output import output_origin
from ...utils.errors import (
    ArgumentError,
    InputError,
    check_count,
    check_function,
    listing,
    position,
)
from ...utils.interrupts import interruptible
from ...utils.nested import map_tensors
from ...utils.types import ArrayLike, Input, Model, Nested

Handlers = OrderedDict[int, Callable[..., Any]]
LossFunction = str | Callable[..., Any]
_RESERVED = ("epoch", "batch", "rows")


class Runner:
    """A model with its loss and any optimizer, which `run_batches` evaluates or trains.

    Args:
        model: A module or a fastai Learner.
        loss: "cross_entropy", "mse", "bce_with_logits", a torch loss, a function of (output,
            target), or a mapping of those by name. A function may also return a mapping. Several
            losses are added up, unless one of them is named "loss", which is then the total.
        optimizer: A torch optimizer to train with, or None to evaluate.

    >>> runner = Runner(model, "cross_entropy", torch.optim.SGD(model.parameters(), lr=0.1))
    >>> history = run_batches(runner, x, y, epochs=5)
    >>> history[-1]["loss"] < history[0]["loss"]
    True
    """

    def __init__(
        self,
        model: Model,
        loss: LossFunction | Mapping[str, LossFunction] | None = None,
        optimizer: Any = None,
    ) -> None:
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
        if not isinstance(loss, Mapping):
            loss = {} if loss is None else {"loss": loss}
        self._losses = {name: Loss(function) for name, function in loss.items()}
        self._on_start: Handlers = OrderedDict()
        self._on_end: Handlers = OrderedDict()

    def register_batch_start_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call a function before each batch, until the handle that is returned is removed.

        Args:
            hook: A function of (counter, step_count, batch_size, data). Those are the epoch from 0,
                the number of rows run so far, this batch's rows, and the batch as a loader yields
                it.
        """
        return _register(self._on_start, hook)

    def register_batch_end_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call a function after each batch's update, until the returned handle is removed.

        Args:
            hook: A function of (counter, step_count, batch_size, data, pred, losses). The first
                four are as at the batch's start, but `step_count` now includes this batch. `pred`
                is the detached output, and `losses` has each loss by name.
        """
        return _register(self._on_end, hook)

    def register_epoch_end_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call a function after each epoch and its validation, until the handle is removed.

        Args:
            hook: A function of (counter, step_count, losses). Those are the epoch from 0, the
                number of rows run so far, and each loss's mean over the epoch's rows by name,
                with any of the validation data, such as "valid_loss".
        """
        return _register(self._on_epoch_end, hook)

    @cached_property
    def _on_epoch_end(self) -> Handlers:  # made on demand, as older pickles lack it
        return OrderedDict()

    def _evaluator(self) -> "Runner":
        """Return a runner with the same model and losses, which neither trains nor has hooks."""
        evaluator = Runner(self.model)
        evaluator._losses = {name: copy.copy(loss) for name, loss in self._losses.items()}
        return evaluator

    def _losses_of(self, output: Nested, batch: Batch) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for name, loss in self._losses.items():
            value = loss(output, batch)
            parts = value if isinstance(value, Mapping) else {name: value}
            losses.update({key: as_result(part).mean() for key, part in parts.items()})
        if any(name in losses for name in _RESERVED):
            raise ArgumentError("A loss cannot be named 'epoch', 'batch' or 'rows'.")
        if losses and "loss" not in losses:
            losses = {"loss": torch.stack([p.float() for p in losses.values()]).sum(), **losses}
        return losses

    @interruptible
    def _evaluate(self, loop: Loop, batch: Batch) -> tuple[Nested, dict[str, Tensor]]:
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

    def _train(self, loop: Loop, batch: Batch) -> tuple[Nested, dict[str, Tensor]]:
        """Update the weights, and return the output and losses from before the update.

        L-BFGS evaluates the batch several times in one step.
        """
        first: list[tuple[Nested, dict[str, Tensor]]] = []
        reevaluates = isinstance(self.optimizer, torch.optim.LBFGS)

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            output, losses = self._evaluate(loop, batch.copy() if reevaluates else batch)
            groups = self.optimizer.param_groups
            if not first and all(p.grad is None for group in groups for p in group["params"]):
                raise ArgumentError(
                    "The loss depends on none of the optimizer's parameters, so nothing would "
                    "train. Was the optimizer made for another model, or are they all frozen?"
                )
            if not first:
                first.append((output, losses))
            return losses["loss"]

        if reevaluates:
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()
        return first[0]


def _output(loop: Loop, parts: list[Batch]) -> Nested:
    """Run the parts of one batch, and join their outputs."""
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
    """Return a batch as its loader yielded it, or else as a list of the inputs and the target."""
    if batch.data is not None:
        return batch.data
    own = batch.copy()
    args, kwargs = batch.layout.in_models_order(own.args, own.kwargs)
    inputs = [kwargs] if kwargs else list(args)
    return inputs if batch.target is None else [*inputs, batch.target]


class _Epochs(Job):
    """The job that hands each batch to a runner, and keeps the history of its losses."""

    keeps_rows = False

    def __init__(self, runner: Runner, x: Input, source: Source, y: ArrayLike | None) -> None:
        self._runner, self._targets = runner, Targets(y, source, runner._losses.values())
        self.source = source
        self._is_users_loader = y is None and is_loader(x)  # not one that a Learner made of `x`
        self.history: list[dict[str, float]] = []
        self.epoch = self.number = self.done = 0

    def run_epoch(self, loop: Loop, epoch: int, shuffle: bool) -> dict[str, float]:
        """Run every row once, and return each loss's mean, with batches weighted by their rows."""
        self.epoch, self.number, source, start = epoch, 0, self.source, len(self.history)
        if self._is_users_loader and isinstance(source, LoaderSource):
            loop.run(self, batches=source.own_batches())
        else:
            loop.run(self, torch.randperm(source.size or 0).tolist() if shuffle else None)
        batches = self.history[start:]
        names = dict.fromkeys(name for batch in batches for name in batch if name not in _RESERVED)
        pairs = {name: [(b[name], b["rows"]) for b in batches if name in b] for name in names}
        return {
            name: sum(loss * rows for loss, rows in own) / sum(rows for _, rows in own)
            for name, own in pairs.items()
        }

    def step(self, batch: Batch, loop: Loop) -> None:
        runner, rows, counter = self._runner, len(batch.rows), position(self.epoch)
        batch.target = self._targets.of(batch)
        data = _as_loader_output(batch) if runner._on_start or runner._on_end else None
        _fire(runner._on_start, counter, self.done, rows, data)
        run = runner._evaluate if runner.optimizer is None else runner._train
        output, losses = run(loop, batch)
        values = {name: loss.item() for name, loss in losses.items()}
        self.history.append({"epoch": self.epoch, "batch": self.number, "rows": rows, **values})
        self.number += 1
        self.done += rows
        prediction = map_tensors(Tensor.detach, output)
        _fire(runner._on_end, counter, self.done, rows, data, prediction, values)


def _validation(
    runner: Runner, x: Input | None, y: ArrayLike | None, y_trained: ArrayLike | None
) -> _Epochs | None:
    """Return the job for validation data, whose faults are thus found before any training."""
    if x is None:
        if y is not None:
            raise ArgumentError("`y_valid` needs `x_valid`.")
        return None
    if not runner._losses:
        raise ArgumentError("Validation needs a Runner with a `loss`.")
    source = source_for(runner.model, x)
    if y is None and y_trained is not None and not isinstance(source, LoaderSource):
        raise ArgumentError("`x_valid` needs `y_valid`.")
    try:
        return _Epochs(runner._evaluator(), x, source, y)
    except InputError as error:
        raise InputError(f"In the validation data: {error}") from error


def run_batches(
    runner: Runner,
    x: Input,
    y: ArrayLike | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = False,
    progress: bool = False,
    row_names: list[str] | None = None,
    *,
    x_valid: Input | None = None,
    y_valid: ArrayLike | None = None,
) -> list[dict[str, float]]:
    """Evaluate or train a runner's model on `x`, batch by batch.

    Args:
        runner: A `Runner`.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        y: The targets, one for each row. Without them, a data loader yields its own targets, and
            keeps its own batch size and order.
        batch_size: The rows in each batch.
        epochs: The number of passes over `x`.
        shuffle: Whether each epoch has a new order, drawn by torch's random generator.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, any names that `x` has.
        x_valid: An input like `x` to evaluate after each epoch, in eval mode. Its batches call no
            hooks of the runner, and do not change the course of training.
        y_valid: Its targets, unless it is a data loader that yields them.

    Returns:
        A dictionary for each batch, with its `epoch` and `batch` number from 0, its number of
        `rows`, and any losses. The last of each epoch also has the mean losses of the validation
        data, as "valid_loss" and so on.

    >>> [batch["rows"] for batch in run_batches(Runner(model, "cross_entropy"), x, y, 16)]
    [16, 4]
    """
    if not isinstance(runner, Runner):
        raise ArgumentError(f"`runner` must be a Runner, not {type(runner).__name__}.")
    batch_size, epochs = check_count(batch_size, "batch_size"), check_count(epochs, "epochs")
    source = source_for(runner.model, x, row_names)
    job, validation = _Epochs(runner, x, source, y), _validation(runner, x_valid, y_valid, y)
    # Train the model inside its wrappers, as DistributedDataParallel averages the gradients.
    trained = None if runner.optimizer is None else given_module(runner.model)
    with (
        Loop(source, batch_size, trains=trained, carries_state=True) as loop,
        loop.progress(source.size and source.size * epochs, progress),
    ):
        for epoch in range(epochs):
            means = job.run_epoch(loop, epoch, shuffle)
            if validation is not None and job.history:
                with Loop(validation.source, batch_size, carries_state=True) as looking:
                    found = validation.run_epoch(looking, epoch, False)
                valid = {f"valid_{name}": mean for name, mean in found.items()}
                if clash := valid.keys() & means:
                    raise ArgumentError(f"With `x_valid`, no loss can be named {listing(clash)}.")
                job.history[-1] |= valid
                means |= valid
            _fire(runner._on_epoch_end, position(epoch), job.done, means)
    return job.history
