"""The matching of rows across representations, so that all share one order."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ...utils.errors import InputError, counted, listing, position, warn
from .representation import Representation


def places_of(wanted: list[str], names: list[str], wanted_in: str, names_in: str) -> Tensor:
    """Return where each of the `wanted` names stands in `names`.

    `wanted_in` and `names_in` say whose names they are, for messages.
    """
    if names == wanted:
        return torch.arange(len(names))
    problems = []
    for owner, side, others in ((wanted_in, wanted, set(names)), (names_in, names, set(wanted))):
        if extra := [name for name in dict.fromkeys(side) if name not in others]:
            problems.append(f"Only {owner} has {listing(extra, 3)}.")
    repeated = [name for side in (wanted, names) for name, n in Counter(side).items() if n > 1]
    if problems or repeated:
        cause = " ".join(problems) or f"They differ in order, and '{repeated[0]}' is repeated."
        raise InputError(
            f"The row names of {wanted_in} and {names_in} do not match. {cause} To pair the rows "
            "by their order, remove the names from one of them."
        )
    row_numbers = [str(position(row)) for row in range(len(names))]
    if row_numbers in (wanted, names):
        warn(
            "numbered_rows",
            f"The rows of {wanted_in} and {names_in} were matched by their names, which are "
            "numbers in different orders. If those are only automatic, remove them.",
        )
    place = {name: i for i, name in enumerate(names)}
    return torch.tensor([place[name] for name in wanted])


def align(layers: Sequence[Representation], fewest: int, job: str) -> Representation:
    """Give all layers one `order`, without the unreadable rows, and return the one that leads.

    The leader is the first layer with row names, which is one of `x` if that has any. Layers
    without names are taken to be in its order.
    """
    named = [layer for layer in layers if layer.names]
    leader = (named or layers)[0]
    for layer in layers:
        if layer.names and leader.names:
            layer.order = places_of(leader.names, layer.names, str(leader), str(layer))
        elif layer.size != leader.size:
            raise InputError(
                f"They must have the same rows, but {leader} has {leader.size:,} and {layer} has "
                f"{layer.size:,}."
            )
    kept = torch.ones(leader.size, dtype=torch.bool)
    for layer in layers:
        kept &= ~torch.isin(layer.order, torch.tensor(list(layer.skipped), dtype=torch.int64))
    if not kept.all():
        first = leader.row_text(int((~kept).nonzero()[0]))
        count = counted(int((~kept).sum()), "unreadable row")
        warn("skipped", f"Left out {count}, starting with {first}.")
    for layer in layers:
        layer.order = layer.order[kept]
    if len(leader) < fewest:
        raise InputError(f"{job} needs at least {fewest} rows, but there are {len(leader)}.")
    return leader


def follow_store(layers: Sequence[Representation]) -> None:
    """Put the aligned rows into the order of the first layer that is in a store, if any is.

    A store is quick to read only in its own order, and measures over pairs of rows do not depend on
    the order.
    """
    if stored := [layer for layer in layers if layer.is_stored]:
        sorting = stored[0].order.argsort()
        for layer in layers:
            layer.order = layer.order[sorting]
