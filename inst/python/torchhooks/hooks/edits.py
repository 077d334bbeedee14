"""Hooks that change what a layer gives or takes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import (
    ArgumentError,
    ShapeError,
    check_choice,
    check_count,
    check_function,
    listing,
    position,
    shape_text,
    warn,
)
from ..core.layers import Layers, select_layers
from ..core.nested import element_path, get_at, map_leaves, set_at
from ..core.tensors import to_tensor
from . import silence
from .call import Call, takes_layer
from .conform import as_result, tensor_like
from .hook import Hook, Hooks
from .probe import with_attributes
from .reading import activations
from .watcher import Watcher

Change = Callable[[Call, Tensor], Tensor]


class Edit(Watcher):
    """Replaces one tensor of each call, before any observer of the layer sees it."""

    _edits = True

    def __init__(
        self, model: Any, layers: Layers, kind: str, change: Change, what: str, element: Any
    ) -> None:
        super().__init__()
        self._kind = kind
        self._change: Change | None = change
        self._on_input = check_choice(what, "what", ("output", "input")) == "input"
        self._element = element
        selected = select_layers(model, layers)
        for layer, cause in silence.structural_causes(model, selected).items():
            warn("silent_layer", f"The edit of '{layer}' may change nothing: {cause}.")
        self._attach(selected)

    def remove(self) -> None:
        super().remove()
        self._change = None

    def _edited(self, call: Call, value: Any) -> Any:
        path = element_path(value, self._element, call.layer)
        old = get_at(value, path)
        new = old if self._change is None else self._change(call, old)
        return set_at(value, path, with_attributes(new, old))

    def _start(self, call: Call) -> None:
        if self._on_input:
            inputs = self._edited(call, call.inputs)
            call.args = tuple(inputs.values())[: len(call.args)]
            call.kwargs = {name: inputs[name] for name in call.kwargs}

    def _finish(self, call: Call, output: Any) -> Any:
        return None if self._on_input else self._edited(call, output)


def _wrong_shape(call: Call, got: Tensor, wanted: Tensor, hint: str = "") -> ShapeError:
    return ShapeError(
        f"The replacement for layer '{call.layer}' has shape {shape_text(got.shape)}, "
        f"but the layer's value has shape {shape_text(wanted.shape)}.{hint}",
        call.layer,
    )


def hook_edit(
    model: Any, layers: Layers, fn: Callable[..., Any], what: str = "output", element: Any = None
) -> Edit:
    """Replace a layer's output or input by `fn(value)`.

    Of a nested value, `fn` gets the first tensor or the one that `element` names. It gets a copy,
    and the layer's name too if it has an argument `layer`.
    """
    check_function(fn, "fn")
    named = takes_layer(fn)
    warned: set[str] = set()

    def change(call: Call, old: Tensor) -> Tensor:
        result = fn(old.clone(), **({"layer": call.layer} if named else {}))
        if not isinstance(result, Tensor | np.ndarray | float | int):
            raise ShapeError(
                f"The edit of layer '{call.layer}' must return the replacement, a tensor or an "
                f"array, not {'nothing' if result is None else type(result).__name__}.",
                call.layer,
            )
        new = tensor_like(result, old)
        if new.shape != old.shape and (new.numel(), old.numel()) != (1, 1):
            raise _wrong_shape(call, new, old)
        if not old.requires_grad or new.requires_grad:
            return new.reshape(old.shape) if new.shape != old.shape else new
        if not isinstance(result, Tensor) and call.layer not in warned:
            warned.add(call.layer)
            warn(
                "cut_gradient",
                f"The edit of layer '{call.layer}' returned an array, which is a constant: the "
                "gradient to earlier layers is zero. Compute with the tensor to keep it.",
            )
        return _Units(None, 0).replace(call, old, new.reshape(old.shape))

    return Edit(model, layers, "edit", change, what, element)


class _Units:
    """Some positions along one dimension, or all of them."""

    def __init__(self, units: Any, dim: int) -> None:
        self.dim = check_count(dim, "dim", minimum=-64)
        listed = None if units is None else np.atleast_1d(units).tolist()
        self.units = None if listed is None else [check_count(u, "units", 0) for u in listed]

    def axis(self, call: Call, value: Tensor) -> int:
        if not -value.ndim <= self.dim < value.ndim:
            raise ShapeError(
                f"Layer '{call.layer}' gave shape {shape_text(value.shape)}, which has no "
                f"dimension {position(self.dim)}.",
                call.layer,
            )
        return self.dim % value.ndim

    def along(self, call: Call, value: Tensor, entries: Tensor) -> Tensor:
        """One entry per unit, zero for the others, shaped to broadcast against `value`."""
        axis = self.axis(call, value)
        size = value.shape[axis]
        units = list(range(size)) if self.units is None else self.units
        if outside := [position(unit) for unit in units if unit >= size]:
            raise ShapeError(
                f"Layer '{call.layer}' has {size} units in dimension {position(axis)}, so unit "
                f"{listing(outside, quote='')} is out of range.",
                call.layer,
            )
        if entries.numel() not in (1, len(units)):
            raise ShapeError(
                f"`value` has {entries.numel()} numbers for {len(units)} units of '{call.layer}'.",
                call.layer,
            )
        spread = entries.new_zeros(size)
        spread[units] = entries.reshape(-1)
        return spread.view(size, *[1] * (value.ndim - axis - 1)).to(value.device)

    def replace(self, call: Call, old: Tensor, new: Tensor) -> Tensor:
        """By `where`, so the graph stays whole and replaced units get a gradient of zero."""
        chosen = torch.tensor(True)
        chosen = chosen if self.units is None else self.along(call, old, chosen)
        replaced = torch.where(chosen.to(old.device), new.to(old.device, old.dtype), old)
        same_layout = replaced.stride() == old.stride()  # a later view() may depend on it
        return replaced if same_layout else torch.empty_like(old).copy_(replaced)


def hook_ablate(
    model: Any, layers: Layers, units: Any = None, dim: int = 1, value: Any = 0, element: Any = None
) -> Edit:
    """Set whole layers, or `units` along `dim`, to a constant, one per unit, or "mean".

    "mean" is each unit's mean over the batch and all positions.
    """
    chosen = _Units(units, dim)
    constants = None if isinstance(value, str) else as_result(value).detach().clone()
    if constants is None:
        check_choice(value, "value", ("mean",))

    def change(call: Call, old: Tensor) -> Tensor:
        if constants is None:
            others = [d for d in range(old.ndim) if d != chosen.axis(call, old)]
            return chosen.replace(call, old, old.mean(others, keepdim=True) if others else old)
        single = constants.numel() == 1
        new = constants.reshape(()) if single else chosen.along(call, old, constants)
        return chosen.replace(call, old, new)

    return Edit(model, layers, "ablate", change, "output", element)


def _patches(values: Any, layers: Collection[str], element: Any) -> dict[str, Tensor]:
    """A private copy of the tensor for each layer or numbered call."""
    if isinstance(values, Hook) and len(layers) == 1:
        values = dict.fromkeys(layers, values.stored)
    elif isinstance(values, Hooks | Watcher):
        values = activations(values)
    names = values if isinstance(values, Mapping) else ()
    named = {name: values[name] for name in names if str(name).partition("#")[0] in layers}
    if not named and len(layers) == 1 and (not names or element is not None):
        named = dict.fromkeys(layers, values)
    covered = {name.partition("#")[0] for name in named}
    if missing := [layer for layer in layers if layer not in covered]:
        raise ArgumentError(f"`values` must be named by layer, and has no {listing(missing)}.")

    def own(leaf: Any) -> Any:
        exact = getattr(leaf, "dtype", None) if isinstance(leaf, Tensor) else torch.float64
        return to_tensor(leaf, exact) if isinstance(leaf, Tensor | np.ndarray) else leaf

    copies = map_leaves(own, named)
    return {name: get_at(v, element_path(v, element, name)) for name, v in copies.items()}


def hook_patch(
    model: Any, layers: Layers, values: Any, units: Any = None, dim: int = 1, element: Any = None
) -> Edit:
    """Replace layers' outputs, or `units` of them, by values recorded on another input.

    `values` is an array for one layer, a mapping by layer name, or the hooks that hold them. A
    single row is used for every row of the batch.
    """
    chosen = _Units(units, dim)
    patches = _patches(values, select_layers(model, layers), element)

    def change(call: Call, old: Tensor) -> Tensor:
        new = patches.get(f"{call.layer}#{call.number + 1}", patches.get(call.layer))
        if new is None:
            return old
        if new.shape not in (old.shape, (1, *old.shape[1:])):
            rows_only = new.shape[1:] == old.shape[1:]
            raise _wrong_shape(call, new, old, " Set `batch_size` to its rows." * rows_only)
        patched = chosen.replace(call, old, new)
        if new.isnan().any() and (patched.isnan() & ~old.isnan()).any():
            raise ShapeError(f"The patch for '{call.layer}' has padding or NaN.", call.layer)
        return patched

    return Edit(model, layers, "patch", change, "output", element)
