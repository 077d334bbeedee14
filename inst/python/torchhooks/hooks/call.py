"""One call of a layer, and what a user's function is told about it."""

import inspect
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..modules.call_stack import CallArguments, Pass, enclosing_calls, named_inputs
from ..modules.models import unwrap
from ..utils.nested import Path, element_path, get_at
from ..utils.types import Element, Nested
from ..values.address import Key
from ..values.layout import Layout
from ..values.origin import Origin
from ..values.value import LayerTensor

# The layer on whose behalf a user's function is running.
current_layer: ContextVar[str | None] = ContextVar("current_layer", default=None)

_call_order = itertools.count()


class Call:
    """One call of a hooked site. It has its `args`, `kwargs` and pass only while it runs."""

    def __init__(self, layer: str, key: Key, module: nn.Module, on_input: bool, run: Pass) -> None:
        self.layer = layer  # the address that the watcher asked for
        self.key = key
        self.module = module
        self.on_input = on_input  # the site is what the layer takes, not what it gives
        self.order = next(_call_order)
        self.root = run.root
        self.wanted = True  # false if the address asks for another call
        self.note: Any = None  # for the watcher to keep something with the call
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.run: Pass | None = run
        self._origin: Origin | None = None

    def encode(self, value: LayerTensor) -> None:
        """Make this the call of a dictionary on `value`, whose rows and tokens it then has."""
        described = value.origin, value.path
        self._origin = value.origin._replace(key=self.key, on_input=False, encodes=described)

    @property
    def inputs(self) -> dict[Any, Any]:
        if self.key.site.is_inside:
            return dict(enumerate(self.args)) | self.kwargs
        return named_inputs(self.module, self.args, self.kwargs)

    def origin(self, model: nn.Module | None = None, surroundings: bool = True) -> Origin:
        """Return where the call's values come from.

        That is read from the stack, so the first request must come while the call runs. The rows
        are those of `model`, if the pass gives it other rows than it has itself. Without
        `surroundings`, the enclosing calls are not searched for masks and `batch_first`.
        """
        if self._origin is None:
            assert self.run is not None
            calls = enclosing_calls() if surroundings or self.run.layout is None else []
            if self.run.layout is None and calls:
                self.run.layout = Layout(calls[-1])
            origin = Origin(self.key, self.module, _layout(self.run, calls, model), self.on_input)
            self._origin = origin.within(calls) if surroundings else origin
        return self._origin

    def value(self, whole: Nested, element: Element = None) -> LayerTensor:
        """Return the tensor that `element` picks from `whole`, the site's nested value."""
        path: Path = element_path(whole, element, self.layer)
        return LayerTensor(self.origin(), path, get_at(whole, path))


class Listener:
    """The side of a watcher that a tap sees: its settings, and the methods that hear of calls."""

    paused = False
    _part = "output"  # of an address that names none
    _edits = False  # runs before observers, and again when a checkpoint recomputes
    _is_dictionary = False  # an edit that runs after all others, and feeds the taps on features
    _only_stores = False  # of no use once nobody can read it, so the model does not keep it alive
    _grad_of_output = False
    _grad_of_input = False
    _index_origin = 0  # its messages count as its maker does, whoever calls the model

    @property
    def _joins_graph(self) -> bool:
        """Return whether gradients must pass through the very tensors that it is shown."""
        return self._grad_of_output or self._grad_of_input

    def _hears(self, run: Pass) -> bool:
        """Return whether it wants to be told of the calls in this pass."""
        return True

    def _start(self, call: Call) -> None:
        """Take note that the layer is about to run."""

    def _value(self, call: Call, value: Nested) -> Nested:
        """Receive the inputs by name, or the output. A result other than None replaces them."""

    def _finish(self, call: Call, output: Nested) -> None:
        """Take note that the layer has run."""

    def _gradients(self, call: Call, inputs: dict[Any, Any], output: Nested) -> None:
        """Receive the gradients of a call, shaped like its inputs and its output."""


def _layout(run: Pass, calls: list[CallArguments], model: nn.Module | None) -> Layout | None:
    """Return the layout of the pass, or that of the call of `model` if that has other rows."""
    layout: Layout | None = run.layout
    if layout is None or model is None or unwrap(model) is layout.model:
        return layout
    of_model = next(
        (Layout(call) for call in calls if unwrap(call.module) is unwrap(model)), layout
    )
    return layout if of_model.size == layout.size else of_model


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # built in
        return ["args"]


def takes_layer(function: Callable[..., Any]) -> bool:
    """Return whether a function asks for the layer's name, by a parameter `layer`.

    A first parameter of that name is for the module.
    """
    return "layer" in parameter_names(function)[1:]
