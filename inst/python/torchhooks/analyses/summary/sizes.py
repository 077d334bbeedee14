"""Output sizes, from a run on made-up input."""

from collections.abc import Sequence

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
from ...utils.types import Model, Nested
from ...values.selection import Selection, select_layers

FreeSize = int | Sequence[int] | None  # the input's dimensions that the first layer leaves free

# A tuple of its own, so that identity tells the default from the same numbers given on purpose.
DEFAULT_SIZE = tuple(64 for _ in range(2))
_SIDES_TO_TRY = (None, 128, 256, 512, 1024, 2048)


def _run_for(model: nn.Module, layer: nn.Module | None, size: tuple[int, ...] | None) -> Nested:
    with looking(model):
        return forward(model, dummy_batch(model, layer, [fitting_shape(model, layer, size)]))


@accepts_model_keyword
def dummy_eval(m: Model, size: FreeSize = DEFAULT_SIZE) -> Nested:
    """Return a model's output for one made-up sample.

    The first convolution, `Linear`, `Embedding` or recurrent layer decides the input's type and
    width. The model is left as it was.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        size: The dimensions that the first layer leaves free: the sides for a convolution, the
            length for an embedding or recurrent layer, and any leading dimensions for a `Linear`.
            If it is left out, they are 64 each (none for a `Linear`), or the image size that the
            model insists on.

    >>> dummy_eval(resnet).shape
    torch.Size([1, 1000])
    """
    model = hookable_module(m)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return dry_run(model, lambda copy: _run(copy.model, size), stand_in)
    with exclusive(model):
        return _run(model, size)


def _run(model: nn.Module, size: FreeSize) -> Nested:
    """Run a sample made for the first layer, or failing that, for the layer that refused it."""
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
    """A watcher that notes the output shape of each call in the latest pass."""

    def __init__(self, layers: Selection) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._attach(layers)

    def _start(self, call: Call) -> None:
        if self._is_new_step(call):
            self.calls = []
        self.calls.append(call)

    def _value(self, call: Call, value: Nested) -> None:
        tensor = first_tensor(value)
        call.note = None if tensor is None else torch.Size(shape_of(tensor))


@accepts_model_keyword
def model_sizes(m: Model, size: FreeSize = DEFAULT_SIZE) -> ByLayer:
    """Return the output shape of each call of a model's children, for one made-up sample.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.
        size: The input's dimensions that the first layer leaves free, as for `dummy_eval`.

    Returns:
        The shape of the first tensor that each call returns, or None if it returns no tensor, by
        the call's address.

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
def num_features_model(m: Model) -> int:
    """Return the number of channels or features in a model's output for a made-up sample.

    Args:
        m: A module or a fastai Learner. It may also be passed as `model`.

    >>> num_features_model(model)
    3
    """
    return dry_run(hookable_module(m), lambda copy: _features(copy.model), stand_in)


def _features(model: nn.Module) -> int:
    """Count the output's features, trying larger inputs if a convolutional model needs them."""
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
