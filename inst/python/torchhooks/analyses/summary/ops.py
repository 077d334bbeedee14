"""`find_ops`: the operations that a model's layers call."""

from typing import NamedTuple

from ...inputs.made_up import first_pass
from ...inspection.graph import Shape
from ...modules.layers import Layers
from ...modules.models import as_module
from ...utils.types import Input, Model
from ...values.results import Table
from ...values.selection import select_layers


class Op(NamedTuple):
    """One call of an operation, as `find_ops` lists it.

    Attributes:
        layer: The operation's address, such as "layer1.0:add".
        op: The operation's name, such as "add".
        shape: The shape of its result for the first batch.
    """

    layer: str
    op: str
    shape: Shape


def find_ops(
    model: Model, x: Input | None = None, layers: Layers = None, batch_size: int = 32
) -> Table[Op]:
    """List the operations that the layers' own `forward` calls, in call order.

    Args:
        model: A module or a fastai Learner.
        x: An input, as for `run_model`. By default, a row is made up.
        layers: Paths or globs of the layers whose operations to list. By default, all.
        batch_size: The rows in the first batch of `x`, which is the only one that is run.

    >>> [op.layer for op in find_ops(resnet, photos, "layer1.*")]
    ['layer1.0:add', 'layer1.1:add']
    """
    selected = select_layers(as_module(model), layers)
    # A part of None stands for all the operations of a layer.
    wanted = {(at.path, at.part if at.site.is_inside else None) for at in selected}
    graph = first_pass(model, x, batch_size)
    ops = [
        Op(graph.names[op.key], op.name, op.shape)
        for op in graph.operations
        if op.key is not None
        if layers is None or wanted & {(op.key.site.path, None), op.key.site}
    ]
    return Table(ops, Op)
