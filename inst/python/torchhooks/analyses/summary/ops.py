"""`find_ops`: the operations that a model's layers call."""

from typing import Any, NamedTuple

from ...inputs.made_up import first_pass
from ...inspection.graph import Shape
from ...modules.layers import Layers
from ...modules.models import as_module
from ...values.results import Table
from ...values.selection import select_layers


class Op(NamedTuple):
    layer: str  # its address
    op: str
    shape: Shape


def find_ops(model: Any, x: Any = None, layers: Layers = None, batch_size: int = 32) -> Table[Op]:
    """A row for each operation that the layers' own `forward` calls, by default everywhere.

    >>> [op.layer for op in find_ops(resnet, photos, "layer1.*")]
    ['layer1.0:add', 'layer1.1:add']

    Shapes are those of the first batch.
    """
    selected = select_layers(as_module(model), layers)
    wanted = (
        None if layers is None else {(at.path, at.site.is_inside and at.part) for at in selected}
    )
    chart = first_pass(model, x, batch_size)
    ops = [
        Op(chart.names[each.key], each.name, each.shape)
        for each in chart.operations
        if each.key is not None
        if wanted is None or wanted & {(each.key.site.path, False), each.key.site}
    ]
    return Table(ops, Op)
