"""The layer table: its rows, totals and roll-up, and its text.

R lays the table out too, since a saved one must print without Python. Shared golden files keep the
two layouts equal.
"""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...inspection.graph import Shape
from ...utils.errors import check_count, shape_text
from ...utils.memory import bytes_text
from ...values.results import Table

COUNTS = ("params", "trainable_params", "macs", "activations")
_LEFT_ALIGNED = ("layer", "type", "output")
_DROPPED_FIRST = ("activations", "memory", "type")
_NARROWEST_NAME = 12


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


def count_text(count: float) -> str:
    """Abbreviate a count, such as 1234567 to "1.23M"."""
    if count < 1000:
        return f"{count:.0f}"
    for unit in "kMG":
        count /= 1000
        if count < 999.5:
            return f"{count:.3g}{unit}"
    return f"{count / 1000:,.1f}T"


def _names(rows: Sequence[LayerRow], short: bool) -> list[str]:
    """Return the rows' indented names. If `short`, they leave out their parents' paths."""
    calls = Counter(row.layer for row in rows)
    names = []
    parents: dict[int, str] = {}
    for row in rows:
        name = row.layer
        prefix = parents.get(row.depth - 1, "") + "."
        if short and row.call and name.startswith(prefix):
            name = name[len(prefix) - 1 :]
        parents[row.depth] = row.layer
        suffix = f"#{row.call}" if calls[row.layer] > 1 else ""
        names.append(("  " * row.depth if row.call else "") + name + suffix)
    return names


def _shapes_text(*shapes: tuple[int, ...]) -> str:
    runs = [(shape_text(shape), len(list(run))) for shape, run in itertools.groupby(shapes)]
    return ", ".join(f"{n} of {text}" if n > 2 else ", ".join([text] * n) for text, n in runs)


def _columns(rows: Sequence[LayerRow]) -> dict[str, list[str]]:
    def output(row: LayerRow) -> str:
        if not row.call:
            return "not called"
        if row.output_shape is None:
            return ""
        return _shapes_text(row.output_shape, *row.other_shapes)

    return {
        "layer": _names(rows, short=False),
        "type": [row.type for row in rows],
        "output": [output(row) for row in rows],
        "params": [count_text(row.params) if row.params else "" for row in rows],
        "MACs": [count_text(row.macs) if row.macs else "" for row in rows],
        "activations": [count_text(row.activations) if row.activations else "" for row in rows],
        "memory": [bytes_text(row.output_bytes) if row.output_bytes else "" for row in rows],
    }


def _widths(columns: dict[str, list[str]]) -> dict[str, int]:
    return {title: max(map(len, [title, *cells])) for title, cells in columns.items()}


def _excess(columns: dict[str, list[str]], width: int) -> int:
    """Return by how many characters the table is wider than `width`."""
    return sum(_widths(columns).values()) + 2 * (len(columns) - 1) - width


def _fit(rows: Sequence[LayerRow], width: int) -> dict[str, list[str]]:
    """Fit the columns into `width`, by shortening names, dropping columns and cutting names."""
    columns = _columns(rows)
    if _excess(columns, width) > 0:
        columns["layer"] = _names(rows, short=True)
    for title in _DROPPED_FIRST:
        if _excess(columns, width) > 0:
            del columns[title]
    room = max(_widths(columns)["layer"] - max(_excess(columns, width), 0), _NARROWEST_NAME)
    columns["layer"] = [n if len(n) <= room else "~" + n[1 - room :] for n in columns["layer"]]
    return columns


def format_table(rows: Sequence[LayerRow], totals: dict[str, int], width: int | None = None) -> str:
    """Lay out `LayerRow`s and their totals as text, by default as wide as the terminal at most."""
    columns = _fit(rows, width or shutil.get_terminal_size().columns)
    aligned = []
    for title, size in _widths(columns).items():
        justify = str.ljust if title in _LEFT_ALIGNED else str.rjust
        aligned.append([justify(cell, size) for cell in [title, *columns[title]]])
    header, *lines = ("  ".join(cells) for cells in zip(*aligned, strict=True))
    rule = "-" * len(header)
    weights, outputs = bytes_text(totals["weight_bytes"]), bytes_text(totals["output_bytes"])
    footer = [
        f"Parameters:  {totals['params']:,} ({totals['trainable_params']:,} trainable)",
        f"Buffers:     {totals['buffers']:,}",
        f"MACs:        {totals['macs']:,}",
        f"Activations: {totals['activations']:,}",
        f"Memory:      {weights} of weights, {outputs} of leaf outputs",
    ]
    return "\n".join(line.rstrip() for line in (header, rule, *lines, rule, *footer))
