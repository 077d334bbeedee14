"""Preparing a sound as a model's own feature extractor does."""

import weakref
from typing import Any

import numpy as np
from torch import nn

from ..modules.call_stack import Arguments, accepts, forward_parameters
from ..modules.models import type_name, unwrap
from ..utils.errors import InputError, warn
from .config import main_input
from .files import ModelFiles

_SOUND_ARGUMENTS = ("input_values", "input_features")
_FRAMES_PER_SECOND = 100  # of the filter banks whose limit is stated in frames


class Speech:
    """A wrapper of a model's feature extractor, which turns a sound into the model's arguments.

    Attributes:
        name: The name of the feature extractor's class.
        rate: The samples per second that it takes.
        window: The number of samples that every sound is cut or filled up to, if any.
        masks: Whether the model gets a mask that tells the sound from the filling.
    """

    def __init__(self, model: nn.Module, files: ModelFiles) -> None:
        self._extractor = extractor = files.preprocessing("AutoFeatureExtractor")
        self.name, self.rate = type(extractor).__name__, int(extractor.sampling_rate)
        self.window: int | None = (
            getattr(extractor, "n_samples", None)
            or getattr(extractor, "nb_max_samples", None)
            or (getattr(extractor, "max_length", None) or 0) * self.rate // _FRAMES_PER_SECOND
            or None
        )
        self._options = {"return_attention_mask": True} if self.window else {}
        self._takes_mask = accepts(model, "attention_mask")
        self.masks = "attention_mask" in self(np.zeros(self.rate, np.float32))[1]
        self._model_name = type_name(model)

    def __call__(self, samples: np.ndarray) -> Arguments:
        """Return the model's arguments for a batch of this one sound."""
        kwargs: dict[str, Any] = dict(
            self._extractor(samples, sampling_rate=self.rate, return_tensors="pt", **self._options)
        )
        # Frames may be filled up to an even number, too. Samples are given as they are.
        if not (self._takes_mask and (self.window or "input_features" in kwargs)):
            kwargs.pop("attention_mask", None)
        return (), kwargs

    def mention_filling(self) -> None:
        """Warn if sounds are filled up to a fixed length without a mask."""
        if self.window and not self.masks:
            warn(
                "padding",
                f"Sounds are filled up to {self.window / self.rate:g} seconds, and "
                f"{self._model_name} takes no mask, so pools include the filling.",
            )


def takes_sounds(model: nn.Module) -> bool:
    main = main_input(model)
    return main in _SOUND_ARGUMENTS and ModelFiles.of(unwrap(model)) is not None


_extractors: "weakref.WeakKeyDictionary[nn.Module, Speech]" = weakref.WeakKeyDictionary()


def speech_of(model: nn.Module) -> Speech | None:
    """Return the model's feature extractor, or None if the model has no configuration."""
    model = unwrap(model)
    if (files := ModelFiles.of(model)) is None:
        return None
    if not set(_SOUND_ARGUMENTS) & set(forward_parameters(model)):
        raise InputError(f"{type_name(model)} takes no sounds.")
    if model not in _extractors:
        _extractors[model] = Speech(model, files)
    return _extractors[model]
