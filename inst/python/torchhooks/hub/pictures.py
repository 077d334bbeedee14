"""Preparing a picture as a model's own configuration says, but for the settings that are given."""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..modules.call_stack import Arguments, forward_parameters
from ..modules.models import type_name, unwrap
from ..utils.errors import ArgumentError, InputError, shape_text, warn
from ..utils.nested import tensors
from ..utils.packages import require
from ..values.axes import detector_transform
from .config import configured_image_size, timm_config, transformers_config
from .files import ModelFiles
from .framing import BILINEAR, WHOLE, Box, framed, measured_box

_PROBE = (640, 480)


class Settings(NamedTuple):
    size: tuple[int, ...] | None = None  # one side, or height and width
    crop: bool | float | None = None  # the share of the shorter side that is kept
    mean: tuple[float, ...] | None = None
    sd: tuple[float, ...] | None = None


def _by_channel(numbers: Any, grey: bool) -> tuple[float, ...]:
    listed = tuple(float(number) for number in np.atleast_1d(numbers))
    return (sum(listed) / len(listed),) if grey else listed


def pixels_in(arguments: Any) -> Tensor | None:
    return next((tensor for tensor in tensors(arguments) if tensor.ndim == 4), None)


class Pictures:
    """For a model that says nothing: the picture from 0 to 1, changed only as `settings` ask."""

    configured_by: str | None = None
    resample = BILINEAR
    _own_mean: Any = 0.0
    _own_sd: Any = 1.0

    def __init__(self, settings: Settings, grey: bool) -> None:
        self.settings, self.grey = settings, grey
        for name, given in (("mean", settings.mean), ("sd", settings.sd)):
            if grey and given is not None and len(set(given)) > 1:
                raise ArgumentError(f"The model takes grey pictures, so `{name}` is one number.")

    @property
    def mean(self) -> tuple[float, ...]:
        return _by_channel(self.settings.mean or self._own_mean, self.grey)

    @property
    def sd(self) -> tuple[float, ...]:
        return _by_channel(self.settings.sd or self._own_sd, self.grey)

    def __call__(self, image: Any) -> Arguments:
        """The model's arguments, for a batch of this one picture."""
        image = framed(image, self.settings.size, float(self.settings.crop or 0), self.resample)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        mean, sd = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.sd))
        return (((pixels / 255 - mean) / sd)[None],), {}

    def box(self, size: tuple[int, int]) -> Box | None:
        """The part that the model gets of a picture of this width and height."""
        return measured_box(lambda image: pixels_in(self(image)), size, self.grey)

    def viewable(self, pixels: Tensor) -> Tensor:
        """From 0 to 1, with the normalisation undone."""
        mean, sd = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.sd))
        return (pixels * sd + mean).clamp(0, 1)


def _takes_grey(model: nn.Module, size: Sequence[int] | None = None) -> bool:
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    if isinstance(first, nn.Linear):
        return size is not None and first.in_features == size[0] * size[-1]
    return first is not None and first.in_channels == 1


class TimmPictures(Pictures):
    configured_by = "timm"

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__(settings, _takes_grey(model))
        data = require("timm.data", "timm")
        config = data.resolve_model_data_config(model)
        self._own_mean, self._own_sd = config["mean"], config["std"]
        size = settings.size or configured_image_size(model, False) or config["input_size"][1:]
        config.update(mean=self.mean, std=self.sd, input_size=(len(self.mean), size[0], size[-1]))
        if settings.crop is False:
            config.update(crop_mode="squash", crop_pct=1.0, crop_border_pixels=None)
        elif settings.crop is not None:
            share = config["crop_pct"] if settings.crop is True else settings.crop
            config.update(crop_mode="center", crop_pct=share)
        self._transform = data.create_transform(**config, is_training=False)

    def __call__(self, image: Any) -> Arguments:
        return (self._transform(image)[None],), {}


_processors: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class TransformersPictures(Pictures):
    """Processors differ in how they read a size, so another framing is done before theirs."""

    configured_by = "transformers"

    def __init__(self, model: nn.Module, files: ModelFiles, settings: Settings) -> None:
        require("torchvision", "torchvision", "pillow")
        if model not in _processors:
            _processors[model] = files.preprocessing("AutoImageProcessor")
        self._processor = processor = _processors[model]
        super().__init__(settings, getattr(transformers_config(model), "num_channels", 3) == 1)
        self.resample = getattr(processor, "resample", BILINEAR)
        if getattr(processor, "do_normalize", False):
            self._own_mean, self._own_sd = processor.image_mean, processor.image_std
        self._options: dict[str, Any] = {"return_tensors": "pt"}
        if settings.mean or settings.sd:
            mean, sd = (np.resize(own, 1 if self.grey else 3) for own in (self.mean, self.sd))
            self._options.update(do_normalize=True, image_mean=mean.tolist(), image_std=sd.tolist())
        stretches = settings.size and "interpolate_pos_encoding" in forward_parameters(model)
        self._extra = {"interpolate_pos_encoding": True} if stretches else {}

    def _own_pixels(self, image: Any) -> Tensor | None:
        return pixels_in(dict(self._processor(images=[image], **self._options)))

    def _own_size(self, size: tuple[int, int]) -> tuple[int, ...]:
        pixels = self._own_pixels(require("PIL.Image").new("L" if self.grey else "RGB", size))
        if pixels is None:
            raise InputError("This model takes pictures in tiles, so it has no `size` or `crop`.")
        return tuple(pixels.shape[2:])

    @cached_property
    def _framing(self) -> tuple[tuple[int, ...], float] | None:
        """The size and the share that is kept, where they are not the processor's own."""
        size, crop = self.settings.size, self.settings.crop
        if size is None and crop is None:
            return None
        own_size, box = self._own_size(_PROBE), measured_box(self._own_pixels, _PROBE, self.grey)
        own_share = 0.0 if box is None or box == WHOLE else round(box.bottom - box.top, 3)
        share = own_share if crop is None else (own_share or 1.0) if crop is True else float(crop)
        if size is None and share == own_share:
            return None
        if own_size == self._own_size(_PROBE[::-1]):
            size = (size[0], size[-1]) if size else own_size
        size = size or (min(own_size),)  # one side, as it keeps each picture's proportions
        if share and share == own_share:  # it was measured, so the nearest whole pixel is meant
            share = min(size) / (round(min(size) / share) + 0.01)
        return size, share

    def __call__(self, image: Any) -> Arguments:
        options = self._options
        if self._framing is not None:
            image = framed(image, *self._framing, self.resample, keep_proportions=True)
            steps = (
                s for s in ("do_resize", "do_center_crop") if getattr(self._processor, s, None)
            )
            options = options | dict.fromkeys(steps, False)
        found = dict(self._processor(images=[image], **options))
        pixels = pixels_in(found)
        if self._framing and pixels is not None and pixels.shape[2:] != image.size[::-1]:
            raise InputError(
                f"This model's processor insists on a size of {shape_text(pixels.shape[2:])}."
            )
        return (), found | self._extra


def has_configuration(model: nn.Module) -> bool:
    """Whether the model says how its pictures are prepared, or prepares them itself."""
    model = unwrap(model)
    takes_pixels = getattr(model, "main_input_name", None) == "pixel_values"
    own = timm_config(model) or detector_transform(model)
    return bool(own or (takes_pixels and ModelFiles.of(model)))


def _mention_normalisation(model: nn.Module) -> None:
    homes = {type(module).__module__.partition(".")[0] for module in model.modules()}
    if libraries := sorted(homes & {"torchvision", "timm", "transformers"}):
        warn(
            "normalisation",
            f"{type_name(model)} does not say how to normalise pictures, so it gets them from 0 to "
            f"1. Pretrained layers from {libraries[0]} mostly expect ImageNet's `mean` of 0.485, "
            "0.456, 0.406 and `sd` of 0.229, 0.224, 0.225. Give both, or 0 and 1 for none.",
        )


def pictures_for(model: nn.Module, settings: Settings) -> Pictures:
    model = unwrap(model)
    if timm_config(model):
        return TimmPictures(model, settings)
    takes = (getattr(model, "main_input_name", None), *forward_parameters(model))
    if (files := ModelFiles.of(model)) is not None:
        if "pixel_values" not in takes:
            raise InputError(f"{type_name(model)} takes no pictures.")
        if not files.is_local or files.find("preprocessor_config.json") or settings == Settings():
            return TransformersPictures(model, files, settings)
    if not (settings.mean or settings.sd or detector_transform(model)):
        _mention_normalisation(model)
    return Pictures(settings, _takes_grey(model, settings.size))
