"""`Grouping`: the user's `by`, as a group for each cell of a subject."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...inputs.batch import Batch
from ...inputs.regions import on_models_grid
from ...inputs.source import Source
from ...utils.errors import ArgumentError, listing, shape_text
from ...utils.rows import padding_value
from ...utils.tensors import to_array
from .arguments import channel_axis
from .subject import Subject


class Groups(NamedTuple):
    """Each cell's group as [row, cell], with -1 for a cell that is in none."""

    of_cell: Tensor
    size: int

    @classmethod
    def within(cls, subject: Subject, numbers: Tensor, size: int) -> "Groups":
        """Spread `numbers` over a subject's rows and cells, and leave out its padding."""
        value = subject.parts[0].value
        numbers = numbers.to(value.device).expand(len(value), *subject.shape)
        if subject.has_result is not None:
            numbers = numbers.where(subject.has_result, -1)
        return cls(numbers.flatten(1), size)

    @classmethod
    def singly(cls, subject: Subject) -> "Groups":
        size = math.prod(subject.shape)
        return cls.within(subject, torch.arange(size).view(subject.shape), size)

    def sums(self, cells: Tensor) -> Tensor:
        """Return each group's sum as [row, group]."""
        totals = cells.new_zeros(len(cells), self.size + 1)
        return totals.scatter_add(1, self.of_cell + 1, cells.flatten(1))[:, 1:]

    def marked(self, by_group: Tensor) -> Tensor:
        """Put padding into the groups that have no cell in a row."""
        has_cells = self.sums(torch.ones_like(self.of_cell)) > 0
        padding = padding_value(by_group.dtype, by_group.device)
        return by_group.to(padding.dtype).where(has_cells.to(by_group.device), padding)


def _numbered(by: Any) -> tuple[Tensor, list[str]]:
    """Number the groups: categories in their order, numbers by size, texts as they come."""
    categories = getattr(getattr(by, "dtype", None), "categories", None)
    given = (
        to_array(by)
        if isinstance(by, Tensor)
        else np.asarray(by, None if hasattr(by, "dtype") else object)
    )
    cells = given.ravel().tolist()
    levels = [level for level in dict.fromkeys(cells) if level is not None and level == level]
    if not levels or any(np.ndim(level) for level in levels):
        raise ArgumentError(
            "`by` must be 'word', an axis's name, or a group for each element of a row."
        )
    if categories is not None:
        levels = [level for level in categories if level in levels]
    elif not any(isinstance(level, str) for level in levels):
        levels.sort()
    numbers = {level: number for number, level in enumerate(levels)}
    names = [f"{level:.15g}" if isinstance(level, float) else str(level) for level in levels]
    return torch.tensor([numbers.get(cell, -1) for cell in cells]).view(given.shape), names


def _by_column(by: Any, columns: list[str] | None) -> list[Any]:
    if absent := [name for name in columns or () if name not in by]:
        raise ArgumentError(f"`by` has no group for column {listing(absent)}.")
    if columns is None:
        raise ArgumentError("`by` is named by column, but the columns of `x` have no names.")
    return [by[name] for name in columns]


class Grouping:
    """A way to group cells: by word, along an axis, or by a label for each.

    Attributes:
        name: "word", the axis's name, or "group".
        labels: The groups' names, if the user gave any.
        words: For each row that has been met, its words with their numbers in the token table.
    """

    def __init__(self, by: Any, source: Source, columns: list[str] | None) -> None:
        self._source, self.name = source, by if isinstance(by, str) else "group"
        self.labels: list[str] | None = None
        self.words: dict[int, dict[int, str]] = {}
        self._numbers = None
        if not isinstance(by, str):
            is_named = hasattr(by, "iloc") and all(isinstance(name, str) for name in by.index)
            by = _by_column(by, columns) if is_named or isinstance(by, Mapping) else by
            self._numbers, self.labels = _numbered(by)

    def of(self, batch: Batch, subject: Subject) -> Groups:
        if self._numbers is not None:
            numbers = self._given(self._numbers, batch, subject)
            return Groups.within(subject, numbers, len(self.labels or ()))
        axis = "token" if self.name == "word" else self.name
        if axis not in subject.axes[1:]:
            names = ", ".join(name or "?" for name in subject.axes)
            raise ArgumentError(
                f"`by` is '{self.name}', but '{subject.name}' has the axes [{names}]. Name one of "
                "those, or give a group for each element of a row."
            )
        place = subject.axes.index(axis) - 1
        size = subject.shape[place]
        numbers = self._words(batch, size) if self.name == "word" else torch.arange(size)[None]
        shape = [size if at == place else 1 for at in range(len(subject.shape))]
        return Groups.within(subject, numbers.view(-1, *shape), max(int(numbers.max()), 0) + 1)

    def _words(self, batch: Batch, size: int) -> Tensor:
        """Return each token's word within its text, as [row, token]."""
        texts: Any = self._source.texts
        numbers = []
        for row in batch.rows:
            tokens = texts.token_columns([row]) if texts else {}
            if texts is None or len(tokens["word"]) != size:
                raise ArgumentError("`by = 'word'` needs texts as `x`, and the text's own tokens.")
            words, text = tokens["word"].long(), texts.text_of(row)
            distinct = words[words >= 0].unique().tolist()
            self.words[row] = {
                word: text[
                    tokens["start"][words == word].min() : tokens["end"][words == word].max()
                ].strip()
                for word in distinct
            }
            numbers.append([distinct.index(word) if word >= 0 else -1 for word in words.tolist()])
        return torch.tensor(numbers)

    def _given(self, numbers: Tensor, batch: Batch, subject: Subject) -> Tensor:
        """Shape the user's groups so that they broadcast against [row, *cells]."""
        shape = tuple(subject.shape)
        if numbers.shape == shape:
            return numbers
        channel = channel_axis(subject.axes, (0, *shape)) if len(shape) > 1 else None
        if channel is not None and subject.kind == "picture" and numbers.ndim == 2:
            size = shape[: channel - 1] + shape[channel:]
            rows = (on_models_grid(numbers, self._source, row, [size], "by") for row in batch.rows)
            return torch.stack(list(rows)).unsqueeze(channel)
        if numbers.ndim == 1 and shape.count(len(numbers)) == 1:
            return numbers.view([-1 if size == len(numbers) else 1 for size in shape])
        if numbers.ndim > 1 and channel and numbers.shape == shape[: channel - 1] + shape[channel:]:
            return numbers.unsqueeze(channel - 1)
        raise ArgumentError(
            f"`by` has shape {shape_text(numbers.shape)}, but a row of '{subject.name}' is "
            f"{shape_text(shape)}. Give a group for each element, or for each place on one axis."
        )
