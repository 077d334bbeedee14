"""The folding of a model's graph, and its drawing.

Folding makes one node of each module call at some depth. A drawing is small enough to read: it has
the main flow, with repeats and straight runs folded too.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ...inspection.graph import Graph, ModuleCall, Operation, Shape
from ...modules.layers import ROOT
from ...operations.names import CASTS, RESHAPES, TURNS
from ...utils.errors import shape_text
from ...values.results import Table

_UNSEEN = CASTS | RESHAPES | TURNS | {"dropout", "getitem", "split", "chunk", "unbind", "detach"}
_MOST_UNJOINED_NODES, _MOST_BOXES = 22, 44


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


class Box(NamedTuple):
    """One box of a drawing, which stands for a node or a straight run of nodes."""

    label: str
    kind: str
    shape: str
    block: str | None  # such as "5 like layer3.1"


class Drawing(NamedTuple):
    """The boxes of a graph folded at `depth`, and the edges between them, by the boxes' indices."""

    boxes: Table[Box]
    edges: list[tuple[int, int]]
    depth: int


def _main_flow(nodes: list[Node]) -> list[Node]:
    """Drop the nodes for masks, positions and reshaping, and connect the rest across the gaps."""
    stands_for: dict[Node, list[Node]] = {}
    for node in nodes:
        node.sources = list(dict.fromkeys(s for source in node.sources for s in stands_for[source]))
        if node.kind == "input":
            is_seen = node is nodes[0] or node.is_floating or node.type.endswith("input_ids")
            stands_for[node] = [node] if is_seen and not node.type.endswith("mask") else []
        elif node.kind == "operation" and not (node.is_floating and node.type not in _UNSEEN):
            stands_for[node] = node.sources if node.type in _UNSEEN else []
        elif node.type == "Identity" or node.type.startswith("Drop"):
            stands_for[node] = node.sources
        else:
            stands_for[node] = [node] if node.sources or node.has_weights else []
    return [node for node in nodes if stands_for[node] == [node] or node.kind == "output"]


def _signature(call: ModuleCall) -> tuple[object, ...]:
    """Return what two calls must share to count as repeats of one block."""
    stem, _, number = call.key.site.path.rpartition(".")
    input_shape = call.input_source.shape if call.input_source else None
    place = stem if number.isdigit() else call.key.site
    return place, call.type, call.weights, input_shape, call.shape


def _repeats(call: ModuleCall) -> list[list[ModuleCall]]:
    """Return the runs of like blocks that follow each other within a call."""
    repeats = []
    for run in (list(run) for _, run in groupby(call.children, _signature)):
        if len(run) > 1 and run[0].weights:
            repeats.append(run)
        else:
            repeats += [inner for child in run for inner in _repeats(child)]
    return repeats


def _is_interrupted(nodes: list[Node], run: set[Node]) -> bool:
    """Return whether the flow leaves the run and comes back, as through a ReLU between layers."""
    after: set[Node] = set()
    for node in nodes:
        if node not in run and any(source in run or source in after for source in node.sources):
            after.add(node)
    return any(source in after for node in run for source in node.sources)


def _without_repeats(nodes: list[Node], root: ModuleCall) -> tuple[list[Node], dict[Node, str]]:
    """Keep the first of each run of like blocks. Return the nodes, and those blocks' labels."""
    blocks: dict[Node, str] = {}
    for run in _repeats(root):
        copies = [[n for n in nodes if n.call is call or call in n.within] for call in run]
        if not copies[0] or any(len(copy) != len(copies[0]) for copy in copies):
            continue
        kept = {
            node: first for block in copies for node, first in zip(block, copies[0], strict=True)
        }
        if _is_interrupted(nodes, set(kept)):
            continue
        nodes = [node for node in nodes if kept.get(node, node) is node]
        for node in nodes:
            node.sources = list(dict.fromkeys(kept.get(s, s) for s in node.sources))
        blocks |= dict.fromkeys(copies[0], f"{len(run)} like {run[0].key.site}")
    return nodes, blocks


def _has_skip(nodes: list[Node]) -> bool:
    """Return whether there is a path around some layer that has weights."""
    before: dict[Node, set[Node]] = {}
    for node in nodes:
        before[node] = set(node.sources).union(*(before.get(s, ()) for s in node.sources))
        around = (s for s in node.sources if s.kind != "input" or s.is_floating)
        for start in around if node.kind != "output" else ():
            if any(
                start in before.get(between, ()) and between.has_weights for between in before[node]
            ):
                return True
    return False


def _runs(nodes: list[Node], blocks: dict[Node, str]) -> list[list[Node]]:
    """Group the nodes that follow each other with no way in or out between them."""
    consumers = Counter(source for node in nodes for source in node.sources)
    run_of: dict[Node, list[Node]] = {}
    for node in nodes:
        may_join = len(node.sources) == 1 and len(nodes) > _MOST_UNJOINED_NODES
        last = node.sources[0] if may_join else node  # the node itself is in no run yet
        joins = last in run_of and consumers[last] == 1 and blocks.get(last) == blocks.get(node)
        joins = joins and last.kind != "input" and node.kind != "output"
        joins = joins and (last.kind == "module" or not node.has_weights)
        run_of[node] = run_of[last] if joins else []
        run_of[node].append(node)
    return list({id(run): run for run in run_of.values()}.values())


def _label(run: list[Node]) -> str:
    first, last = run[0], run[-1]
    if first.kind in ("input", "output"):
        return first.type
    name = first.layer.removeprefix(f"{ROOT}:")
    if len(run) == 1:
        return name if first.kind == "operation" else f"{name} ({first.type})"
    shared = [a for a, b in zip(first.within, last.within, strict=False) if a is b]
    rest = last.layer.removeprefix(shared[-1].key.site.path)[1:] if len(shared) > 1 else last.layer
    return f"{name}{', ' if len(run) == 2 else ' ... '}{rest.removeprefix(f'{ROOT}:')}"


def _drawn(graph: Graph, depth: int) -> tuple[Drawing, bool]:
    """Return the drawing at one depth, and whether it shows a skip connection legibly."""
    nodes, blocks = _without_repeats(_main_flow(fold(graph, depth)), graph.calls[0])
    runs = _runs(nodes, blocks)
    place = {node: number for number, run in enumerate(runs) for node in run}
    edges = dict.fromkeys((place[s], place[run[0]]) for run in runs for s in run[0].sources)
    boxes = [
        Box(_label(run), run[0].kind, shape_text((run[-1].shape or ())[1:]), blocks.get(run[0]))
        for run in runs
    ]
    shows_skips = len(runs) <= _MOST_BOXES and _has_skip(nodes) and not any(n.leaks for n in nodes)
    return Drawing(Table(boxes, Box), list(edges), depth), shows_skips


def drawing_of(graph: Graph, depth: int | None) -> Drawing:
    """Return the drawing of a graph at `depth`.

    The default is the first depth that shows a skip connection, or the last that is legible.
    """
    if depth is not None:
        return _drawn(graph, depth)[0]
    best, has_skip = _drawn(graph, 1)
    for deeper in range(2, max(len(call.lineage) for call in graph.calls) + 1):
        if has_skip:
            break
        drawing, has_skip = _drawn(graph, deeper)
        if len(drawing.boxes) > _MOST_BOXES:
            break
        if (drawing.boxes, drawing.edges) != (best.boxes, best.edges):
            best = drawing
    return best
