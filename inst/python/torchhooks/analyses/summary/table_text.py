"""The layer table as text. Golden files keep it equal to the R package's.

R lays the table out too, since a saved one must print without Python. Shared golden files keep the
two layouts equal.
"""

import itertools
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...utils.errors import shape_text
from ...utils.memory import bytes_text

_LEFT_ALIGNED = ("layer", "type", "output")
_DROPPED_FIRST = ("activations", "memory", "type")
_NARROWEST_NAME = 12


def count_text(count: float) -> str:
    """Abbreviate a count, such as 1234567 to "1.23M"."""
    if count < 1000:
        return f"{count:.0f}"
    for unit in "kMG":
        count /= 1000
        if count < 999.5:
            return f"{count:.3g}{unit}"
    return f"{count / 1000:,.1f}T"


def _names(rows: Sequence[Any], short: bool) -> list[str]:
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


def _columns(rows: Sequence[Any]) -> dict[str, list[str]]:
    def output(row: Any) -> str:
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


def _fit(rows: Sequence[Any], width: int) -> dict[str, list[str]]:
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


def format_table(rows: Sequence[Any], totals: dict[str, int], width: int | None = None) -> str:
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
