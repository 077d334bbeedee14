"""Bringing the rows of several representations into one order."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ...utils.errors import InputError, counted, listing, position, warn
from .representation import Representation


def places_of(wanted: list[str], names: list[str], wanted_in: str, names_in: str) -> Tensor:
    """Where each of the wanted names stands among the others."""
    if names == wanted:
        return torch.arange(len(names))
    problems = [
        f"Only {owner} has {listing(extra, 3)}."
        for owner, own, others in ((wanted_in, wanted, set(names)), (names_in, names, set(wanted)))
        if (extra := [name for name in dict.fromkeys(own) if name not in others])
    ]
    repeated = [name for own in (wanted, names) for name, n in Counter(own).items() if n > 1]
    if problems or repeated:
        cause = " ".join(problems) or f"They differ in order, and '{repeated[0]}' is repeated."
        raise InputError(
            f"The row names of {wanted_in} and {names_in} do not match. {cause} To pair the rows "
            "by their order, remove the names from one of them."
        )
    counting = [str(position(row)) for row in range(len(names))]
    if counting in (wanted, names):
        warn(
            "numbered_rows",
            f"The rows of {wanted_in} and {names_in} were matched by their names, which are "
            "numbers in different orders. If those are only automatic, remove them.",
        )
    place = {name: i for i, name in enumerate(names)}
    return torch.tensor([place[name] for name in wanted])


def align(all_of: Sequence[Representation], fewest: int, job: str) -> Representation:
    """Set each one's `order`, without the rows that could not be read. It gives their leader.

    Those without names follow the first with names, which is `x` if that has any.
    """
    named = [each for each in all_of if each.names]
    leader = (named or all_of)[0]
    for each in all_of:
        if each.names and leader.names:
            each.order = places_of(leader.names, each.names, str(leader), str(each))
        elif each.size != leader.size:
            raise InputError(
                f"They must have the same rows, but {leader} has {leader.size:,} and {each} has "
                f"{each.size:,}."
            )
    kept = torch.ones(leader.size, dtype=torch.bool)
    for each in all_of:
        kept &= ~torch.isin(each.order, torch.tensor(list(each.skipped), dtype=torch.int64))
    if not kept.all():
        first = leader.row_text(int((~kept).nonzero()[0]))
        count = counted(int((~kept).sum()), "unreadable row")
        warn("skipped", f"Left out {count}, starting with {first}.")
    for each in all_of:
        each.order = each.order[kept]
    if len(leader) < fewest:
        raise InputError(f"{job} needs at least {fewest} rows, but there are {len(leader)}.")
    return leader


def follow_store(all_of: Sequence[Representation]) -> None:
    """A store is quick to read only in its own order, which pairs of rows do not mind."""
    for stored in [each for each in all_of if each.is_stored][:1]:
        sorting = stored.order.argsort()
        for each in all_of:
            each.order = each.order[sorting]
