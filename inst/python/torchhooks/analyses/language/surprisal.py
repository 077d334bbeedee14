"""`surprisal`: how unexpected each word or token of a text is to a language model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ...hub.tokenizer import Tokenizer, tokenizer_of
from ...inputs.batch import Batch
from ...inputs.described import check_name_count, names_of_rows
from ...inputs.text import is_encoder_decoder, made_up_texts
from ...inspection.causality import causality
from ...modules.models import hookable_module, type_name
from ...run.loop import Loop
from ...run.passes import Passes
from ...utils.errors import (
    ArgumentError,
    ModelError,
    check_choice,
    check_count,
    listing,
    position,
    warn,
)
from ...utils.types import Input, Model
from ...values.results import Table
from ...values.selection import select_layers
from .logits import vocabulary_size
from .token_scores import Scoring
from .windows import Tokenized, texts_and_words


class Surprisal(NamedTuple):
    """One word or token of a text, as `surprisal` gives it.

    Attributes:
        row: The text's place in the input, from 0.
        position: The word's or token's place in its text, from 0.
        text: The word or the token.
        surprisal: Its negative log-probability, in bits by default, or None if nothing predicts it.
            A word's is the sum over its tokens.
        entropy: The entropy of the prediction of its first token, in the same unit, or None.
        name: The text's name, or None if it has none.
    """

    row: int
    position: int
    text: str
    surprisal: float | None
    entropy: float | None
    name: str | None


def _is_masked(batch: Batch, tokenizer: Tokenizer) -> bool:
    """Return whether a language model is masked rather than causal, and refuse any other model."""
    name, passes = type_name(batch.model), Passes(batch)
    if passes.stack.head is None or vocabulary_size(passes) < tokenizer.backend.vocab_size:
        raise ModelError(
            f"{name} predicts no tokens. Load a model that has its language-model head."
        )
    if (is_causal := causality(batch.layout).value) is None:
        raise ModelError(
            f"No dry run could show whether {name} is causal or masked. Check that its outputs are "
            "finite, or state the fact 'causal'; see model_facts()."
        )
    return not is_causal


def _one_layer(model: nn.Module, layer: str) -> str:
    addresses = list(select_layers(model, layer))
    if len(addresses) > 1:
        raise ArgumentError("`layer` must be the address of one layer.")
    return str(addresses[0])


def _by_word(
    text: Tokenized, surprisals: list[float], entropies: list[float]
) -> Iterator[tuple[str, float, float]]:
    """Yield each word with the sum of its tokens' surprisals, and the entropy before its first."""
    tokens_of_word: dict[int, list[int]] = {}
    for token, word in enumerate(text.word_of):
        tokens_of_word.setdefault(word, []).append(token)
    for word, label in enumerate(text.words):
        if tokens := tokens_of_word.get(word):
            yield label, sum(surprisals[token] for token in tokens), entropies[tokens[0]]
        else:
            yield label, math.nan, math.nan


def _in_base(nats: float, base: float) -> float | None:
    return None if math.isnan(nats) else nats / math.log(base)


def _mention_odd_spaces(texts: list[str]) -> None:
    odd = [row for row, text in enumerate(texts) if text.strip() and text != " ".join(text.split())]
    if odd:
        warn(
            "spaces",
            f"Row {listing(map(position, odd), quote='')} has line breaks or extra spaces. They "
            "are tokens, whose surprisal goes to the word beside them. To leave them out, give "
            "each text as a vector of words.",
        )


def surprisal(
    model: Model,
    x: Input,
    by: str = "word",
    context: int | None = None,
    base: float = 2,
    start_token: bool = True,
    space: str = "before",
    layer: str | None = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> Table[Surprisal]:
    """Return how unexpected each word or token of each text is to a language model.

    A masked model gives pseudo-log-likelihood. A text that is longer than the model's window is
    scored in windows that overlap.

    Args:
        model: A causal or masked language model, with its head.
        x: Texts, whose words are split at spaces, or a list of words for each text.
        by: What gets a line: each "word" or each "token".
        context: The most tokens that a prediction may see before it, besides the start token; in a
            masked model, on each side. By default, as many as fit.
        base: The base of the logarithm: 2 for bits, `math.e` for nats.
        start_token: Whether a causal model gets its start token before each text. Without it,
            nothing predicts the first token.
        space: Which space a word pays for: the one "before" it, which tokenizers attach to it, or
            the one "after" it, which is its own end (Pimentel and Meister, 2024).
        layer: The address of a block whose prediction to read through the logit lens. By default,
            the model's own output is read.
        batch_size: The number of texts, or windows of them, in each forward pass.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, those that `x` carries, if any.

    Returns:
        A table of `Surprisal`, in the order of the input. Its attribute `scoring` is "causal" or
        "masked".

    >>> words = surprisal(gpt2, "I drink my tea with elephants")
    >>> max(words, key=lambda word: word.surprisal).text
    'elephants'
    """
    module = hookable_module(model)
    check_choice(by, "by", ("word", "token"))
    space_after = check_choice(space, "space", ("before", "after")) == "after"
    context = None if context is None else check_count(context, "context")
    batch_size = check_count(batch_size, "batch_size")
    if not isinstance(base, int | float) or not base > 1:
        raise ArgumentError(f"`base` must be a number above 1, not {base!r}.")
    layer = None if layer is None else _one_layer(module, layer)
    if is_encoder_decoder(module):
        raise ModelError("Surprisal needs a causal or a masked model, not an encoder-decoder.")
    texts, words, names = texts_and_words(x)
    names = names_of_rows(None, row_names) or names
    check_name_count(names, len(texts))

    tokenizer = tokenizer_of(module)
    with Loop(made_up_texts(module, tokenizer), batch_size) as loop:
        masked = _is_masked(loop.source.take(range(2)), tokenizer)
        if masked and (space_after or tokenizer.backend.mask_token_id is None):
            lacking = "`space` must be 'before'" if space_after else "it needs a mask token"
            raise ModelError(f"{type_name(module)} sees the later tokens too, so {lacking}.")
        if by == "word" and words is None and not masked:
            _mention_odd_spaces(texts)
        scoring = Scoring(tokenizer, masked, context, start_token, space_after, layer)
        scored = list(scoring.score(loop, texts, words, progress))

    table = Table[Surprisal]([], Surprisal, scoring="masked" if masked else "causal")
    for row, (text, *by_token) in enumerate(scored):
        name = names[row] if names else None
        tokens = zip(text.labels, *by_token, strict=True)
        units = tokens if by == "token" else _by_word(text, *by_token)
        for place, (label, nats, entropy) in enumerate(units):
            numbers = _in_base(nats, base), _in_base(entropy, base)
            table.append(Surprisal(row, place, label, *numbers, name))
    return table
