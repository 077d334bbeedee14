"""`Form`: what the axes of a layer's tensor mean, in a batch of any size."""

from functools import cache
from typing import NamedTuple

from ..core.nested import Path
from .declared import Names
from .strands import Parts, as_one, is_lost, names_in

AXIS_NAMES = ("row", "channel", "height", "width", "token", "feature", "head", "query", "key")
TOKEN_AXES = ("token", "query", "key")
_USUAL = (("row", "feature"), ("row", "channel", "height", "width"))


class Axis(NamedTuple):
    name: str | None = None
    sequence: Path | None = None  # the layout's, whose padding it may have
    aligned: bool = True  # so that the sequence's mask says where that padding is
    own: bool = False  # a decoder's tokens, not the input's
    before: int = 0  # positions that the model added: prompts, class and register tokens
    after: int = 0
    extra: int = 0  # how much longer than the sequence it is, without any filling
    guessed: bool = False  # by its size in the dry run, so each batch must confirm it
    thinned: bool = False  # not aligned, but its positions are spread evenly over the sequence
    grid: tuple[int, int] | None = None  # of a picture's patches in the dry run


class Form(NamedTuple):
    """With `fold`, that axis of the tensor holds two of `axes`: the rows, and their tokens."""

    axes: tuple[Axis, ...]
    fold: int | None = None
    shared: bool = False  # it does not depend on the input
    traced: bool = False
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
        """Of the tensor's own axes."""
        names = tuple(a.name for a in self.axes if not (self.squeezed and a.name == "row"))
        if self.fold is None:
            return names
        return (*names[: self.fold], None, *names[self.fold + 2 :])


class Sizes(NamedTuple):
    """Of a dry run's input."""

    rows: int | None
    lengths: dict[Path, int]


def _axis(parts: Parts, size: int, sample: Sizes) -> Axis:
    if not parts:
        return Axis()
    part = as_one(parts, size)
    strand = part.strand
    if strand.name == "row":
        return Axis("row" if size == sample.rows else None)
    if is_lost(parts):
        fitting = [name for name, length in sample.lengths.items() if length == size]
        return Axis("token", fitting[0], guessed=True) if fitting else Axis()
    extra = 0 if strand.sequence is None else size - sample.lengths[strand.sequence]
    added = (part.before, part.after) if strand.name == "token" else (0, 0)
    axis = Axis(strand.name, strand.sequence, strand.aligned, strand.own, *added, extra)
    return axis._replace(thinned=strand.thinned and not any(added), grid=strand.grid)


def _is_fold(parts: Parts) -> bool:
    """Rows and one more strand in one axis, or a picture's sides after the rows."""
    names = names_in(parts)
    if any(part.strand.whole and part.strand.name for part in parts):
        return False  # windows
    return ("row" in names and len(names) == 2) or names == ("row", "height", "width")


def _in_context(names: list[str | None], single: list[bool]) -> list[str | None]:
    """Names that follow from the others. An axis of size one has no strand to follow."""
    unit = next((i for i, name in enumerate(names) if name in ("feature", "channel")), None)
    if "height" in names or "width" in names:
        if unit is not None:
            names[unit] = "channel"
    elif unit == len(names) - 1 and "token" in names:
        names[unit] = "feature"
    tokens = [place for place, name in enumerate(names) if name == "token"]
    if len(tokens) == 2:
        names[tokens[0]], names[tokens[1]] = "query", "key"
        if names == ["row", None, "query", "key"]:
            names[1] = "head"
    filled = [name or "1" * one for name, one in zip(names, single, strict=True)]
    for usual in _USUAL:
        if len(usual) == len(names) and all(
            n in (u, "1") for n, u in zip(filled, usual, strict=True)
        ):
            return list(usual)
    if filled == ["row", "token", "1"]:
        names[2] = "feature"
    return names


def traced_form(
    axes: list[Parts], shape: tuple[int, ...], derived: bool, sample: Sizes
) -> Form | None:
    """From the labels that a tensor had in a dry run."""
    found: list[Axis] = []
    single: list[bool] = []
    fold = None
    for parts, size in zip(axes, shape, strict=True):
        pieces = [(parts, size)]
        if fold is None and _is_fold(parts):
            fold, rest = len(found), size // parts[0].size
            pieces = [(parts[:1], parts[0].size), (parts[1:], rest)]
        found += [_axis(*piece, sample) for piece in pieces]
        single += [length == 1 for _, length in pieces]
    names = [axis.name for axis in found]
    if "row" not in names and shape[:1] == (sample.rows,):
        if not is_lost(axes[0]):
            return None  # the labels and the sizes disagree, so neither is evidence
        names[0], found[0] = "row", Axis(guessed=any(part.strand.whole for part in axes[0]))
    named = zip(found, _in_context(names, single), strict=True)
    return Form(tuple(axis._replace(name=name) for axis, name in named), fold, not derived, True)
