"""`Score`: any `target` as a sum of terms, each of which one pass of the model gives."""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from ..hooks.lifetime import active_edits
from ..hub.tokenizer import tokenizer_if_any
from ..inputs.batch import Batch
from ..inputs.source import Source
from ..inputs.text import is_encoder_decoder
from ..modules.models import as_module
from ..utils.errors import ArgumentError
from ..utils.types import ArrayLike, Model
from ..values.positions import Positions
from ..values.selection import Selection
from .answers import with_decoder_prompt
from .classes import class_indices
from .function_terms import FunctionTerm
from .loop import Job
from .picture_terms import BoxTerm, RegionTerm, is_detector
from .probabilities import AnswerLogProb, DivergenceTerm, log_prob_term
from .targets import Box, Divergence, LogProb, Region, TargetObject, Unit, Versus
from .terms import ClassTerm, ScoredClasses, Term
from .unit_terms import UnitTerm


def _is_classes(target: object) -> bool:
    return not (callable(target) or isinstance(target, TargetObject))


def _has_probabilities(target: object) -> bool:
    if isinstance(target, Versus):
        return _has_probabilities(target.a) or _has_probabilities(target.b)
    return isinstance(target, LogProb | Divergence)


class Score:
    """The number to be explained for each row. Its `terms` each have a sign, 1 or -1.

    Without a target, it is the highest logit. Results that are linear in the score, as gradients
    and changes of it are, can be found for each term and added up.
    """

    def __init__(
        self, target: Any, model: Model, source: Source, positions: ArrayLike | None = None
    ) -> None:
        self.model, self.module, self._source = model, as_module(model), source
        has_decoder = is_encoder_decoder(self.module) and tokenizer_if_any(model) is not None
        self._prompts_decoder = has_decoder and _has_probabilities(target)
        self._opens_a_text = self._prompts_decoder and not self.adapt(source)
        self._positions = None if positions is None else Positions(positions)
        self.terms = list(self._terms(target, 1))
        if positions is not None and all(isinstance(t, FunctionTerm) for _, t in self.terms):
            raise ArgumentError("A `target` that is a function picks its own `positions`.")
        if positions is not None and self._has(BoxTerm, RegionTerm):
            raise ArgumentError("A box or a region has no `positions`.")

    def _terms(self, target: Any, sign: int) -> Iterator[tuple[int, Term]]:
        model, rows, positions = self.model, self._source.size, self._positions
        places = max(map(len, positions.lists)) if positions else 1
        sides = [target.a, target.b] if isinstance(target, Versus) else [target]
        if all(map(_is_classes, sides)):  # two classes need only one pass
            classes = (class_indices(s, model, rows, places) for s in sides if s is not None)
            if positions is None and is_detector(model):
                yield sign, BoxTerm(model, 1, *classes)
            else:
                yield sign, ClassTerm(model, positions, *classes)
        elif isinstance(target, Versus):
            yield from self._terms(target.a, sign)
            yield from self._terms(target.b, -sign)
        elif isinstance(target, LogProb):
            yield (
                sign,
                log_prob_term(target.answer, model, rows, positions, places, self._opens_a_text),
            )
        elif isinstance(target, Divergence):
            yield sign, DivergenceTerm(model, positions)
        elif isinstance(target, Unit):
            yield sign, UnitTerm(model, target, rows, positions)
        elif isinstance(target, Box):
            yield sign, BoxTerm(model, target.n)
        elif isinstance(target, Region):
            yield sign, RegionTerm(model, target, self._source)
        else:
            yield sign, FunctionTerm(model, target)

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(term, kinds) for _, term in self.terms)

    @property
    def has_function(self) -> bool:
        return self._has(FunctionTerm)

    @property
    def is_one_plain_pass(self) -> bool:
        """Return whether the passes are those of the rows as they are, once each."""
        return len(self.terms) == 1 and not self._has(AnswerLogProb)

    @property
    def class_count(self) -> int | None:
        return self.terms[0][1].class_count

    def kind_of(self, row: int) -> Hashable:
        return tuple(term.kind_of(row) for _, term in self.terms)

    def adapt(self, source: Source) -> bool:
        """Let an answer follow a source's texts for the decoder, and return whether it has any."""
        return bool(self._prompts_decoder and source.text and source.text.leave_decoder_open())

    def prepared(self, batch: Batch) -> Batch:
        """Return a batch that an answer can follow."""
        return with_decoder_prompt(batch) if self._prompts_decoder else batch

    def check_has_gradient(self) -> None:
        """Refuse a method that takes its only gradient at the unedited model."""
        edits = active_edits(self.module)
        if self._has(DivergenceTerm) and all(edit._is_dictionary for edit in edits):
            raise ArgumentError(
                "target_kl() is at its lowest for the unedited model, so its gradient there is "
                "zero. Use it under an edit, in an exact sweep, or with integrated gradients or "
                "occlusion."
            )

    @property
    def layers(self) -> Selection:
        """Return the layers inside the model that it reads."""
        return {at: module for _, term in self.terms for at, module in term.layers.items()}

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        """Return the first term's "box", "region" or "read_at" for a settled batch."""
        return self.terms[0][1].marks(batch)

    def described(self, rows: int) -> ScoredClasses:
        """Return what was scored in each of that many rows."""
        if len(self.terms) == 1 and self._has(ClassTerm, BoxTerm, FunctionTerm):
            return self.terms[0][1].described()

        def label(row: int) -> str:
            parts = (f" {'plus' if s > 0 else 'versus'} {t.label_of(row)}" for s, t in self.terms)
            return "".join(parts).removeprefix(" plus ")

        return ScoredClasses(None, list(map(label, range(rows))))


class ScoringJob(Job):
    """The base of jobs that have a `score`."""

    score: Score

    def scored_layers(self) -> Selection:
        return self.score.layers

    def kind_of(self, row: int) -> Hashable:
        return self.score.kind_of(row)

    def prepared(self, batch: Batch) -> Batch:
        return self.score.prepared(batch)
