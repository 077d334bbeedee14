"""Hooks that change what a layer gives or takes: their base, and `hook_edit`."""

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
from ..values.address import PARTS, Key
from ..values.selection import select_layers
from ..values.value import LayerTensor
from . import silence
from .call import Call, current_layer, takes_layer
from .conform import tensor_like
from .gradient_hooks import with_attributes
from .region import Region
from .token_mixing import TokenMixing
from .unpadded import by_length, has_our_padding, padded_among, spliced
from .watcher import Watcher

Change = Callable[[LayerTensor], Tensor]


class Edit(Watcher):
    """Replaces one tensor of each call, before any observer of the layer sees it."""

    _edits = _reads_padding = True
    _settings: Any = None  # numbers and tensors that say what it does

    def __init__(
        self, model: Any, layers: Layers, kind: str, change: Change, what: str, element: Any
    ) -> None:
        super().__init__()
        self._kind = kind
        self._change: Change | None = change
        self._part = check_choice(what, "what", PARTS[::-1])
        self._element, self._reads_elements = element, element is not None
        self._fired: set[Key] = set()
        selection = select_layers(model, layers)
        doubtful = silence.structural_causes(model, selection)
        for layer, cause in doubtful.items():
            warn("silent_layer", f"The edit of '{layer}' may change nothing: {cause}.")
        self._reported = set(doubtful)
        self._attach(selection)

    def _start(self, call: Call) -> None:
        self._fired.add(call.key)
        call.note = call.note or self._change  # for a checkpoint, which may outlast the edit

    def _value(self, call: Call, value: Any) -> Any:
        old = call.value(value, self._element)
        new = _of_nested(call.note, old) if old.tensor.is_nested else call.note(old)
        return set_at(value, old.path, with_attributes(new, old.tensor))

    def contents(self) -> Iterator[bytes | memoryview]:
        """Bytes that identify it, but for what a function does."""
        shown = map_tensors(lambda tensor: tuple(tensor.shape), self._settings)
        yield repr((self._kind, self._part, self._element, shown)).encode()
        yield from (tensor_bytes(tensor.cpu().double()) for tensor in tensors(self._settings))

    def unfired(self, cause: str = "") -> dict[str, str]:
        """The addresses that have not been called, and that no warning has named."""
        silent = self._unheard(self._fired, cause)
        return {layer: why for layer, why in silent.items() if layer not in self._reported}

    def report_unfired(self, cause: str) -> None:
        silent = self.unfired(cause)
        self._reported.update(silent)
        if silent:
            warn("silent_layer", silence.by_cause("The edit of {} changed nothing", silent))

    def remove(self, quietly: bool = False) -> None:
        """Take the edit off the model. Unless `quietly`, warn if it never changed anything."""
        was_active = not (self.removed or self.paused)
        super().remove()
        self._change = None
        if was_active and not quietly:
            self.report_unfired("it was removed before any forward pass called that layer")

    def __exit__(self, *exception: object) -> None:
        self.remove(quietly=any(exception))


def _of_nested(change: Change, value: LayerTensor) -> Tensor:
    """torch's encoder drops its padding in eval mode, so the change is made on a padded copy."""
    rows = value.tensor.unbind()
    new = change(value.with_tensor(pad_sequence(list(rows), batch_first=True)))
    return torch.nested.as_nested_tensor(
        [own[: len(row)] for own, row in zip(new, rows, strict=True)]
    )


def wrong_shape(value: LayerTensor, got: Tensor, hint: str = "") -> ShapeError:
    return ShapeError(
        f"The replacement for layer '{value.layer}' has shape {shape_text(got.shape)}, "
        f"but the layer's value has shape {shape_text(value.tensor.shape)}.{hint}",
        value.layer,
    )


def hook_edit(
    model: Any,
    layers: Layers,
    fn: Callable[..., Any],
    what: str = "output",
    element: Any = None,
    positions: Any = None,
) -> Edit:
    """Replace a layer's output or input by `fn(value)`, everywhere or at `positions`.

    >>> with hook_edit(model, "2", lambda value: value.softmax(1)):
    ...     run_model(model, x).sum().round()
    tensor(20.)

    Of a nested value, `fn` gets the first tensor or the one that `element` names. It gets a copy,
    and the layer's name too if it has an argument `layer`.
    """
    check_function(fn, "fn")
    region, named = Region(positions=positions), takes_layer(fn)
    warned: set[str] = set()

    def call(value: LayerTensor, old: Tensor, mode: AbstractContextManager) -> Tensor:
        layer, copy = value.layer, old.clone()
        with mode:
            result = fn(copy, **({"layer": current_layer.get()} if named else {}))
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
        cuts = old.requires_grad and not new.requires_grad
        if cuts and not isinstance(result, Tensor) and layer not in warned:
            warned.add(layer)
            warn(
                "cut_gradient",
                f"The edit of layer '{layer}' returned an array, which is a constant: the "
                "gradient to earlier layers is zero. Compute with the tensor to keep it.",
            )
        return new

    def change(value: LayerTensor) -> Tensor:
        old, what = value.tensor, f"The edit of layer '{value.layer}'"
        padded = padded_among({(): infer_axes(value)} if has_our_padding(value.layout) else {})
        mixing = TokenMixing(padded.values())
        new = call(value, old, mixing if padded else nullcontext())
        if mixing.seen and (old.requires_grad or not torch.equal(new, old)):
            merge = partial(spliced, padded[()])
            new = by_length(
                what, old, padded, lambda cut, _: call(value, cut, nullcontext()), merge, new
            )
        cuts = old.requires_grad and not new.requires_grad
        return region.replace(value, new) if cuts or region.positions else new

    edit = Edit(model, layers, "edit", change, what, element)
    edit._settings = region.settings
    return edit
