"""`Value`: a layer's tensor with its key, the names of its axes, and the layout of its batch."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import CaptureError, position, shape_text
from ..core.models import unwrap
from ..core.nested import Path
from ..core.padding import padding_value
from ..core.rows import Rows, take_rows
from ..core.stack import Given
from . import declared
from .address import Key
from .anatomy import anatomy_of
from .declared import Names
from .form import TOKEN_AXES, Axis, Form
from .layout import Layout
from .masks import Tokens, fitting, followed
from .sequences import Sequence, mentions_tokens, sequences_in, starts_afresh


class Origin(NamedTuple):
    """The call that a value came from. Without a layout, its rows are taken to come first."""

    key: Key
    module: nn.Module
    layout: Layout | None
    on_input: bool = False
    sequence_first: bool = False
    inner: tuple[Sequence, ...] | None = None  # of the nearest call inside the model that has any

    def within(self, calls: list[Given]) -> "Origin":
        """With what the calls around it say, given innermost first."""
        orders = (declared.says_batch_first(unwrap(call.module)) for call in calls)
        batch_first = next((order for order in orders if order is not None), True)
        return self._replace(sequence_first=not batch_first, inner=self._nearest_sequences(calls))

    def _nearest_sequences(self, calls: list[Given]) -> tuple[Sequence, ...] | None:
        given = [call.inputs for call in calls]
        for place, (call, inputs) in enumerate(zip(calls, given, strict=True)):
            if self.layout is not None and unwrap(call.module) is self.layout.model:
                break
            if mentions_tokens(inputs) and (found := tuple(sequences_in(inputs).values())):
                ids = inputs.get("input_ids")
                handed_down = any(outer.get("input_ids") is ids for outer in given[place + 1 :])
                if any(sequence.stated for sequence in found) or not handed_down:
                    return found
            elif starts_afresh(inputs):
                return ()
        return None

    @property
    def has_sequences(self) -> bool:
        return bool(self.inner or (self.layout and self.layout.sequences))


class Value:
    """`tensor` is at `path` in what the layer gave or took. `row_axis` overrides the evidence."""

    def __init__(
        self, origin: Origin, path: Path, tensor: Tensor, row_axis: int | None = None
    ) -> None:
        self.origin, self.path, self.tensor = origin, path, tensor
        self.key, self.layout = origin.key, origin.layout
        self.layer = str(origin.key.site)
        self._told = row_axis

    @property
    def axes(self) -> Names:
        return self.form.names

    @cached_property
    def form(self) -> Form:
        """By the module's type if that settles it, else by a trial, else by the usual order."""
        origin, rank = self.origin, self.tensor.ndim
        axis = self._expected_row_axis
        by_type = declared.names_by_type(origin.module, self.path, rank)
        row_fits = rank > axis and (self._told is not None or axis > 0 or self._has_batch_first)
        if row_fits and all(by_type) and by_type[axis] == "row" and not origin.has_sequences:
            return Form.named(by_type)
        if (traced := self._traced_form()) is not None and self._admits(traced):
            return traced
        names = [None if name == "row" else name for name in by_type]
        if row_fits:
            names[axis] = "row"
        return Form.named(tuple(names))

    def _admits(self, traced: Form) -> bool:
        """The user's word and the module's come before a trial's."""
        axis = self._expected_row_axis
        if self._told is not None:
            return traced.row_axis == axis and traced.fold is None
        return not axis or traced.row_axis == axis

    @property
    def is_in_doubt(self) -> bool:
        """Its rows have moved, if the model's input had them first, which nothing confirms."""
        layout, form = self.layout, self.form
        if layout is None or layout.is_announced or layout.sequences or not form.traced:
            return False
        return form.fold is not None or form.row_axis not in (None, self._expected_row_axis)

    @property
    def _expected_row_axis(self) -> int:
        if self._told is not None:
            return self._told
        origin = self.origin
        return declared.row_axis(origin.module, self.path, self.tensor.ndim, origin.sequence_first)

    @property
    def _has_batch_first(self) -> bool:
        rows = self.layout and self.layout.size
        return self.tensor.is_nested or rows is None or self.tensor.shape[:1] == (rows,)

    def _traced_form(self) -> Form | None:
        layout, origin = self.layout, self.origin
        if layout is None or self.tensor.is_nested or not (anatomy := anatomy_of(layout)):
            return None
        spot = id(unwrap(origin.module)), origin.on_input, origin.key.call, self.path
        form = anatomy.form(spot, layout)
        if form is None or form.rank != self.tensor.ndim:
            return None
        rows, axis = layout.size or 1, form.row_axis
        if axis is None:  # in a batch of one row, a first axis of size one is as good as the rows
            alone = rows == 1 and self._has_batch_first and not form.shared
            return form._replace(axes=(Axis("row"), *form.axes[1:])) if alone else form
        if form.fold is not None:
            return None if self.tensor.shape[form.fold] % rows else form
        return form if self.tensor.shape[axis] == rows else None

    @property
    def is_shared(self) -> bool:
        """One row that serves all, as the embeddings of positions are."""
        form = self.form
        return form.shared and form.row_axis is None and self.tensor.shape[:1] == (1,)

    @property
    def has_rows(self) -> bool:
        return self.form.row_axis is not None

    def no_rows(self, rows: int | None = None) -> CaptureError:
        rows = rows or (self.layout.size if self.layout else None)
        return CaptureError(
            f"Layer '{self.layer}' gave shape {shape_text(self.tensor.shape)}, whose dimension "
            f"{position(self._expected_row_axis)} is not the batch"
            f"{f' of {rows} rows' if rows else ''}. Say which dimension is with `batch_dim`, or "
            "leave the layer out.",
            self.layer,
        )

    def arrange(self, tensor: Tensor, rows: int) -> Tensor:
        """A tensor that is laid out as this one, unfolded and with its `rows` first."""
        form, axis = self.form, self.form.row_axis
        if axis is None:
            raise self.no_rows()
        if form.fold is not None:
            tensor = tensor.unflatten(form.fold, (rows, -1) if axis == form.fold else (-1, rows))
        return tensor.movedim(axis, 0) if axis else tensor

    def restore(self, tensor: Tensor) -> Tensor:
        """The reverse of `arrange`."""
        form = self.form
        tensor = tensor.movedim(0, form.row_axis) if form.row_axis else tensor
        return tensor if form.fold is None else tensor.flatten(form.fold, form.fold + 1)

    @cached_property
    def by_row(self) -> "RowValue":
        """Unfolded, with the rows first. It is a view where it can be."""
        form, rows = self.form, (self.layout and self.layout.size) or 1
        if self.is_shared:
            tensor, axes = self.tensor.expand(rows, *self.tensor.shape[1:]), form.axes[1:]
        else:
            tensor = self.arrange(self.tensor, rows)
            axes = tuple(axis for axis in form.axes if axis.name != "row")
        return RowValue(self.origin, tensor, (Axis("row"), *axes), form.traced)

    def real(self) -> Tensor | None:
        """Where the tensor is no padding, shaped to broadcast; None if it has none."""
        if not (self.origin.has_sequences and self.has_rows):
            return None
        real = self.by_row.real()
        return None if real is None else self.spread(real)

    def spread(self, by_row: Tensor) -> Tensor:
        """From a tensor that broadcasts against `by_row` to one that does against this."""
        folded = self.form.fold is not None
        return self.restore(by_row.expand(self.by_row.tensor.shape) if folded else by_row)


class RowValue:
    """A value as [row, ...], which knows where its padding is."""

    def __init__(
        self, origin: Origin, tensor: Tensor, axes: tuple[Axis, ...], traced: bool = False
    ) -> None:
        self.origin, self.tensor, self.layer = origin, tensor, str(origin.key.site)
        self.tokens: dict[int, Tokens] = {}  # by axis
        self.hides_padding = False  # it may have some, and where is not known
        self.details = list(axes)
        if origin.has_sequences:
            self._find_tokens(traced)

    @classmethod
    def ragged(cls, origin: Origin, tensor: Tensor, real: Tensor) -> "RowValue":
        """A packed or nested sequence, once it is padded."""
        axes = Form.named(("row", "token", *[None] * (tensor.ndim - 2))).axes[: tensor.ndim]
        value = cls(origin._replace(layout=None, inner=None), tensor, axes)
        value.tokens = {1: Tokens(real, real.shape[1])} if real.ndim == 2 else {}
        return value

    @property
    def axes(self) -> Names:
        return tuple(axis.name for axis in self.details)

    def _find_tokens(self, traced: bool) -> None:
        layout, inner = self.origin.layout, self.origin.inner
        sequences = layout.sequences if layout else {}
        for place, axis in enumerate(self.details):
            if axis.sequence is None:
                continue
            sequence, size = sequences[axis.sequence], self.tensor.shape[place]
            if axis.guessed and size != sequence.length:
                self.details[place] = Axis()
                continue
            tokens = followed(axis, sequence, size)
            if tokens is None or not sequence.stated:  # the model may have made a mask itself
                stated = [each for each in inner or () if each.stated]
                tokens = fitting(stated, (len(self.tensor), size), axis) or tokens
            if tokens is not None:
                self.tokens[place] = tokens
            self.hides_padding |= tokens is None and sequence.is_padded
        if not any(axis.sequence is not None for axis in self.details) and self.tensor.ndim > 2:
            # A trial would have followed an input's tokens here, unless only their mask was given.
            unfollowed = [s for s in sequences.values() if not traced or len(s.carriers) < 2]
            self._fit_tokens(unfollowed if inner is None else list(inner))

    def _fit_tokens(self, sequences: list[Sequence]) -> None:
        shape, axis = self.tensor.shape, self.details[1]
        may_be_tokens = len(shape) == 3 and axis.name in (None, "token")
        if may_be_tokens and (tokens := fitting(sequences, shape[:2], axis)):
            self.tokens[1], self.details[1] = tokens, axis._replace(name="token")
        elif sequences and shape[1] > 1:
            self.hides_padding = sequences[0].is_padded

    def tokens_on(self, place: int) -> Tokens:
        """An axis that no mask applies to has real tokens only."""
        whole = torch.ones(len(self.tensor), self.tensor.shape[place], dtype=torch.bool)
        return self.tokens.get(place) or Tokens(whole, whole.shape[1])

    @property
    def token_axes(self) -> list[int]:
        return [place for place, name in enumerate(self.axes) if name in TOKEN_AXES]

    @property
    def has_own_tokens(self) -> bool:
        """Whether its tokens are other than those of the text: a decoder's, or a picture's."""
        layout = self.origin.layout
        text = next(iter(layout.sequences), None) if layout else None
        axes = [self.details[place] for place in self.token_axes[:1]]
        return any(axis.own or axis.sequence not in (text, None) for axis in axes)

    def along(self, place: int, per_token: Tensor) -> Tensor:
        """[row, token] shaped to broadcast, with the tokens on axis `place`."""
        shape = [len(per_token)] + [1] * (self.tensor.ndim - 1)
        shape[place] = per_token.shape[1]
        return per_token.to(self.tensor.device).reshape(shape)

    def real(self) -> Tensor | None:
        masks = [self.along(at, each.real) for at, each in self.tokens.items() if each.is_padded]
        return None if not masks else masks[0] if len(masks) == 1 else masks[0] & masks[1]

    def closed_up(self, marked: bool) -> Tensor:
        """Each row's positions where they would be in that row alone; `marked` sets the padding."""
        tensor = self.tensor
        for place, tokens in self.tokens.items():
            if not tokens.is_padded:
                continue
            real = tokens.real
            if tokens.after:
                order = (~real).argsort(dim=1, stable=True)
                real = real.gather(1, order)
                tensor = tensor.gather(place, self.along(place, order).expand(tensor.shape))
            tensor, real = tensor.narrow(place, 0, tokens.width), real[:, : tokens.width]
            if marked and not real.all():
                marker = padding_value(tensor.dtype).to(tensor.device)
                tensor = torch.where(self.along(place, real), tensor.to(marker.dtype), marker)
        return tensor

    def of_rows(self, rows: Rows) -> Tensor:
        """Some rows that have the same padding, without it."""
        tensor = take_rows(self.tensor, rows)
        for place, tokens in self.tokens.items():
            tensor = tensor.index_select(
                place, tokens.real[rows[0]].nonzero()[:, 0].to(tensor.device)
            )
        return tensor

    def unpadded(self) -> Iterator[tuple[Rows, Tensor]]:
        """The rows in groups that need no padding."""
        groups: dict[Any, list[int]] = {}
        masks = torch.cat([tokens.real.cpu() for tokens in self.tokens.values()], 1)
        for row, mask in enumerate(masks.numpy()):
            groups.setdefault(mask.tobytes(), []).append(row)
        return ((rows, self.of_rows(rows)) for rows in groups.values())
