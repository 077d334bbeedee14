"""One call of a layer, and what a user's function is told about it."""

import inspect
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..core.stack import Pass, named_inputs

# The layer on whose behalf a user's function is running.
current_layer: ContextVar[str | None] = ContextVar("current_layer", default=None)

_call_order = itertools.count()


class Call:
    """`args` and `kwargs` are there only while it runs."""

    def __init__(self, layer: str, module: nn.Module, number: int, run: Pass) -> None:
        self.layer = layer
        self.module = module
        self.number = number  # of this layer's calls in the pass, from 0
        self.order = next(_call_order)
        self.serial = run.serial
        self.root = run.root
        self.replayed = torch._C._current_graph_task_id() != -1  # by checkpointing, in backward
        self.wanted = True
        self.note: Any = None  # the watcher's own
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}

    @property
    def inputs(self) -> dict[Any, Any]:
        return named_inputs(self.module, self.args, self.kwargs)

    @property
    def key(self) -> "CallKey":
        return self.layer, self.number


CallKey = tuple[str, int]  # the same for this call in every pass


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # built in
        return ["args"]


def takes_layer(function: Callable[..., Any]) -> bool:
    """Whether it asks for the layer's name. A first parameter of that name is for the module."""
    return "layer" in parameter_names(function)[1:]
