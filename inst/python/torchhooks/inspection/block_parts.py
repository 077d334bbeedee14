"""The parts of each block of a transformer, found by following its residual stream."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..operations.names import CASTS, PRODUCTS, RESHAPES, TURNS
from ..values.address import Address
from .graph import Graph, ModuleCall, Operation

_PROJECTIONS = PRODUCTS | {"linear", "addmm", "mm", "conv1d", "conv2d", "grouped_mm"}
_UNCHANGING = CASTS | RESHAPES | TURNS | {"dropout", ""}
_ROUTING = ("topk", "index_add", "scatter", "scatter_add")


class _Branch(NamedTuple):
    """What is added to the stream."""

    end: Operation
    attentions: frozenset[Operation]


def _size(operation: Operation | None) -> int:
    return math.prod(operation.shape or ()) if operation else -1


def _branches(block: ModuleCall) -> list[_Branch]:
    """The stream is what comes from the block's input without passing through a projection."""
    stream, size = {block.given}, _size(block.given)
    written: dict[Operation, frozenset[Operation]] = {}  # with the attentions that it comes from
    found: list[_Branch] = []
    for each in block.operations:
        carried = [source for source in each.sources if source in written]
        whole = [source for source in carried if _size(source) == size]
        in_stream = any(source in stream for source in each.sources)
        if each.name == "add" and len(whole) == len(carried) == 1 and in_stream:
            if not any(branch.end in whole[0].sources for branch in found):
                found.append(_Branch(whole[0], written[whole[0]]))
            stream.add(each)
        elif carried or (in_stream and (each.name in _PROJECTIONS or each.attention_of)):
            side_by_side = len(whole) == 2 and sum(bool(written[own]) for own in whole) == 1
            if each.name == "add" and side_by_side:
                found += [_Branch(own, written[own]) for own in whole]
            own = [each] if each.attention_of else []
            written[each] = frozenset(own).union(*(written[source] for source in carried))
        elif in_stream:
            stream.add(each)
    return found


def _block_of(attention: ModuleCall) -> ModuleCall:
    """The nearest call around it that also has an MLP, or else the nearest in a numbered list."""
    around = attention.lineage[::-1]
    keeping = [call for call in around if call.given and call.given.shape == call.shape]
    whole = [call for call in keeping if any(not b.attentions for b in _branches(call))]
    listed = [call for call in around if call.key.site.path.rpartition(".")[2].isdigit()]
    return next(iter([*whole[:1], *listed, *around[1:], attention]))


def _behind(operation: Operation) -> Iterator[Operation]:
    """It, and those that it has the same numbers as."""
    yield operation
    while operation.name in _UNCHANGING and len(operation.sources) == 1:
        yield (operation := operation.sources[0])


def _inside(block: ModuleCall) -> list[ModuleCall]:
    """Parents first."""
    return [call for child in block.children for call in (child, *_inside(child))]


def _giver(block: ModuleCall, value: Operation, outermost: bool) -> ModuleCall | None:
    """A module whose output it is. One that merely passes it on does not count."""
    same = list(_behind(value))
    calls = [c for c in _inside(block) if c.gave in same and same[-1] in c.operations]
    return calls[0 if outermost else -1] if calls else None


def _address(chart: Graph, block: ModuleCall, value: Operation) -> str | None:
    giver = _giver(block, value, outermost=True)
    key = giver.key if giver else next((own.key for own in _behind(value) if own.key), None)
    return chart.names[key] if key else None


def _neurons(chart: Graph, block: ModuleCall, end: Operation) -> str | None:
    """What enters the MLP's last projection. A mixture of experts has no one such value."""
    steps = block.operations[: block.operations.index(end) + 1]
    down = next((each for each in reversed(steps) if each.name in _PROJECTIONS), None)
    if down is None or not down.has_weights or len(down.sources) != 1 or down.call is None:
        return None
    if any(each.name in _ROUTING for each in steps):
        return None
    if (giver := _giver(block, down.sources[0], outermost=False)) is not None:
        return chart.names[giver.key]
    is_layer = not down.call.children and down.call.given in list(_behind(down.sources[0]))
    return (
        chart.address(down.call, "input") if is_layer else _address(chart, block, down.sources[0])
    )


def _parts(
    chart: Graph, block: ModuleCall, attentions: dict[Operation, Address]
) -> Iterator[tuple[str, str | None]]:
    branches = _branches(block)
    yield "block_input", chart.address(block, "input")
    for operation, pattern in attentions.items():
        own = next((branch for branch in branches if operation in branch.attentions), None)
        assert operation.attention_of is not None
        whole = chart.names[operation.attention_of.key]
        yield "attention", _address(chart, block, own.end) if own else whole
        yield "pattern", str(pattern)
        yield "heads", str(pattern._replace(part="heads"))
    for branch in (branch for branch in branches if not branch.attentions):
        yield "mlp", _address(chart, block, branch.end)
        yield "neurons", _neurons(chart, block, branch.end)
    yield "block_output", chart.names[block.key]


def parts_in(chart: Graph) -> list[tuple[ModuleCall, str, str]]:
    """Each part's block, name and address."""
    owners = {each: each.attention_of for each in chart.operations if each.attention_of}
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
        for part, layer in _parts(chart, block, attentions)
        if layer is not None
    ]
