"""`patch_sweep`: what patching or ablating each part of some layers does to a score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...hooks import silence
from ...hooks.lifetime import unobserved
from ...modules.layers import Layers, as_patterns
from ...modules.models import as_module
from ...run.loop import Loop
from ...run.score import Score
from ...run.targets import Target
from ...utils.errors import ArgumentError, check_choice, check_count
from ...utils.types import ArrayLike, Input, Model
from ...values.address import names_of
from ...values.axes import AXIS_NAMES
from ...values.positions import Positions
from ...values.results import Table
from ...values.selection import select_layers
from .donors import UnitMeans, paired_inputs
from .sweep_table import SweepTable
from .sweeping import Sweeping


def _roles(at: Mapping[str, ArrayLike] | None, rows: int | None) -> dict[str, Positions]:
    """Return the positions of each role. A flat list has one for each row, unlike `positions`."""
    if at is None:
        return {}
    if not isinstance(at, Mapping) or not at:
        raise ArgumentError("`at` must be a mapping from names to positions.")
    roles = {}
    for name, given in at.items():
        listed = given.tolist() if hasattr(given, "tolist") else given
        listed = listed if isinstance(listed, list | tuple | range) else [listed]
        if len(listed) not in (1, rows):
            raise ArgumentError(
                f"'{name}' of `at` must have one position for all rows or one for each of the "
                f"{rows}, not {len(listed)}. For several tokens of a row, put them in a list."
            )
        roles[str(name)] = Positions([own if np.ndim(own) else [own] for own in listed])
    return roles


def patch_sweep(
    model: Model,
    x: Input,
    target: Target | None,
    layers: Layers,
    source: Input | None = None,
    by: str | Sequence[str] | None = None,
    ablate: str | None = None,
    positions: ArrayLike | None = None,
    method: str = "exact",
    batch_size: int = 32,
    progress: bool = False,
    *,
    at: Mapping[str, ArrayLike] | None = None,
    to: str | Sequence[str] | None = None,
    per_row: bool = False,
    max_bytes: float | None = None,
) -> Table[dict[str, Any]]:
    """Patch or ablate each of `layers` in turn, and return the mean score for each.

    Each cell, which is a layer or a place in it, gets its values from the run on `source`, or is
    ablated. Edits apply to these passes, but hooks that only watch do not see them.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        target: The score: a class or a token, by its text or its index from 0, as one for all rows
            or one for each; any `target_*` function or `versus`; or a function of the output
            that gives a number for each row. None is each row's highest score before patching. An
            answer's tokens are in every cell but those by token.
        layers: Addresses or globs of the layers to sweep, such as "transformer.h.*". For heads they
            end in ":heads"; `transformer_parts` lists them.
        source: The input whose values are patched in: a row for each row of `x`, or a single one.
            Each text must have as many tokens as its partner.
        by: The names of axes to go along one place at a time, such as "head", "token" or "channel".
            By default, each layer is patched whole.
        ablate: What to put in instead of `source`: "zero", or "mean" for each feature's mean over
            all rows and real positions of `x`.
        positions: Where the score is read, among each row's real tokens from 0, or back from -1.
            Unlike in `hook_patch`, it does not limit what is patched; to patch one token at a time,
            use `by="token"` or `at`. One list serves all rows, and a list of lists has one for each
            row. By default, the score is read at the mask of a masked model, and otherwise at the
            last token.
        method: "exact" runs the model for each cell. "gradient" estimates all cells from one
            backward pass, which is rough where a patch is a large change.
        batch_size: The number of rows in each forward pass, in which several cells may each have a
            copy of the rows.
        progress: Whether to show a progress bar.
        at: The tokens to patch, by the name of their role, as in `{"subject": [3, 4, 3], "end":
            -1}`. Each is one position for all rows, or one position or list for each. Each role is
            patched in turn.
        to: The receivers that alone see the patch, and only directly: "output", an MLP such as
            "L9MLP", a head such as "L9H6" or its queries, keys or values as "L9H6.q", or their
            addresses. Every attention and MLP on the way keeps its unpatched output.
        per_row: Whether to give a line for each row, with `row` and `name`, rather than means.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.

    Returns:
        A table with a dictionary for each cell: its `layer`, its place on each axis of `by`, the
        mean `score`, and `recovered`, which is how far that moved from the score of `x` (0) to that
        of `source` (1), or None for an ablation or where those are equal. `se` is the standard
        error of `score` over the rows. `change` is the score less that of `x`, and `change_se` its
        standard error, which is the one to judge an effect by. `recovered_se` is that of
        `recovered`. Heads have a `label` such as "L9H6". The table's attributes are `score` (that
        of `x`), `source_score` and the first text's `tokens`.

    >>> cells = patch_sweep(model, x, versus(0, 1), "1", by="feature", ablate="mean")
    >>> len(cells), list(cells[0])
    (8, ['layer', 'feature', 'score', 'recovered', 'se', 'change', 'change_se', 'recovered_se'])
    """
    if (source is None) == (ablate is None):
        raise ArgumentError("Give either `source`, whose values are patched in, or `ablate`.")
    by_gradient = check_choice(method, "method", ("exact", "gradient")) == "gradient"
    axes = [
        check_choice(name, "by", AXIS_NAMES[1:])
        for name in ([by] if isinstance(by, str) else by or ())
    ]
    if len(set(axes)) < len(axes) or (at is not None and "token" in axes):
        raise ArgumentError("`by` must name each axis once, and not the tokens if `at` names some.")
    if to is not None and by_gradient:
        raise ArgumentError("Paths are patched exactly. edge_attribution() estimates them all.")
    receivers = None if to is None else as_patterns(to, "receiver")
    selected = select_layers(as_module(model), layers)
    batch_size = check_count(batch_size, "batch_size")
    inputs, donor = paired_inputs(model, x, source)
    roles = _roles(at, inputs.size)
    by_mean = ablate is not None and check_choice(ablate, "ablate", ("zero", "mean")) == "mean"
    wanted = Score(target, model, inputs, positions)
    means = UnitMeans(selected, wanted, as_edit=to is None) if by_mean else None
    if donor is not None:
        wanted.adapt(donor)
    if by_gradient:
        wanted.check_has_gradient()
    table = SweepTable(inputs, axes, list(roles), per_row, max_bytes)
    cells = axes, list(roles.values()), receivers
    job = Sweeping(selected, wanted, *cells, donor or means, batch_size, by_gradient, table)
    with Loop(inputs, batch_size, grad=by_gradient) as loop, unobserved(inputs.model):
        if means:
            with torch.no_grad():
                loop.run(means)
        loop.run(job, progress=progress)
    silent = silence.unheard(selected, table.keys, {}, silence.NOT_CALLED)
    silence.report_silent(silent, fatal=not table.keys)
    return table.table(names_of(table.keys, selected), patched=donor is not None)
