"""Output sizes, from a run on made-up input."""

from typing import Any

import torch
from torch import nn

from ...hooks import silence
from ...hooks.call import Call
from ...hooks.watcher import Watcher
from ...inputs.made_up import ENTRY_LAYERS, as_sizes, dummy_batch, first_layer, fitting_shape
from ...inspection.dry_run import dry_run
from ...modules.copies import ModelCopy, stand_in
from ...modules.guard import exclusive, looking
from ...modules.layers import ByLayer, walk
from ...modules.models import accepts_model_keyword, hookable_module
from ...run.loop import forward
from ...utils.errors import CaptureError, ShapeError
from ...utils.nested import first_tensor
from ...utils.private import Convolution
from ...utils.tensors import shape_of
from ...values.selection import Selection, select_layers

# A tuple of its own, so that identity tells the default from the same numbers given on purpose.
DEFAULT_SIZE = tuple(64 for _ in range(2))
_SIDES_TO_TRY = (None, 128, 256, 512, 1024, 2048)


def _run_for(model: nn.Module, layer: nn.Module | None, size: tuple[int, ...] | None) -> Any:
    with looking(model):
        return forward(model, dummy_batch(model, layer, [fitting_shape(model, layer, size)]))


@accepts_model_keyword
def dummy_eval(m: Any, size: Any = DEFAULT_SIZE) -> Any:
    """The output for one made-up sample. `size` gives what the first layer leaves free.

    >>> dummy_eval(resnet).shape
    torch.Size([1, 1000])
    """
    model = hookable_module(m)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return dry_run(model, lambda copy: _run(copy.model, size), stand_in)
    with exclusive(model):
        return _run(model, size)


def _run(model: nn.Module, size: Any) -> Any:
    sizes = None if size is None or size is DEFAULT_SIZE else as_sizes(size, "size")
    assumed = first_layer(model)
    try:
        return _run_for(model, assumed, sizes)
    except ShapeError as error:
        # The layer that is defined first need not run first.
        failed = dict(walk(model)).get(error.layer or "")
        if failed is assumed or not isinstance(failed, ENTRY_LAYERS):
            raise
        try:
            return _run_for(model, failed, sizes)
        except (ShapeError, ValueError):
            raise error from error.__cause__


class _Shapes(Watcher):
    def __init__(self, layers: Selection) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._attach(layers)

    def _start(self, call: Call) -> None:
        if self._is_new_step(call):
            self.calls = []
        self.calls.append(call)

    def _value(self, call: Call, value: Any) -> None:
        tensor = first_tensor(value)
        call.note = None if tensor is None else torch.Size(shape_of(tensor))


@accepts_model_keyword
def model_sizes(m: Any, size: Any = DEFAULT_SIZE) -> ByLayer:
    """The output shape of each call of a child, for one made-up sample.

    >>> tuple(model_sizes(resnet, (64, 64))["layer4"])
    (1, 512, 2, 2)
    """

    def watch(copy: ModelCopy) -> _Shapes:
        with _Shapes(select_layers(copy.model)) as shapes:
            shapes._causes = silence.structural_causes(copy.model, shapes._selection)
            _run(copy.model, size)
        return shapes

    shapes = dry_run(hookable_module(m), watch, stand_in)
    names = shapes._names(call.key for call in shapes.calls)
    silence.report_silent(shapes._unheard(names, silence.SKIPPED), fatal=not names)
    return ByLayer({names[call.key]: call.note for call in shapes.calls})


@accepts_model_keyword
def num_features_model(m: Any) -> int:
    """The number of channels or features in the model's output.

    >>> num_features_model(model)
    3
    """
    return dry_run(hookable_module(m), lambda copy: _features(copy.model), stand_in)


def _features(model: nn.Module) -> int:
    layer = first_layer(model)
    for side in _SIDES_TO_TRY:
        try:
            output = first_tensor(_run(model, side))
            break
        except ShapeError:
            if not isinstance(layer, Convolution) or side == _SIDES_TO_TRY[-1]:
                raise
            if side is not None and side ** len(layer.kernel_size) > 2**21:
                raise
    if output is None:
        raise CaptureError("The model's output holds no tensor.")
    if output.ndim < 2:
        return 1
    channels_first = isinstance(layer, Convolution) and output.ndim == len(layer.kernel_size) + 2
    return output.shape[1 if channels_first else -1]
