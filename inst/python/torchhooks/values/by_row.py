"""`RowValue`: a value with its rows first, and its padding located."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..utils.rows import Rows, is_padding, padding_value, take_rows, unpack
from ..utils.tensors import dense
from .axes import TOKEN_AXES, Axis, Form, Names
from .origin import Origin
from .positions import Tokens, fitting, followed
from .sequences import Sequence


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
    def ragged(cls, origin: Origin, rows: PackedSequence | Tensor) -> "RowValue":
        """A packed sequence or a nested tensor, padded."""
        if isinstance(rows, PackedSequence):
            tensor = unpack(rows._replace(data=dense(rows.data)))
        else:
            tensor = dense(rows)
        real = ~is_padding(tensor.flatten(2)[..., 0] if tensor.ndim > 2 else tensor)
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
                # A decoder is handed the encoder's mask too, which may be as long as its own.
                others = [s.real for s in sequences.values() if s.stated and s is not sequence]
                stated = [
                    each
                    for each in inner or ()
                    if each.stated and not any(torch.equal(each.real, real) for real in others)
                ]
                if made := fitting(stated, (len(self.tensor), size), axis):
                    tokens = tokens._replace(real=tokens.real & made.real) if tokens else made
            if tokens is not None:
                self.tokens[place] = tokens
            self.hides_padding |= tokens is None and sequence.is_padded
        if not any(axis.sequence is not None for axis in self.details) and self.tensor.ndim > 2:
            # A dry run would have followed an input's tokens here, unless it had only their mask.
            unfollowed = [s for s in sequences.values() if not traced or len(s.carriers) < 2]
            self._fit_tokens(unfollowed if inner is None else list(inner))

    def _fit_tokens(self, sequences: list[Sequence]) -> None:
        shape, axis = self.tensor.shape, self.details[1]
        if axis.name == "head":
            for place in self.token_axes:
                if tokens := fitting(sequences, (shape[0], shape[place]), self.details[place]):
                    self.tokens[place] = tokens
            return
        may_be_tokens = len(shape) == 3 and axis.name in (None, "token")
        if may_be_tokens and (tokens := fitting(sequences, shape[:2], axis)):
            self.tokens[1], self.details[1] = tokens, axis._replace(name="token")
        elif sequences and shape[1] > 1:
            self.hides_padding = sequences[0].is_padded

    def tokens_on(self, place: int) -> Tokens:
        """An axis that no mask applies to has real tokens only."""
        if place in self.tokens:
            return self.tokens[place]
        size = self.tensor.shape[place]
        return Tokens(torch.ones(len(self.tensor), size, dtype=torch.bool), size)

    @property
    def token_axes(self) -> list[int]:
        return [place for place, name in enumerate(self.axes) if name in TOKEN_AXES]

    @property
    def has_own_tokens(self) -> bool:
        """Whether its tokens are other than those of the text, as a decoder's are."""
        layout = self.origin.layout
        text = layout.text if layout else None
        axes = [self.details[place] for place in self.token_axes[:1]]
        return any(axis.own or axis.sequence not in (text, None) for axis in axes)

    def tokens_second(self) -> "RowValue":
        """From [row, channel, token], as a convolution over a sequence has it."""
        turned = copy.copy(self)
        turned.tensor, turned.details = self.tensor.mT, [self.details[at] for at in (0, 2, 1)]
        turned.tokens = {1: self.tokens[2]} if 2 in self.tokens else {}
        return turned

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
                marker = padding_value(tensor.dtype, tensor.device)
                tensor = torch.where(self.along(place, real), tensor.to(marker.dtype), marker)
        return tensor

    def of_rows(self, rows: Rows) -> Tensor:
        """Some rows that have the same padding, without it."""
        return self.at_tokens_of(rows[0], take_rows(self.tensor, rows))

    def at_tokens_of(self, row: int, tensor: Tensor) -> Tensor:
        """A tensor with these axes, at the real positions of one row. It may be a view."""
        for place, tokens in self.tokens.items():
            columns = tokens.real[row].nonzero()[:, 0].to(tensor.device)
            if len(columns) and columns[-1] - columns[0] < len(columns):
                tensor = tensor.narrow(place, int(columns[0]), len(columns))
            else:
                tensor = tensor.index_select(place, columns)
        return tensor

    def unpadded(self) -> Iterator[tuple[Rows, Tensor]]:
        """The rows in groups that need no padding."""
        groups: dict[Any, list[int]] = {}
        masks = torch.cat([tokens.real.cpu() for tokens in self.tokens.values()], 1)
        for row, mask in enumerate(masks.numpy()):
            groups.setdefault(mask.tobytes(), []).append(row)
        return ((rows, self.of_rows(rows)) for rows in groups.values())
