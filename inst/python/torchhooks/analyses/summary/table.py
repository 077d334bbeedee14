"""The layer table: its rows, totals and roll-up."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...utils.errors import check_count
from ...values.results import Table
from .table_text import format_table

Shape = tuple[int, ...] | None
COUNTS = ("params", "trainable_params", "macs", "activations")


@dataclass
class LayerRow:
    """One module call, as `layer_info` lists it.

    The four counts are the call's own share, without its children's.

    Attributes:
        layer: The module's path.
        call: The number of this call, from 1. It is 0 for a module that owns parameters and never
            ran.
        type: The name of the module's class.
        depth: The number of calls around this one.
        leaf: Whether the module has no children.
        input_shape: The shape of the first tensor that it was given, or None.
        output_shape: The shape of the first tensor that it returned, or None.
        params: The count of numbers in its parameters.
        trainable_params: The count of those that are trainable.
        macs: The count of multiply-accumulates.
        activations: The count of numbers that its convolutions put out.
        output_bytes: The size of all that it returned.
        other_shapes: The shapes of a nested output's tensors after the first.
    """

    layer: str
    call: int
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
    other_shapes: tuple[tuple[int, ...], ...] = ()


class LayerTable(Table[LayerRow]):
    """The rows of `layer_info`, with the totals that rows do not hold.

    Args:
        rows: A `LayerRow` for each call.
        buffers: The count of numbers in the model's buffers.
        weight_bytes: The size of its parameters and buffers.
        output_bytes: The size of the outputs of all leaf calls.
    """

    def __init__(
        self, rows: Iterable[LayerRow], buffers: int, weight_bytes: int, output_bytes: int
    ) -> None:
        super().__init__(rows, LayerRow)
        self.buffers = buffers
        self.weight_bytes = weight_bytes
        self.output_bytes = output_bytes

    @property
    def totals(self) -> dict[str, int]:
        """Return the sums of the four counts, with `buffers`, `weight_bytes` and `output_bytes`."""
        sums = {count: sum(getattr(row, count) for row in self) for count in COUNTS}
        extras = ("buffers", "weight_bytes", "output_bytes")
        return sums | {name: getattr(self, name) for name in extras}

    def to_depth(self, depth: int) -> "LayerTable":
        """Return a table without the deeper rows, whose counts go to their ancestors.

        Args:
            depth: The greatest depth to keep. The model itself is at depth 0.
        """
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
    """Return the row of the nearest module around `layer` that has one, or None."""
    while layer := layer.rpartition(".")[0]:
        if layer in rows:
            return rows[layer]
    return None
