"""The pools, which reduce a layer's value to fewer numbers per row."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..utils.errors import CaptureError, position, shape_text
from ..utils.rows import join_rows, padding_value
from ..values.axes import TOKEN_AXES, Names
from ..values.by_row import RowValue

Pool = Callable[[Tensor, Tensor | None], Tensor]

_SIDES = ("height", "width")


def _token_mean(tokens: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return tokens.mean(1)
    return tokens.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)


def _token_max(tokens: Tensor, real: Tensor | None) -> Tensor:
    return (tokens if real is None else tokens.masked_fill(~real[..., None], -torch.inf)).amax(1)


def _first_token(tokens: Tensor, real: Tensor | None) -> Tensor:
    return tokens[:, 0] if real is None else tokens[range(len(tokens)), real.int().argmax(1)]


def _last_token(tokens: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return tokens[:, -1]
    return tokens[range(len(tokens)), real.shape[1] - 1 - real.flip(1).int().argmax(1)]


# These take [row, token, unit] and the mask of real tokens.
TOKEN_POOLS: dict[str, Pool] = {
    "token_mean": _token_mean,
    "token_max": _token_max,
    "first_token": _first_token,
    "last_token": _last_token,
}
SPATIAL_POOLS: dict[str, Callable[..., Tensor]] = {
    "spatial_mean": torch.mean,
    "spatial_max": torch.amax,
}
# Which of a word's tokens each of these averages.
WORD_POOLS = {"word_mean": slice(None), "word_first": slice(1), "word_last": slice(-1, None)}
POOLS = (*SPATIAL_POOLS, "flatten", *TOKEN_POOLS, "patch_mean", *WORD_POOLS)


def columns_of_tokens(pool: str, value: RowValue, lengths: list[int] | None) -> list[list[int]]:
    """Return the columns of each row's tokens, and refuse a value that has others than its text.

    `lengths` has each text's number of tokens, or is None if the rows are no known texts.
    """
    is_by_token = value.tensor.ndim == 3 and value.token_axes == [1] and not value.has_own_tokens
    if lengths is None:
        raise CaptureError(f"'{pool}' needs texts that are given, not generated.", value.layer)
    if not is_by_token or value.hides_padding:
        raise CaptureError(
            f"'{pool}' needs the texts with their tokens as [row, token, feature], which layer "
            f"'{value.layer}' does not give. Choose other `layers`, such as \"(blocks)\".",
            value.layer,
        )
    columns = value.tokens_on(1).given_columns()
    if list(map(len, columns)) != lengths:
        raise CaptureError(f"Layer '{value.layer}' has other tokens than the text.", value.layer)
    return columns


def by_word(pool: str, value: RowValue) -> Tensor:
    """Pool the tokens of each word of `token_table`, which gives [row, word, feature]."""
    layout, tensor = value.origin.layout, value.tensor
    texts = layout.labels.texts if layout else None
    table = texts.token_columns(layout.rows) if layout and texts else {}
    if "text_id" in table:
        raise CaptureError(
            f"'{pool}' gives a row for each word of as_words() only in extract_activations(), "
            "with those words as the whole input.",
            value.layer,
        )
    rows = []
    lengths = table["row"].bincount().tolist() if table else None
    for row, columns in enumerate(columns_of_tokens(pool, value, lengths)):
        words = table["word"][table["row"] == row].long()
        tokens_of: dict[int, list[int]] = {}
        for token, word in enumerate(words.tolist()):
            tokens_of.setdefault(word, []).append(token)
        tokens_of.pop(-1, None)
        kept = [token for tokens in tokens_of.values() for token in tokens[WORD_POOLS[pool]]]
        features = tensor[row, columns][kept]
        words = words[kept].to(tensor.device)
        counts = words.bincount(minlength=1)[:, None]
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, words, features)
        rows.append(
            torch.where(counts > 0, sums / counts, padding_value(features.dtype, features.device))
        )
    return join_rows([row[None] for row in rows])


def _unit_axis(pool: str, axes: Names) -> int:
    """Return the axis that the pool keeps."""
    if pool == "patch_mean" and "channel" in axes:
        return axes.index("channel")
    return 1 if pool in SPATIAL_POOLS else len(axes) - 1


def _is_by_head(pool: str, value: RowValue) -> bool:
    is_attention = value.origin.key.site.is_inside and value.axes[1:2] == ("head",)
    return is_attention and value.tensor.ndim == 4 and pool in (*TOKEN_POOLS, "patch_mean")


def pooled_axes(pool: str, value: RowValue) -> Names:
    """Return the names of the axes that are left after pooling."""
    kept = None if pool == "flatten" else value.axes[_unit_axis(pool, value.axes)]
    return ("row", "head", kept) if _is_by_head(pool, value) else ("row", kept)


def without_padding(pool: str, value: RowValue, tensor: Tensor) -> Tensor:
    """Pool `tensor`, which holds some of the value's rows and has no padding."""
    if pool == "flatten":
        return tensor.flatten(1)
    if pool in SPATIAL_POOLS:
        return SPATIAL_POOLS[pool](tensor, tuple(range(2, tensor.ndim)))
    by_head = _is_by_head(pool, value)
    if pool in TOKEN_POOLS:
        return TOKEN_POOLS[pool](tensor.movedim(2, 1) if by_head else tensor.flatten(1, -2), None)
    for place in value.token_axes[:1]:  # "patch_mean" leaves out class and register tokens
        before, after = max(value.details[place].before, 0), value.details[place].after
        tensor = tensor.narrow(place, before, tensor.shape[place] - before - after)
    if by_head:
        return tensor.mean(2)
    return tensor.movedim(_unit_axis(pool, value.axes), -1).flatten(1, -2).mean(1)


def misfit(pool: str, value: RowValue) -> str | None:
    """Return why the pool is probably not what the user wants for these axes, or None."""
    axes = value.axes
    kept = _unit_axis(pool, axes)
    start = f"'{pool}' of layer '{value.layer}'"
    if pool == "patch_mean":
        tokens = [value.details[place] for place in value.token_axes]
        if any(axis.sequence is not None for axis in tokens) or value.tokens:
            return f"{start} averages the tokens of a text, which has no patches. Use 'token_mean'."
        if not (tokens or set(_SIDES) <= set(axes)):
            return f"{start} may include class tokens, as no axis is known to hold the patches."
    if pool == "flatten" or _is_by_head(pool, value):
        return None
    keeps = f"{start} keeps dimension {position(kept)}"
    if "channel" in axes and axes[kept] != "channel":
        channels = axes.index("channel")
        family = "spatial" if channels == 1 else "token"
        return (
            f"{keeps}, but in {shape_text(value.tensor.shape)} the channels seem to be dimension "
            f"{position(channels)}. To keep those, use '{family}_mean' or '{family}_max'."
        )
    if axes[kept] in TOKEN_AXES:
        if pool not in SPATIAL_POOLS:
            return f"{keeps}, which looks like the tokens. Use a function as `pool`."
        return (
            f"{keeps}, which looks like the tokens. To pool over tokens, use 'token_mean' or "
            "'token_max', or for a picture's patches alone 'patch_mean'."
        )
    return None
