"""`as_images`, `as_texts` and `as_sounds`: what an input is, before it meets a model."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..hub.pictures import Settings
from ..utils.errors import ArgumentError, InputError, check_count, position, shape_text
from ..utils.tensors import to_array
from .files import listed_files
from .read_image import checked_pixels
from .read_sound import checked_samples

_STRING = str | os.PathLike
_MOST_CHANNELS = 4


def as_strings(x: Any, name: str = "x") -> list[Any] | None:
    """None unless it is one string or path, or several."""
    if isinstance(x, _STRING):
        return [x]
    listed = isinstance(x, list | tuple) or getattr(getattr(x, "dtype", None), "kind", "f") in "OUT"
    if not listed or not isinstance(next(iter(x), None), _STRING):
        return None
    for index, item in enumerate(x):
        if not isinstance(item, _STRING):
            raise InputError(
                f"Item {position(index)} of `{name}` is {item!r}, but others are strings."
            )
    return list(x)


def names_of_rows(x: Any, given: Any = None) -> list[str] | None:
    """Those that are `given`, or else those of a table's index."""
    if given is not None and len(given):
        return list(map(str, given))
    index = getattr(x, "index", None)
    named = hasattr(index, "dtype") and np.asarray(index).dtype.kind in "OUT"
    return [str(name) for name in np.asarray(index)] if named else None


def _named(x: Any) -> tuple[Any, list[str] | None]:
    if isinstance(x, Mapping):
        return list(x.values()), [str(name) for name in x]
    return x, names_of_rows(x)


class Described:
    """Rows of one kind."""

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
    """Each item is a path, or [height, width, channel] in 8 bits."""

    kind = "images"
    settings = Settings()


class Sounds(Described):
    """Each item is a path, or the samples of one channel."""

    kind = "sounds"
    rate: int | None = None


class Texts(Described):
    kind = "texts"
    pair: list[str] | None = None
    decoder: list[str] | None = None
    max_length: int | None = None
    heeds_stated_limit = False


def _array(x: Any) -> np.ndarray:
    if hasattr(x, "getbands"):  # a Pillow image, whose numbers may be those of a palette
        return np.asarray(x.convert("RGBA"))
    return to_array(x) if isinstance(x, Tensor) else np.asarray(x)


def _pictures(x: Any) -> list[np.ndarray]:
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


def _numbers(value: Any, name: str, counts: tuple[int, ...]) -> tuple[float, ...] | None:
    if value is None:
        return None
    given = np.atleast_1d(value)
    if given.dtype.kind not in "iuf" or given.size not in counts or not np.isfinite(given).all():
        wanted = " or ".join(map(str, counts))
        raise ArgumentError(f"`{name}` must be {wanted} numbers, not {value!r}.")
    return tuple(given.ravel().tolist())


def _settings(size: Any, crop: Any, mean: Any, sd: Any) -> Settings:
    sides = _numbers(size, "size", (1, 2))
    if not (crop is None or isinstance(crop, bool) or _is_share(crop)):
        raise ArgumentError(f"`crop` must be true, false, or the share to keep, not {crop!r}.")
    means, sds = _numbers(mean, "mean", (1, 3)), _numbers(sd, "sd", (1, 3))
    if not all(0 <= m <= 1 for m in means or ()) or not all(0 < s <= 1 for s in sds or ()):
        raise ArgumentError(
            "`mean` and `sd` are for pixels from 0 to 1, and `sd` must be above 0. Divide those "
            "for pixels from 0 to 255 by 255."
        )
    whole = tuple(check_count(side, "size") for side in sides or ())
    return Settings(whole or None, crop, means, sds)


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 < float(value) <= 1


def as_images(
    x: Any, size: Any = None, crop: Any = None, mean: Any = None, sd: Any = None
) -> Images:
    """Pictures as the input of any vision model. Settings left None are the model's own.

    >>> model_input(resnet, as_images(photos, size=64, crop=False))["x"].shape
    torch.Size([4, 3, 64, 64])

    `x` is paths, a folder, or pixels [row, height, width, channel]; a mapping names the rows.
    `size` is a side, or height and width. `crop` is False for the whole picture, True for its
    middle, or the share of the shorter side to keep. `mean` and `sd` are for pixels from 0 to 1.
    """
    settings = _settings(size, crop, mean, sd)
    x, names = _named(x)
    if (paths := as_strings(x)) is not None:
        images = Images(*listed_files(paths, names, "image"))
    else:
        images = Images(checked_pixels(_pictures(x)), names)
    images.settings = settings
    return images


def as_sounds(x: Any, rate: Any = None) -> Sounds:
    """Sounds as a model's input, mixed to one channel and resampled to the model's rate.

    >>> as_sounds([torch.sin(torch.arange(16_000) / 6)], rate=16_000)
    <sounds: 1>

    `x` is paths, a folder, or a list of sample vectors from -1 to 1; a mapping names the rows.
    `rate` is the vectors' samples per second. For files it is needed only by a model that has no
    configuration, and is then the rate to resample to.
    """
    x, names = _named(x)
    if (paths := as_strings(x)) is not None:
        sounds = Sounds(*listed_files(paths, names, "sound"))
    else:
        if not isinstance(x, list | tuple) or (x and isinstance(x[0], numbers.Real)):
            if (one := _array(x)).ndim != 1:
                raise InputError(
                    f"An array of shape {shape_text(one.shape)} could be several sounds or the "
                    "channels of one. Give a list with a member for each sound."
                )
            x = [one]
        if rate is None:
            raise ArgumentError("Sample vectors need their `rate`, in samples per second.")
        sounds = Sounds([checked_samples(_array(own), row) for row, own in enumerate(x)], names)
    sounds.rate = None if rate is None else check_count(rate, "rate")
    return sounds


def _texts(x: Any, name: str) -> list[str] | None:
    texts = None if x is None else as_strings(x, name)
    if texts is None and (x is not None or name == "x"):
        raise InputError(f"`{name}` must be one or more texts, not {type(x).__name__}.")
    return texts and [os.fspath(text) for text in texts]


def as_texts(x: Any, pair: Any = None, decoder: Any = None, max_length: Any = None) -> Texts:
    """Texts, each with a second one as its `pair`, or with the `decoder`'s text.

    >>> as_texts("Where is Oslo?", pair=["In Norway.", "At noon."])
    <texts: 2>

    A single text serves all rows, and a table of two columns is texts and their pairs. By default
    `max_length` is the limit that a sentence-transformers folder states, or else the model's.
    """
    x, names = _named(x)
    if hasattr(x, "columns"):
        if pair is not None or len(x.columns) != 2:
            raise InputError("A table of texts must have two columns: the texts, and their pairs.")
        x, pair = x.iloc[:, 0], x.iloc[:, 1]
    given = {
        "x": _texts(x, "x"),
        "pair": _texts(pair, "pair"),
        "decoder": _texts(decoder, "decoder"),
    }
    rows = max(len(own) for own in given.values() if own)
    for name, own in given.items():
        if own and len(own) not in (1, rows):
            raise InputError(f"`{name}` has {len(own)} texts for {rows} rows.")
    first, second, decoded = (own and own * (rows // len(own)) for own in given.values())
    texts = Texts(first or [], names if names and len(names) == rows else None)
    texts.pair, texts.decoder, texts.heeds_stated_limit = second, decoded, True
    texts.max_length = None if max_length is None else check_count(max_length, "max_length")
    return texts
