"""`hook_dictionary`, which gives a layer the address `:features`.

The dictionary is the layer's last edit. It encodes the value, hands the features to each tap on
that address in turn, and adds the decoded change. So all of those taps share one set of features,
and none of them needs to know about dictionaries.
"""

import torch
from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.layers import Layers, walk
from ..modules.models import as_module
from ..utils import private
from ..utils.errors import ArgumentError, LayerError, ShapeError, listing, shape_text, warn
from ..utils.tensors import at_full_precision, laid_out_like, widened
from ..utils.types import Element, Model
from ..values.address import FEATURES, PARTS, Site, parse
from ..values.dictionary import Dictionary, as_dictionary, poor_fit, wrong_place
from ..values.selection import select_layers
from ..values.value import LayerTensor, Value
from .edits import Edit
from .tap import dictionary_on, feature_taps


def _unit_axis(value: Value, width: int) -> int:
    """Return the axis of the tensor that holds the vectors, which must have this `width`."""
    shape, names = value.tensor.shape, value.axes
    named = [names.index(name) for name in ("channel", "feature") if name in names][:1]
    unnamed = [axis for axis, name in enumerate(names) if name is None and axis != value.form.fold]
    fitting = [axis for axis in named or unnamed if shape[axis] == width]
    if len(fitting) == 1:
        return fitting[0]
    if named:
        has = f"{shape[named[0]]} {names[named[0]]}s"
    else:
        has = f"shape {shape_text(shape)}, and no one axis is known to hold such vectors"
    raise ShapeError(
        f"The dictionary is for vectors of width {width}, but layer '{value.layer}' has {has}.",
        value.layer,
    )


def _ordinary_vectors(value: Value, axis: int) -> Tensor:
    """Return [vector, unit] without padding and first tokens, as dictionaries are fitted."""
    kept = torch.ones_like(value.tensor, dtype=torch.bool)
    if (real := value.real()) is not None:
        kept = kept & real
    if value.serves_rows and value.by_row.token_axes:
        by_row = value.arrange(kept, len(value.by_row.tensor)) if value.has_rows else kept
        kept = value.restore(by_row & (by_row.cumsum(value.by_row.token_axes[0]) > 1))
    return value.tensor.detach().movedim(axis, -1)[kept.select(axis, 0)]


class DictionaryHook(Edit):
    """The edit by which a layer has features. It changes nothing unless those are edited."""

    _is_dictionary = True
    _minds_batches = False

    def __init__(self, model: Model, layer: str, dictionary: Dictionary, element: Element) -> None:
        # A copy, so that a later change of the user's tensors cannot reach the model.
        self._dictionary = dictionary._like(torch.zeros((), dtype=dictionary.encoder.dtype))
        self._placed = self._dictionary
        self._settings = self._dictionary._weights(), dictionary.k
        self._is_judged = False
        super().__init__(model, layer, "dictionary", self._with_features, "output", element)

    def _for(self, vectors: Tensor) -> Dictionary:
        weights = self._placed.encoder
        if (weights.device, weights.dtype) != (vectors.device, vectors.dtype):
            with torch.inference_mode(False):  # as a later pass may take gradients
                self._placed = self._dictionary._like(vectors)
        return self._placed

    def _judge(self, value: Value, axis: int) -> None:
        """Warn if the dictionary rebuilds the first vectors that it meets badly."""
        if self._is_judged or private.in_transform():
            return
        with torch.no_grad():
            vectors = widened(_ordinary_vectors(value, axis))
            self._is_judged = len(vectors) > 0
            if self._is_judged and (problem := poor_fit(self._for(vectors), vectors, value.layer)):
                warn("dictionary", problem)

    def _with_features(self, layer_tensor: LayerTensor) -> Tensor:
        value, old = infer_axes(layer_tensor), layer_tensor.tensor
        axis = _unit_axis(value, self._dictionary.width)
        self._judge(value, axis)
        taps = feature_taps(value.origin.module)
        if not taps:
            return old
        reaches_model = any(tap.reaches_model for tap in taps)
        vectors = widened(old if reaches_model else old.detach()).movedim(axis, -1)
        dictionary = self._for(vectors)
        encoded = dictionary.encode(vectors).movedim(-1, axis)
        # The copy has the gradient of the decoded change alone.
        features = encoded.clone() if reaches_model else encoded
        for tap in taps:
            features = tap.hand_features(features, layer_tensor)
        if not reaches_model:
            return old
        with at_full_precision(old):
            change = (features - encoded).movedim(axis, -1) @ dictionary.decoder
        return laid_out_like(old, old + change.movedim(-1, axis))

    def report_unfired(self, cause: str) -> None:
        """Say nothing, as whatever reads or edits the features has its own warning."""


def hook_dictionary(
    model: Model, layer: Layers, dictionary: Dictionary, element: Element = None
) -> Edit:
    """Give a layer the address `layer:features`, which holds a sparse dictionary's features.

    Any function can read or edit that address, or take gradients there. It has the layer's axes,
    with the features in place of its own features or channels. The model goes on with the layer's
    value plus the decoded change of the features, so the dictionary alone changes nothing. It
    encodes the value after this package's edits of the layer, but before any plain torch hook.

    The first pass refuses a dictionary of the wrong width, and warns of one that fits badly.

    Args:
        model: A module or a fastai Learner.
        layer: The address of one layer. With ":input", the features are those of its input.
        dictionary: What `fit_dictionary` or `read_dictionary` gave.
        element: The name or position of the tensor to encode in a nested value. By default, its
            first.

    Returns:
        The hook, which lasts until it is removed or its `with` block ends.

    >>> dictionary = fit_dictionary(extract_activations(model, x, "0"), "0", features=16, k=4)
    >>> with hook_dictionary(model, "0", dictionary):
    ...     extract_activations(model, x, "0:features")["0:features"].shape
    torch.Size([20, 16])
    """
    dictionary, selection = as_dictionary(dictionary), select_layers(model, layer)
    if len(selection) > 1:
        raise ArgumentError(f"`layer` must be one layer, but it matches {listing(selection)}.")
    ((address, module),) = selection.items()
    features = Site(address.path, FEATURES)
    if address.part not in ("", *PARTS) or address.call is not None:
        raise LayerError(
            f"A dictionary goes on a layer's output or input, and not on '{address}'. For one "
            f"call, give '{address.path}' and then read '{features}#1'.",
            address.path,
        )
    if dictionary_on(module) is not None:
        raise LayerError(
            f"'{features}' already comes from a dictionary. Remove that first.", address.path
        )
    paths = dict(walk(as_module(model)))
    if parse(dictionary.layer or "").path in paths and (other := wrong_place(dictionary, address)):
        warn("dictionary", other)
    return DictionaryHook(model, str(address), dictionary, element)
