"""The token at which a score is read by default, when the model gives one for each token."""

from torch import Tensor, nn

from ..hub.config import transformers_config
from ..hub.tokenizer import tokenizer_if_any
from ..inspection.causality import causality, predicting_ids
from ..utils.nested import get_at
from ..values.layout import Layout
from ..values.positions import Positions, Tokens, row_number

_LAST = Positions(-1)


def _is_language_model(model: nn.Module, classes: int | None) -> bool:
    if transformers_config(model) is not None and hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings() is not None  # type: ignore[operator]
    return any(isinstance(m, nn.Embedding) and m.num_embeddings == classes for m in model.modules())


def _mask_id(model: nn.Module) -> int | None:
    """Return the mask token's id, by the tokenizer or config of the model or of one it wraps."""
    for module in model.modules():
        if (config := transformers_config(module)) is not None:
            tokenizer = tokenizer_if_any(module)
            return getattr(tokenizer.backend if tokenizer else config, "mask_token_id", None)
    return None


def _masks(ids: Tensor, real: Tensor | None, mask_id: int | None) -> list[list[int]]:
    """Return each row's positions that hold the mask token."""
    rows = [row if real is None else row[real[place]] for place, row in enumerate(ids)]
    return [[] if mask_id is None else (row == mask_id).nonzero()[:, 0].tolist() for row in rows]


def default_columns(
    layout: Layout, tokens: Tokens, classes: int | None
) -> tuple[list[list[int]], str | None]:
    """Return the column to score in each row, and any reason why that may not be what is wanted.

    It is the row's one mask token if the model is not causal, or else its last real token.
    `classes` is the number of scores for each token, if that is known.
    """
    last = _LAST.columns(tokens, layout, "in the output")
    if int(tokens.real.sum(1).max()) - tokens.before - tokens.after == 1:
        return last, None
    if not _is_language_model(layout.model, classes):
        return last, "The model gives scores for each token, and the last token's are used"
    path, real = predicting_ids(layout) or ((), None)
    is_causal = causality(layout).value if real is not None and layout.is_dense else True
    if is_causal:
        return last, None
    masks = _masks(get_at(layout.inputs, path), real, _mask_id(layout.model))
    columns = [
        [real_columns[tokens.before + row_masks[0]]] if len(row_masks) == 1 else end
        for real_columns, row_masks, end in zip(tokens.columns(), masks, last, strict=True)
    ]
    unclear = [
        row_number(layout, row) for row, row_masks in enumerate(masks) if len(row_masks) != 1
    ]
    if is_causal is None:
        return columns, "It is not known whether the model is causal, so a mask is scored if any"
    if not unclear:
        return columns, None
    return columns, f"Row {unclear[0]} has no mask, or several, so it is scored at its last token"
