"""Reading a sound as one channel of samples from -1 to 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import InputError, position, shape_text
from ..utils.packages import require
from .files import UnreadableError

_MOST_CHANNELS = 8
_LOUDEST = 16  # filters overshoot 1, but nothing nearly as far as unscaled whole numbers do


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = require("soundfile", "soundfile", "soxr")
    try:
        with soundfile.SoundFile(path) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise UnreadableError(
            f"Could not read '{path}' as a sound: {error.error_string} WAV, FLAC, OGG and MP3 work."
        ) from error


def seconds_of(item: Path | np.ndarray, rate: int | None) -> float:
    if not isinstance(item, Path):
        return len(item) / (rate or 1)
    with _opened(item) as file:
        return float(file.frames / file.samplerate)


def read_sound(path: Path, seconds: float | None) -> tuple[np.ndarray, int]:
    """Return a file's samples, of no more than its first `seconds`, and their rate."""
    with _opened(path) as file:
        frames = -1 if seconds is None else int(seconds * file.samplerate)
        samples, rate = file.read(frames, "float32", always_2d=True).mean(1), file.samplerate
    if not len(samples) or not np.isfinite(samples).all():
        raise UnreadableError(f"The sound '{path}' is empty, or has samples that are not numbers.")
    return samples, rate


def resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate:
        return samples
    return np.asarray(require("soxr", "soundfile", "soxr").resample(samples, rate, new_rate))


def checked_samples(samples: np.ndarray, row: int) -> np.ndarray:
    """Check a sound's samples, and return them as one channel of float32.

    They are a vector, or a matrix whose shorter side is the channels.
    """
    which = f"Sound {position(row)}"
    if samples.dtype.kind not in "iuf" or not samples.size:
        raise InputError(f"{which} must be a path or one or more numbers.")
    if samples.ndim > 2 or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise InputError(f"{which} has shape {shape_text(samples.shape)}, not [sample, channel].")
    scaled = (samples / 2**15 if samples.dtype == np.int16 else samples).astype(np.float32)
    peak = np.abs(scaled).max()
    if not peak <= _LOUDEST:  # NaN fails this too
        raise InputError(
            f"{which} reaches {peak:g}, but samples must be from -1 to 1. Divide those of a 16-bit "
            "recording by 32768."
        )
    return scaled.mean(int(np.argmin(scaled.shape))) if scaled.ndim == 2 else np.atleast_1d(scaled)
