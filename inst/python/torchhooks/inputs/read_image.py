"""Reading a picture as a viewer shows it: upright, 8 bits deep, on white where transparent."""

import io
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ..utils.errors import InputError, position, shape_text
from ..utils.packages import require
from .files import UnreadableError

_ORIENTATION, _BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 274, 258, 262, 339  # tags of TIFF and EXIF
_WHITE_IS_ZERO, _UNSIGNED = 0, 1
_TURNS = {
    **{2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"},
    **{6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"},
}


def _pillow() -> ModuleType:
    return require("PIL.Image", "pillow")


def _white(image: Any) -> float:
    """Return the value that stands for white in a grey picture of more than 8 bits."""
    if image.mode == "F":
        return 1.0
    tags = getattr(image, "tag_v2", {})
    bits = np.ravel(tags.get(_BITS, 16))[0]
    kind = np.ravel(tags.get(_SAMPLE_FORMAT, _UNSIGNED))[0]
    if bits > 16 or kind != _UNSIGNED:
        signed = "" if kind == _UNSIGNED else "signed "
        raise ValueError(
            f"it holds {signed}{bits}-bit whole numbers, so black and white are unknown. Scale it "
            "yourself and pass its pixels"
        )
    return float(2 ** int(bits) - 1)


def _in_eight_bits(image: Any) -> Any:
    """Scale a deeper grey picture to 8 bits, where Pillow's convert() would clip it at 255."""
    values, white = np.asarray(image), _white(image)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"it has values outside 0 to {white:g}, so black and white are unknown. Scale it "
            "yourself and pass its pixels"
        )
    levels = np.rint(values * (255 / white)).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 255 - levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return _pillow().fromarray(levels)


def _deep_colour_on_white(image: Any, data: bytes) -> Any:
    """Make the transparent colour of a 16-bit colour PNG white.

    Pillow keeps only the pixels' high bytes, but the transparent colour has the low ones too, so
    the file is decoded again for those.
    """
    low_bytes = _pillow().open(io.BytesIO(data))
    low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
    levels = np.array(image)
    values = levels.astype(np.uint16) << 8 | np.asarray(low_bytes)
    levels[(values == image.info["transparency"]).all(2)] = 255
    return _pillow().fromarray(levels)


def _decoded(data: bytes) -> Any:
    # Decode from memory, as Pillow memory-maps an uncompressed file and then does not turn it.
    image = _pillow().open(io.BytesIO(data))
    is_deep_colour = image.format == "PNG" and image.tile[0].args == "RGB;16B"
    image.load()
    # Avoid exif_transpose(), which writes all the other tags again and fails on a mistyped one.
    turn = _TURNS.get(image.getexif().get(_ORIENTATION))
    if image.mode[0] in "IF":  # integers or floats of more than 8 bits
        image = _in_eight_bits(image)
    elif is_deep_colour and "transparency" in image.info:
        image = _deep_colour_on_white(image, data)
    return image if turn is None else image.transpose(_pillow().Transpose[turn])


def read_image(item: Path | np.ndarray, grey: bool = False) -> Any:
    """Return a grey or RGB Pillow image from a file, or from pixels that `checked_pixels` gave."""
    pillow = _pillow()
    try:
        image = _decoded(item.read_bytes()) if isinstance(item, Path) else pillow.fromarray(item)
    except pillow.UnidentifiedImageError as error:
        raise UnreadableError(
            f"Could not read '{item}' as an image: it is damaged, or of a kind that Pillow does "
            "not know."
        ) from error
    except Exception as error:  # Pillow's decoders fail on damaged files with errors of any type
        raise UnreadableError(f"Could not read '{item}' as an image: {error}.") from error
    if image.has_transparency_data:
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert("L" if grey else "RGB")


def _check_picture(pixels: np.ndarray, row: int) -> None:
    which = f"Picture {position(row)}"
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"{which} must be a path or an array of numbers.")
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.shape[2:] > (4,):
        raise InputError(
            f"{which} has shape {shape_text(pixels.shape)}, not [height, width] or [height, width, "
            "channel] with up to 4 channels. If the channels come first, move them last."
        )
    low, high = pixels.min(), pixels.max()
    if not (0 <= low <= high <= 1 or (0 <= low <= high <= 255 and not (pixels % 1).any())):
        raise InputError(
            f"{which} has values from {low:g} to {high:g}. Pixels must be from 0 to 1, or whole "
            "numbers from 0 to 255. What is already normalised goes in as a plain array."
        )


def checked_pixels(pictures: list[np.ndarray]) -> list[np.ndarray]:
    """Check the pictures, and return them in 8 bits.

    A picture that holds only 0 and 1 is taken to be on the scale of the others.
    """
    for row, pixels in enumerate(pictures):
        _check_picture(pixels, row)
    any_to_255 = any(pixels.max() > 1 for pixels in pictures)

    def levels(pixels: np.ndarray) -> np.ndarray:
        to_255 = pixels.dtype == np.uint8 or (any_to_255 and not (pixels % 1).any())
        scaled = pixels if to_255 else np.rint(pixels * 255.0)
        if pixels.shape[2:] == (1,):
            scaled = scaled[..., 0]
        return np.array(scaled, np.uint8, order="C")

    return [levels(pixels) for pixels in pictures]
