"""`hook_patch`, which puts in values that were recorded on another input."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inspection.infer_axes import infer_axes
from ..modules.layers import Layers
from ..utils.errors import ArgumentError, ShapeError, listing, warn
from ..utils.nested import element_path, get_at, map_leaves
from ..utils.rows import Rows, corner, take_rows
from ..utils.tensors import to_tensor
from ..utils.types import ArrayLike, Element, Model, Nested
from ..values import tokens
from ..values.address import Address, for_key, parse
from ..values.answers import replaced_before_answer, without_answer
from ..values.positions import Positions, Tokens, as_mask, followed, row_number
from ..values.results import Activations
from ..values.selection import select_layers
from ..values.sequences import Sequence
from ..values.value import LayerTensor, Value
from .edits import Edit, wrong_shape
from .hook import Hook, Hooks
from .reading import activations, captured, latest_calls
from .region import DEFAULT_DIM, Region
from .watcher import Watcher

Columns = list[list[int]]  # for each row, some indices along a token axis


class _Patch(NamedTuple):
    """The tensor to put in at one layer, with what is known of its rows and tokens."""

    tensor: Tensor
    has_gaps: bool  # padding, or NaN
    rows_first: bool  # its rows are known to come first, as in an extraction's result
    lengths: Tensor | None  # of the texts that it was made from
    first_ids: Tensor | None  # the first token of each of those texts
    end_tokens: int  # that the tokenizer added after each
    is_bare: bool  # an array that says nothing of its tokens


def _values_by_name(
    values: Nested, addresses: Collection[Address], element: Element
) -> dict[str, Any]:
    """Return the value for each address, or for each of its calls."""
    paths, sites = {a.path for a in addresses}, {a.site for a in addresses}
    names = values if isinstance(values, Mapping) else ()
    parsed = {name: parse(str(name), paths.__contains__) for name in names}
    named = {name: values[name] for name, address in parsed.items() if address.site in sites}
    if not named and len(addresses) == 1 and (not names or element is not None):
        return {str(address): values for address in addresses}
    covered = {parsed[name] for name in named}
    covered |= {Address(*address.site) for address in covered}
    missing = [a for a in addresses if a not in covered and str(a.site) not in named]
    if missing:
        raise ArgumentError(f"`values` must be named by layer, and has no {listing(missing)}.")
    return named


def _patches(
    values: Hook | Hooks | Watcher | Nested, addresses: Collection[Address], element: Element
) -> dict[str, _Patch]:
    """Return a patch for each layer or numbered call, with a private copy of its tensor."""
    from_hooks = isinstance(values, Hooks | Watcher)
    if isinstance(values, Hook) and len(addresses) == 1:
        columns = captured(values).token_columns if latest_calls(values) else None
        values = Activations({str(address): values.stored for address in addresses})
        values.token_columns = columns
    elif from_hooks:
        values = activations(values)
    columns = getattr(values, "token_columns", None)
    lengths = None if columns is None else tokens.counts(columns)
    first_ids = None if columns is None else columns["id"][columns["position"] == 0]
    end_tokens = 0 if columns is None else tokens.added_at_end(columns)
    is_bare = columns is None and not from_hooks

    def copied(leaf: object) -> object:
        dtype = leaf.dtype if isinstance(leaf, Tensor) else torch.float64
        return to_tensor(leaf, dtype) if isinstance(leaf, Tensor | np.ndarray) else leaf

    has_axes = columns is not None or not from_hooks  # those of hooks may take a dry run
    axes = (getattr(values, "axis_names", None) if has_axes else None) or {}
    patches = {}
    for name, value in map_leaves(copied, _values_by_name(values, addresses, element)).items():
        tensor = get_at(value, element_path(value, element, name))
        rows_first = isinstance(axes.get(name), tuple) and axes[name][:1] == ("row",)
        has_gaps = bool(tensor.isnan().any())
        patches[name] = _Patch(
            tensor, has_gaps, rows_first, lengths, first_ids, end_tokens, is_bare
        )
    return patches


def _fits_as_it_is(patch: _Patch, value: Value) -> bool:
    """Return whether the patch can go in without its rows or tokens being matched up."""
    shape, layout = value.tensor.shape, value.layout
    if patch.tensor.shape not in (shape, (1, *shape[1:])):
        return False
    if layout is not None and layout.labels.excerpts and patch.lengths is not None:
        return False  # it has whole texts, and the pass lacks their last tokens
    if patch.rows_first and value.has_rows and value.form.row_axis != 0:
        return False
    if layout is None or not (layout.sequences or len(patch.tensor) == layout.labels.size):
        return True
    same_order = layout.is_whole_input or len(patch.tensor) != layout.labels.size
    return same_order and not (layout.is_part or patch.has_gaps)


def _without_margin(tensor: Tensor, rows: Rows, shape: torch.Size) -> Tensor:
    """Cut a patch down to `shape`, provided that these rows lose nothing but padding.

    The maps of pictures of unequal size were joined with such padding.
    """
    cut = tensor[(slice(None), *corner(shape[1:]))]
    real_counts = (int((~take_rows(version, rows).isnan()).sum()) for version in (tensor, cut))
    return cut if len(set(real_counts)) == 1 else tensor


def _patch_by_row(patch: _Patch, value: Value) -> tuple[Tensor, Rows]:
    """Return the patch as [row, ...], and which of its rows belong to this pass."""
    layout, by_row, form = value.layout, value.by_row, value.form
    assert layout is not None
    readings = [patch.tensor]
    if not patch.rows_first and patch.tensor.ndim == value.tensor.ndim and value.has_rows:
        counts = (layout.labels.size or 1, len(layout.batch), 1)
        fold = 1 if form.fold is None else patch.tensor.shape[form.fold]
        row_counts = [count for count in counts if form.fold is None or fold % count == 0]
        readings.insert(0, value.arrange(patch.tensor, row_counts[0]))
    fixed_axes = [axis for axis in range(1, by_row.tensor.ndim) if axis not in by_row.token_axes]
    hint = ""
    for tensor in (reading for reading in readings if reading.ndim == by_row.tensor.ndim):
        rows = layout.rows_among(len(tensor))
        if patch.has_gaps and rows is not None and not by_row.token_axes:
            tensor = _without_margin(tensor, rows, by_row.tensor.shape)
        if all(tensor.shape[axis] == by_row.tensor.shape[axis] for axis in fixed_axes):
            if rows is not None:
                return tensor, rows
            hint = " It needs a row for each row of the input or of the batch, or a single one."
    raise wrong_shape(value, patch.tensor, hint)


def _tokens_of(patch: _Patch, new: Tensor, rows: Rows, value: Value, axis: int) -> Tokens | None:
    """Return where the patch's real tokens are on an axis, or None if it does not say."""
    layer_tokens, width = value.by_row.tokens_on(axis), new.shape[axis]
    if patch.has_gaps:
        real = ~new.isnan().movedim(axis, 1).reshape(len(new), width, -1).all(2)
        return Tokens(real, width, layer_tokens.before, layer_tokens.after)
    details, layout = value.by_row.details[axis], value.layout
    if patch.lengths is None or max(rows) >= len(patch.lengths) or layout is None:
        return None
    if details.sequence is None or details.sequence != layout.text:
        return None
    longest = int(patch.lengths.max())
    mask = torch.arange(longest) < take_rows(patch.lengths, rows)[:, None]
    return followed(details, Sequence(mask, longest, (), None, True), width)


def _check_start_token(patch: _Patch, value: Value) -> None:
    """Refuse a patch whose texts began otherwise than those that `surprisal()` runs."""
    layout = value.layout
    if layout is None or layout.labels.start_token is None or layout.text is None:
        return
    start_id, start_text = layout.labels.start_token
    has_start = bool((layout.kwargs["input_ids"][:, 0] == start_id).all())
    if patch.first_ids is None:
        is_one_token = patch.tensor.shape[1:2] == (1,)
        if patch.is_bare and not is_one_token and value.serves_rows and value.by_row.token_axes:
            warn(
                "positions",
                f"The patch for '{value.layer}' does not say which tokens it holds. It is taken to "
                f"be {'with' if has_start else 'without'} the start token, and without the last "
                "token. To have that checked, give the whole result of extract_activations().",
            )
    elif bool((patch.first_ids == start_id).all()) != has_start:
        raise ArgumentError(
            f"The patch for '{value.layer}' was made {'without' if has_start else 'with'} the "
            f"start token, and the texts are scored {'with' if has_start else 'without'} it, so "
            f"their tokens do not line up. Begin the patch's texts with {start_text!r} only if "
            "`start_token` is true."
        )


def _mention_order(patch: _Patch, value: Value) -> None:
    """Warn of a bare array that fits with its rows first, and also in the layer's own order."""
    axis, shape = value.form.row_axis, patch.tensor.shape
    is_square = bool(axis) and len(shape) == value.tensor.ndim and 1 < shape[0] == shape[axis or 0]
    if patch.is_bare and not patch.rows_first and is_square and value.form.fold is None:
        warn(
            "axes",
            f"The patch for '{value.layer}' has as many steps as rows, and is taken to be in the "
            "layer's own order, with the rows after the steps. If it came from "
            "extract_activations(), give that whole result.",
        )


def _matched_columns(
    patch: _Patch, new: Tensor, rows: Rows, value: Value, axis: int, region: Region
) -> tuple[Columns, Columns]:
    """Return, for each row, the columns to patch and those of the patch that go there."""
    layout, layer_tokens = value.layout, value.by_row.tokens_on(axis)
    assert layout is not None
    size, width = layer_tokens.real.shape[1], new.shape[axis]
    positions = region.positions if axis == value.by_row.token_axes[0] else None
    is_as_wide = width in (size, layer_tokens.width, layer_tokens.width + layout.shortfall)
    patch_tokens = _tokens_of(patch, new, rows, value, axis)
    excerpts = layout.excerpts if layout.labels.excerpts else None
    unseen = [excerpt.length > len(excerpt.places) for excerpt in excerpts or ()]
    has_whole_texts = layout.labels.start_token is not None and patch.lengths is not None
    if has_whole_texts and patch_tokens is not None:  # surprisal() adds no end token
        patch_tokens = patch_tokens.without_last(patch.end_tokens)
    if is_as_wide and (patch_tokens is None or not positions) and not has_whole_texts:
        targets = layer_tokens.columns()
        if positions:
            targets = positions.columns(layer_tokens, layout, f"at '{value.layer}'", not excerpts)
        # What a model computed at padding may meet padding, but no real token.
        pairs = zip(targets, patch_tokens.columns(), strict=True) if patch_tokens else ()
        covered = not patch.has_gaps and all(set(target) <= set(real) for target, real in pairs)
        if patch_tokens is None or covered or region.picks_places(value):
            return targets, targets
    if patch_tokens is None:
        all_real = torch.ones(len(new), width).bool()
        patch_tokens = Tokens(all_real, width, layer_tokens.before, layer_tokens.after)
    if not any(unseen):
        return _paired_columns(layer_tokens, patch_tokens, positions, value)
    patch_tokens = patch_tokens if has_whole_texts else patch_tokens.with_unseen(unseen)
    layer_tokens = layer_tokens.with_unseen(unseen)
    targets, sources = _paired_columns(layer_tokens, patch_tokens, positions, value)
    for row, columns in enumerate(zip(targets, sources, strict=True)):
        seen = [(target, source) for target, source in zip(*columns, strict=True) if target < size]
        targets[row], sources[row] = [pair[0] for pair in seen], [pair[1] for pair in seen]
        if width in sources[row]:
            raise ShapeError(f"The patch for '{value.layer}' lacks its last token.", value.layer)
    return targets, sources


def _paired_columns(
    layer_tokens: Tokens, patch_tokens: Tokens, positions: Positions | None, value: Value
) -> tuple[Columns, Columns]:
    """Pair the chosen tokens of each row with those of its patch, or all if none are chosen."""
    layout = value.layout
    if positions:
        targets = positions.columns(layer_tokens, layout, f"at '{value.layer}'", True)
        patch_tokens = patch_tokens._replace(past=layer_tokens.past)
        return targets, positions.columns(patch_tokens, layout, "in the patch", True)
    targets, sources = layer_tokens.columns(), patch_tokens.columns()
    for row, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if len(target) != len(source):
            advice = "Give `positions`, or texts of equal length."
            if "key" in value.by_row.axes:
                advice = "A pattern's keys must match, so give texts of equal length."
            raise ShapeError(
                f"Row {row_number(layout, row)} has {len(target)} tokens at layer '{value.layer}', "
                f"and its patch has {len(source)} besides any padding. {advice}",
                value.layer,
            )
    return targets, sources


def _fitted(patch: _Patch, value: Value, region: Region) -> tuple[Tensor, Tensor | None]:
    """Return the patch laid out as the layer's tensor, and any mask of where it applies."""
    as_it_is = region.positions is None and _fits_as_it_is(patch, value)
    if as_it_is and (patch.lengths is None or len(patch.lengths.unique()) == 1):
        return patch.tensor, None
    if value.layout is None or not value.serves_rows:
        if not as_it_is and patch.tensor.shape != value.tensor.shape:
            raise wrong_shape(value, patch.tensor)
        return patch.tensor, None
    by_row = value.by_row
    whole, rows = _patch_by_row(patch, value)
    unaligned = new = take_rows(whole, rows)
    where = torch.ones([1] * new.ndim, dtype=torch.bool, device=value.tensor.device)
    for axis in by_row.token_axes:
        targets, sources = _matched_columns(patch, unaligned, rows, value, axis, region)
        size = by_row.tensor.shape[axis]
        index = torch.zeros(len(new), size, dtype=torch.int64)
        for row, (target, source) in enumerate(zip(targets, sources, strict=True)):
            index[row, target] = torch.tensor(source, dtype=torch.int64)
        new = new.take_along_dim(by_row.along(axis, index).to(new.device), axis)
        where = where & by_row.along(axis, as_mask(targets, size))
    return (patch.tensor, None) if as_it_is else (value.restore(new), value.spread(where))


def hook_patch(
    model: Model,
    layers: Layers,
    values: Hook | Hooks | Watcher | Nested,
    units: ArrayLike | None = None,
    dim: int | str = DEFAULT_DIM,
    element: Element = None,
    positions: ArrayLike | None = None,
) -> Edit:
    """Replace layers' outputs, or `units` or `positions` of them, by values from another input.

    In a generation, or before an answer that is scored, only the prompt is patched.

    Args:
        model: A module or a fastai Learner.
        layers: Addresses or globs of the layers to change, such as "layer1.0.relu#2" or "fc:input".
        values: An array for one layer, a mapping by layer name such as `extract_activations` gives,
            or the hooks that hold them. With as many rows as the input, they meet its rows by
            place. A single row is used for every row, and a batch's rows for every batch.
        units: The indices to change along `dim`, from 0. By default, all.
        dim: The axis that `units` counts along: a number, or a name such as "channel" or "feature".
            In a transformer the default, 1, holds the tokens.
        element: The name or position of the tensor to change in a nested value. By default, its
            first.
        positions: Where to edit: the tokens to change, counted among each row's real tokens from 0,
            or back from -1. One list serves all rows, and a list of lists has one for each row. By
            default, all tokens are changed, and each text must have as many as its patch. Positions
            count within the text and within its patch separately.

    Returns:
        The edit, which lasts until it is removed or its `with` block ends.

    >>> other = extract_activations(model, -x, "1")
    >>> with hook_patch(model, "1", other):
    ...     patched = run_model(model, x)
    >>> torch.allclose(patched, model(-x))
    True
    """
    region = Region(units, dim, positions)
    patches = _patches(values, select_layers(model, layers), element)

    def change(layer_tensor: LayerTensor) -> Tensor:
        value = infer_axes(layer_tensor)
        patch = for_key(patches, value.key, None)
        layout = value.layout
        generation = layout.generation if layout and layout.excerpts else None
        if patch is None or (generation and generation.is_cached):  # only a prompt is patched
            return value.tensor
        _check_start_token(patch, value)
        _mention_order(patch, value)
        own = without_answer(value)
        patched = region.replace(own, *_fitted(patch, own, region))
        if own is not value:
            by_row = patched if own.is_shared else own.arrange(patched, len(own.by_row.tensor))
            patched = replaced_before_answer(value, by_row)
        if patch.has_gaps and (patched.isnan() & ~value.tensor.isnan()).any():
            raise ShapeError(f"The patch for '{value.layer}' has padding or NaN.", value.layer)
        return patched

    edit = Edit(model, layers, "patch", change, "output", element)
    edit._settings = region.settings, {name: patch.tensor for name, patch in patches.items()}
    return edit
