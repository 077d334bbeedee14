"""`Dictionary`: a sparse autoencoder as plain data."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..utils.errors import ArgumentError, ShapeError, check_count, shape_text
from ..utils.tensors import at_full_precision, to_tensor, widened
from .address import Address, parse

_WEIGHTS = ("encoder", "decoder", "encoder_bias", "decoder_bias", "threshold")


@dataclass(eq=False, repr=False)
class Dictionary:
    """A sparse autoencoder, which describes a layer's vector by a few of many features.

    The features are the positive parts of `x @ encoder + encoder_bias`, and the vector is rebuilt
    as `features @ decoder + decoder_bias`. `fit_dictionary` and `read_dictionary` make one.

    Args:
        encoder: The weights [width, feature].
        decoder: The direction of each feature, as [feature, width].
        encoder_bias: A number for each feature.
        decoder_bias: What is rebuilt where no feature fires.
        k: If given, only a vector's `k` largest features are kept (TopK).
        threshold: If given, a feature is kept only above its own number here (JumpReLU).
        explained: The share of held-out variance that it rebuilds, if that is known.
        dead: The share of its features that never fired, if that is known.
        layer: The name of the layer that it was fitted to, if that is known.

    >>> signs = torch.tensor([[1.0], [-1.0]])
    >>> Dictionary(signs.T, signs, torch.zeros(2), torch.zeros(1)).encode(torch.tensor([-3.0]))
    tensor([0., 3.])
    """

    encoder: Tensor
    decoder: Tensor
    encoder_bias: Tensor
    decoder_bias: Tensor
    k: int | None = None
    threshold: Tensor | None = None
    explained: float | None = None
    dead: float | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        for name, given in self._weights().items():
            tensor = given.detach() if isinstance(given, Tensor) else to_tensor(given)
            setattr(self, name, widened(tensor) if tensor.is_floating_point() else tensor.float())
        if self.encoder.ndim != 2 or not self.encoder.numel():
            raise ArgumentError("A dictionary's `encoder` must be a matrix [width, feature].")
        width, count = self.encoder.shape
        shapes = {"encoder": (width, count), "decoder": (count, width), "decoder_bias": (width,)}
        for name, tensor in self._weights().items():
            if tensor.shape != (shape := shapes.get(name, (count,))):
                raise ArgumentError(
                    f"The dictionary's `{name}` has shape {shape_text(tensor.shape)}, but its "
                    f"`encoder` of {width}x{count} calls for {shape_text(shape)}."
                )
            if not tensor.isfinite().all():
                raise ArgumentError(f"The dictionary's `{name}` has missing or infinite values.")
        if self.k is not None:
            self.k = check_count(self.k, "k")
            if self.k > count or self.threshold is not None:
                raise ArgumentError(f"`k` must be at most {count}, and cannot go with `threshold`.")

    def _weights(self) -> dict[str, Tensor]:
        named = {name: getattr(self, name) for name in _WEIGHTS}
        return {name: w for name, w in named.items() if w is not None or name != "threshold"}

    @property
    def width(self) -> int:
        """Return the length of the vectors that it describes."""
        return len(self.encoder)

    @property
    def features(self) -> int:
        """Return the number of its features."""
        return len(self.decoder)

    def _like(self, tensor: Tensor) -> "Dictionary":
        """Return a copy whose weights have the type and the device of `tensor`."""
        moved = {n: w.to(tensor.dtype, copy=True) for n, w in self._weights().items()}
        return replace(self, **{name: w.to(tensor.device) for name, w in moved.items()})  # type: ignore[arg-type]

    def encode(self, x: Tensor) -> Tensor:
        """Return the features of some vectors.

        Args:
            x: The vectors, along the last axis.
        """
        if x.shape[-1:] != (self.width,):
            raise ShapeError(
                f"The dictionary describes vectors of {self.width} numbers, but the last axis of "
                f"`x` does not have that many: its shape is {shape_text(x.shape)}."
            )
        x = widened(x)
        with at_full_precision(x):
            scores = torch.nn.functional.linear(x, self.encoder.to(x).T, self.encoder_bias.to(x))
        if self.threshold is not None:
            scores = scores * (scores > self.threshold.to(x))
        if self.k is None:
            return scores.relu()
        values, chosen = scores.topk(self.k, sorted=False)
        return torch.zeros_like(scores).scatter_(-1, chosen, values.relu())

    def decode(self, features: Tensor) -> Tensor:
        """Return the vectors that some features stand for.

        Args:
            features: The features, along the last axis.
        """
        return features @ self.decoder.to(features) + self.decoder_bias.to(features)

    def __repr__(self) -> str:
        kind = "ReLU" if self.threshold is None else "JumpReLU"
        kind = kind if self.k is None else f"top {self.k}"
        explained = "" if self.explained is None else f", explaining {self.explained:.1%}"
        return f"<Dictionary of {self.features:,} features ({kind}), width {self.width}{explained}>"


def as_dictionary(dictionary: object) -> Dictionary:
    """Check a dictionary anew, as its fields may have been changed. R gives them in a mapping."""
    if isinstance(dictionary, dict) and set(_WEIGHTS) <= dictionary.keys():
        return Dictionary(**dictionary)
    if not isinstance(dictionary, Dictionary):
        raise ArgumentError(
            "`dictionary` must come from fit_dictionary() or read_dictionary(), and cannot be "
            f"{type(dictionary).__name__}."
        )
    return replace(dictionary)


def wrong_place(dictionary: Dictionary, address: Address) -> str | None:
    """Return a warning if the dictionary names another place, which its fit may not betray.

    One layer's input may well be another's output.
    """
    places = {(at.path, at.part or "output") for at in (parse(dictionary.layer or ""), address)}
    if len(places) == 1 or all(len(set(side)) == 2 for side in zip(*places, strict=True)):
        return None
    return f"The dictionary was fitted to '{dictionary.layer}', not to '{address}'."


def poor_fit(dictionary: Dictionary, vectors: Tensor, layer: str) -> str | None:
    """Return a warning if the dictionary rebuilds some `vectors` of a layer badly.

    Each vector is measured from the decoder's bias, as a few have no variance of their own. The
    median is not swayed by the huge vectors that transformers give to some tokens.
    """
    sample = widened(vectors[:: -(-len(vectors) // 256)])
    errors = (dictionary.decode(dictionary.encode(sample)) - sample).square().sum(1)
    sizes = (sample - dictionary.decoder_bias.to(sample)).square().sum(1)
    share, usual = float((1 - errors / sizes).nanmedian()), dictionary.explained or 0.8
    spread = (sample - sample.median(0).values).square().sum(1).median()
    if len(sample) >= 16 and 0.01 * sizes.median() < spread < errors.median():
        share = 0  # their own centre rebuilds them better
    if not share < usual - max(0.3, 0.4 * usual):
        return None
    known = "" if dictionary.explained is None else f", against {usual:.0%} when it was fitted"
    origin = f" (it names '{dictionary.layer}')" if dictionary.layer not in (None, layer) else ""
    return (
        f"The dictionary rebuilds only {max(share, 0):.0%} of a typical vector of '{layer}'"
        f"{known}. It was probably fitted to another layer{origin}, model or kind of input, so its "
        "features may mean little here."
    )
