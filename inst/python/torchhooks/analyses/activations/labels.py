"""`axes` and `token_table`, which read the labels of any result."""

import os
from typing import Any

from ...hooks.reading import result_of
from ...modules.layers import ROOT
from ...store.io import stored_axes, stored_tokens
from ...utils.errors import ArgumentError
from ...utils.nested import map_leaves
from ...values.axes import Names, rows_first
from ...values.results import Table
from ...values.tokens import MarkedToken, Token, TokenColumns, token_lines


def rows_first_in(leaf: Any) -> Names | None:
    """Return the axis names of an array that says nothing of them, or None for any other leaf."""
    return rows_first(leaf.ndim) if hasattr(leaf, "ndim") else None


def axes(x: object) -> dict[str, Any]:
    """Return the names of each layer's axes, with None where there is no evidence for one.

    Args:
        x: A result, hooks, a `Recorder`, or a store's path.

    Returns:
        A tuple of names for each layer. A nested value gives nested names.

    >>> axes(extract_activations(resnet, photos, "layer4"))
    {'layer4': ('row', 'channel', 'height', 'width')}
    """
    if isinstance(x, str | os.PathLike):
        return stored_axes(x)
    result = result_of(x)
    if (axis_names := getattr(result, "axis_names", None)) is not None:
        return dict(axis_names)
    if not (isinstance(result, dict) or hasattr(result, "ndim")):
        raise ArgumentError(f"`x` must be a result or a store's path, not {type(x).__name__}.")
    by_layer = result if isinstance(result, dict) else {ROOT: result}
    return {name: map_leaves(rows_first_in, value) for name, value in by_layer.items()}


def named_token_columns(x: object) -> tuple[TokenColumns, list[str] | None]:
    """Return the token columns of a result or a store, and the names of its rows."""
    if isinstance(x, str | os.PathLike):
        columns, names = stored_tokens(x)
    else:
        result = result_of(x)
        columns, names = (getattr(result, name, None) for name in ("token_columns", "row_names"))
    if columns is None:
        raise ArgumentError(
            "`x` holds no tokens. Only what was made from texts does, and not if it was stored "
            "with torchhooks 0.1."
        )
    return columns, names


def token_table(x: object) -> Table[Token | MarkedToken]:
    """Return a table with a line for each token of a result that was made from texts.

    Args:
        x: A result, hooks, a `Recorder`, or a store's path.

    Returns:
        A table of `Token`, or for `as_words` and `as_chat` of `MarkedToken`.

    >>> found = extract_activations(gpt2, "A cat.", "transformer.h.0")
    >>> [(token.token, token.word) for token in token_table(found)]
    [('A', 0), (' cat', 1), ('.', 1)]
    """
    lines = token_lines(*named_token_columns(x))
    return Table(lines, type(lines[0]) if lines else Token)
