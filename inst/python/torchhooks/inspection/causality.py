"""The one test of whether a model is causal: whether its first token can see the later ones."""

from functools import partial

import torch
from torch import Tensor, nn

from ..modules.copies import ModelCopy
from ..modules.layers import ROOT
from ..modules.outputs import scores_path
from ..utils.nested import Path, get_at, set_at, tensor_paths
from ..utils.tensors import agree, is_followable
from ..utils.types import Nested
from ..values.address import Key, Site
from ..values.layout import Layout
from ..values.origin import Origin
from ..values.value import LayerTensor
from .axis_trace import axis_trace_of
from .dry_run import attempt_narrow
from .facts import Fact, remembered, stated_fact
from .infer_axes import infer_axes
from .watching import watch

_ValuesByCall = dict[tuple[nn.Module, int], Tensor]


def predicting_ids(layout: Layout) -> tuple[Path, Tensor] | None:
    """Return the path of the ids that the model predicts from, and a mask of their real tokens.

    In an encoder-decoder, they are the decoder's ids.
    """
    for sequence in reversed(layout.sequences.values()):
        if sequence.ids is not None:
            return sequence.ids, sequence.current
    for path, tensor in tensor_paths(layout.inputs):
        if tensor.ndim == 2 and not tensor.is_floating_point():
            return path, torch.ones_like(tensor, dtype=torch.bool)
    return None


def _at_first_token(
    sample: Layout, row: int, column: int, everywhere: bool, copy: ModelCopy
) -> _ValuesByCall:
    """Return the output's values at the first token, and with `everywhere`, each layer's too."""
    values: _ValuesByCall = {}

    def note(module: nn.Module, call: int, inputs: Nested, output: Nested) -> None:
        is_model = module is sample.model
        if not ((everywhere or is_model) and any(True for _ in tensor_paths(output))):
            return
        path = scores_path(output)
        origin = Origin(Key(Site(ROOT), call), module, sample)
        value = infer_axes(LayerTensor(origin, path, get_at(output, path)))
        if is_followable(value.tensor) and value.has_rows and value.by_row.tensor.ndim == 3:
            axis = value.by_row.details[1]
            if axis.aligned and (axis.name == "token" or (is_model and axis.name is None)):
                place = column + max(axis.before, 0)
                values[module, call] = value.by_row.tensor[row, place : place + 1].clone()

    watch(sample, copy, note)
    return values


@remembered(by_weights=True)
def _causality(layout: Layout) -> Fact | None:
    path, real = predicting_ids(layout) or ((), None)
    if real is None or real.is_meta or int(real.sum(1).max()) < 2:
        return None
    row = int(real.sum(1).argmax())
    column = int(real[row].nonzero()[0])
    sample, row = (layout.sample([row]), 0) if layout.can_be_cut else (layout, row)
    ids = get_at(sample.inputs, path).clone()
    ids[:, column + 1 :] = torch.where(ids[:, column + 1 :] == 1, 2, 1)
    variants = sample, sample.with_inputs(set_at(sample.inputs, path, ids))
    axis_trace_of(sample, False)  # now, rather than in the middle of another dry run
    for everywhere in (False, True):
        one, other = (
            attempt_narrow(layout.model, partial(_at_first_token, variant, row, column, everywhere))
            for variant in variants
        )
        if one is None or other is None:
            return None
        pairs = [(one[key], other[key]) for key in one if key in other]
        if not all(tensor.isfinite().any() for pair in pairs for tensor in pair):
            return None
        if not all(agree(*pair) for pair in pairs):
            return Fact("causal", False, "Later tokens change the first token's values.")
        # A small difference may be rounding, or all that half precision shows of a large one.
        if pairs and (everywhere or all(torch.equal(*pair) for pair in pairs)):
            return Fact("causal", True, "Later tokens leave the first token's values as they are.")
    return None


def causality(layout: Layout) -> Fact:
    """Return whether the model is causal, as its user has stated or else as a dry run shows."""
    why = "It takes a dry run on two tokens or more, with finite values."
    if len(layout.sequences) > 1:
        why = "It is a fact about the decoder, so it takes a `decoder` text of two tokens or more."
    unknown = Fact("causal", None, why)
    return stated_fact(layout.model, "causal") or _causality(layout) or unknown
