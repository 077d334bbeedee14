"""The surprisal and entropy of each token of some texts, in nats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...hooks.ablation import MeanAblation
from ...hooks.lifetime import active_edits
from ...hub.tokenizer import Tokenizer
from ...inputs.batch import Batch
from ...inputs.source import split
from ...inputs.text import IdSource
from ...run.loop import Job, Loop
from ...run.passes import Passes
from ...utils.errors import ArgumentError
from ...utils.interrupts import checkpoint
from ...values.layout import Excerpt, Labels
from .logits import logits_at
from .windows import Tokenized, View, causal_views, masked_views, tokenized

_VIEWS_AT_ONCE = 50_000
_LOGITS_IN_CACHE = 1 << 19
_SPACES = ("\u0120", "\u2581", " ")  # as byte-level and SentencePiece vocabularies spell them
# The columns of a text's table. The last two are the surprisal of any token that ends a word, and
# of any that does not begin with a space.
_SURPRISAL, _ENTROPY, _ENDING, _BEGINNING = range(4)


class _Pass(NamedTuple):
    """One view of a text, with the table that its results go into."""

    view: View
    excerpt: Excerpt
    text: Tokenized
    table: Tensor  # the text's, with a line for each token and one for its end


@dataclass
class Scoring(Job):
    """The job that runs views, and writes each predicted token's line into its text's table."""

    any_order = True
    keeps_rows = False

    tokenizer: Tokenizer
    masked: bool
    context: int | None
    start_token: bool
    space_after: bool
    layer: str | None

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

    def start_of(self, text: Tokenized) -> list[int]:
        return text.before or [self.tokenizer.lone_id]

    def views(self, text: Tokenized) -> tuple[list[View], int]:
        """Return the passes that score a text, and its length with the special tokens."""
        window, context = self.tokenizer.limit, self.context
        if self.masked:
            views = masked_views(text, self.tokenizer.backend.mask_token_id, window, context)
            return list(views), len(text.before + text.ids + text.after)
        start = self.start_of(text) if self.start_token else []
        views = causal_views(text, start, window, context, self.space_after)
        return list(views) if text.ids else [], len(start + text.ids)

    def _lines(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        log_probs = logits.log_softmax(-1)
        probabilities = log_probs.exp()
        entropy = -torch.linalg.vecdot(
            probabilities, log_probs.clamp(min=torch.finfo(log_probs.dtype).min)
        )
        columns = [-log_probs[range(len(tokens)), tokens], entropy]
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

    def _run_views(self, loop: Loop, passes: list[_Pass], rows: int, progress: bool) -> None:
        excerpts = [run.excerpt for run in passes]
        edits = active_edits(loop.model)
        needs_whole_texts = any(e._kind == "patch" or isinstance(e, MeanAblation) for e in edits)
        if needs_whole_texts and len({excerpt.row for excerpt in excerpts}) < len(excerpts):
            raise ArgumentError(
                "A patch or a mean ablation needs one pass for each text, and these take several "
                "passes: the model is masked, there is a `context`, or a text is very long."
            )
        start_id = self.start_of(passes[0].text)[0]
        start = None if self.masked else (start_id, self.tokenizer.label(start_id))
        source = IdSource(loop.model, [run.view.ids for run in passes])
        source.labels = Labels(rows, has_our_padding=True, excerpts=excerpts, start_token=start)
        self._passes = passes
        loop.run(self, source=source, progress=progress)

    def score(
        self, loop: Loop, texts: list[str], words: list[list[str]] | None, progress: bool
    ) -> Iterator[tuple[Tokenized, list[float], list[float]]]:
        """Yield each text with each token's surprisal and entropy, or NaN if it is unpredicted.

        That takes as many passes as the texts' lengths and the model need.
        """
        word_starts = set(self.word_starts.tolist()) if self.space_after else set()
        tables: list[tuple[Tokenized, Tensor]] = []
        waiting: list[_Pass] = []
        for row, string in enumerate(texts):
            checkpoint()
            text = tokenized(self.tokenizer, string, words[row] if words else None)
            table = torch.full((len(text.ids) + 1, 4), math.nan, dtype=torch.float64)
            tables.append((text, table))
            views, length = self.views(text)
            waiting += [
                _Pass(view, Excerpt(row, view.places, length), text, table) for view in views
            ]
            if waiting and (len(waiting) >= _VIEWS_AT_ONCE or row == len(texts) - 1):
                self._run_views(loop, waiting, len(texts), progress)
                waiting = []
        for text, table in tables:
            surprisals = table[:-1, _SURPRISAL]
            if self.space_after and text.ids:
                surprisals = _with_spaces_after(text, table, word_starts)
            yield text, surprisals.tolist(), table[:-1, _ENTROPY].tolist()


def _with_spaces_after(text: Tokenized, table: Tensor, word_starts: set[int]) -> Tensor:
    """Make a word pay for its own end, and not for the previous word's (Pimentel and Meister)."""
    begins = torch.tensor([token in word_starts for token in text.ids] + [True])
    values = table[:-1, _SURPRISAL] - torch.where(begins[:-1], table[:-1, _ENDING], 0)
    values[0] -= 0 if begins[0] else table[0, _BEGINNING]
    return values + torch.where(begins[1:], table[1:, _ENDING], 0)
