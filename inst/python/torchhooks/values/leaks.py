"""Trials of whether a row's values are those of the row alone."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core.layers import ROOT
from ..core.nested import Path, tensor_paths, tensors
from ..core.replica import Replica, bare_copy
from ..core.stack import announcing
from ..core.tensors import agree, dense
from ..core.trial import attempt, quietly, trial
from .address import Key, Site
from .anatomy import anatomy_of, watch_trial
from .flow import is_followable
from .layout import Layout
from .origin import Origin
from .value import Value

_MOST_TOKENS = 8  # of the row that is compared, all of whose values are held at once
_DRAWS = 4


@dataclass
class Leaks:
    """What sharing a batch does to a row. Modules are given by their ids."""

    changed: set[int] = field(default_factory=set)  # padding changes their real positions
    changed_elsewhere: set[int] = field(default_factory=set)  # or a tensor after their first
    unmasked: set[int] = field(default_factory=set)  # their padding cannot be told from the rest
    refuses: bool = False  # the model fails on padded rows
    needs_solitude: bool = False  # nor does it give a row's own values beside one as long


class _Comparison:
    """The last row of a sample, alone and then in company."""

    def __init__(self, alone: Layout) -> None:
        self._alone: dict[tuple[int, bool, int, Path], Tensor] = {}
        self._model = id(alone.model)
        self.runs_alone = self._watch(alone, None)

    def with_company(self, together: Layout) -> Leaks:
        found = Leaks()
        found.refuses = not self._watch(together, found)
        return found

    def _watch(self, layout: Layout, found: Leaks | None) -> bool:
        def note(module: nn.Module, number: int, inputs: Any, output: Any) -> None:
            for on_input, whole in ((True, inputs), (False, output)):
                origin = Origin(Key(Site(ROOT), number), module, layout, on_input)
                for place, (path, tensor) in enumerate(tensor_paths(whole)):
                    if is_followable(tensor) and not (on_input and place):
                        main = not place or module is layout.model
                        self._note(Value(origin, path, tensor), main, found)

        anatomy_of(layout)  # now, rather than in the middle of another trial
        return watch_trial(layout, note)

    def _note(self, value: Value, main: bool, found: Leaks | None) -> None:
        if not value.serves_rows or value.pairs_rows:
            return
        module, by_row = id(value.origin.module), value.by_row
        spot = module, value.origin.on_input, value.key.call, value.path
        row = by_row.of_rows([len(by_row.tensor) - 1])
        sure_of_rows = value.form.traced or module == self._model
        if found is None:
            self._alone[spot] = row
        elif spot not in self._alone:
            return
        elif row.shape != self._alone[spot].shape:
            (found.unmasked if main else found.changed_elsewhere).add(module)
        elif sure_of_rows and not agree(self._alone[spot], row):
            (found.changed if main else found.changed_elsewhere).add(module)


def _ends(columns: Tensor, count: int) -> Tensor:
    """Some of the columns, with the first and the last, as special tokens are there."""
    return torch.cat([columns[: count - count // 2], columns[len(columns) - count // 2 :]])


def _samples(layout: Layout) -> tuple[Layout, Layout, Layout]:
    """A short row: alone, padded beside the longest, and beside as much of that one."""
    lengths = sum(sequence.current.sum(1) for sequence in layout.sequences.values())
    order = torch.as_tensor(lengths).argsort(stable=True).tolist()
    rows = [order[-1], order[0]]
    alone, padded, equal = {}, {}, {}
    for name, sequence in layout.sequences.items():
        long, short = (sequence.current[row].cpu() for row in rows)
        real, gaps = short.nonzero()[:, 0], (~short).nonzero()[:, 0]
        kept = _ends(real, min(len(real), _MOST_TOKENS))
        alone[name] = kept[None]
        beside = long.nonzero()[:, 0]
        equal[name] = torch.stack(
            [_ends(beside, len(kept)) if len(beside) >= len(kept) else kept, kept]
        )
        filled = torch.cat([kept, gaps, gaps[-1:].repeat(len(real) - len(kept))]).sort().values
        padded[name] = torch.stack([torch.arange(len(short)), filled]) if len(gaps) else equal[name]
    return layout.sample(rows[1:], alone), layout.sample(rows, padded), layout.sample(rows, equal)


def _try(layout: Layout) -> Leaks | None:
    alone, padded, equal = _samples(layout)
    comparison = _Comparison(alone)
    if not comparison.runs_alone:
        return None
    leaks = comparison.with_company(padded)
    if leaks.changed or leaks.refuses:
        unpadded = comparison.with_company(equal)
        leaks.needs_solitude = unpadded.refuses or id(layout.model) in unpadded.changed
    return leaks


def leaks_of(layout: Layout) -> Leaks | None:
    """For batches like this one and no wider. None if a row of it cannot be run alone."""
    if not (layout.is_dense and layout.can_be_cut and layout.sequences):
        return None
    sequences = layout.sequences.values()
    if any(sequence.real.is_meta or not sequence.current.any(1).all() for sequence in sequences):
        return None
    sides = tuple((each.is_padded, bool(each.real[:, 0].all())) for each in sequences)
    known: dict[Any, tuple[int, Leaks]] = layout.finding("what leaks", dict)
    width = sum(each.length for each in sequences)
    if sides not in known or known[sides][0] < width:
        if (leaks := _try(layout)) is None:
            return None
        known[sides] = width, leaks
    return known[sides][1]


def is_random(layout: Layout) -> bool:
    """Whether the model gives one input different outputs, in eval mode."""
    if not layout.is_dense:
        return False

    def draws_differ(copy: Replica) -> bool:
        draws: list[list[Tensor]] = []
        sample = layout.few_rows()
        with copy.running(), announcing(None), attempt("a trial"), quietly():
            for _ in range(_DRAWS):
                args, kwargs = copy.given((sample.args, sample.kwargs))
                draws.append([dense(tensor) for tensor in tensors(copy.model(*args, **kwargs))])
        pairs = (pair for draw in draws[1:] for pair in zip(draws[0], draw, strict=False))
        return not all(agree(*pair) for pair in pairs)

    return layout.finding("is it random", lambda: trial(layout.model, draws_differ, bare_copy))
