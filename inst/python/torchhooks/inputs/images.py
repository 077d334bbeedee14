"""Pictures as input, decoded batch by batch."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..hub.framing import WHOLE
from ..hub.pictures import Pictures, pixels_in
from ..modules.call_stack import Arguments
from ..utils.errors import counted, position, shape_text
from ..utils.nested import tensors
from ..utils.tensors import to_tensor
from ..utils.types import ArrayLike, Input
from ..values.axes import detector_transform
from .described import Described, Images
from .read_image import read_image
from .rowwise import RowwiseSource

_PROBE_SHAPE = (240, 320)


def _numbers_text(numbers: tuple[float, ...]) -> str:
    return ", ".join(f"{n:.4g}" for n in (numbers if len(set(numbers)) > 1 else numbers[:1]))


class ImageSource(RowwiseSource):
    """A source of pictures from files or pixels, which `pictures` prepares for the model."""

    pictures: Pictures

    def __init__(self, model: nn.Module, images: Images, pictures: Pictures) -> None:
        super().__init__(model, images)
        self.pictures = pictures

    def image(self, row: int) -> Any:
        return read_image(self.items[row], self.pictures.grey)

    def prepared(self, item: Path | np.ndarray) -> Arguments:
        return self.pictures(read_image(item, self.pictures.grey))

    def preparation(self) -> Any:
        """Return the shapes, crop, mean and sd that a probe picture gets.

        They are measured, so that it does not matter whether a setting is the user's or the model's
        own.
        """
        pictures = self.pictures
        probe = read_image(np.zeros(_PROBE_SHAPE, np.uint8), pictures.grey)
        shapes = [tuple(tensor.shape) for tensor in tensors(pictures(probe))]
        box = [round(side * 50) for side in pictures.box(probe.size) or ()]
        return shapes, box, _numbers_text(pictures.mean), _numbers_text(pictures.sd)

    def steps(self) -> list[str]:
        pictures, first = self.pictures, self.image(0)
        colours = "grey" if pictures.grey else "RGB"
        steps = [f"Read {counted(len(self.items), 'picture')}, upright and in {colours}."]
        box, pixels = pictures.box(first.size), pixels_in(pictures(first))
        which = f"picture {position(0)}"
        if box == WHOLE:
            steps.append(f"Keep all of {which}.")
        elif box is not None:
            steps.append(
                f"Crop: {which} keeps {box.right - box.left:.0%} of its width and "
                f"{box.bottom - box.top:.0%} of its height."
            )
        if pixels is not None and pixels.shape[2:] != first.size[::-1]:
            before, after = shape_text(first.size[::-1]), shape_text(pixels.shape[2:])
            steps.append(f"Resize: {which} goes from {before} to {after} (height by width).")
        steps.append("Scale from 0 to 1.")
        if any(pictures.mean) or set(pictures.sd) != {1}:
            mean, sd = _numbers_text(pictures.mean), _numbers_text(pictures.sd)
            steps.append(f"Subtract the mean {mean}, and divide by the sd {sd}.")
        if pictures.changes_colours_further:
            steps.append("Reorder or rescale the channels further, as the model's processor does.")
        if detector_transform(self.model) is not None:
            steps.append("The model's layer 'transform' then resizes and normalises them itself.")
        return steps


def listed_pictures(model: nn.Module, x: Input) -> list[ArrayLike] | None:
    """Return the pictures if the model is a detector and `x` lists [channel, height, width].

    The list may be `x` itself, or the one argument in `x`.
    """
    if detector_transform(model) is None:
        return None
    members = list(x.values()) if isinstance(x, dict) else x
    if not isinstance(members, list | tuple):
        return None
    if len(members) == 1 and isinstance(members[0], list | tuple):
        members = members[0]
    return list(members) if all(getattr(member, "ndim", 0) == 3 for member in members) else None


class ListedSource(RowwiseSource):
    """A source of a detector's pictures, as arrays that may differ in size and are not prepared.

    A detector reads a stack of them as it does a list.
    """

    def __init__(self, model: nn.Module, pictures: list[ArrayLike]) -> None:
        super().__init__(model, Described([to_tensor(p).cpu() for p in pictures], None))

    def prepared(self, item: Tensor) -> Arguments:
        return (item[None] if item.is_floating_point() else item[None].float(),), {}
