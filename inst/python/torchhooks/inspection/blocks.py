"""Finding a model's blocks and its unembedding by watching one pass."""

import math
from typing import NamedTuple

from ..values.layout import Layout
from .facts import remembered
from .graph import Graph, ModuleCall, graph_of


class BlockStack(NamedTuple):
    """A model's blocks and head as paths and addresses, so that it keeps no module alive."""

    pieces: list[str]  # the pass is these modules' calls, and the operations between them
    blocks: list[str]  # those that carry the residual stream to the output
    head: str | None  # it gives a score for each token of the vocabulary
    after_blocks: set[str]  # the names of the operations from there on


def _is_numbered(call: ModuleCall) -> bool:
    return call.key.site.path.rpartition(".")[2].isdigit()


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
        if _is_numbered(piece) and piece.children and piece.weights
        if piece.input_source is not None and piece.input_source.shape == piece.shape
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
def _stack(layout: Layout) -> BlockStack:
    graph = graph_of(layout.few_rows())
    pieces, blocks = _pieces(graph.calls[0]), blocks_of(graph)
    head = _head(graph, pieces)
    end = graph.operations.index(blocks[-1].operations[-1]) + 1 if blocks else 0
    return BlockStack(
        list(dict.fromkeys(piece.key.site.path for piece in pieces if piece is not head)),
        [graph.names[block.key] for block in blocks],
        head.key.site.path if head else None,
        {operation.name for operation in graph.operations[end:]},
    )


def stack_of(layout: Layout) -> BlockStack:
    """Return the model's `BlockStack`, which is empty if no dry run can be made."""
    return _stack(layout) or BlockStack([], [], None, set())
