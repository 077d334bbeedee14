"""`surprisal`: how unexpected each word or token of a text is to a language model."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from ...hub.spans import readable_label
from ...hub.tokenizer import Tokenizer, tokenizer_of
from ...inputs.batch import Batch
from ...inputs.chats import Chats
from ...inputs.choose import source_for
from ...inputs.described import check_name_count, names_of_rows
from ...inputs.text import is_encoder_decoder, made_up_texts
from ...inputs.tokenized import mention_unknown_tokens
from ...inputs.words import Words
from ...inspection.blocks import stack_of
from ...inspection.causality import causality
from ...modules.heads import vocabulary_heads
from ...modules.models import hookable_module, type_name
from ...run.loop import Loop
from ...run.passes import Passes
from ...utils.errors import (
    ArgumentError,
    InputError,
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
from .scored_texts import Listed, ScoredTexts, decoder_texts, scored_texts
from .token_scores import Scoring, TokenScores

_Line = tuple[int, int, str | None, float, float]  # the first fields of `Surprisal`, in nats
_NOTHING = math.nan, math.nan


class Surprisal(NamedTuple):
    """One word or token of a text, as `surprisal` gives it.

    Attributes:
        row: The text's place in the input, from 0.
        position: The word's or token's place in its text, from 0.
        text: The word or the token, or None for a missing word.
        surprisal: Its negative log-probability, in bits by default, or None if nothing predicts it.
            A word's is the sum over its tokens.
        entropy: The entropy of the prediction of its first token, in the same unit, or None.
        name: The text's name, or None if it has none.
    """

    row: int
    position: int
    text: str | None
    surprisal: float | None
    entropy: float | None
    name: str | None


class TextSurprisal(NamedTuple):
    """One whole text, as `surprisal` gives it by text.

    Attributes:
        row: The text's place in the input, from 0.
        text: What was scored: the text, a chat's reply, or a decoder's text.
        surprisal: The sum over its tokens that something predicts, or None if there are none.
        tokens: The number of those tokens.
        name: The text's name, or None if it has none.
    """

    row: int
    text: str
    surprisal: float | None
    tokens: int
    name: str | None


def _is_masked(batch: Batch, tokenizer: Tokenizer, space_after: bool) -> bool:
    """Return whether a language model is masked rather than causal, and refuse any other model."""
    name, passes = type_name(batch.model), Passes(batch)
    head, size = (
        getattr(batch.model, "get_output_embeddings", lambda: None)(),
        tokenizer.backend.vocab_size,
    )
    has_head = head in vocabulary_heads(batch.model) and head.out_features >= size
    if not has_head and (
        stack_of(passes.batch.layout).head is None or vocabulary_size(passes) < size
    ):
        raise ModelError(
            f"{name} predicts no tokens. Load a model that has its language-model head."
        )
    if (is_causal := causality(passes.batch.layout).value) is None:
        raise ModelError(
            f"No dry run could show whether {name} is causal or masked. Check that its outputs are "
            "finite, or state the fact 'causal'; see model_facts()."
        )
    if not is_causal and (space_after or tokenizer.backend.mask_token_id is None):
        lacking = "`space` must be 'before'" if space_after else "it needs a mask token"
        raise ModelError(f"{name} sees the later tokens too, so {lacking}.")
    return not is_causal


def _of_decoder(
    model: Model,
    x: Input,
    scoring: Scoring,
    start_token: bool,
    batch_size: int,
    progress: bool,
    row_names: list[str] | None,
) -> tuple[ScoredTexts, list[TokenScores]]:
    x, texts = decoder_texts(scoring.tokenizer, x)
    if scoring.context or not start_token:
        raise ArgumentError("A decoder always gets its start token, and takes no `context`.")
    source = source_for(model, x, row_names)
    if not source.can_be_split:
        raise InputError("Each sound or picture must have one text.")
    with Loop(source, batch_size) as loop:
        return texts._replace(names=source.names), scoring.of_decoder(loop, texts.texts, progress)


def _one_layer(model: nn.Module, layer: str) -> str:
    addresses = list(select_layers(model, layer))
    if len(addresses) > 1:
        raise ArgumentError("`layer` must be the address of one layer.")
    return str(addresses[0])


def _in_base(nats: float, base: float) -> float | None:
    return None if math.isnan(nats) else nats / math.log(base)


def _by_word(scores: TokenScores) -> list[tuple[float, float]]:
    """Return the sum of each word's surprisals, and the entropy before its first token."""
    return [
        (sum(scores.surprisals[token] for token in tokens), scores.entropies[tokens[0]])
        if tokens
        else _NOTHING
        for tokens in scores.text.tokens_by_word()
    ]


def _word_lines(scored: list[TokenScores], listed: list[Listed] | None) -> Iterator[_Line]:
    by_word = list(map(_by_word, scored))
    if listed is None:
        texts = enumerate(scores.text.words for scores in scored)
        listed = [Listed(row, n, word, n) for row, words in texts for n, word in enumerate(words)]
    for row, place, word, number in listed:
        yield row, place, word, *(_NOTHING if number is None else by_word[row][number])


def _token_lines(scored: list[TokenScores], label: Callable[..., str]) -> Iterator[_Line]:
    for row, (text, surprisals, entropies) in enumerate(scored):
        for place, token in enumerate(text.scored):
            shown = label(text.ids[token], text.text, text.spans[token])
            yield row, place, shown, surprisals[token], entropies[token]


def _total(scores: TokenScores, skips_first: bool) -> tuple[str, float, int]:
    """Return what was scored of a text, the sum of its tokens' surprisals, and their number."""
    text = scores.text
    tokens = [token for token in text.scored if token or text.before or not skips_first]
    total = sum(scores.surprisals[token] for token in tokens) if tokens else math.nan
    is_whole = len(text.scored) == len(text.ids) and bool(text.ids)
    start = text.spans[text.scored[0]][0] if text.scored else len(text.text)
    return text.text if is_whole else text.text[start:], total, len(tokens)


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
    start_token: bool | None = None,
    space: str = "before",
    layer: str | None = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> Table[Surprisal] | Table[TextSurprisal]:
    """Return how unexpected each word, token or text is to a language model.

    A masked model gives pseudo-log-likelihood. A text that is longer than the model's window is
    scored in windows that overlap.

    Args:
        model: A causal or masked language model or an encoder-decoder, with its head.
        x: Texts, whose words are split at spaces; `as_words`; or a list of words for each text. Of
            `as_chat`, the replies are scored, or without any the messages, and never the template.
            Of an encoder-decoder's input, the decoder's text is.
        by: What gets a line: each "word", "token" or "text".
        context: The most tokens that a prediction may see before it, besides the start token; in a
            masked model, on each side. By default that of `as_words`, or as many as fit.
        base: The base of the logarithm: 2 for bits, `math.e` for nats.
        start_token: Whether a causal model gets its start token before each text. Without it,
            nothing predicts the first token. By default it does, unless `as_words` says otherwise.
        space: Which space a word pays for: the one "before" it, which tokenizers attach to it, or
            the one "after" it, which is its own end (Pimentel and Meister, 2024).
        layer: The address of a block whose prediction to read through the logit lens. By default,
            the model's own output is read.
        batch_size: The number of texts, or windows of them, in each forward pass.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, those that `x` carries, if any.

    Returns:
        A table of `Surprisal`, or by text of `TextSurprisal`, in the order of the input. Its
        attribute `scoring` is "causal", "masked" or "decoder". For chats, `scored` is "replies" or
        "messages".

    >>> words = surprisal(gpt2, "I drink my tea with elephants")
    >>> max(words, key=lambda word: word.surprisal).text
    'elephants'
    """
    module = hookable_module(model)
    check_choice(by, "by", ("word", "token", "text"))
    space_after = check_choice(space, "space", ("before", "after")) == "after"
    if isinstance(x, Words):
        context = x.context if context is None else context
        start_token = x.start_token if start_token is None else start_token
    start_token = start_token is None or bool(start_token)
    if isinstance(x, Chats) and not start_token:
        raise ArgumentError(
            "A chat's start token is a part of its template, and cannot be left out."
        )
    context = None if context is None else check_count(context, "context")
    batch_size = check_count(batch_size, "batch_size")
    if not isinstance(base, int | float) or not base > 1:
        raise ArgumentError(f"`base` must be a number above 1, not {base!r}.")
    layer = None if layer is None else _one_layer(module, layer)
    tokenizer, has_decoder = tokenizer_of(module), is_encoder_decoder(module)
    scoring = Scoring(tokenizer, False, context, space_after, layer, by != "text")
    if has_decoder:
        texts, scored = _of_decoder(model, x, scoring, start_token, batch_size, progress, row_names)
    else:
        texts = scored_texts(module, tokenizer, x)
        texts = texts._replace(names=names_of_rows(None, row_names) or texts.names)
        check_name_count(texts.names, len(texts.texts))
        with Loop(made_up_texts(module, tokenizer), batch_size) as loop:
            scoring.masked = _is_masked(loop.source.take(range(2)), tokenizer, space_after)
            is_chat = isinstance(x, Chats)
            if by == "word" and texts.words is None and not (scoring.masked or is_chat):
                _mention_odd_spaces([text.text for text in texts.texts])
            if not (scoring.masked or is_chat):
                texts = texts.started(module, tokenizer, start_token)
            scored = scoring.in_windows(loop, texts.texts, progress)

    mention_unknown_tokens(tokenizer, texts.texts)
    names: Sequence[str | None] = texts.names or [None for _ in scored]
    kind = "decoder" if has_decoder else "masked" if scoring.masked else "causal"
    part = ("replies" if x.has_replies else "messages") if isinstance(x, Chats) else None
    if by == "text":
        totals = enumerate(_total(scores, kind == "causal") for scores in scored)
        lines = (
            TextSurprisal(row, t, _in_base(s, base), n, names[row]) for row, (t, s, n) in totals
        )
        return Table(lines, TextSurprisal, scoring=kind, scored=part)
    label = partial(readable_label, tokenizer, of_output=has_decoder)
    units = _token_lines(scored, label) if by == "token" else _word_lines(scored, texts.words)
    table = Table[Surprisal]([], Surprisal, scoring=kind, scored=part)
    for row, place, text, nats, entropy in units:
        numbers = _in_base(nats, base), _in_base(entropy, base)
        table.append(Surprisal(row, place, text, *numbers, names[row]))
    return table
