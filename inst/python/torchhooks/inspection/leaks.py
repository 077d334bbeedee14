"""Dry runs that show whether a row's values are those of the row alone.

A short row runs alone and beside the longest, and every module's values at its real positions are
compared to half their digits.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..modules.copies import ModelCopy
from ..modules.layers import ROOT
from ..modules.outputs import scores_of
from ..utils.nested import Path, tensor_paths
from ..utils.tensors import agree, dense, is_followable
from ..utils.types import Nested
from ..values.address import Key, Site
from ..values.layout import Layout
from ..values.origin import Origin
from ..values.value import LayerTensor, Value
from .axis_trace import axis_trace_of
from .dry_run import attempt_narrow
from .facts import Fact, found_fact, remembered, stated_fact
from .infer_axes import infer_axes
from .watching import runs, watch

_MOST_TOKENS = 8  # of the row that is compared, all of whose values are held at once
_DRAWS = 4


@dataclass
class Leaks:
    """The effects on a row of sharing a batch. The sets hold the ids of modules."""

    changed: set[int] = field(default_factory=set)  # padding changes their real positions
    changed_elsewhere: set[int] = field(default_factory=set)  # it changes a later tensor of theirs
    unmasked: set[int] = field(default_factory=set)  # their padding cannot be told from the rest
    refuses: bool = False  # the model fails on padded rows
    needs_single_rows: bool = False  # even an unpadded neighbour changes a row, or makes it fail


class _Comparison:
    """A comparison of a row's values when it runs alone and when it is last in a batch."""

    def __init__(self, alone: Layout) -> None:
        self._alone: dict[tuple[int, bool, int, Path], Tensor] = {}
        self._model = id(alone.model)
        self.runs_alone = self._watch(alone, None)

    def with_company(self, together: Layout) -> Leaks:
        leaks = Leaks()
        leaks.refuses = not self._watch(together, leaks)
        return leaks

    def _watch(self, layout: Layout, leaks: Leaks | None) -> bool:
        """Run a dry run, and return whether it worked.

        Without `leaks`, keep the last row's values. With it, note there how they differ from those.
        """

        def note(module: nn.Module, call: int, inputs: Nested, output: Nested) -> None:
            for on_input, nested in ((True, inputs), (False, output)):
                origin = Origin(Key(Site(ROOT), call), module, layout, on_input)
                for place, (path, tensor) in enumerate(tensor_paths(nested)):
                    if is_followable(tensor) and not (on_input and place):
                        is_main = not place or module is layout.model
                        self._note(infer_axes(LayerTensor(origin, path, tensor)), is_main, leaks)

        axis_trace_of(layout, False)  # now, rather than in the middle of another dry run
        return runs(layout, note)

    def _note(self, value: Value, is_main: bool, leaks: Leaks | None) -> None:
        if not value.serves_rows or value.pairs_rows:
            return
        module, by_row = id(value.origin.module), value.by_row
        tensor_id = module, value.origin.on_input, value.key.call, value.path
        row = by_row.of_rows([len(by_row.tensor) - 1]).clone()
        sure_of_rows = value.form.traced or module == self._model
        if leaks is None:
            self._alone[tensor_id] = row
        elif tensor_id not in self._alone:
            return
        elif row.shape != self._alone[tensor_id].shape:
            (leaks.unmasked if is_main else leaks.changed_elsewhere).add(module)
        elif sure_of_rows and not agree(self._alone[tensor_id], row):
            (leaks.changed if is_main else leaks.changed_elsewhere).add(module)


def _ends(columns: Tensor, count: int) -> Tensor:
    """Return `count` columns from the two ends, where the special tokens are."""
    return torch.cat([columns[: count - count // 2], columns[len(columns) - count // 2 :]])


def _samples(layout: Layout) -> tuple[Layout, Layout, Layout]:
    """Return the shortest row alone, padded beside the longest, and beside an equal part of it."""
    lengths = sum(sequence.current.sum(1) for sequence in layout.sequences.values())
    order = torch.as_tensor(lengths).argsort(stable=True).tolist()
    rows = [order[-1], order[0]]
    alone, padded, equal = {}, {}, {}
    for name, sequence in layout.sequences.items():
        long, short = (sequence.current[row].cpu() for row in rows)
        real, gaps = short.nonzero()[:, 0], (~short).nonzero()[:, 0]
        kept = _ends(real, min(len(real), _MOST_TOKENS))
        alone[name] = kept[None]
        long_real = long.nonzero()[:, 0]
        as_many = _ends(long_real, len(kept)) if len(long_real) >= len(kept) else kept
        equal[name] = torch.stack([as_many, kept])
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
    """Return the leaks in batches like this one and no wider, or None if no row can run alone."""
    if not (layout.is_dense and layout.can_be_cut and layout.sequences):
        return None
    sequences = layout.sequences.values()
    if any(sequence.real.is_meta or not sequence.current.any(1).all() for sequence in sequences):
        return None
    padding = (  # what tells one batch's padding from another's in the cache
        (
            sequence.is_padded,
            bool(sequence.real[:, 0].all()),
            min(int(sequence.current.sum(1).min()), _MOST_TOKENS),
        )
        for sequence in sequences
    )
    leaks = _leaks(layout, *padding)
    if (stated := stated_fact(layout.model, "padding_leaks")) is None:
        return leaks
    changed = set(map(id, layout.model.modules())) if stated.value else set()
    return replace(leaks or Leaks(), changed=changed, refuses=False)


def padding_leakage(layout: Layout) -> Fact:
    """Test whether padding changes the values of a row's real tokens, in any layer."""
    name = "padding_leaks"
    if not any(sequence.is_padded for sequence in layout.sequences.values()):
        return stated_fact(layout.model, name) or Fact(name, None, "These rows need no padding.")
    leaks = leaks_of(layout)
    value = None if leaks is None else bool(leaks.changed or leaks.refuses)
    evidence = "With padding, a short row", "changed or failed.", "kept its values in every layer."
    return stated_fact(layout.model, name) or found_fact(name, value, *evidence)


def _outputs(samples: list[Layout], copy: ModelCopy) -> list[list[LayerTensor]]:
    """Return each sample's outputs. The passes run in turn, so each draws other random numbers."""
    origins = (Origin(Key(Site(ROOT), 0), sample.model, sample) for sample in samples)
    return [
        [LayerTensor(origin, path, dense(t)) for path, t in tensor_paths(watch(sample, copy))]
        for sample, origin in zip(samples, origins, strict=True)
    ]


@remembered(by_weights=True)
def _draws_differ(layout: Layout) -> bool | None:
    draws = attempt_narrow(layout.model, partial(_outputs, [layout.few_rows()] * _DRAWS))
    if draws is None:
        return None
    pairs = (pair for draw in draws[1:] for pair in zip(draws[0], draw, strict=False))
    return not all(agree(one.tensor, other.tensor) for one, other in pairs)


def gives_only_nan(layout: Layout) -> bool:
    """Return whether the prediction has no finite value. Such outputs agree whatever is done."""
    output = attempt_narrow(layout.model, partial(watch, layout.few_rows()))
    if not any(is_followable(tensor) for _, tensor in tensor_paths(output)):
        return False
    return not dense(scores_of(output)).isfinite().any()


def randomness(layout: Layout) -> Fact:
    """Test whether the model gives one input different outputs, in eval mode."""
    evidence = f"{_DRAWS} passes over the same rows gave", "other outputs.", "the same output."
    return stated_fact(layout.model, "random") or found_fact(
        "random", _draws_differ(layout), *evidence
    )


def row_mixing(layout: Layout) -> Fact:
    """Test whether a row's output changes with the row beside it."""
    pairs: Iterable[tuple[Value, Value]] = ()
    if layout.can_be_cut and (layout.size or 0) > 1:
        samples = (layout.sample([0, neighbour]) for neighbour in (0, 1))
        one, other = (
            attempt_narrow(layout.model, partial(_outputs, [sample])) for sample in samples
        )
        if one and other:
            pairs = zip(map(infer_axes, one[0]), map(infer_axes, other[0]), strict=True)
    first_rows = [(a.by_row.of_rows([0]), b.by_row.of_rows([0])) for a, b in pairs if a.has_rows]
    mixes = not all(agree(*pair) for pair in first_rows) if first_rows else None
    evidence = "Beside another row, the first gave", "another output.", "the same output."
    return stated_fact(layout.model, "mixes_rows") or found_fact("mixes_rows", mixes, *evidence)
