"""`find_ops`: the operations that a model's layers call."""

from typing import Any, NamedTuple

from ..core.errors import TorchhooksError, check_count
from ..core.guard import kept_random_state
from ..core.layers import Layers
from ..core.models import as_module
from ..inputs.choose import source_for
from ..values.selection import select_layers
from .dummy import dummy_batch, first_layer, fitting_shape
from .flowchart import Flowchart, Shape, flowchart_of


class Op(NamedTuple):
    layer: str  # its address
    op: str
    shape: Shape


def first_pass(model: Any, x: Any, batch_size: int) -> Flowchart:
    """Of the first batch of `x`, or without one, of a made-up row."""
    module, batch_size = as_module(model), check_count(batch_size, "batch_size")
    with kept_random_state():
        if x is None:
            layer = first_layer(module)
            shape = fitting_shape(module, layer, None, fixed_only=False)
            try:
                return flowchart_of(dummy_batch(module, layer, [shape]).layout)
            except TorchhooksError as error:
                error.args = (f"A made-up row does not fit this model, so give `x`. {error}",)
                raise
        source = source_for(model, x)
        batch = next(source.batches(batch_size if source.can_be_split else None))
        groups = source.groups(batch.rows)
        return flowchart_of((batch if len(groups) == 1 else source.take(groups[0])).layout)


def find_ops(model: Any, x: Any = None, layers: Layers = None, batch_size: int = 32) -> list[Op]:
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
    return [
        Op(chart.names[each.key], each.name, each.shape)
        for each in chart.operations
        if each.key is not None
        if wanted is None or wanted & {(each.key.site.path, False), each.key.site}
    ]
