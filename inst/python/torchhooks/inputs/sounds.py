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
    """A model without a configuration gets [row, sample], or else [row, 1, sample]."""

    def __init__(self, model: nn.Module, sounds: Sounds) -> None:
        super().__init__(model, sounds, "sound")
        self._speech, self._given_rate = speech_of(model), sounds.rate
        self.rate = self._wanted_rate()
        self._window = self._speech.window if self._speech else None
        self._has_channel = False
        self._has_channel = self._speech is None and not self._takes_matrix()
        self._latest = {}  # the example was prepared before that was known
        if self._speech is not None:
            self._speech.mention_filling()

    def check_files(self) -> None:
        super().check_files()
        if self._window:
            self._mention_long(self._window / self.rate)

    def _wanted_rate(self) -> int:
        own, given = self._speech and self._speech.rate, self._given_rate
        if own and given not in (None, own) and isinstance(self.items[0], Path):
            raise ArgumentError(
                f"Files state their own rate, and the model takes {own} Hz. Leave out `rate`."
            )
        if (rate := own or given) is None:
            raise ArgumentError(
                f"{type_name(self.model)} does not say which rate it takes. Give it as `rate`."
            )
        return rate

    def _takes_matrix(self) -> bool:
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
                count += seconds_of(item, self._given_rate) > seconds
        if count:
            warn(
                "truncated",
                f"{count} of {len(self.items)} sounds were longer than the model's {seconds:g} "
                "seconds and were truncated.",
            )

    def samples(self, item: Any) -> np.ndarray:
        if isinstance(item, Path):  # with a second to spare, as resampling looks ahead
            samples, rate = read_sound(item, self._window and self._window / self.rate + 1)
        else:
            samples, rate = item, self._given_rate or self.rate
        return resampled(samples, rate, self.rate)[: self._window]

    def prepared(self, item: Any) -> Arguments:
        if self._speech is not None:
            return self._speech(self.samples(item))
        row = torch.from_numpy(self.samples(item))[None]
        return (row[None] if self._has_channel else row,), {}

    def silence(self) -> dict[str, Any]:
        """The named arguments for no sound at all, where their size is the same for any sound."""
        return self.prepared(np.zeros(self.rate, np.float32))[1] if self._window else {}

    def preparation(self) -> Any:
        return self.rate, self._window, None if self.files(0) else self._given_rate

    def steps(self) -> list[str]:
        steps = [
            f"Read {counted(len(self.items), 'sound')}, mixed to one channel.",
            f"Resample to {self.rate} Hz where needed.",
        ]
        if self._speech is not None and self._window:
            masked = ", and mask the filling" * self._speech.masks
            steps.append(f"Cut or fill up to {self._window / self.rate:g} seconds{masked}.")
        return steps + ([f"Apply {self._speech.name}."] if self._speech else [])
