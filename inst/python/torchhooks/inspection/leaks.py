"""Dry runs that show whether a row's values are those of the row alone."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..modules.copies import ModelCopy
from ..modules.layers import ROOT
from ..modules.outputs import scores_of
from ..utils.nested import Path, tensor_paths
from ..utils.tensors import agree, dense, is_followable
from ..values.address import Key, Site
from ..values.layout import Layout
from ..values.origin import Origin
from ..values.value import LayerTensor, Value
from .axis_trace import axis_trace_of
from .dry_run import attempt
from .facts import Fact, found_fact, remembered, stated_fact
from .infer_axes import infer_axes
from .watching import runs, watch

_MOST_TOKENS = 8  # of the row that is compared, all of whose values are held at once
_DRAWS = 4


@dataclass
class Leaks:
    """What sharing a batch does to a row. Modules are given by their ids."""

    changed: set[int] = field(default_factory=set)  # padding changes their real positions
    changed_elsewhere: set[int] = field(default_factory=set)  # or a tensor after their first
    unmasked: set[int] = field(default_factory=set)  # their padding cannot be told from the rest
    refuses: bool = False  # the model fails on padded rows
    needs_single_rows: bool = False  # nor does it give a row's own values beside one as long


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
                        self._note(infer_axes(LayerTensor(origin, path, tensor)), main, found)

        axis_trace_of(layout, False)  # now, rather than in the middle of another dry run
        return runs(layout, note)

    def _note(self, value: Value, main: bool, found: Leaks | None) -> None:
        if not value.serves_rows or value.pairs_rows:
            return
        module, by_row = id(value.origin.module), value.by_row
        tensor_id = module, value.origin.on_input, value.key.call, value.path
        row = by_row.of_rows([len(by_row.tensor) - 1]).clone()
        sure_of_rows = value.form.traced or module == self._model
        if found is None:
            self._alone[tensor_id] = row
        elif tensor_id not in self._alone:
            return
        elif row.shape != self._alone[tensor_id].shape:
            (found.unmasked if main else found.changed_elsewhere).add(module)
        elif sure_of_rows and not agree(self._alone[tensor_id], row):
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


@remembered(by_weights=True, by_width=True)
def _leaks(layout: Layout, *padding: Hashable) -> Leaks | None:
    alone, padded, equal = _samples(layout)
    comparison = _Comparison(alone)
    if not comparison.runs_alone:
        return None
    leaks = comparison.with_company(padded)
    if leaks.changed or leaks.refuses:
        unpadded = comparison.with_company(equal)
        leaks.needs_single_rows = unpadded.refuses or id(layout.model) in unpadded.changed
    return leaks


def leaks_of(layout: Layout) -> Leaks | None:
    """For batches like this one and no wider. None if a row of it cannot be run alone."""
    if not (layout.is_dense and layout.can_be_cut and layout.sequences):
        return None
    sequences = layout.sequences.values()
    if any(sequence.real.is_meta or not sequence.current.any(1).all() for sequence in sequences):
        return None
    padding = (
        (
            each.is_padded,
            bool(each.real[:, 0].all()),
            min(int(each.current.sum(1).min()), _MOST_TOKENS),
        )
        for each in sequences
    )
    leaks = _leaks(layout, *padding)
    if (stated := stated_fact(layout.model, "padding_leaks")) is None:
        return leaks
    changed = set(map(id, layout.model.modules())) if stated.value else set()
    return replace(leaks or Leaks(), changed=changed, refuses=False)


def padding_leakage(layout: Layout) -> Fact:
    """Whether padding changes the values of a row's real tokens, in any layer."""
    name = "padding_leaks"
    if not any(sequence.is_padded for sequence in layout.sequences.values()):
        return stated_fact(layout.model, name) or Fact(name, None, "These rows need no padding.")
    leaks = leaks_of(layout)
    value = None if leaks is None else bool(leaks.changed or leaks.refuses)
    evidence = "With padding, a short row", "changed or failed.", "kept its values in every layer."
    return stated_fact(layout.model, name) or found_fact(name, value, *evidence)


def _outputs(samples: list[Layout], copy: ModelCopy) -> list[list[LayerTensor]]:
    """Of one pass after the other, so that each draws other random numbers."""
    origins = (Origin(Key(Site(ROOT), 0), sample.model, sample) for sample in samples)
    return [
        [LayerTensor(origin, path, dense(t)) for path, t in tensor_paths(watch(sample, copy))]
        for sample, origin in zip(samples, origins, strict=True)
    ]


@remembered(by_weights=True)
def _draws_differ(layout: Layout) -> bool | None:
    draws = attempt(layout.model, partial(_outputs, [layout.few_rows()] * _DRAWS))
    if draws is None:
        return None
    pairs = (pair for draw in draws[1:] for pair in zip(draws[0], draw, strict=False))
    return not all(agree(one.tensor, other.tensor) for one, other in pairs)


def gives_only_nan(layout: Layout) -> bool:
    """Return whether the prediction has no finite value. Such outputs agree whatever is done."""
    output = attempt(layout.model, partial(watch, layout.few_rows()))
    if not any(is_followable(tensor) for _, tensor in tensor_paths(output)):
        return False
    return not dense(scores_of(output)).isfinite().any()


def randomness(layout: Layout) -> Fact:
    """Whether the model gives one input different outputs, in eval mode."""
    evidence = f"{_DRAWS} passes over the same rows gave", "other outputs.", "the same output."
    return stated_fact(layout.model, "random") or found_fact(
        "random", _draws_differ(layout), *evidence
    )


def row_mixing(layout: Layout) -> Fact:
    """Whether a row's output changes with the row beside it."""
    tries = (attempt(layout.model, partial(_outputs, [layout.sample([0, n])])) for n in (0, 1))
    one, other = tries if layout.can_be_cut and (layout.size or 0) > 1 else (None, None)
    pairs = (
        zip(*(map(infer_axes, each[0]) for each in (one, other)), strict=True)
        if one and other
        else ()
    )
    firsts = [(a.by_row.of_rows([0]), b.by_row.of_rows([0])) for a, b in pairs if a.has_rows]
    mixes = not all(agree(*pair) for pair in firsts) if firsts else None
    evidence = "Beside another row, the first gave", "another output.", "the same output."
    return stated_fact(layout.model, "mixes_rows") or found_fact("mixes_rows", mixes, *evidence)
