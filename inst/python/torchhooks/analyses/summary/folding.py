"""The folding of a model's graph, so that each module call at some depth becomes one node."""

from dataclasses import dataclass, field

from ...inspection.graph import Graph, ModuleCall, Operation, Shape
from ...modules.layers import ROOT


@dataclass(eq=False)
class Node:
    """A node of the folded graph: an input, a module call, an operation or the output."""

    layer: str
    kind: str
    type: str
    shape: Shape
    within: list[ModuleCall]  # the calls around it, from the model down
    is_floating: bool = True
    call: ModuleCall | None = None
    has_weights: bool = False
    leaks: bool = False  # a value from within it is used outside, as a U-Net's encoder's are
    sources: list["Node"] = field(default_factory=list)


def _closed_call(operation: Operation, depth: int | None) -> ModuleCall | None:
    """Return the module call whose node holds the operation, or None if no call's node does."""
    assert operation.call is not None
    lineage = operation.call.lineage
    if depth is not None and len(lineage) > depth:
        return lineage[depth]
    return None if operation.call.children or len(lineage) == 1 else operation.call


def _inputs(graph: Graph) -> dict[Operation, Node]:
    """Return the node of each model input.

    The first is named by its address, and the others also by their arguments' names.
    """
    by_name: dict[str, Node] = {}
    for argument in graph.inputs:
        layer = f"{ROOT}:input" + (f" {argument.name}" if by_name else "")
        node = Node(layer, "input", argument.name, argument.shape, [], argument.is_floating)
        by_name.setdefault(argument.name, node)
    return {argument: by_name[argument.name] for argument in graph.inputs}


def _leading_somewhere(nodes: list[Node]) -> list[Node]:
    """Drop the operations whose results no other node needs, as they only check something."""
    needed = {node for node in nodes if node.kind != "operation"}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.sources)
    return [node for node in nodes if node in needed]


def fold(graph: Graph, depth: int | None) -> list[Node]:
    """Return the nodes of the graph with module calls closed at `depth`, or else at the leaves.

    The nodes are in the order in which they begin, so each comes after its sources.
    """
    inputs = _inputs(graph)
    nodes = list(dict.fromkeys(inputs.values()))
    # For each operation, the nodes that its result comes from.
    homes = {argument: [node] for argument, node in inputs.items()}
    closed: dict[ModuleCall, Node] = {}
    for operation in graph.operations:
        sources = [node for source in operation.sources for node in homes[source]]
        call = _closed_call(operation, depth)
        for source in operation.sources:
            inner = _closed_call(source, depth) if source.call and source.is_floating else None
            if inner is not None and inner is not call and source not in inner.outputs:
                closed[inner].leaks = True
        if call is None and operation.key is None:  # an attribute, or a hook's work
            homes[operation] = sources
            continue
        if call is None:
            assert operation.key is not None and operation.call is not None
            name = graph.names[operation.key]
            node = Node(name, "operation", operation.name, operation.shape, operation.call.lineage)
            nodes.append(node)
        elif call in closed:
            node = closed[call]
        else:
            node = Node(graph.names[call.key], "module", call.type, call.shape, call.lineage[:-1])
            node.call = call
            closed[call] = node
            nodes.append(node)
        producer = call.output_source if call and call.output_source else operation
        node.is_floating = producer.is_floating
        node.has_weights |= operation.has_weights
        node.sources = [s for s in dict.fromkeys((*node.sources, *sources)) if s is not node]
        homes[operation] = [node]
    output = Node(ROOT, "output", "output", graph.calls[0].shape, [])
    output.sources = list(
        dict.fromkeys(node for result in graph.calls[0].outputs for node in homes[result])
    )
    return _leading_somewhere([*nodes, output])
