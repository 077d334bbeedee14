"""`RowValue`: a value with its rows first, and its padding located."""

import copy
from collections.abc import Iterable, Iterator
from functools import reduce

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
    """A layer's tensor with its rows first, and with what is known of its padding.

    A position is "real" if it holds a token rather than padding. A `place` is the number of an
    axis.

    Attributes:
        origin: The call that the tensor came from.
        tensor: The numbers, as [row, ...].
        layer: The layer's address, for messages.
        details: What is known of each axis.
        tokens: The real positions on each axis that a mask applies to, by that axis's place.
        hides_padding: Whether the tensor may have padding that could not be located.
    """

    def __init__(
        self, origin: Origin, tensor: Tensor, axes: tuple[Axis, ...], traced: bool = False
    ) -> None:
        """Locate the padding. `traced` says that a dry run found the `axes`."""
        self.origin = origin
        self.tensor = tensor
        self.layer = str(origin.key.site)
        self.details = list(axes)
        self.tokens: dict[int, Tokens] = {}
        self.hides_padding = False
        if origin.has_sequences:
            self._find_tokens(traced)
            self._mark_answer()

    @classmethod
    def ragged(cls, origin: Origin, rows: PackedSequence | Tensor) -> "RowValue":
        """Pad a packed sequence or a nested tensor to [row, token, ...]."""
        if isinstance(rows, PackedSequence):
            tensor = unpack(rows._replace(data=dense(rows.data)))
        else:
            tensor = dense(rows)
        one_per_token = tensor.flatten(2)[..., 0] if tensor.ndim > 2 else tensor
        real = ~is_padding(one_per_token)
        axes = Form.named(("row", "token", *[None] * (tensor.ndim - 2))).axes[: tensor.ndim]
        # The lengths of the rows say where the padding is, so the input's masks are left out.
        value = cls(origin._replace(layout=None, inner=None), tensor, axes)
        value.tokens = {1: Tokens(real, real.shape[1])} if real.ndim == 2 else {}
        return value

    @property
    def axes(self) -> Names:
        return tuple(axis.name for axis in self.details)

    def _find_tokens(self, traced: bool) -> None:
        """Fill `tokens` by what `details` says of each axis, or failing that by the axes' sizes."""
        layout, inner = self.origin.layout, self.origin.inner
        sequences = layout.sequences if layout else {}
        for place, axis in enumerate(self.details):
            if axis.sequence is not None:
                self._follow_sequence(place, sequences[axis.sequence], sequences.values())
        if self.tensor.ndim <= 2 or any(axis.sequence is not None for axis in self.details):
            return
        if inner is not None:
            self._match_by_size(list(inner))
        else:
            # A dry run would have followed an input's tokens here, unless it had only their mask.
            self._match_by_size(
                [s for s in sequences.values() if not traced or len(s.carriers) < 2]
            )

    def _mark_answer(self) -> None:
        """Note on each token axis how many of its tokens are those of an appended answer."""
        layout = self.origin.layout
        if layout is None or layout.answer is None:
            return
        name, count = layout.answer
        for place, tokens in self.tokens.items():
            sequence = self.details[place].sequence
            if sequence == name or (not sequence and tokens.width == layout.sequences[name].length):
                self.tokens[place] = tokens._replace(appended=count)

    def _follow_sequence(self, place: int, sequence: Sequence, inputs: Iterable[Sequence]) -> None:
        """Locate the padding on an axis that stems from `sequence`, one of the model's `inputs`."""
        axis, size = self.details[place], self.tensor.shape[place]
        if axis.guessed and size != sequence.length:  # this batch disproves the guess
            self.details[place] = Axis()
            return
        tokens = followed(axis, sequence, size)
        if tokens is None or not sequence.stated:  # the model may have made a mask itself
            inner_masks = self._inner_masks(other for other in inputs if other is not sequence)
            if by_inner_mask := fitting(inner_masks, (len(self.tensor), size), axis):
                if tokens is None:
                    tokens = by_inner_mask
                else:
                    tokens = tokens._replace(real=tokens.real & by_inner_mask.real)
        if tokens is not None:
            self.tokens[place] = tokens
        elif sequence.is_padded:
            self.hides_padding = True

    def _inner_masks(self, other_inputs: Iterable[Sequence]) -> list[Sequence]:
        """Return the masked sequences of the nearest call inside the model, less `other_inputs`.

        A decoder is handed the encoder's mask too, which may be as long as its own.
        """
        other_masks = [other.real for other in other_inputs if other.stated]
        return [
            inner
            for inner in self.origin.inner or ()
            if inner.stated and not any(torch.equal(inner.real, mask) for mask in other_masks)
        ]

    def _match_by_size(self, sequences: list[Sequence]) -> None:
        """Locate the padding by the first of `sequences` whose mask has the size of an axis."""
        shape, second = self.tensor.shape, self.details[1]
        if second.name == "head":  # attention, whose token axes have their names already
            for place in self.token_axes:
                if tokens := fitting(sequences, (shape[0], shape[place]), self.details[place]):
                    self.tokens[place] = tokens
            return
        may_be_tokens = len(shape) == 3 and second.name in (None, "token")
        tokens = fitting(sequences, shape[:2], second) if may_be_tokens else None
        if tokens is not None:
            self.tokens[1] = tokens
            self.details[1] = second._replace(name="token")
        elif sequences and shape[1] > 1:
            self.hides_padding = sequences[0].is_padded

    def tokens_on(self, place: int) -> Tokens:
        """Return where an axis has real tokens, which is everywhere if no mask applies to it."""
        if place in self.tokens:
            return self.tokens[place]
        size = self.tensor.shape[place]
        return Tokens(torch.ones(len(self.tensor), size, dtype=torch.bool), size)

    @property
    def token_axes(self) -> list[int]:
        """Return the places of the axes that hold tokens, queries or keys."""
        return [place for place, name in enumerate(self.axes) if name in TOKEN_AXES]

    @property
    def has_own_tokens(self) -> bool:
        """Return whether its tokens are other than those of the text, as a decoder's are."""
        layout = self.origin.layout
        text = layout.text if layout else None
        if not self.token_axes:
            return False
        axis = self.details[self.token_axes[0]]
        return axis.own or axis.sequence not in (text, None)

    def tokens_second(self) -> "RowValue":
        """Transpose from a convolution's [row, channel, token] to [row, token, channel]."""
        transposed = copy.copy(self)
        transposed.tensor = self.tensor.mT
        transposed.details = [self.details[place] for place in (0, 2, 1)]
        transposed.tokens = {1: self.tokens[2]} if 2 in self.tokens else {}
        return transposed

    def along(self, place: int, per_token: Tensor) -> Tensor:
        """Reshape [row, token] to broadcast against the tensor, with its tokens on axis `place`."""
        shape = [len(per_token)] + [1] * (self.tensor.ndim - 1)
        shape[place] = per_token.shape[1]
        return per_token.to(self.tensor.device).reshape(shape)

    def real(self) -> Tensor | None:
        """Return a mask that broadcasts and is false at the padding, or None if there is none."""
        masks = [
            self.along(place, tokens.real)
            for place, tokens in self.tokens.items()
            if tokens.is_padded
        ]
        return reduce(torch.logical_and, masks) if masks else None

    def closed_up(self, marked: bool) -> Tensor:
        """Return the tensor with no padding between a row's tokens and those appended to it.

        Tokens that the model appended thus stand where they would in that row alone. Positions that
        it added only to fill a padded axis up are cut off. With `marked`, the padding that is left
        holds the marker of `padding_value`.
        """
        tensor = self.tensor
        for place, tokens in self.tokens.items():
            if not tokens.is_padded:
                continue
            real = tokens.real
            if tokens.after:  # a stable sort puts the real positions first, in their order
                order = (~real).argsort(dim=1, stable=True)
                real = real.gather(1, order)
                tensor = tensor.gather(place, self.along(place, order).expand(tensor.shape))
            tensor = tensor.narrow(place, 0, tokens.width)
            real = real[:, : tokens.width]
            if marked and not real.all():
                marker = padding_value(tensor.dtype, tensor.device)
                tensor = torch.where(self.along(place, real), tensor.to(marker.dtype), marker)
        return tensor

    def of_rows(self, rows: Rows) -> Tensor:
        """Return some rows that have the same padding, without that padding."""
        return self.at_tokens_of(rows[0], take_rows(self.tensor, rows))

    def at_tokens_of(self, row: int, tensor: Tensor) -> Tensor:
        """Cut a tensor with these axes to the real positions of one row, as a view if it can."""
        for place, tokens in self.tokens.items():
            columns = tokens.real[row].nonzero()[:, 0]
            numbers = columns.tolist()
            is_one_run = len(numbers) > 0 and numbers[-1] - numbers[0] < len(numbers)
            if is_one_run:
                tensor = tensor.narrow(place, numbers[0], len(numbers))
            else:
                tensor = tensor.index_select(place, columns.to(tensor.device))
        return tensor

    def unpadded(self) -> Iterator[tuple[Rows, Tensor]]:
        """Group the rows that have the same padding, and yield each group without it."""
        rows_by_mask: dict[bytes, list[int]] = {}
        masks = torch.cat([tokens.real.cpu() for tokens in self.tokens.values()], 1)
        for row, mask in enumerate(masks.numpy()):
            rows_by_mask.setdefault(mask.tobytes(), []).append(row)
        return ((rows, self.of_rows(rows)) for rows in rows_by_mask.values())
