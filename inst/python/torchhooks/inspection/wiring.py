"""Which attentions and MLPs read and write a transformer's residual stream, from one dry run."""

from typing import NamedTuple

from torch import nn

from ..modules.models import type_name
from ..utils.errors import ModelError
from ..values.layout import Layout
from .blocks import blocks_of, branches_of, parts_in
from .facts import remembered
from .graph import Graph, ModuleCall, Operation, outline_of


class BlockParts(NamedTuple):
    """The addresses of one block's parts. `attention` and `mlp` are what it adds to the stream."""

    output: str
    input: str
    heads: str
    attention: str
    mlp: str | None
    is_parallel: bool  # its MLP does not read what its attention adds

    def address(self, part: str) -> str:
        """Return the address of a field, or of the heads' "query", "key" or "value"."""
        return getattr(self, part, None) or self.heads.replace(":heads", f":{part}")


def no_circuit(model: nn.Module, why: str) -> ModelError:
    return ModelError(
        f"{type_name(model)} has no paths or edges to follow, as {why}. patch_sweep() without `to` "
        "works in any model."
    )


def _downstream(
    starts: set[Operation | None], operations: list[Operation]
) -> set[Operation | None]:
    reached = set(starts)
    for operation in operations:
        if not reached.isdisjoint(operation.sources):
            reached.add(operation)
    return reached


def _bypass(graph: Graph, blocks: list[ModuleCall]) -> str | None:
    """Return what reads an activation other than through the stream, if anything does."""
    from_inputs = _downstream({*graph.inputs}, graph.operations)
    weighted = {step for step in graph.operations if step.has_weights and step in from_inputs}
    activations = _downstream({blocks[0].input_source, *weighted}, graph.operations)
    end = graph.operations.index(blocks[-1].operations[-1]) + 1
    readers = [(f"'{graph.names[b.key]}'", b.operations, b.input_source) for b in blocks]
    readers.append(("its output", graph.operations[end:], blocks[-1].output_source))
    for name, operations, stream in readers:
        read = {source for operation in operations for source in operation.sources}
        if (read & activations) - {stream, *operations}:
            return name
    return None


def _is_parallel(block: ModuleCall) -> bool:
    ends = {bool(branch.attentions): branch.end for branch in branches_of(block)}
    return ends.get(False) not in _downstream({ends.get(True)}, block.operations)


@remembered()
def _wiring(layout: Layout) -> list[BlockParts]:
    graph, model = outline_of(layout), layout.model
    blocks, parts = blocks_of(graph), parts_in(graph)
    if not blocks or not parts:
        raise no_circuit(model, "it has no list of blocks with attention")
    if any(block not in blocks for block, *_ in parts):
        raise no_circuit(model, "its attentions are not one to a block, in one list of blocks")
    if len({block.key.site for block in blocks}) < len(blocks):
        raise no_circuit(model, "it runs one block several times")
    wiring = []
    for block in blocks:
        own = [(part, layer) for owner, part, layer in parts if owner is block]
        names, layers = [part for part, _ in own], dict(own)
        branches = 1 + names.count("mlp")
        if names.count("heads") != 1 or not len(branches_of(block)) == branches <= 2:
            why = "does not add one attention and at most one MLP to a residual stream"
            raise no_circuit(model, f"'{graph.names[block.key]}' {why}")
        found = (layers[part] for part in ("block_output", "block_input", "heads", "attention"))
        wiring.append(BlockParts._make((*found, layers.get("mlp"), _is_parallel(block))))
    if reader := _bypass(graph, blocks):
        raise no_circuit(model, f"{reader} also reads values that are not in the residual stream")
    return wiring


def wiring_of(layout: Layout) -> list[BlockParts]:
    """Return the parts of each block, and refuse a model that is no plain stack of blocks."""
    wiring: list[BlockParts] | None = _wiring(layout)
    if wiring is None:
        raise no_circuit(layout.model, "no dry run could show its blocks")
    return wiring


@remembered()
def _block_numbers(layout: Layout) -> dict[str, int]:
    blocks = dict.fromkeys(block for block, *_ in parts_in(outline_of(layout)))
    paths = dict.fromkeys(block.key.site.path for block in blocks)
    ends = {path: path.rpartition(".")[2] for path in paths}
    return {p: int(end) if end.isdigit() else n for n, (p, end) in enumerate(ends.items())}


def block_number(layout: Layout, path: str) -> int | None:
    """Return the number of the block that holds a layer, as papers count: from 0 in its list."""
    numbers = _block_numbers(layout) or {}
    return next((n for block, n in numbers.items() if f"{path}.".startswith(f"{block}.")), None)
