"""`model_graph`: a model's modules and operations, and the flow of tensors between them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...inputs.made_up import first_pass
from ...inspection.graph import Shape
from ...utils.errors import check_count
from ...values.results import Table
from .drawing import Drawing, drawing_of
from .folding import fold


class GraphNode(NamedTuple):
    layer: str
    kind: str  # "input", "module", "operation" or "output"
    type: str
    depth: int
    shape: Shape


@dataclass
class ModelGraph:
    """`edges` are pairs of the nodes' `layer`. `drawing` is the simpler graph that R plots."""

    nodes: Table[GraphNode]
    edges: list[tuple[str, str]]
    drawing: Drawing

    def __repr__(self) -> str:
        return f"<ModelGraph of {len(self.nodes)} nodes and {len(self.edges)} edges>"


def model_graph(
    model: Any, x: Any = None, depth: int | None = None, batch_size: int = 32
) -> ModelGraph:
    """The graph of one pass. Calls that are `depth` deep, or call no module, are single nodes.

    >>> graph = model_graph(resnet)
    >>> sorted(source for source, target in graph.edges if target == "layer1.0:add")
    ['layer1.0.bn2', 'maxpool']

    It needs no weights. Without `x`, a row is made up.
    """
    depth = None if depth is None else check_count(depth, "depth")
    chart = first_pass(model, x, batch_size)
    nodes = fold(chart, depth)
    return ModelGraph(
        Table(GraphNode(n.layer, n.kind, n.type, len(n.within), n.shape) for n in nodes),
        [(source.layer, node.layer) for node in nodes for source in node.sources],
        drawing_of(chart, depth),
    )
