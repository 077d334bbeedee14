"""Finding a model's blocks, their parts and its unembedding, by watching one pass.

A transformer block's parts are found by following its residual stream. That is taken to be whatever
comes from the block's input without passing through a projection, and a branch to be what is added
to it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..operations.names import CASTS, PRODUCTS, RESHAPES, TURNS
from ..values.address import Address
from ..values.layout import Layout
from .causality import predicting_ids
from .facts import remembered
from .graph import Graph, ModuleCall, Operation, outline_if_any, outline_of

_PROJECTIONS = PRODUCTS | {"linear", "addmm", "mm", "conv1d", "conv2d", "grouped_mm"}
_UNCHANGING = CASTS | RESHAPES | TURNS | {"dropout", ""}
_SAME_FOR_EACH_SCORE = CASTS | RESHAPES | {"", "tanh", "mul", "div"}  # as where scores are capped
_ROUTING = ("topk", "index_add", "scatter", "scatter_add")


class BlockStack(NamedTuple):
    """A model's blocks and head as paths and addresses, so that it keeps no module alive."""

    pieces: list[str]  # the pass is these modules' calls, and the operations between them
    blocks: list[str]  # those that carry the residual stream to the output
    head: str | None  # it gives a score for each token of the vocabulary
    after_blocks: set[str]  # the names of the operations from there on
    is_by_id: bool = False  # the output has scores for each id that it predicts from, and no others
    after_head: tuple[str, ...] = ()  # the modules that run later, and may be given its scores
    ends_plainly: bool = False  # what follows the head treats every score alike


def _is_numbered(call: ModuleCall) -> bool:
    return call.key.site.path.rpartition(".")[2].isdigit()


def _keeps_shape(call: ModuleCall) -> bool:
    return call.input_source is not None and call.input_source.shape == call.shape


def _pieces(call: ModuleCall) -> list[ModuleCall]:
    """Split a call down to the members of lists, or to modules that call no other."""
    groups = (
        [child] if _is_numbered(child) or not child.children else _pieces(child)
        for child in call.children
    )
    return [piece for group in groups for piece in group]


def blocks_of(graph: Graph) -> list[ModuleCall]:
    """Return the last list of pieces that have weights and keep the shape of their input."""
    candidates = [
        piece
        for piece in _pieces(graph.calls[0])
        if _is_numbered(piece) and piece.children and piece.weights and _keeps_shape(piece)
    ]
    return [piece for piece in candidates if piece.parent is candidates[-1].parent]


def _head(graph: Graph, pieces: list[ModuleCall]) -> ModuleCall | None:
    """Return the last piece with a weight matrix, if it gives the logits of each token."""
    matrices = [piece for piece in pieces if any(len(shape) == 2 for shape in piece.weights)]
    last = matrices[-1] if matrices else None
    shape = graph.calls[0].shape
    if last is None or last.children or last.input_source is None or len(shape or ()) != 3:
        return None
    by_token = (last.input_source.shape or ())[:2] == (shape or ())[:2]
    return last if by_token and math.prod(last.shape or ()) >= math.prod(shape or ()) else None


@remembered()
def _stack(layout: Layout, is_needed: bool) -> BlockStack | None:
    if (graph := (outline_of if is_needed else outline_if_any)(layout)) is None:
        return None
    pieces, blocks = _pieces(graph.calls[0]), blocks_of(graph)
    head = _head(graph, pieces)
    end = graph.operations.index(blocks[-1].operations[-1]) + 1 if blocks else 0
    predicting = None if layout.row_dims else predicting_ids(layout.few_rows())
    calls_after = graph.calls[graph.calls.index(head) + 1 :] if head else []
    last = graph.operations.index(head.operations[-1]) if head and head.operations else -1
    return BlockStack(
        list(dict.fromkeys(piece.key.site.path for piece in pieces if piece is not head)),
        [graph.names[block.key] for block in blocks],
        head.key.site.path if head else None,
        {operation.name for operation in graph.operations[end:]},
        predicting is not None and (graph.calls[0].shape or ())[:2] == predicting[1].shape,
        tuple(call.key.site.path for call in calls_after),
        all(operation.name in _SAME_FOR_EACH_SCORE for operation in graph.operations[last + 1 :]),
    )


def stack_of(layout: Layout, is_needed: bool = True) -> BlockStack:
    """Return the model's `BlockStack`, which is empty if no dry run can be made.

    If the model fails in that dry run, its error is raised only where the stack `is_needed`.
    """
    return _stack(layout, is_needed) or BlockStack([], [], None, set())


class _Branch(NamedTuple):
    """A result that is added to the residual stream, and the attentions that it comes from."""

    end: Operation
    attentions: frozenset[Operation]


def _size(operation: Operation | None) -> int:
    return math.prod(operation.shape or ()) if operation else -1


def branches_of(block: ModuleCall) -> list[_Branch]:
    """Return what a block adds to its residual stream.

    The stream is what comes from the block's input without passing through a projection.
    """
    stream, size = {block.input_source}, _size(block.input_source)
    written: dict[Operation, frozenset[Operation]] = {}  # with the attentions that it comes from
    branches: list[_Branch] = []
    for operation in block.operations:
        carried = [source for source in operation.sources if source in written]
        whole = [source for source in carried if _size(source) == size]
        in_stream = any(source in stream for source in operation.sources)
        if operation.name == "add" and len(whole) == len(carried) == 1 and in_stream:
            if not any(branch.end in whole[0].sources for branch in branches):
                branches.append(_Branch(whole[0], written[whole[0]]))
            stream.add(operation)
        elif carried or (in_stream and (operation.name in _PROJECTIONS or operation.attention_of)):
            side_by_side = len(whole) == 2 and sum(bool(written[end]) for end in whole) == 1
            if operation.name == "add" and side_by_side:
                branches += [_Branch(end, written[end]) for end in whole]
            attentions = [operation] if operation.attention_of else []
            written[operation] = frozenset(attentions).union(
                *(written[source] for source in carried)
            )
        elif in_stream:
            stream.add(operation)
    return branches


def _block_of(attention: ModuleCall) -> ModuleCall:
    """Return the nearest call around an attention that has an MLP too.

    Failing that, it is the nearest in a numbered list.
    """
    around = attention.lineage[::-1]
    same_shape = filter(_keeps_shape, around)
    with_mlp = [call for call in same_shape if any(not b.attentions for b in branches_of(call))]
    numbered = filter(_is_numbered, around)
    return next(iter([*with_mlp[:1], *numbered, *around[1:], attention]))


def _same_values(operation: Operation) -> Iterator[Operation]:
    """Yield an operation, and the earlier ones whose numbers it only casts or rearranges."""
    yield operation
    while operation.name in _UNCHANGING and len(operation.sources) == 1:
        operation = operation.sources[0]
        yield operation


def _descendants(block: ModuleCall) -> list[ModuleCall]:
    """Return all calls inside a block, parents first."""
    return [call for child in block.children for call in (child, *_descendants(child))]


def _producer(block: ModuleCall, value: Operation, outermost: bool) -> ModuleCall | None:
    """Return the call whose output `value` is. One that merely passes it on does not count."""
    same = list(_same_values(value))
    calls = [c for c in _descendants(block) if c.output_source in same and same[-1] in c.operations]
    return calls[0 if outermost else -1] if calls else None


def _address(graph: Graph, block: ModuleCall, value: Operation) -> str | None:
    if (producer := _producer(block, value, outermost=True)) is not None:
        return graph.names[producer.key]
    key = next((step.key for step in _same_values(value) if step.key), None)
    return graph.names[key] if key else None


def _neurons(graph: Graph, block: ModuleCall, end: Operation) -> str | None:
    """Return the address of what enters the MLP's last projection.

    A mixture of experts has no one such value.
    """
    steps = block.operations[: block.operations.index(end) + 1]
    down = next((step for step in reversed(steps) if step.name in _PROJECTIONS), None)
    if down is None or not down.has_weights or len(down.sources) != 1 or down.call is None:
        return None
    if any(step.name in _ROUTING for step in steps):
        return None
    if (producer := _producer(block, down.sources[0], outermost=False)) is not None:
        return graph.names[producer.key]
    same = list(_same_values(down.sources[0]))
    if not down.call.children and down.call.input_source in same:
        return graph.address(down.call, "input")
    return _address(graph, block, down.sources[0])


def _parts(
    graph: Graph, block: ModuleCall, attentions: dict[Operation, Address]
) -> Iterator[tuple[str, str | None]]:
    branches = branches_of(block)
    yield "block_input", graph.address(block, "input")
    for operation, pattern in attentions.items():
        its_branch = next((branch for branch in branches if operation in branch.attentions), None)
        assert operation.attention_of is not None
        module_address = graph.names[operation.attention_of.key]
        yield "attention", _address(graph, block, its_branch.end) if its_branch else module_address
        yield "pattern", str(pattern)
        yield "heads", str(pattern._replace(part="heads"))
    for branch in (branch for branch in branches if not branch.attentions):
        yield "mlp", _address(graph, block, branch.end)
        yield "neurons", _neurons(graph, block, branch.end)
    yield "block_output", graph.names[block.key]


def parts_in(graph: Graph) -> list[tuple[ModuleCall, str, str]]:
    """Return the block, the name and the address of each part of a transformer."""
    owners = {step: step.attention_of for step in graph.operations if step.attention_of}
    totals = Counter(owner.key.site.path for owner in owners.values())
    counts: Counter[str] = Counter()
    blocks: dict[ModuleCall, dict[Operation, Address]] = {}
    for operation, owner in owners.items():
        path = owner.key.site.path
        address = Address(path, "pattern", counts[path] if totals[path] > 1 else None)
        blocks.setdefault(_block_of(owner), {})[operation] = address
        counts[path] += 1
    return [
        (block, part, layer)
        for block, attentions in blocks.items()
        for part, layer in _parts(graph, block, attentions)
        if layer is not None
    ]
