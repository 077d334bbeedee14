"""`Edit`, the base of hooks that change what a layer gives or takes, and `hook_edit`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..inspection.infer_axes import infer_axes
from ..modules.layers import Layers
from ..utils.errors import ShapeError, check_choice, check_function, shape_text, warn
from ..utils.nested import map_tensors, set_at, tensors
from ..utils.tensors import tensor_bytes
from ..utils.types import ArrayLike, Element, Model, Nested
from ..values.address import PARTS, Key
from ..values.selection import select_layers
from ..values.sequences import Sequence
from ..values.value import LayerTensor
from . import silence
from .call import Call, current_layer, takes_layer
from .conform import tensor_like
from .gradient_hooks import with_attributes
from .region import Region
from .unpadded import TokenMixing, by_length, has_our_padding, padded_among, spliced
from .watcher import Watcher

Change = Callable[[LayerTensor], Tensor]


class Edit(Watcher):
    """A hook that replaces one tensor in each call of some layers.

    `hook_edit`, `hook_ablate`, `hook_patch` and `hook_steer` make it; do not construct it yourself.
    Edits apply in the order they were made, before any hook that watches the same layer. One lasts
    until `remove` is called or its `with` block ends, and `pause` and `resume` switch it off and
    on.

    Attributes:
        layers: The addresses of the edited layers.
        paused: Whether it is switched off until `resume`.
        removed: Whether it has been taken off the model.
    """

    _edits = _reads_padding = True
    _settings: Any = None  # numbers and tensors that say what it does

    def __init__(
        self, model: Model, layers: Layers, kind: str, change: Change, what: str, element: Element
    ) -> None:
        super().__init__()
        self._kind = kind
        self._change: Change | None = change
        self._part = check_choice(what, "what", PARTS[::-1])
        self._element, self._reads_elements = element, element is not None
        self._fired: set[Key] = set()
        selection = select_layers(model, layers)
        likely_silent = silence.structural_causes(model, selection)
        for layer, cause in likely_silent.items():
            warn("silent_layer", f"The edit of '{layer}' may change nothing: {cause}.")
        self._reported = set(likely_silent)
        self._attach(selection)

    def _start(self, call: Call) -> None:
        self._fired.add(call.key)
        call.note = call.note or self._change  # for a checkpoint, which may outlast the edit

    def _value(self, call: Call, value: Nested) -> Nested:
        old = call.value(value, self._element)
        new = _change_nested_tensor(call.note, old) if old.tensor.is_nested else call.note(old)
        return set_at(value, old.path, with_attributes(new, old.tensor))

    def contents(self) -> Iterator[bytes | memoryview]:
        """Yield bytes that identify the edit, by which a store tells one run from another.

        They cover its kind and its settings, but not what a user's function does.
        """
        with_shapes = map_tensors(lambda tensor: tuple(tensor.shape), self._settings)
        yield repr((self._kind, self._part, self._element, with_shapes)).encode()
        yield from (tensor_bytes(tensor.cpu().double()) for tensor in tensors(self._settings))

    def unfired(self, cause: str = "") -> dict[str, str]:
        """Return the addresses that no pass has called and no warning has named, each with a cause.

        Args:
            cause: The cause to give where no better one is known.
        """
        silent = self._unheard(self._fired, cause)
        return {layer: why for layer, why in silent.items() if layer not in self._reported}

    def report_unfired(self, cause: str) -> None:
        """Warn of the addresses that no pass has called, once for each.

        Args:
            cause: The cause to give where no better one is known.
        """
        silent = self.unfired(cause)
        self._reported.update(silent)
        if silent:
            warn("silent_layer", silence.by_cause("The edit of {} changed nothing", silent))

    def remove(self, quietly: bool = False) -> None:
        """Take the edit off the model, and warn of any layer that it never changed.

        Args:
            quietly: Whether to leave out that warning.
        """
        was_active = not (self.removed or self.paused)
        super().remove()
        self._change = None
        if was_active and not quietly:
            self.report_unfired("it was removed before any forward pass called that layer")

    def __exit__(self, *exception: object) -> None:
        self.remove(quietly=any(exception))


def _change_nested_tensor(change: Change, value: LayerTensor) -> Tensor:
    """Apply a change to one of torch's nested tensors, by way of a padded copy.

    torch's encoder makes such tensors when it drops its padding in eval mode.
    """
    rows = value.tensor.unbind()
    padded = pad_sequence(list(rows), batch_first=True)
    real = pad_sequence([row.new_ones(len(row), dtype=torch.bool) for row in rows], True)
    origin = value.origin._replace(inner=(Sequence(real, real.shape[1], (), None, True),))
    new = change(LayerTensor(origin, value.path, padded))
    return torch.nested.as_nested_tensor(
        [longer[: len(row)] for longer, row in zip(new, rows, strict=True)]
    )


def wrong_shape(value: LayerTensor, replacement: Tensor, hint: str = "") -> ShapeError:
    """Return the error for a replacement whose shape does not fit the layer's value."""
    return ShapeError(
        f"The replacement for layer '{value.layer}' has shape {shape_text(replacement.shape)}, "
        f"but the layer's value has shape {shape_text(value.tensor.shape)}.{hint}",
        value.layer,
    )


def hook_edit(
    model: Model,
    layers: Layers,
    fn: Callable[..., Any],
    what: str = "output",
    element: Element = None,
    positions: ArrayLike | None = None,
) -> Edit:
    """Replace a layer's output or input by `fn(value)`, everywhere or at `positions`.

    Args:
        model: A module or a fastai Learner.
        layers: Addresses or globs of the layers to change, such as "layer1.0.relu#2" or "fc:input".
        fn: A function that gets a copy of the tensor, and the layer's name too if it has an
            argument `layer`. It gets all tokens, whatever `positions` is. It returns the
            replacement in the same shape: a tensor, or a NumPy array, which is a constant for
            gradients.
        what: Which value to change: "output" or "input".
        element: The name or position of the tensor to change in a nested value. By default, its
            first.
        positions: Where to edit: the tokens to change, counted among each row's real tokens from 0,
            or back from -1. One list serves all rows, and a list of lists has one for each row. By
            default, all tokens are changed.

    Returns:
        The edit, which lasts until it is removed or its `with` block ends.

    >>> with hook_edit(model, "2", lambda value: value.softmax(1)):
    ...     run_model(model, x).sum().round()
    tensor(20.)
    """
    check_function(fn, "fn")
    region, wants_layer = Region(positions=positions), takes_layer(fn)
    warned: set[str] = set()

    def call(value: LayerTensor, old: Tensor, mode: AbstractContextManager) -> Tensor:
        layer, copy = value.layer, old.clone()
        with mode:
            result = fn(copy, **({"layer": current_layer.get()} if wants_layer else {}))
        if not isinstance(result, Tensor | np.ndarray | float | int):
            raise ShapeError(
                f"The edit of layer '{layer}' must return the replacement, a tensor or an "
                f"array, not {'nothing' if result is None else type(result).__name__}.",
                layer,
            )
        new = tensor_like(result, old)
        if new.shape != old.shape and (new.numel(), old.numel()) != (1, 1):
            raise wrong_shape(value, new)
        new = new.reshape(old.shape) if new.shape != old.shape else new
        cuts_gradient = old.requires_grad and not new.requires_grad
        if cuts_gradient and not isinstance(result, Tensor) and layer not in warned:
            warned.add(layer)
            warn(
                "cut_gradient",
                f"The edit of layer '{layer}' returned an array, which is a constant: the "
                "gradient to earlier layers is zero. Compute with the tensor to keep it.",
            )
        return new

    def change(value: LayerTensor) -> Tensor:
        old, subject = value.tensor, f"The edit of layer '{value.layer}'"
        padded = padded_among({(): infer_axes(value)} if has_our_padding(value.layout) else {})
        mixing = TokenMixing(padded.values())
        new = call(value, old, mixing if padded else nullcontext())
        if mixing.seen and (old.requires_grad or not torch.equal(new, old)):
            merge = partial(spliced, padded[()])
            new = by_length(
                subject, old, padded, lambda rows, _: call(value, rows, nullcontext()), merge, new
            )
        cuts_gradient = old.requires_grad and not new.requires_grad
        return region.replace(value, new) if cuts_gradient or region.positions else new

    edit = Edit(model, layers, "edit", change, what, element)
    edit._settings = region.settings
    return edit
