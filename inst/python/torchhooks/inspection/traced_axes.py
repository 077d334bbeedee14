"""Reading the axes of a tensor from the labels that it had in a dry run."""

from typing import NamedTuple

from ..utils.nested import Path
from ..values.axes import Axis, Form
from .memory_labels import Parts, as_one, is_lost, names_in

_USUAL = (("row", "feature"), ("row", "channel", "height", "width"))


class Sizes(NamedTuple):
    """The number of rows in a dry run's input, and the length of each of its sequences."""

    rows: int | None
    lengths: dict[Path, int]


def _axis(parts: Parts, size: int, sample: Sizes) -> Axis:
    if not parts:
        return Axis()
    part = as_one(parts, size)
    dimension = part.dimension
    if dimension.name == "row":
        return Axis("row" if size == sample.rows else None)
    if is_lost(parts):
        fitting = [name for name, length in sample.lengths.items() if length == size]
        return Axis("token", fitting[0], guessed=True) if fitting else Axis()
    extra = 0 if dimension.sequence is None else size - sample.lengths[dimension.sequence]
    added = (part.before, part.after) if dimension.name == "token" else (0, 0)
    axis = Axis(
        dimension.name, dimension.sequence, dimension.aligned, dimension.of_decoder, *added, extra
    )
    return axis._replace(thinned=dimension.thinned and not any(added), grid=dimension.grid)


def _is_fold(parts: Parts) -> bool:
    """Return whether an axis holds the rows and one more dimension, or rows, height and width."""
    names = names_in(parts)
    if any(part.dimension.whole and part.dimension.name for part in parts):
        return False  # windows
    return ("row" in names and len(names) == 2) or names == ("row", "height", "width")


def _in_context(names: list[str | None], has_size_one: list[bool]) -> list[str | None]:
    """Fill in the names that follow from the others.

    An axis of size one has no dimension to follow, so only the others can name it.
    """
    unit_axis = next((i for i, name in enumerate(names) if name in ("feature", "channel")), None)
    if "height" in names or "width" in names:
        if unit_axis is not None:
            names[unit_axis] = "channel"
    elif unit_axis == len(names) - 1 and "token" in names:
        names[unit_axis] = "feature"
    tokens = [place for place, name in enumerate(names) if name == "token"]
    if len(tokens) == 2:
        names[tokens[0]], names[tokens[1]] = "query", "key"
        if names == ["row", None, "query", "key"]:
            names[1] = "head"
    filled = [
        name or ("1" if is_one else "") for name, is_one in zip(names, has_size_one, strict=True)
    ]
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
    """Return a tensor's form from its labels in a dry run, or None if they contradict its sizes."""
    form_axes: list[Axis] = []
    has_size_one: list[bool] = []
    fold = None
    for parts, size in zip(axes, shape, strict=True):
        pieces = [(parts, size)]
        if fold is None and _is_fold(parts):
            fold = len(form_axes)
            pieces = [(parts[:1], parts[0].size), (parts[1:], size // parts[0].size)]
        form_axes += [_axis(*piece, sample) for piece in pieces]
        has_size_one += [length == 1 for _, length in pieces]
    names = [axis.name for axis in form_axes]
    if "row" not in names and shape[:1] == (sample.rows,):
        if not is_lost(axes[0]):
            return None  # the labels and the sizes disagree, so neither is evidence
        names[0] = "row"
        form_axes[0] = Axis(guessed=any(part.dimension.whole for part in axes[0]))
    named = zip(form_axes, _in_context(names, has_size_one), strict=True)
    return Form(tuple(axis._replace(name=name) for axis, name in named), fold, not derived, True)
