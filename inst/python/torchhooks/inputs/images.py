"""Pictures as input, decoded batch by batch."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from ..hub.framing import WHOLE
from ..hub.pictures import Pictures, pixels_in
from ..modules.call_stack import Arguments
from ..utils.errors import counted, position, shape_text
from ..utils.nested import tensors
from ..utils.tensors import to_tensor
from ..values.axes import detector_transform
from .described import Described, Images
from .read_image import read_image
from .rowwise import RowwiseSource

_PROBE = (240, 320)


def _numbers(numbers: tuple[float, ...]) -> str:
    return ", ".join(f"{n:.4g}" for n in (numbers if len(set(numbers)) > 1 else numbers[:1]))


class ImageSource(RowwiseSource):
    pictures: Pictures

    def __init__(self, model: nn.Module, images: Images, pictures: Pictures) -> None:
        super().__init__(model, images, "image")
        self.pictures = pictures

    def image(self, row: int) -> Any:
        return read_image(self.items[row], self.pictures.grey)

    def prepared(self, item: Any) -> Arguments:
        return self.pictures(read_image(item, self.pictures.grey))

    def preparation(self) -> Any:
        """As measured, so that it does not matter whether a setting is given or the model's own."""
        pictures = self.pictures
        probe = read_image(np.zeros(_PROBE, np.uint8), pictures.grey)
        shapes = [tuple(tensor.shape) for tensor in tensors(pictures(probe))]
        box = [round(side * 50) for side in pictures.box(probe.size) or ()]
        return shapes, box, _numbers(pictures.mean), _numbers(pictures.sd)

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
            mean, sd = _numbers(pictures.mean), _numbers(pictures.sd)
            steps.append(f"Subtract the mean {mean}, and divide by the sd {sd}.")
        if detector_transform(self.model) is not None:
            steps.append("The model's layer 'transform' then resizes and normalises them itself.")
        return steps


def listed_pictures(model: nn.Module, x: Any) -> list[Any] | None:
    """A detector's list of [channel, height, width], alone or as its one argument."""
    if detector_transform(model) is None:
        return None
    members = list(x.values()) if isinstance(x, dict) else x
    if isinstance(members, list | tuple) and len(members) == 1:
        members = members[0] if isinstance(members[0], list | tuple) else members
    listed = isinstance(members, list | tuple) and all(getattr(m, "ndim", 0) == 3 for m in members)
    return list(members) if listed else None


class ListedSource(RowwiseSource):
    """Arrays of unequal size, as they are. A detector reads a stack of them as it does a list."""

    def __init__(self, model: nn.Module, pictures: list[Any]) -> None:
        super().__init__(model, Described([to_tensor(p).cpu() for p in pictures], None), "image")

    def prepared(self, item: Tensor) -> Arguments:
        return (item[None] if item.is_floating_point() else item[None].float(),), {}
