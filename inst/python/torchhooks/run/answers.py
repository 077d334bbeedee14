"""Appending an answer's tokens to the rows of a batch, so that one pass scores all of them."""

from dataclasses import replace

import torch
from torch import Tensor

from ..hub.config import start_token
from ..hub.tokenizer import Tokenizer
from ..inputs.batch import Batch
from ..inputs.text import decoder_prompts, is_encoder_decoder
from ..inspection.causality import causality
from ..modules.models import type_name
from ..utils.errors import ArgumentError, InputError, ModelError, position
from ..values.layout import Answer

_DECODER_IDS = "decoder_input_ids"
_COPIED = ("attention_mask", "token_type_ids")  # an answer has these as the row's last token does


def with_decoder_prompt(batch: Batch) -> Batch:
    """Give a decoder that has no text yet the special tokens with which every text begins."""
    inputs = batch.layout.inputs
    given = inputs.get(_DECODER_IDS)
    if given is not None and (given.shape[1] > 1 or (given != start_token(batch.model)).any()):
        return batch
    (prompt,) = decoder_prompts(batch.model, [""], "input_ids" in inputs)
    device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
    ids = torch.tensor([prompt] * len(batch.rows), device=device)
    mask = {name: torch.ones_like(ids) for name in inputs.keys() & {"decoder_attention_mask"}}
    return replace(batch, kwargs=batch.kwargs | {_DECODER_IDS: ids} | mask)


def with_answer(batch: Batch, tokens: list[list[int]], tokenizer: Tokenizer) -> Batch:
    """Put as many `tokens` after the last real one of each row. Any padding moves on."""
    sequences = reversed(batch.layout.sequences.items())
    name, sequence = next(((n, s) for n, s in sequences if s.ids), ((), None))
    if sequence is None or batch.layout.row_dims or sequence.real.shape[1] != sequence.length:
        raise InputError("An answer of several tokens needs texts or token ids as `x`.")
    real, count, width = sequence.real, len(tokens[0]), sequence.length
    has_decoder = is_encoder_decoder(batch.model)
    most = tokenizer.decoder_limit if has_decoder else tokenizer.most
    if width + count > most:
        row = position(batch.rows[int(real.sum(1).argmax())])
        raise InputError(f"With its answer, row {row} has more than the model's {most} tokens.")
    ends = width - real.flip(1).int().argmax(1, keepdim=True)
    columns = torch.arange(width + count, device=real.device)
    order = torch.where(columns < ends + count, columns - ends + width, columns - count)
    order = torch.where(columns < ends, columns, order)
    longer = batch
    for path in sequence.carriers:
        old = batch.argument(path)
        if path == sequence.ids:
            new = old.new_tensor(tokens)
        elif str(path[-1]).endswith(_COPIED):
            new = old.gather(1, ends - 1).expand(-1, count)
        else:
            raise InputError(
                f"An answer cannot be appended to `{path[-1]}`. Leave that out of `x`."
            )
        longer = longer.with_argument(path, torch.cat([old, new], 1).gather(1, order))
    return replace(longer, answer=Answer(name, count))


def check_predicts_next_tokens(batch: Batch) -> None:
    """Refuse a model that would see an answer's tokens while it predicts them."""
    name, is_causal = type_name(batch.model), causality(batch.layout).value
    if is_causal is None:
        raise ModelError(
            f"An answer of several tokens needs a causal model, and no dry run could show whether "
            f"{name} is one. State the fact 'causal'; see model_facts()."
        )
    if not is_causal:
        raise ArgumentError(
            f"{name} sees the later tokens too, so an answer must be one token, which is read at "
            "the mask. surprisal() scores longer ones."
        )
