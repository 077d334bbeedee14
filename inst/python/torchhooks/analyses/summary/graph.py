"""`model_graph`: a model's modules and operations, and the flow of tensors between them."""

from dataclasses import dataclass
from typing import NamedTuple

from ...inputs.made_up import first_pass
from ...inspection.graph import Shape
from ...utils.errors import check_count
from ...utils.types import Input, Model
from ...values.results import Table
from .drawing import Drawing, drawing_of, fold


class GraphNode(NamedTuple):
    """One node of the graph that `model_graph` returns.

    Attributes:
        layer: The node's address. The first input is "(model):input", and any others have their
            argument's name after that.
        kind: "input", "module", "operation" or "output".
        type: The name of the module's class, of the operation or of the argument, or "output".
        depth: The number of module calls around the node.
        shape: The shape of its first tensor, or None if it has none.
    """

    layer: str
    kind: str
    type: str
    depth: int
    shape: Shape


@dataclass
class ModelGraph:
    """The flow of tensors through one pass of a model, as `model_graph` returns it.

    Attributes:
        nodes: A table of `GraphNode`, in call order.
        edges: A pair of (source, target) for each edge, by the nodes' `layer`.
        drawing: The simpler graph that R plots.
    """

    nodes: Table[GraphNode]
    edges: list[tuple[str, str]]
    drawing: Drawing

    def __repr__(self) -> str:
        return f"<ModelGraph of {len(self.nodes)} nodes and {len(self.edges)} edges>"


def model_graph(
    model: Model, x: Input | None = None, depth: int | None = None, batch_size: int = 32
) -> ModelGraph:
    """Return the graph of a model's modules and operations in one pass. It needs no weights.

    Args:
        model: A module or a fastai Learner.
        x: An input, as for `run_model`. By default, a row is made up.
        depth: The depth at which a module call is a single node. A call that calls no other module
            always is.
        batch_size: The rows in the first batch of `x`, which is the only one that is run.

    >>> graph = model_graph(resnet)
    >>> sorted(source for source, target in graph.edges if target == "layer1.0:add")
    ['layer1.0.bn2', 'maxpool']
    """
    depth = None if depth is None else check_count(depth, "depth")
    graph = first_pass(model, x, batch_size)
    nodes = fold(graph, depth)
    return ModelGraph(
        Table(GraphNode(n.layer, n.kind, n.type, len(n.within), n.shape) for n in nodes),
        [(source.layer, node.layer) for node in nodes for source in node.sources],
        drawing_of(graph, depth),
    )
