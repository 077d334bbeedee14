"""`axes` and `token_table`: what any result says about itself."""

import os
from typing import Any

from ...hooks.reading import result_of
from ...modules.layers import ROOT
from ...store.io import stored_axes, stored_tokens
from ...utils.errors import ArgumentError
from ...utils.nested import map_leaves
from ...values.axes import Names, rows_first
from ...values.results import Table
from ...values.tokens import Token, TokenColumns, as_rows


def rows_first_in(leaf: Any) -> Names | None:
    return rows_first(leaf.ndim) if hasattr(leaf, "ndim") else None


def axes(x: Any) -> dict[str, Any]:
    """The names of each layer's axes, with None where there is no evidence for one.

    >>> axes(extract_activations(resnet, photos, "layer4"))
    {'layer4': ('row', 'channel', 'height', 'width')}

    `x` is a result, hooks, a recorder, or a store's path. A nested value gives nested names.
    """
    if isinstance(x, str | os.PathLike):
        return stored_axes(x)
    result = result_of(x)
    if (known := getattr(result, "axis_names", None)) is not None:
        return dict(known)
    if not (isinstance(result, dict) or hasattr(result, "ndim")):
        raise ArgumentError(f"`x` must be a result or a store's path, not {type(x).__name__}.")
    by_layer = result if isinstance(result, dict) else {ROOT: result}
    return {name: map_leaves(rows_first_in, value) for name, value in by_layer.items()}


def named_token_columns(x: Any) -> tuple[TokenColumns, list[str] | None]:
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


def token_table(x: Any) -> Table[Token]:
    """A row for each token of a result that was made from texts, or of a store.

    >>> found = extract_activations(gpt2, "A cat.", "transformer.h.0")
    >>> [(token.token, token.word) for token in token_table(found)]
    [('A', 0), (' cat', 1), ('.', 1)]
    """
    return Table(as_rows(*named_token_columns(x)), Token)
