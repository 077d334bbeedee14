"""The layer table: its rows, totals and roll-up."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...utils.errors import check_count
from ...values.results import Table
from .table_text import format_table

Shape = tuple[int, ...] | None
COUNTS = ("params", "trainable_params", "macs", "activations")


@dataclass
class LayerRow:
    """One module call. The four counts are its own share, without its children's."""

    layer: str
    call: int  # from 1; 0 for a module that owns parameters and never ran
    type: str
    depth: int
    leaf: bool
    input_shape: Shape = None
    output_shape: Shape = None
    params: int = 0
    trainable_params: int = 0
    macs: int = 0
    activations: int = 0
    output_bytes: int = 0
    other_shapes: tuple[tuple[int, ...], ...] = ()  # of a nested output's tensors after the first


class LayerTable(Table[LayerRow]):
    """The rows of `layer_info`, with the totals that rows do not hold."""

    def __init__(
        self, rows: Iterable[LayerRow], buffers: int, weight_bytes: int, output_bytes: int
    ) -> None:
        super().__init__(rows, LayerRow)
        self.buffers = buffers
        self.weight_bytes = weight_bytes
        self.output_bytes = output_bytes  # of all leaf calls

    @property
    def totals(self) -> dict[str, int]:
        sums = {count: sum(getattr(row, count) for row in self) for count in COUNTS}
        extras = ("buffers", "weight_bytes", "output_bytes")
        return sums | {name: getattr(self, name) for name in extras}

    def to_depth(self, depth: Any) -> "LayerTable":
        """Without the rows below `depth`, whose counts go to their ancestors."""
        depth = check_count(depth, "depth", minimum=0)
        kept: list[LayerRow] = []
        first_call: dict[str, LayerRow] = {}
        for row in self:
            if row.depth <= depth:
                kept.append(replace(row))
                first_call.setdefault(row.layer, kept[-1])
                continue
            parent = kept[-1] if row.call else nearest_ancestor(row.layer, first_call) or kept[0]
            for count in COUNTS:
                setattr(parent, count, getattr(parent, count) + getattr(row, count))
        return LayerTable(kept, self.buffers, self.weight_bytes, self.output_bytes)

    def __repr__(self) -> str:
        return format_table(self, self.totals)


def nearest_ancestor(layer: str, rows: dict[str, LayerRow]) -> LayerRow | None:
    while layer := layer.rpartition(".")[0]:
        if layer in rows:
            return rows[layer]
    return None
