"""A flowchart as a graph in which each module call below some depth is one node."""

from dataclasses import dataclass, field

from ...inspection.graph import Graph, ModuleCall, Operation, Shape
from ...modules.layers import ROOT


@dataclass(eq=False)
class Node:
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
    """The one whose node holds the operation."""
    assert operation.call is not None
    lineage = operation.call.lineage
    if depth is not None and len(lineage) > depth:
        return lineage[depth]
    return None if operation.call.children or len(lineage) == 1 else operation.call


def _inputs(chart: Graph) -> dict[Operation, Node]:
    """The first has its address, and the others their arguments' names."""
    by_name: dict[str, Node] = {}
    for each in chart.inputs:
        layer = f"{ROOT}:input" + (f" {each.name}" if by_name else "")
        by_name.setdefault(
            each.name, Node(layer, "input", each.name, each.shape, [], each.is_floating)
        )
    return {each: by_name[each.name] for each in chart.inputs}


def _leading_somewhere(nodes: list[Node]) -> list[Node]:
    """Without the operations that only check something."""
    needed = {node for node in nodes if node.kind != "operation"}
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.sources)
    return [node for node in nodes if node in needed]


def fold(chart: Graph, depth: int | None) -> list[Node]:
    """In the order in which they begin, so each comes after its sources."""
    inputs = _inputs(chart)
    nodes = list(dict.fromkeys(inputs.values()))
    homes = {each: [node] for each, node in inputs.items()}
    closed: dict[ModuleCall, Node] = {}
    for operation in chart.operations:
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
            name, around = chart.names[operation.key], operation.call.lineage
            nodes.append(node := Node(name, "operation", operation.name, operation.shape, around))
        elif call in closed:
            node = closed[call]
        else:
            node = Node(chart.names[call.key], "module", call.type, call.shape, call.lineage[:-1])
            node.call, closed[call] = call, node
            nodes.append(node)
        node.is_floating = (call.gave if call and call.gave else operation).is_floating
        node.has_weights |= operation.has_weights
        node.sources = [s for s in dict.fromkeys((*node.sources, *sources)) if s is not node]
        homes[operation] = [node]
    output = Node(ROOT, "output", "output", chart.calls[0].shape, [])
    output.sources = list(
        dict.fromkeys(node for each in chart.calls[0].outputs for node in homes[each])
    )
    return _leading_somewhere([*nodes, output])
