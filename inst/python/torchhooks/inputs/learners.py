"""Items for a fastai Learner, which its own loaders prepare."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..hub.pictures import Settings, pictures_for
from ..modules.models import hookable_module
from ..utils.errors import ArgumentError, listing, warn
from ..utils.interrupts import checkpoint
from ..utils.nested import first_tensor
from ..utils.packages import require
from ..utils.rows import Rows
from ..utils.types import Input
from .batch import Batch
from .described import Images, as_images
from .files import UnreadableError, check_exist
from .images import ImageSource
from .loaders import LoaderSource
from .read_image import read_image
from .source import Source


def takes_pictures(learner: Any) -> bool:
    """Return whether the Learner reads pictures.

    Its first transforms tell, since an exported Learner has no items left.
    """
    transformed_lists = getattr(learner.dls.valid_ds, "tls", [None])
    return "PILBase.create" in repr(getattr(transformed_lists[0], "tfms", None))


def made_up_row(learner: Any) -> tuple[Input, ...]:
    """Return the arguments for one row of a Learner that has no data, such as an exported one."""
    table = learner.dls.train_ds
    if hasattr(table, "cont_names"):
        codes = torch.zeros(1, len(table.cat_names), dtype=torch.int64)
        return codes, torch.zeros(1, len(table.cont_names))
    steps = learner.dls.valid.after_item.fs if takes_pictures(learner) else ()
    if not any(hasattr(step, "size") for step in steps):
        raise ArgumentError("This Learner has no data left, so give an example or `input_size`.")
    return (as_images(np.zeros((64, 64, 3))),)


def in_learners_order(learner: Any, table: Any) -> Any:
    """Return the table with the Learner's columns first, in the Learner's order.

    pandas may serve columns in another order as a reversed view, which torch refuses.
    """
    x_names = getattr(learner.dls.train_ds, "x_names", ())
    first = [name for name in x_names if name in table.columns]
    return table[list(dict.fromkeys([*first, *table.columns]))] if first else table


def mention_new_levels(learner: Any, table: Any) -> None:
    """Warn of levels that the Learner was not trained on, which fastai takes as missing."""
    for column in getattr(learner.dls.train_ds, "cat_names", ()):
        trained_on = set(getattr(learner.dls.train_ds, "classes", {}).get(column, ()))
        levels = table[column].dropna().unique() if trained_on and column in table.columns else ()
        if new := [level for level in levels if level not in trained_on]:
            warn(
                "new_level",
                f"The Learner knows no {listing(new)} in column '{column}', and takes that as "
                "missing.",
            )


class _LearnerFiles(LoaderSource):
    """A source of picture files that the Learner reads itself.

    We read them first only in order to skip those that it cannot.
    """

    def __init__(self, learner: Any, paths: list[Path]) -> None:
        self.items = paths
        readable = next((path for path in paths if not _fault(path)), None)
        if readable is None:
            check_exist(paths, "image")
        # fastai looks at the first item while it makes a loader.
        loader = learner.dls.test_dl([readable or paths[0], *paths[1:]])
        for items in loader.dataset.tls:
            items.items[0] = paths[0]
        super().__init__(hookable_module(learner), loader)

    def faults(self, rows: Rows) -> dict[int, str]:
        return {row: why for row in rows if (why := _fault(self.items[row]))}

    def batches(self, batch_size: int | None, rows: Rows | None = None) -> Iterator[Batch]:
        kept = self.readable(self.all_rows() if rows is None else rows)
        return super().batches(batch_size, kept) if kept else iter(())

    def contents(self, files: bool = True) -> Iterator[bytes | memoryview]:
        return super().contents() if files else iter(())


def _fault(path: Path) -> str | None:
    """Return why a picture file cannot be read, or None if it can."""
    checkpoint()
    try:
        read_image(path)
    except UnreadableError as error:
        return str(error)
    return None


def _learner_source(learner: Any, items: list[Any]) -> Source:
    if isinstance(items[0], Path):
        return _LearnerFiles(learner, items)
    create = require("fastai.vision.core", "fastai").PILImage.create
    loader = learner.dls.test_dl([create(read_image(pixels)) for pixels in items])
    return LoaderSource(hookable_module(learner), loader)


def _normalisation(learner: Any) -> list[tuple[float, ...]]:
    """Return the mean and sd that the Learner normalises with, or 0 and 1 if it does not."""
    for step in learner.dls.valid.after_batch.fs:
        if all(isinstance(getattr(step, name, None), torch.Tensor) for name in ("mean", "std")):
            return [tuple(numbers.flatten().tolist()) for numbers in (step.mean, step.std)]
    return [(0.0,), (1.0,)]


def learner_images(learner: Any, images: Images) -> Source:
    """Return a source of pictures for a Learner, which prepares them unless there are settings.

    With any setting the pictures are ours to prepare, and the Learner's size, mean and sd are the
    defaults.
    """
    model, chosen = hookable_module(learner), images.settings
    source = _learner_source(learner, images.items)
    if chosen == Settings():
        source.names = images.names
        return source
    pixels = first_tensor(source.take([source.example_row]).args)
    mean, sd = _normalisation(learner)
    size = chosen.size or (None if pixels is None else tuple(pixels.shape[2:]))
    crop = True if chosen.crop is None else chosen.crop  # as fastai's Resize does
    settings = Settings(size, crop, chosen.mean or mean, chosen.sd or sd)
    return ImageSource(model, images, pictures_for(model, settings))
