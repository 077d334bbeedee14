"""Sounds as input, decoded batch by batch."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..hub.feature_extractor import speech_of
from ..inspection.watching import runs
from ..modules.call_stack import Arguments, CallArguments
from ..modules.models import type_name
from ..utils.errors import ArgumentError, counted, warn
from ..utils.interrupts import checkpoint
from ..values.layout import Layout
from .described import Sounds
from .files import UnreadableError
from .read_sound import read_sound, resampled, seconds_of
from .rowwise import RowwiseSource


class SoundSource(RowwiseSource):
    """A source of sounds from files or samples, resampled to the model's rate.

    A model without a configuration gets [row, sample], or if it needs that, [row, 1, sample].
    """

    file_kind = "sound"

    def __init__(self, model: nn.Module, sounds: Sounds) -> None:
        super().__init__(model, sounds)
        self._speech, self._stated_rate = speech_of(model), sounds.rate
        self.rate = self._wanted_rate()
        self._window = self._speech.window if self._speech else None
        self._has_channel = False  # _takes_matrix() prepares a row, which reads this
        self._has_channel = self._speech is None and not self._takes_matrix()
        self._latest = {}  # forget that row, which may lack the channel axis
        if self._speech is not None:
            self._speech.mention_filling()

    def check_files(self) -> None:
        super().check_files()
        if self._window:
            self._mention_long(self._window / self.rate)

    def _wanted_rate(self) -> int:
        model_rate = self._speech.rate if self._speech else None
        differs = self._stated_rate not in (None, model_rate)
        if model_rate and differs and isinstance(self.items[0], Path):
            raise ArgumentError(
                f"Files state their own rate, and the model takes {model_rate} Hz. "
                "Leave out `rate`."
            )
        rate = model_rate or self._stated_rate
        if rate is None:
            raise ArgumentError(
                f"{type_name(self.model)} does not say which rate it takes. Give it as `rate`."
            )
        return rate

    def _takes_matrix(self) -> bool:
        """Return whether the model gets [row, sample], rather than [row, 1, sample]."""
        two_rows = self.arguments([self.example_row] * 2)[0][0]
        forms = (
            Layout(CallArguments(self.model, (rows,), {})) for rows in (two_rows, two_rows[:, None])
        )
        # Only a model that takes the second form has shown that it needs it.
        return runs(next(forms)) or not runs(next(forms))

    def _mention_long(self, seconds: float) -> None:
        count = 0
        for item in self.items:
            checkpoint()
            with nullcontext() if self.skipped is None else suppress(UnreadableError):
                if seconds_of(item, self._stated_rate) > seconds:
                    count += 1
        if count:
            warn(
                "truncated",
                f"{count} of {len(self.items)} sounds were longer than the model's {seconds:g} "
                "seconds and were truncated.",
            )

    def samples(self, item: Path | np.ndarray) -> np.ndarray:
        """Return a sound's samples at the model's rate, cut to its window if it has one."""
        if isinstance(item, Path):
            # Read a second more than the window, as resampling looks ahead.
            seconds = self._window / self.rate + 1 if self._window else None
            samples, rate = read_sound(item, seconds)
        else:
            samples, rate = item, self._stated_rate or self.rate
        return resampled(samples, rate, self.rate)[: self._window]

    def prepared(self, item: Path | np.ndarray) -> Arguments:
        if self._speech is not None:
            return self._speech(self.samples(item))
        row = torch.from_numpy(self.samples(item))[None]
        return (row[None] if self._has_channel else row,), {}

    def silence(self) -> dict[str, Any]:
        """Return the named arguments for silence, if their size is the same for any sound."""
        return self.prepared(np.zeros(self.rate, np.float32))[1] if self._window else {}

    def preparation(self) -> Any:
        return self.rate, self._window, None if self.files(0) else self._stated_rate

    def steps(self) -> list[str]:
        steps = [
            f"Read {counted(len(self.items), 'sound')}, mixed to one channel.",
            f"Resample to {self.rate} Hz where needed.",
        ]
        if self._speech is not None and self._window:
            masked = ", and mask the filling" if self._speech.masks else ""
            steps.append(f"Cut or fill up to {self._window / self.rate:g} seconds{masked}.")
        return steps + ([f"Apply {self._speech.name}."] if self._speech else [])
