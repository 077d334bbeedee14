"""What the axes of a layer's tensor hold, and what a module's type says of them."""

from functools import cache
from typing import NamedTuple

from torch import nn

from ..utils.nested import Path
from ..utils.private import Convolution

Names = tuple[str | None, ...]

_ON_MAPS = (
    *(nn.BatchNorm2d, nn.InstanceNorm2d, nn.MaxPool2d, nn.AvgPool2d),
    *(nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
)
_SPATIAL: dict[int, Names] = {1: (None,), 2: ("height", "width"), 3: (None, "height", "width")}


def says_batch_first(module: object) -> bool | None:
    """Return the `batch_first` of a module or of its attention, or None if it has none."""
    if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder):
        module = module.layers[0]
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        module = module.self_attn
    batch_first = vars(module).get("batch_first")
    return batch_first if isinstance(batch_first, bool) else None


def _is_state(module: nn.Module, path: Path) -> bool:
    return isinstance(module, nn.RNNBase) and path[:1] in ((1,), ("hx",))


def _is_pattern(module: nn.Module, path: Path) -> bool:
    return isinstance(module, nn.MultiheadAttention) and path == (1,)


def row_axis(module: nn.Module, path: Path, rank: int, sequence_first: bool) -> int:
    """Return the axis that holds the rows of the module's tensor at `path`, by torch's custom.

    Hidden states and attention weights ignore `batch_first`.
    """
    if _is_state(module, path):
        return 1
    if _is_pattern(module, path):
        return 0
    return 1 if sequence_first and rank >= 3 else 0


def rows_first(rank: int) -> Names:
    """Return the names of axes of which nothing is known but that the rows come first."""
    return ("row", *[None] * (rank - 1))[:rank]


def spatial_names(rank: int) -> Names:
    return _SPATIAL.get(rank, (None,) * rank)


def names_by_type(module: nn.Module, path: Path, rank: int) -> Names:
    """Return the names that a module's type gives to the axes of its main input or its output.

    "row" stands for whatever the module takes as its batch.
    """
    kind = type(module)
    if not kind.__module__.startswith("torch.nn."):  # a subclass may rearrange anything
        return (None,) * rank
    if isinstance(module, Convolution) and rank == len(module.kernel_size) + 2:
        return ("row", "channel", *spatial_names(rank - 2))
    if isinstance(module, _ON_MAPS) and rank == 4:
        return ("row", "channel", *spatial_names(2))
    if isinstance(module, nn.Linear) and rank == 2:
        return ("row", "feature")
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention) and rank == 3:
        if _is_state(module, path):
            return (None, "row", "feature")
        if _is_pattern(module, path):
            return ("row", "query", "key")
        if path in ((0,), ("input",), ("query",), ("key",), ("value",)):
            return (
                ("row", "token", "feature") if module.batch_first else ("token", "row", "feature")
            )
    return (None,) * rank


def detector_transform(model: nn.Module) -> nn.Module | None:
    """Return the transform of a torchvision detector, or None for any other model.

    Such detectors resize and normalise pictures themselves, and give a result for each.
    """
    transform = getattr(model, "transform", None)
    return (
        transform if isinstance(transform, nn.Module) and hasattr(transform, "min_size") else None
    )


AXIS_NAMES = ("row", "channel", "height", "width", "token", "feature", "head", "query", "key")
TOKEN_AXES = ("token", "query", "key")


class Axis(NamedTuple):
    """What one axis holds, and how its positions relate to the tokens of the input."""

    name: str | None = None
    sequence: Path | None = None  # the key in `Layout.sequences` whose padding it may have
    aligned: bool = True  # the sequence's mask says where that padding is
    own: bool = False  # a decoder's tokens, not the input's
    before: int = 0  # positions that the model added: prompts, class and register tokens
    after: int = 0
    extra: int = 0  # how much longer than the sequence it is, without any filling
    guessed: bool = False  # by its size in the dry run, so each batch must confirm it
    thinned: bool = False  # not aligned, but its positions are spread evenly over the sequence
    grid: tuple[int, int] | None = None  # of a picture's patches in the dry run


class Form(NamedTuple):
    """The axes of a tensor, and how the tensor lays them out.

    With `fold`, that axis of the tensor holds two of `axes`: the rows, and their tokens.
    """

    axes: tuple[Axis, ...]
    fold: int | None = None
    shared: bool = False  # it does not depend on the input
    traced: bool = False  # a dry run found the axes
    squeezed: bool = False  # the model dropped the axis of the rows, as it had just one

    @staticmethod
    @cache
    def named(names: Names) -> "Form":
        return Form(tuple(map(Axis, names)))

    @property
    def rank(self) -> int:
        return len(self.axes) - (self.fold is not None) - self.squeezed

    @property
    def row_axis(self) -> int | None:
        return next((place for place, axis in enumerate(self.axes) if axis.name == "row"), None)

    @property
    def names(self) -> Names:
        """Return the names of the axes that the tensor itself has, with None for a folded one."""
        names = tuple(a.name for a in self.axes if not (self.squeezed and a.name == "row"))
        if self.fold is None:
            return names
        return (*names[: self.fold], None, *names[self.fold + 2 :])
