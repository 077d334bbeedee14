"""`Vectors`: a layer's tokens, pixels or rows as one shuffled stream, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...representations.representation import BLOCK_BYTES, Representation
from ...utils.interrupts import checkpoint

_BUFFER_BYTES = 128_000_000  # four of a store's largest parts


class Vectors:
    """The vectors along one axis of some rows of a layer, without padding and first tokens."""

    def __init__(self, layer: Representation, axis: int, rows: Tensor) -> None:
        self._layer, self._axis, self._rows = layer, axis, rows.sort().values
        self.width = layer.shape[axis - 1]

    def _of(self, rows: Tensor) -> Tensor:
        checkpoint()
        return self._layer.vectors(rows, self._axis)

    def _groups(self, generator: torch.Generator | None = None) -> list[Tensor]:
        """Return the rows that are read together: a store's parts, or else any few.

        With a `generator`, their order is random.
        """
        rows, size = self._rows, self._layer.rows_per_part
        if size is None:
            rows = (
                rows if generator is None else rows[torch.randperm(len(rows), generator=generator)]
            )
            return list(rows.split(self._layer.rows_in(BLOCK_BYTES // 4)))
        parts = list(rows.split((rows // size).unique(return_counts=True)[1].tolist()))
        if generator is None:
            return parts
        return [parts[place] for place in torch.randperm(len(parts), generator=generator)]

    def in_order(self, size: int) -> Iterator[Tensor]:
        for rows in self._groups():
            yield from (batch for batch in self._of(rows).split(size) if len(batch))

    def shuffled(self, size: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield each vector once, in batches that are drawn from several parts."""
        capacity = size * max(_BUFFER_BYTES // (4 * self.width * size), 8)
        buffer = torch.empty(capacity, self.width, dtype=torch.float32, device="cpu")
        filled = 0

        def emptied() -> Iterator[Tensor]:
            order = torch.randperm(filled, generator=generator)
            return (buffer[rows] for rows in order.split(size) if len(rows))

        for piece in map(self._of, self._groups(generator)):
            while len(piece):
                count = min(len(piece), capacity - filled)
                buffer[filled : filled + count], piece = piece[:count], piece[count:]
                if (filled := filled + count) == capacity:
                    yield from emptied()
                    filled = 0
        yield from emptied()
