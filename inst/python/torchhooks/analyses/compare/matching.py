"""The matching of one side's rows to another's: by name, by file or text, or else by order."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath

import torch
from torch import Tensor

from ...representations.representation import Representation
from ...utils.errors import InputError, counted, listing, position, warn
from ...values.tokens import rows_are_words


def _are_row_numbers(names: list[str]) -> bool:
    return all(name == str(position(row)) for row, name in enumerate(names))


def composed(names: Iterable[str]) -> list[str]:
    """Spell accents in one way, as file systems and keyboards differ in that."""
    return [unicodedata.normalize("NFC", name) for name in names]


def _letters(text: str) -> str:
    """Keep of a text what tokenizers keep: no spaces, case or accents, and no marks of pieces."""
    return re.sub(r"[\s#\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()


def _spellings(layer: Representation) -> Iterator[tuple[list[str], Callable[[str], str]]]:
    """Yield what unnamed rows may be called after, and how to spell a name for comparison."""
    rows = list(range(layer.size))
    if layer.index:
        yield layer.index, str
    elif files := layer.files(rows):
        paths = [PurePath(file) for file in files]
        yield [str(path) for path in paths], lambda name: str(PurePath(os.path.expanduser(name)))
        yield [path.name for path in paths], lambda name: PurePath(name).name
        yield [path.stem for path in paths], str
    elif table := layer.tokens(rows):
        texts = [""] * layer.size
        tokens = zip(table["row"].tolist(), table["word"].tolist(), table["token"], strict=True)
        for row, word, token in tokens:
            texts[row] += _letters(token) if word >= 0 else ""
        yield texts, _letters


def names_for(
    layer: Representation, others: list[str], others_in: str, is_index: bool = False
) -> list[str] | None:
    """Return the names by which the layer's rows meet `others`, or None if they pair by order.

    Rows without names go by their files, texts or pandas index, if that is what `others` are.
    """
    if layer.names and not (is_index and set(others).isdisjoint(layer.names)):
        return layer.names
    if not layer.names and _are_row_numbers(others):
        return None
    is_suspect = bool(layer.names or layer.index or layer.files([0]))
    for own, spelled in () if layer.names else _spellings(layer):
        own, theirs = composed(own), composed(map(spelled, others))
        known = set(own)
        if theirs == own:
            return others
        name_of = dict(zip(theirs, others, strict=True))
        if len(name_of) == len(set(others)) and len(known) == len(own) and known >= name_of.keys():
            return [name_of.get(spelling, spelling) for spelling in own]
        is_suspect |= any(a != b and b in known for a, b in zip(own, theirs, strict=False))
    if is_suspect and len(others) == layer.size:
        warn(
            "by_order",
            f"The rows of {layer} and {others_in} are paired by their order, as names such as "
            f"'{others[0]}' do not match its rows one to one. Name both alike, or neither.",
        )
    return None


def places_of(wanted: list[str], names: list[str], wanted_in: str, names_in: str) -> Tensor:
    """Return where each of the `wanted` names stands in `names`.

    `wanted_in` and `names_in` say whose names they are, for messages.
    """
    if names != wanted:
        names, wanted = composed(names), composed(wanted)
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
    if _are_row_numbers(wanted) or _are_row_numbers(names):
        warn(
            "numbered_rows",
            f"The rows of {wanted_in} and {names_in} were matched by their names, which are "
            "numbers in different orders. If those are only automatic, remove them.",
        )
    place = {name: i for i, name in enumerate(names)}
    return torch.tensor([place[name] for name in wanted])


def _name_after_origins(layers: Sequence[Representation]) -> None:
    """Name unnamed layers after their files or texts, if other layers are named after those."""
    unnamed = {id(layer.result): layer for layer in reversed(layers) if not layer.names}
    if named := next((layer for layer in layers if layer.names), None):
        names = {key: names_for(own, named.names or [], str(named)) for key, own in unnamed.items()}
        for layer in layers:
            layer.names = layer.names or names[id(layer.result)]
    elif len(unnamed) > 1:
        origins = [tuple(own) for layer in unnamed.values() for own, _ in [*_spellings(layer)][:1]]
        if len(set(origins)) > len(set(map(frozenset, origins))):
            warn(
                "by_order",
                "The rows are paired by their order, but they come from the same files, texts or "
                "index in different orders. To match them, give them names.",
            )


def align(layers: Sequence[Representation], fewest: int, job: str) -> Representation:
    """Give all layers one `order`, without the unreadable rows, and return the one that leads.

    The leader is the first layer with row names, which is one of `x` if that has any, or else the
    first with files or texts. Layers without names are taken to be in its order.
    """
    _name_after_origins(layers)
    named = [layer for layer in layers if layer.names]
    with_origins = (own for own in layers if own.index or own.files([0]) or own.tokens([0]))
    leader = named[0] if named else next(with_origins, layers[0])
    for layer in layers:
        if layer.names and leader.names:
            layer.order = places_of(leader.names, layer.names, str(leader), str(layer))
        elif layer.size != leader.size:
            raise InputError(
                f"They must have the same rows, but {leader} has {leader.size:,} and {layer} has "
                f"{layer.size:,}."
            )
    unnamed = [layer for layer in layers if not layer.names]
    others = [layer for layer in named if (layer.order.diff() < 0).any()]
    if unnamed and others:
        warn(
            "by_order",
            f"{unnamed[0]} has no row names, so its rows are taken to be in the order of {leader}. "
            f"That is a guess, as {others[0]} is in another order. Give it row names.",
        )
    kept = torch.ones(leader.size, dtype=torch.bool)
    for layer in layers:
        kept &= ~torch.isin(layer.order, torch.tensor(list(layer.skipped), dtype=torch.int64))
    if not kept.all():
        first = leader.row_text(int((~kept).nonzero()[0]))
        are_words = rows_are_words(leader.tokens(leader.order[kept][:1].tolist() or [0]))
        count = counted(int((~kept).sum()), "missing word" if are_words else "unreadable row")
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
