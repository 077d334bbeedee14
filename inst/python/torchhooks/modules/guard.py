"""Running a model without leaving a trace on it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ..utils.random_state import kept_random_state
from ..utils.switches import eagerly, switched
from .model_state import ModelState

_turns = threading.Condition()
_in_use: list[tuple[int, set[int]]] = []  # a thread, and the ids of the modules that it runs


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread runs any of the model's layers through this package."""
    thread = threading.get_ident()
    modules = set(map(id, model.modules()))
    claim = thread, modules
    try:
        with _turns:
            _turns.wait_for(lambda: all(t == thread or modules.isdisjoint(m) for t, m in _in_use))
            _in_use.append(claim)
        yield
    finally:
        with _turns:
            _in_use[:] = [other for other in _in_use if other is not claim]
            _turns.notify_all()


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch the whole model's mode, then give each submodule its own back."""
    modes = [(module, module.training) for module in model.modules()]
    if all(mode == training for _, mode in modes):
        yield
        return
    # An overridden train() may do more than set the flag, so it is called both ways.
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        model.train(training)
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            if module.training != mode:
                module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad = flag


@contextmanager
def looking(model: nn.Module, grad: bool = False, **state_options: bool) -> Iterator[None]:
    """Put a model in eval mode for the block, then restore it and the random state."""
    with ExitStack() as stack:
        stack.enter_context(kept_random_state())
        stack.enter_context(ModelState(model, **state_options))
        stack.enter_context(in_mode(model, training=False))
        stack.enter_context(eagerly())
        if grad:
            stack.enter_context(torch.inference_mode(False))
            if any(isinstance(module, nn.RNNBase) for module in model.modules()):
                # cuDNN has no backward pass in eval mode.
                stack.enter_context(switched(torch.backends.cudnn, "enabled", False))
        stack.enter_context(torch.set_grad_enabled(grad))
        yield
