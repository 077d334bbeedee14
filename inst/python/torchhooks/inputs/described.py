"""`as_images`, `as_texts` and `as_sounds`: what an input is, before it meets a model."""

import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..hub.pictures import Settings
from ..utils.errors import ArgumentError, InputError, check_count, position, shape_text
from ..utils.tensors import as_vector, to_array
from ..utils.types import ArrayLike, Input
from .files import listed_files
from .read_image import checked_pixels
from .read_sound import checked_samples

_STRING = str | os.PathLike
_STRING_KINDS = "OUT"  # NumPy's codes for objects and for its two types of string
_MOST_CHANNELS = 4


def as_strings(x: Input, name: str = "x") -> list[Any] | None:
    """Return `x` as a list if it is one or more strings or paths, and otherwise None."""
    if isinstance(x, _STRING):
        return [x]
    dtype_kind = getattr(getattr(x, "dtype", None), "kind", "f")
    listed = isinstance(x, list | tuple) or dtype_kind in _STRING_KINDS
    if not listed or not isinstance(next(iter(x), None), _STRING):
        return None
    for index, item in enumerate(x):
        if not isinstance(item, _STRING):
            raise InputError(
                f"Item {position(index)} of `{name}` is {item!r}, but others are strings."
            )
    return list(x)


def names_of_rows(x: Input, row_names: Sequence[object] | None = None) -> list[str] | None:
    """Return `row_names` as strings, or without any, the names in a table's index."""
    if row_names is not None and len(row_names):
        return list(map(str, row_names))
    index = getattr(x, "index", None)
    named = hasattr(index, "dtype") and np.asarray(index).dtype.kind in _STRING_KINDS
    return [str(name) for name in np.asarray(index)] if named else None


def check_name_count(names: list[str] | None, rows: int | None) -> None:
    """Refuse names that are not one for each row, if the number of rows is known."""
    if names and rows not in (None, len(names)):
        raise InputError(f"`x` has {rows} rows, but there are {len(names)} names.")


def matched_by_name(
    items: list[Any], names: list[str] | None, rows: list[str] | None, mismatch: str
) -> list[Any]:
    """Put `items` in the order of the `rows`, if their `names` are among those of the rows.

    If only some are, that is an error with the message `mismatch`.
    """
    if not (rows and names) or rows == names or set(rows).isdisjoint(names):
        return items
    if set(rows) != set(names) or len(set(names)) < len(names):
        raise InputError(mismatch)
    by_name = dict(zip(names, items, strict=True))
    return [by_name[row] for row in rows]


def items_and_names(x: Input) -> tuple[Any, list[str] | None]:
    """Return an input's rows, and the names that its keys or its index give them."""
    if isinstance(x, Mapping):
        return list(x.values()), [str(name) for name in x]
    return x, names_of_rows(x)


class Described:
    """An input whose rows are all of one stated kind, with their names if they have any."""

    kind = "rows"

    def __init__(self, items: list[Any], names: list[str] | None) -> None:
        if not items:
            raise InputError("`x` has no rows.")
        self.items, self.names = items, names

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        return f"<{self.kind}: {len(self)}>"


class Images(Described):
    """Pictures as a model's input, which `as_images` makes. `len()` counts them.

    Attributes:
        items: Each picture, as a path or as [height, width, channel] in 8 bits.
        names: The name of each row, or None.
        settings: The `size`, `crop`, `mean` and `sd` that were asked for.
    """

    kind = "images"
    settings = Settings()


class Sounds(Described):
    """Sounds as a model's input, which `as_sounds` makes. `len()` counts them.

    Attributes:
        items: Each sound, as a path or as the samples of one channel.
        names: The name of each row, or None.
        rate: The `rate` that was given, in samples per second, or None.
    """

    kind = "sounds"
    rate: int | None = None


class Texts(Described):
    """Texts as a model's input, which `as_texts` makes. `len()` counts them.

    Attributes:
        items: The text of each row.
        names: The name of each row, or None.
        pair: A second text for each row, or None.
        decoder: The text that an encoder-decoder is to produce for each row, or None.
        max_length: The number of tokens to which longer texts are cut, or None for the default
            limit.
    """

    kind = "texts"
    pair: list[str] | None = None
    decoder: list[str] | None = None
    max_length: int | None = None
    heeds_stated_limit = False  # whether a sentence-transformers folder's limit applies


def _array(x: ArrayLike) -> np.ndarray:
    if hasattr(x, "getbands"):  # a Pillow image, whose numbers may be those of a palette
        return np.asarray(x.convert("RGBA"))
    return to_array(x) if isinstance(x, Tensor) else np.asarray(x)


def _pictures(x: ArrayLike) -> list[np.ndarray]:
    """Split pixels into one array for each picture."""
    if isinstance(x, list | tuple):
        return [_array(picture) for picture in x]
    array = _array(x)
    is_one = array.ndim < 3 or (array.ndim == 3 and array.shape[2] <= _MOST_CHANNELS)
    if not is_one and array.ndim == len(array) == 3:
        raise InputError(
            "`x` could be three grey pictures, or one whose channels come first. Give a list of "
            "pictures, or move the channels last."
        )
    return [array] if is_one else list(array)


def _numbers(value: ArrayLike, name: str, counts: tuple[int, ...]) -> tuple[float, ...] | None:
    """Check that an argument is None or finite numbers, as many as one of `counts`."""
    if value is None:
        return None
    array = as_vector(value)
    if array.dtype.kind not in "iuf" or array.size not in counts or not np.isfinite(array).all():
        wanted = " or ".join(map(str, counts))
        raise ArgumentError(f"`{name}` must be {wanted} numbers, not {value!r}.")
    return tuple(array.ravel().tolist())


def _settings(
    size: int | Sequence[int] | None,
    crop: bool | float | None,
    mean: float | Sequence[float] | None,
    sd: float | Sequence[float] | None,
) -> Settings:
    sides = _numbers(size, "size", (1, 2))
    is_share = isinstance(crop, numbers.Real) and 0 < float(crop) <= 1
    if not (crop is None or isinstance(crop, bool) or is_share):
        raise ArgumentError(f"`crop` must be true, false, or the share to keep, not {crop!r}.")
    means, sds = _numbers(mean, "mean", (1, 3)), _numbers(sd, "sd", (1, 3))
    if not all(0 <= m <= 1 for m in means or ()) or not all(0 < s <= 1 for s in sds or ()):
        raise ArgumentError(
            "`mean` and `sd` are for pixels from 0 to 1, and `sd` must be above 0. Divide those "
            "for pixels from 0 to 255 by 255."
        )
    whole_sides = tuple(check_count(side, "size") for side in sides or ())
    return Settings(whole_sides or None, crop, means, sds)


def as_images(
    x: Input,
    size: int | Sequence[int] | None = None,
    crop: bool | float | None = None,
    mean: float | Sequence[float] | None = None,
    sd: float | Sequence[float] | None = None,
) -> Images:
    """Describe pictures as the input of any vision model.

    Settings left None are the model's own, and `model_input` shows what comes of them.

    Args:
        x: Paths, a folder, or pixels: one picture, a list of them, or an array of [row, height,
            width, channel]. Pixels are from 0 to 1, or whole numbers from 0 to 255. A mapping names
            the rows.
        size: The side of a square, or height and width. For a model that keeps each picture's
            proportions, one number is the shorter side.
        crop: False for the whole picture, True for its middle, or the share of the shorter side to
            keep.
        mean: What to subtract from pixels from 0 to 1: one number, or one for each of red, green
            and blue.
        sd: What to divide them by afterwards, in the same form.

    Returns:
        An input that can be the `x` of any function.

    >>> model_input(resnet, as_images(photos, size=64, crop=False))["x"].shape
    torch.Size([4, 3, 64, 64])
    """
    settings = _settings(size, crop, mean, sd)
    x, names = items_and_names(x)
    if (paths := as_strings(x)) is not None:
        images = Images(*listed_files(paths, names, "image"))
    else:
        images = Images(checked_pixels(_pictures(x)), names)
    images.settings = settings
    return images


def as_sounds(x: Input, rate: int | None = None) -> Sounds:
    """Describe sounds as a model's input, to be mixed to one channel and resampled to its rate.

    Args:
        x: Paths, a folder, or a list with a vector or a [sample, channel] matrix from -1 to 1 for
            each sound. A mapping names the rows.
        rate: The samples per second of vectors. For files it is needed only by a model that has no
            configuration, and is then the rate to resample to.

    Returns:
        An input that can be the `x` of any function.

    >>> as_sounds([torch.sin(torch.arange(16_000) / 6)], rate=16_000)
    <sounds: 1>
    """
    x, names = items_and_names(x)
    if (paths := as_strings(x)) is not None:
        sounds = Sounds(*listed_files(paths, names, "sound"))
    else:
        if not isinstance(x, list | tuple) or (x and isinstance(x[0], numbers.Real)):
            if (samples := _array(x)).ndim != 1:
                raise InputError(
                    f"An array of shape {shape_text(samples.shape)} could be several sounds or the "
                    "channels of one. Give a list with a member for each sound."
                )
            x = [samples]
        if rate is None:
            raise ArgumentError("Sample vectors need their `rate`, in samples per second.")
        sounds = Sounds([checked_samples(_array(sound), row) for row, sound in enumerate(x)], names)
    sounds.rate = None if rate is None else check_count(rate, "rate")
    return sounds


def _texts(x: Input, name: str) -> list[str] | None:
    texts = None if x is None else as_strings(x, name)
    if texts is None and (x is not None or name == "x"):
        raise InputError(f"`{name}` must be one or more texts, not {type(x).__name__}.")
    return None if texts is None else [os.fspath(text) for text in texts]


def as_texts(
    x: Input,
    pair: str | Sequence[str] | None = None,
    decoder: str | Sequence[str] | None = None,
    max_length: int | None = None,
) -> Texts:
    """Describe texts as a model's input, with any pairs or texts for the decoder.

    A single text as `x`, `pair` or `decoder` serves all rows.

    Args:
        x: One or more texts, or a table of two columns: the texts and their pairs. A mapping names
            the rows.
        pair: A second text for each row, as cross-encoders and entailment models take.
        decoder: The text that an encoder-decoder is to produce for each row. Each position of the
            decoder gets the tokens before the one that it predicts.
        max_length: The number of tokens to which longer texts are cut, with a warning. By default,
            the limit that a sentence-transformers folder states, or else the model's.

    Returns:
        An input that can be the `x` of any function.

    >>> as_texts("Where is Oslo?", pair=["In Norway.", "At noon."])
    <texts: 2>
    """
    x, names = items_and_names(x)
    if hasattr(x, "columns"):
        if pair is not None or len(x.columns) != 2:
            raise InputError("A table of texts must have two columns: the texts, and their pairs.")
        x, pair = x.iloc[:, 0], x.iloc[:, 1]
    columns = {
        "x": _texts(x, "x"),
        "pair": _texts(pair, "pair"),
        "decoder": _texts(decoder, "decoder"),
    }
    rows = max(len(column) for column in columns.values() if column)
    for name, column in columns.items():
        if column and len(column) not in (1, rows):
            raise InputError(f"`{name}` has {len(column)} texts for {rows} rows.")
    repeated = {name: column * (rows // len(column)) for name, column in columns.items() if column}
    texts = Texts(repeated["x"], names if names and len(names) == rows else None)
    texts.pair, texts.decoder = repeated.get("pair"), repeated.get("decoder")
    texts.heeds_stated_limit = True
    texts.max_length = None if max_length is None else check_count(max_length, "max_length")
    return texts
