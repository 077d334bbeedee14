"""`surprisal`: how unexpected each word or token of a text is to a language model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...hooks.ablation import MeanAblation
from ...hooks.lifetime import active_edits
from ...hub.tokenizer import Tokenizer, tokenizer_of
from ...inputs.batch import Batch
from ...inputs.described import names_of_rows
from ...inputs.text import IdSource, is_encoder_decoder, made_up_texts
from ...inspection.causality import causality
from ...modules.models import hookable_module, type_name
from ...run.loop import Job, Loop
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
from ...utils.interrupts import checkpoint
from ...values.layout import Excerpt, Labels
from ...values.selection import select_layers
from .logits import logits_at, vocabulary_size
from .windows import Tokenized, View, causal_views, masked_views, texts_and_words, tokenized

_VIEWS_AT_ONCE, _IN_CACHE = 50_000, 1 << 19
_SPACES = ("\u0120", "\u2581", " ")  # as byte-level and SentencePiece vocabularies spell them
_SURPRISAL, _ENTROPY, _ENDING, _BEGINNING = range(4)


class Surprisal(NamedTuple):
    row: int
    position: int
    text: str  # the word or the token
    surprisal: float | None
    entropy: float | None
    name: str | None


class Surprisals(list[Surprisal]):
    """`scoring` is "causal", or "masked" for pseudo-log-likelihood."""

    scoring = "causal"


def _is_masked(batch: Batch, tokenizer: Tokenizer) -> bool:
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


def _check_edits(model: nn.Module, excerpts: list[Excerpt]) -> None:
    whole = (e for e in active_edits(model) if e._kind == "patch" or isinstance(e, MeanAblation))
    if len({excerpt.row for excerpt in excerpts}) < len(excerpts) and any(whole):
        raise ArgumentError(
            "A patch or a mean ablation needs one pass for each text, and these take several "
            "passes: the model is masked, there is a `context`, or a text is very long."
        )


def _word_starts(tokenizer: Tokenizer) -> Tensor:
    vocabulary = tokenizer.backend.get_vocab()
    starts = [token for text, token in vocabulary.items() if text.startswith(_SPACES)]
    if not starts:
        raise ArgumentError('`space = "after"` needs a tokenizer whose words begin with a space.')
    return torch.tensor(sorted(starts))


class _Scoring(Job):
    """Fills a table for each text: a line for each token, and one for its end, in nats."""

    any_order = True
    keeps_rows = False

    def __init__(
        self, views: list[tuple[Tokenized, Tensor, View]], layer: Any, starts: Any, end: Any
    ) -> None:
        self._views, self._layers = views, layer and [layer]
        self._starts, self._end = starts, end

    def _numbers(self, logits: Tensor, tokens: list[int]) -> Tensor:
        """A processor takes a few lines at a time, which then stay in its cache."""
        step = max(_IN_CACHE // logits.shape[1], 1) if logits.is_cpu else len(tokens)
        starts = range(0, len(tokens), step)
        return torch.cat([self._lines(logits[i : i + step], tokens[i : i + step]) for i in starts])

    def _lines(self, logits: Tensor, tokens: list[int]) -> Tensor:
        logs = logits.log_softmax(-1)
        probabilities = logs.exp()
        entropy = -torch.linalg.vecdot(probabilities, logs.clamp(min=torch.finfo(logs.dtype).min))
        numbers = [-logs[range(len(tokens)), tokens], entropy]
        if self._starts is not None:
            spaced = probabilities[:, self._starts.to(logs.device)].sum(1)
            ending = spaced if self._end is None else spaced + probabilities[:, self._end]
            others = logs.index_fill(1, self._starts.to(logs.device), -math.inf)
            numbers += [-ending.log(), -others.logsumexp(1)]
        return torch.stack(numbers, 1).cpu().double()

    def run(self, batch: Batch) -> None:
        reads = [
            (place, column, self._views[row], token)
            for place, row in enumerate(batch.rows)
            for column, token in self._views[row][2].reads
        ]
        places = [read[0] for read in reads], [read[1] for read in reads]
        for _, some, logits in logits_at(Passes(batch), places, self._layers):
            own = reads[some]
            tokens = [text.ids[min(at, len(text.ids) - 1)] for _, _, (text, _, _), at in own]
            for (_, _, view, at), line in zip(own, self._numbers(logits, tokens), strict=True):
                view[1][at, : len(line)] = line


def _with_spaces_after(text: Tokenized, table: Tensor, starts: set[int]) -> Tensor:
    """Pimentel and Meister's: a word pays for ending, and not for the end of the one before."""
    begins = torch.tensor([token in starts for token in text.ids] + [True])
    values = table[:-1, _SURPRISAL] - torch.where(begins[:-1], table[:-1, _ENDING], 0)
    values[0] -= 0 if begins[0] else table[0, _BEGINNING]
    return values + torch.where(begins[1:], table[1:, _ENDING], 0)


def _lines(text: Tokenized, values: list[float], entropies: list[float], by: str) -> Iterator[Any]:
    if by == "token":
        yield from zip(text.labels, values, entropies, strict=True)
        return
    tokens: dict[int, list[int]] = {}
    for token, word in enumerate(text.word_of):
        tokens.setdefault(word, []).append(token)
    for number, label in enumerate(text.words):
        if own := tokens.get(number):
            yield label, sum(values[token] for token in own), entropies[own[0]]
        else:
            yield label, math.nan, math.nan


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
    model: Any,
    x: Any,
    by: str = "word",
    context: int | None = None,
    base: float = 2,
    start_token: bool = True,
    space: str = "before",
    layer: str | None = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
) -> Surprisals:
    """A line for each word or token of each text, in bits. None is for what has no prediction.

    >>> words = surprisal(gpt2, "I drink my tea with elephants")
    >>> max(words, key=lambda word: word.surprisal).text
    'elephants'

    `x` is texts, or a list of words for each. `context` limits how many tokens each prediction
    sees. With `space="after"` a word pays for its own end (Pimentel and Meister, 2024). A masked
    model gives pseudo-log-likelihood, and `layer` reads a block through the logit lens.
    """
    module = hookable_module(model)
    check_choice(by, "by", ("word", "token"))
    is_after = check_choice(space, "space", ("before", "after")) == "after"
    context = None if context is None else check_count(context, "context")
    batch_size = check_count(batch_size, "batch_size")
    if not isinstance(base, int | float) or not base > 1:
        raise ArgumentError(f"`base` must be a number above 1, not {base!r}.")
    if layer is not None and len(chosen := select_layers(module, layer)) > 1:
        raise ArgumentError("`layer` must be the address of one layer.")
    layer = None if layer is None else str(next(iter(chosen)))
    if is_encoder_decoder(module):
        raise ModelError("Surprisal needs a causal or a masked model, not an encoder-decoder.")
    texts, words, names = texts_and_words(x)
    names = names_of_rows(None, row_names) or names
    if names and len(names) != len(texts):
        raise InputError(f"`x` has {len(texts)} rows, but there are {len(names)} names.")
    tokenizer = tokenizer_of(module)
    backend, scored, waiting = tokenizer.backend, [], []
    with Loop(made_up_texts(module, tokenizer), batch_size) as loop:
        is_masked = _is_masked(loop.source.take(range(2)), tokenizer)
        if is_masked and (is_after or backend.mask_token_id is None):
            lacking = "`space` must be 'before'" if is_after else "it needs a mask token"
            raise ModelError(f"{type_name(module)} sees the later tokens too, so {lacking}.")
        starts = _word_starts(tokenizer) if is_after else None
        if by == "word" and words is None and not is_masked:
            _mention_odd_spaces(texts)
        excerpts: list[Excerpt] = []
        for row, own in enumerate(texts):
            checkpoint()
            text = tokenized(tokenizer, own, words[row] if words else None)
            scored.append((text, torch.full((len(text.ids) + 1, 4), math.nan, dtype=torch.float64)))
            start = (text.before or [tokenizer.lone_id]) if start_token else []
            views = list(
                masked_views(text, backend.mask_token_id, tokenizer.limit, context)
                if is_masked
                else causal_views(text, start, tokenizer.limit, context, is_after)
                if text.ids
                else ()
            )
            waiting += [(*scored[-1], view) for view in views]
            excerpts += [Excerpt(row, view.places, views[-1].places[-1] + 1) for view in views]
            if waiting and (len(waiting) >= _VIEWS_AT_ONCE or row == len(texts) - 1):
                _check_edits(module, excerpts)
                source = IdSource(module, [view.ids for *_, view in waiting])
                source.labels = Labels(len(texts), has_our_padding=True, excerpts=excerpts)
                job = _Scoring(waiting, layer, starts, backend.eos_token_id)
                loop.run(job, source=source, progress=progress)
                waiting, excerpts = [], []
    spaced = set() if starts is None else set(starts.tolist())
    found = Surprisals()
    found.scoring = "masked" if is_masked else "causal"
    for row, (text, table) in enumerate(scored):
        values = _with_spaces_after(text, table, spaced) if is_after and text.ids else table[:-1, 0]
        columns = (
            (values / math.log(base)).tolist(),
            (table[:-1, _ENTROPY] / math.log(base)).tolist(),
        )
        for place, (label, *numbers) in enumerate(_lines(text, *columns, by)):
            known, entropy = (None if math.isnan(number) else number for number in numbers)
            found.append(
                Surprisal(row, place, label, known, entropy, names[row] if names else None)
            )
    return found
