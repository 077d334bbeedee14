"""Preparing a picture as a model's configuration says, except where the user overrides it."""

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
from ..utils.types import ArrayLike, Nested
from ..values.axes import detector_transform
from .config import configured_image_size, main_input, timm_config, transformers_config
from .files import ModelFiles
from .framing import BILINEAR, WHOLE, Box, framed, measured_box
from .torchvision_models import weights_of

_PROBE_SIZE = (640, 480)
_RESAMPLING = {"NEAREST": 0, "BILINEAR": BILINEAR, "BICUBIC": 3}  # Pillow's numbers


class Settings(NamedTuple):
    """The user's choices for preparing pictures. Those that are None are left to the model."""

    size: tuple[int, ...] | None = None  # one side, or height and width
    crop: bool | float | None = None  # the share of the shorter side that is kept
    mean: tuple[float, ...] | None = None
    sd: tuple[float, ...] | None = None


def _by_channel(numbers: ArrayLike, grey: bool) -> tuple[float, ...]:
    listed = tuple(float(number) for number in np.atleast_1d(numbers))
    return (sum(listed) / len(listed),) if grey else listed


def pixels_in(arguments: Nested) -> Tensor | None:
    """Return the first tensor with four axes among a model's arguments, if any."""
    return next((tensor for tensor in tensors(arguments) if tensor.ndim == 4), None)


class Pictures:
    """The preprocessing of pictures for a model that has no configuration.

    Pixels are scaled from 0 to 1, and otherwise changed only as `settings` ask. Subclasses follow a
    library's configuration instead.
    """

    resample = BILINEAR
    _default_mean: ArrayLike = 0.0
    _default_sd: ArrayLike = 1.0

    def __init__(self, settings: Settings, grey: bool) -> None:
        self.settings, self.grey = settings, grey
        for name, numbers in (("mean", settings.mean), ("sd", settings.sd)):
            if grey and numbers is not None and len(set(numbers)) > 1:
                raise ArgumentError(f"The model takes grey pictures, so `{name}` is one number.")

    @property
    def mean(self) -> tuple[float, ...]:
        return _by_channel(self.settings.mean or self._default_mean, self.grey)

    @property
    def sd(self) -> tuple[float, ...]:
        return _by_channel(self.settings.sd or self._default_sd, self.grey)

    @property
    def changes_colours_further(self) -> bool:
        """Return whether more is done to the colours than `mean` and `sd` say."""
        return False

    def _framed(self, image: Any) -> Any:
        return framed(image, self.settings.size, float(self.settings.crop or 0), self.resample)

    def __call__(self, image: Any) -> Arguments:
        """Return the model's arguments for a batch of this one picture."""
        image = self._framed(image)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
        mean, sd = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.sd))
        normalised = (pixels / 255 - mean) / sd
        return (normalised[None],), {}

    def box(self, size: tuple[int, int]) -> Box | None:
        """Return the part that the model gets of a picture of this width and height."""
        return measured_box(lambda image: pixels_in(self(image)), size, self.grey)

    def viewable(self, pixels: Tensor) -> Tensor:
        """Undo the normalisation, and return pixels from 0 to 1."""
        mean, sd = (torch.tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.sd))
        return (pixels * sd + mean).clamp(0, 1)


def _takes_grey(model: nn.Module, size: Sequence[int] | None = None) -> bool:
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)
    if isinstance(first, nn.Linear):
        return size is not None and first.in_features == size[0] * size[-1]
    return first is not None and first.in_channels == 1


class TimmPictures(Pictures):
    """The preprocessing of pictures by the transform that timm makes for a model."""

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__(settings, _takes_grey(model))
        data = require("timm.data", "timm")
        config = data.resolve_model_data_config(model)
        self._default_mean, self._default_sd = config["mean"], config["std"]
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


class TorchvisionPictures(Pictures):
    """The preprocessing that goes with the weights of a torchvision classifier or segmenter."""

    def __init__(self, model: nn.Module, preset: Any, settings: Settings) -> None:
        super().__init__(settings, _takes_grey(model))
        self._default_mean, self._default_sd = preset.mean, preset.std
        self.resample = _RESAMPLING[preset.interpolation.name]
        self._side, self._crop = preset.resize_size[0], getattr(preset, "crop_size", None)

    def _framed(self, image: Any) -> Any:
        size, crop = self.settings.size, self.settings.crop
        if self._crop is None:  # a segmenter keeps each picture's proportions
            return framed(image, size or (self._side,), float(crop or 0), self.resample, True)
        side = self._crop[0]
        share = side / (self._side + 0.01) if crop is None or crop is True else float(crop)
        return framed(image, size or (side,), share, self.resample)


def _torchvision_preset(model: nn.Module) -> Any:
    """Return the transform of a torchvision model's weights, if it resizes single pictures."""
    preset = (weights := weights_of(model)) and weights.transforms()
    return (
        preset if type(preset).__name__ in ("ImageClassification", "SemanticSegmentation") else None
    )


_processors: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


class TransformersPictures(Pictures):
    """The preprocessing of pictures by a transformers model's image processor.

    Processors differ in how they read a size, so for another `size` or `crop` we resize and crop
    first, and turn those steps of the processor off.
    """

    def __init__(self, model: nn.Module, files: ModelFiles, settings: Settings) -> None:
        require("torchvision", "torchvision", "pillow")
        if model not in _processors:
            _processors[model] = files.preprocessing("AutoImageProcessor")
        self._processor = processor = _processors[model]
        super().__init__(settings, getattr(transformers_config(model), "num_channels", 3) == 1)
        self.resample = getattr(processor, "resample", BILINEAR)
        if getattr(processor, "do_normalize", False):
            self._default_mean, self._default_sd = processor.image_mean, processor.image_std
        self._options: dict[str, Any] = {"return_tensors": "pt"}
        if settings.mean or settings.sd:
            channels = 1 if self.grey else 3
            mean, sd = np.resize(self.mean, channels), np.resize(self.sd, channels)
            self._options.update(do_normalize=True, image_mean=mean.tolist(), image_std=sd.tolist())
        stretches = settings.size and "interpolate_pos_encoding" in forward_parameters(model)
        self._extra_arguments = {"interpolate_pos_encoding": True} if stretches else {}

    def _default_pixels(self, image: Any) -> Tensor | None:
        return pixels_in(dict(self._processor(images=[image], **self._options)))

    @cached_property
    def _colours(self) -> tuple[Tensor, Tensor] | None:
        """Return what black becomes, and what each primary colour adds, by measuring them.

        Some processors also reverse the channels, or scale them twice.
        """
        mode, channels = ("L", 1) if self.grey else ("RGB", 3)
        middles = []
        for colour in [(0,) * channels, *map(tuple, 255 * np.eye(channels, dtype=int))]:
            pixels = self._default_pixels(require("PIL.Image").new(mode, (64, 64), colour))
            if pixels is None or pixels.shape[1] != channels:
                return None
            middles.append(pixels[0, :, pixels.shape[2] // 2, pixels.shape[3] // 2].float())
        added = (torch.stack(middles[1:]) - middles[0]).T
        return (middles[0], added) if added.det() else None  # or else the middle is padding

    @property
    def changes_colours_further(self) -> bool:
        stated = torch.diag(1 / torch.tensor(self.sd).expand(1 if self.grey else 3))
        return self._colours is not None and not torch.allclose(
            self._colours[1], stated, 1e-3, 1e-3
        )

    def viewable(self, pixels: Tensor) -> Tensor:
        if self._colours is None or not self.changes_colours_further:
            return super().viewable(pixels)
        black, added = (part.to(pixels) for part in self._colours)
        return ((pixels.movedim(-3, -1) - black) @ added.inverse().T).movedim(-1, -3).clamp(0, 1)

    def _default_size(self, size: tuple[int, int]) -> tuple[int, ...]:
        pixels = self._default_pixels(require("PIL.Image").new("L" if self.grey else "RGB", size))
        if pixels is None:
            raise InputError("This model takes pictures in tiles, so it has no `size` or `crop`.")
        return tuple(pixels.shape[2:])

    @cached_property
    def _framing(self) -> tuple[tuple[int, ...], float] | None:
        """Return the size and the share that is kept, or None if they are the processor's own."""
        size, crop = self.settings.size, self.settings.crop
        if size is None and crop is None:
            return None
        default_size = self._default_size(_PROBE_SIZE)
        box = measured_box(self._default_pixels, _PROBE_SIZE, self.grey)
        default_share = 0.0 if box is None or box == WHOLE else round(box.bottom - box.top, 3)
        if crop is None:
            share = default_share
        elif crop is True:
            share = default_share or 1.0
        else:
            share = float(crop)
        if size is None and share == default_share:
            return None
        if default_size == self._default_size(_PROBE_SIZE[::-1]):  # the same for any picture
            size = (size[0], size[-1]) if size else default_size
        size = size or (min(default_size),)  # one side, as it keeps each picture's proportions
        if share and share == default_share:  # it was measured, so the nearest whole pixel is meant
            share = min(size) / (round(min(size) / share) + 0.01)
        return size, share

    def __call__(self, image: Any) -> Arguments:
        options = self._options
        if self._framing is not None:
            image = framed(image, *self._framing, self.resample, keep_proportions=True)
            steps = ("do_resize", "do_center_crop")
            turned_off = {step: False for step in steps if getattr(self._processor, step, None)}
            options = options | turned_off
        kwargs = dict(self._processor(images=[image], **options))
        pixels = pixels_in(kwargs)
        if self._framing and pixels is not None and pixels.shape[2:] != image.size[::-1]:
            raise InputError(
                f"This model's processor insists on a size of {shape_text(pixels.shape[2:])}."
            )
        return (), kwargs | self._extra_arguments


def has_configuration(model: nn.Module) -> bool:
    """Return whether the model says how its pictures are prepared, or prepares them itself."""
    model = unwrap(model)
    takes_pixels = main_input(model) == "pixel_values"
    if timm_config(model) or detector_transform(model) or _torchvision_preset(model):
        return True
    return takes_pixels and ModelFiles.of(model) is not None


def _mention_normalisation(model: nn.Module) -> None:
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    if libraries := sorted(packages & {"torchvision", "timm", "transformers"}):
        warn(
            "normalisation",
            f"{type_name(model)} does not say how to normalise pictures, so it gets them from 0 to "
            f"1. Pretrained layers from {libraries[0]} mostly expect ImageNet's `mean` of 0.485, "
            "0.456, 0.406 and `sd` of 0.229, 0.224, 0.225. Give both, or 0 and 1 for none.",
        )


def pictures_for(model: nn.Module, settings: Settings) -> Pictures:
    """Choose the preprocessing of pictures for a model: its library's, or the plain one."""
    model = unwrap(model)
    if timm_config(model):
        return TimmPictures(model, settings)
    if (preset := _torchvision_preset(model)) is not None:
        return TorchvisionPictures(model, preset, settings)
    argument_names = (main_input(model), *forward_parameters(model))
    if (files := ModelFiles.of(model)) is not None:
        if "pixel_values" not in argument_names:
            raise InputError(f"{type_name(model)} takes no pictures.")
        if not files.is_local or files.find("preprocessor_config.json") or settings == Settings():
            return TransformersPictures(model, files, settings)
    if not (settings.mean or settings.sd or detector_transform(model)):
        _mention_normalisation(model)
    return Pictures(settings, _takes_grey(model, settings.size))
