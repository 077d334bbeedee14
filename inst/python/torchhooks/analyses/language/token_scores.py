"""The surprisal and entropy of each token of some texts, in nats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...hub.tokenizer import Tokenizer
from ...inputs.batch import Batch
from ...inputs.source import split
from ...inputs.tokenized import Tokenized
from ...inputs.windows import View, causal_views, masked_views, window_source
from ...run.loop import Job, Loop
from ...run.passes import Passes
from ...utils.errors import ArgumentError
from ...utils.interrupts import checkpoint
from ...values.layout import Excerpt, Labels
from .logits import logits_at

_VIEWS_AT_ONCE = 50_000
_LOGITS_IN_CACHE = 1 << 19
_SPACES = ("\u0120", "\u2581", " ")  # as byte-level and SentencePiece vocabularies spell them
# The columns of a text's table. The last two are the surprisal of any token that ends a word, and
# of any that does not begin with a space.
_SURPRISAL, _ENTROPY, _ENDING, _BEGINNING = range(4)


class _Pass(NamedTuple):
    """One view of a text, with the table that its results go into."""

    view: View
    text: Tokenized
    table: Tensor  # the text's, with a line for each token and one for its end


class TokenScores(NamedTuple):
    """A text, with each token's surprisal and entropy, or NaN where that was not read."""

    text: Tokenized
    surprisals: list[float]
    entropies: list[float]


def _empty_table(text: Tokenized) -> Tensor:
    return torch.full((len(text.ids) + 1, 4), math.nan, dtype=torch.float64)


@dataclass
class Scoring(Job):
    """The job that runs views, and writes each predicted token's line into its text's table."""

    any_order = True
    keeps_rows = uses_cache = False

    tokenizer: Tokenizer
    masked: bool
    context: int | None
    space_after: bool
    layer: str | None
    with_entropy: bool

    @cached_property
    def word_starts(self) -> Tensor:
        """Return the ids of the tokens that begin with a space."""
        vocabulary = self.tokenizer.backend.get_vocab()
        starts = [token for text, token in vocabulary.items() if text.startswith(_SPACES)]
        if not starts:
            raise ArgumentError(
                '`space = "after"` needs a tokenizer whose words begin with a space.'
            )
        return torch.tensor(sorted(starts))

    def _views(self, text: Tokenized) -> list[View]:
        """Return the passes that score a text, which read only the tokens that count."""
        window, context = self.tokenizer.limit, self.context
        if self.masked:
            return list(masked_views(text, self.tokenizer.backend.mask_token_id, window, context))
        views = list(causal_views(text, window, context, self.space_after)) if text.ids else []
        if len(text.scored) == len(text.ids):
            return views
        wanted = {*text.scored, *(token + 1 for token in text.scored if self.space_after)}
        views = [view._replace(reads=[r for r in view.reads if r[1] in wanted]) for view in views]
        return [view for view in views if view.reads]

    def _lines(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        log_probs = logits.log_softmax(-1)
        surprisals = -log_probs[range(len(tokens)), tokens]
        if not (self.with_entropy or self.space_after):
            return surprisals[:, None].cpu().double()
        probabilities = log_probs.exp()
        entropy = -torch.linalg.vecdot(
            probabilities, log_probs.clamp(min=torch.finfo(log_probs.dtype).min)
        )
        columns = [surprisals, entropy]
        if self.space_after:
            starts = self.word_starts.to(log_probs.device)
            ending = probabilities[:, starts].sum(1)
            if (end := self.tokenizer.backend.eos_token_id) is not None:
                ending = ending + probabilities[:, end]
            without_space = log_probs.index_fill(1, starts, -math.inf)
            columns += [-ending.log(), -without_space.logsumexp(1)]
        return torch.stack(columns, 1).cpu().double()

    def run(self, batch: Batch) -> None:
        rows, columns, predicted = [], [], []
        for place, row in enumerate(batch.rows):
            for column, token in self._passes[row].view.reads:
                rows.append(place)
                columns.append(column)
                predicted.append((self._passes[row], token))
        layers = None if self.layer is None else [self.layer]
        for _, part, logits in logits_at(Passes(batch), (rows, columns), layers):
            # The line for a text's end predicts no token, so any id will do.
            ids = [
                run.text.ids[min(token, len(run.text.ids) - 1)] for run, token in predicted[part]
            ]
            # A CPU takes a few lines at a time, so that their logits stay in its cache.
            step = max(_LOGITS_IN_CACHE // logits.shape[1], 1) if logits.is_cpu else len(ids)
            slices = zip(logits.split(step), split(ids, step), strict=True)
            lines = torch.cat([self._lines(*pair) for pair in slices])
            for (run, token), line in zip(predicted[part], lines, strict=True):
                run.table[token, : len(line)] = line

    def _scores(self, text: Tokenized, table: Tensor) -> TokenScores:
        surprisals = table[:-1, _SURPRISAL]
        if self.space_after and text.ids:
            surprisals = _with_spaces_after(text, table, self.word_starts)
        return TokenScores(text, surprisals.tolist(), table[:-1, _ENTROPY].tolist())

    def in_windows(self, loop: Loop, texts: list[Tokenized], progress: bool) -> list[TokenScores]:
        """Score texts, in as many passes as their lengths and the model need."""
        starts = (text.before[0] for text in texts if text.ids and text.before)
        start_id = next(starts, self.tokenizer.lone_id)
        start = None if self.masked else (start_id, self.tokenizer.label(start_id))
        tables = list(map(_empty_table, texts))
        self._passes, excerpts = [], []
        for row, (text, table) in enumerate(zip(texts, tables, strict=True)):
            checkpoint()
            length = text.length if self.masked else text.length - len(text.after)
            for view in self._views(text):
                self._passes.append(_Pass(view, text, table))
                excerpts.append(Excerpt(row, view.places, length))
            if excerpts and (len(excerpts) >= _VIEWS_AT_ONCE or row == len(texts) - 1):
                labels = Labels(len(texts), None, None, True, excerpts, start)
                source = window_source(loop.model, [run.view for run in self._passes], labels)
                loop.run(self, source=source, progress=progress)
                self._passes, excerpts = [], []
        return list(map(self._scores, texts, tables))

    def of_decoder(self, loop: Loop, texts: list[Tokenized], progress: bool) -> list[TokenScores]:
        """Score the texts that the loop's source gives to the decoder."""
        self._passes = []
        assert loop.source.text is not None
        for row, text in enumerate(texts):
            # Whisper's decoder is not shifted, but lacks the last token.
            first = len(text.before) - (text.length - loop.source.text.lengths(row)[-1])
            count = len(text.ids) + (self.space_after and bool(text.ids and text.after))
            view = View([], [(first + token, token) for token in range(count)], [])
            self._passes.append(_Pass(view, text, _empty_table(text)))
        if rows := [row for row, text in enumerate(texts) if text.ids]:
            loop.run(self, rows, progress=progress)
        return [self._scores(run.text, run.table) for run in self._passes]


def _with_spaces_after(text: Tokenized, table: Tensor, word_starts: Tensor) -> Tensor:
    """Make a word pay for its own end, and not for the previous word's (Pimentel and Meister)."""
    begins = torch.cat([torch.isin(torch.tensor(text.ids), word_starts), torch.tensor([True])])
    is_scored = torch.zeros_like(begins)
    is_scored[list(text.scored)] = True
    # The text, or each message of a chat, begins a word even without a space.
    opens = is_scored & ~is_scored.roll(1)
    values = table[:-1, _SURPRISAL] - torch.where(begins[:-1], table[:-1, _ENDING], 0)
    values -= torch.where((opens & ~begins)[:-1], table[:-1, _BEGINNING], 0)
    return values + torch.where((begins | ~is_scored)[1:], table[1:, _ENDING], 0)
