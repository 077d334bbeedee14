"""Items for a fastai Learner, which its own loaders prepare."""

from typing import Any

import torch

from ..core.models import hookable_module
from ..core.nested import first_tensor
from ..core.packages import require
from ..hub.pictures import Settings, pictures_for
from .batch import Source
from .described import Images
from .files import check_exist
from .images import ImageSource
from .loaders import LoaderSource
from .read_image import read_image


def takes_pictures(learner: Any) -> bool:
    return hasattr(learner.dls.train_ds[0][0], "getbands")


def _normalisation(learner: Any) -> list[tuple[float, ...]]:
    for step in learner.dls.valid.after_batch.fs:
        if all(isinstance(getattr(step, name, None), torch.Tensor) for name in ("mean", "std")):
            return [tuple(numbers.flatten().tolist()) for numbers in (step.mean, step.std)]
    return [(0.0,), (1.0,)]


def learner_images(learner: Any, images: Images) -> Source:
    """With any setting the pictures are ours to prepare, and the Learner's are the defaults."""
    model, given = hookable_module(learner), images.settings
    check_exist(images.items, "image")
    create = require("fastai.vision.core", "fastai").PILImage.create
    chosen = images.items if given == Settings() else images.items[:1]
    items = [create(read_image(item)) if hasattr(item, "ndim") else item for item in chosen]
    own: Source = LoaderSource(model, learner.dls.test_dl(items))
    if given == Settings():
        own.names = images.names
        return own
    pixels, (mean, sd) = first_tensor(own.take(range(1)).args), _normalisation(learner)
    size = given.size or (None if pixels is None else tuple(pixels.shape[2:]))
    crop = True if given.crop is None else given.crop  # as fastai's Resize does
    settings = Settings(size, crop, given.mean or mean, given.sd or sd)
    return ImageSource(model, images, pictures_for(model, settings))
