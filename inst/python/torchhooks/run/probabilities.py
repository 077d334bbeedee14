"""The terms of a score that read the output as probabilities: of an answer, or as a whole."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..hooks.lifetime import unobserved
from ..hub.config import class_names, transformers_config
from ..hub.tokenizer import tokenizer_if_any
from ..inputs.batch import Batch
from ..modules.models import as_module, type_name, unwrap
from ..utils.errors import ArgumentError, ModelError
from ..utils.rows import widest_float
from ..utils.tensors import as_vector, widened
from ..utils.types import ArrayLike, Model
from ..values.layout import Layout
from ..values.positions import Positions, Tokens
from .answers import check_predicts_next_tokens, with_answer
from .classes import answer_tokens, class_indices
from .passes import Passes
from .terms import ClassTerm, LogitTerm, ScoredClasses

_NO_DISTRIBUTION = ("regression", "multi_label_classification")


class _ProbabilityTerm(LogitTerm):
    """The base of terms that need the output to be a distribution over classes or tokens."""

    _are_probabilities: bool | None = None  # rather than logits, as the first output has shown

    def _check_distribution(self, logits: Tensor) -> None:
        module = as_module(self.model)
        config = transformers_config(module)
        problem = getattr(config, "problem_type", None)
        is_bare = config is not None and getattr(unwrap(module), "base_model", None) is unwrap(
            module
        )
        if is_bare and logits.shape[1] == getattr(config, "hidden_size", None):
            raise ModelError(
                f"{type_name(module)} predicts no tokens or classes. Load a model that has a head."
            )
        if logits.shape[1] == 1 or problem in _NO_DISTRIBUTION or not logits.is_floating_point():
            raise ModelError(
                f"The output of {type_name(module)} is no distribution over several classes. Give "
                "`target` as a class, for its own score, or as a function."
            )
        if self._are_probabilities is None:
            sums = widened(logits.detach()).sum(1)
            tolerance = max(1e-5, 2 * torch.finfo(logits.dtype).eps)
            self._are_probabilities = bool(logits.min() >= 0 and (sums - 1).abs().max() < tolerance)
            if self._are_probabilities:
                self._warn_once(
                    "probabilities",
                    "The model's scores add up to 1, so they are taken for probabilities, and not "
                    "for logits.",
                )

    def _log_probs(self, logits: Tensor) -> Tensor:
        if self._are_probabilities:  # a zero would make every gradient NaN
            return logits.clamp(min=torch.finfo(logits.dtype).tiny).log()
        return logits.log_softmax(1)


class ClassLogProb(_ProbabilityTerm, ClassTerm):
    """The log-probability of a class, or of one token."""

    def _wanted(self, logits: Tensor, places: list[int], batch: Batch) -> Tensor:
        self._check_distribution(logits)
        return super()._wanted(logits, places, batch)

    def _at_places(self, logits: Tensor, wanted: Tensor) -> Tensor:
        return super()._at_places(self._log_probs(widened(logits)), wanted)

    def label_of(self, row: int) -> str:
        return f"log p({super().label_of(row).partition(', ')[0]})"

    def described(self) -> ScoredClasses:
        return ScoredClasses(
            super().described().classes, list(map(self.label_of, sorted(self._chosen)))
        )


class AnswerLogProb(_ProbabilityTerm):
    """The log-probability of a text that continues each row. All but its last token are run."""

    def __init__(self, model: Model, texts: list[str], answers: list[list[int]]) -> None:
        super().__init__(model, None)
        self._texts, self._answers = texts, answers
        self._is_checked = False

    def _answer(self, row: int) -> list[int]:
        return self._answers[row % len(self._answers)]

    def kind_of(self, row: int) -> Hashable:
        return len(self._answer(row))

    def continued(self, batch: Batch) -> Batch:
        tokens, tokenizer = [self._answer(r)[:-1] for r in batch.rows], tokenizer_if_any(self.model)
        if len(set(map(len, tokens))) > 1:
            raise ArgumentError("The rows of one pass need answers of equally many tokens.")
        return with_answer(batch, tokens, tokenizer) if tokens[0] and tokenizer else batch

    def begin(self, batch: Batch) -> Batch:
        batch = self.continued(batch)
        if batch.answer and not self._is_checked:
            check_predicts_next_tokens(batch)
            self._is_checked = True
        return batch

    def _columns(self, layout: Layout, tokens: Tokens, classes: int | None) -> list[list[int]]:
        if layout.answer is None:
            return super()._columns(layout, tokens, classes)
        whole = tokens._replace(appended=0).given_columns()
        return [columns[-layout.answer.length - 1 :] for columns in whole]

    def _wanted(self, logits: Tensor, places: list[int], batch: Batch) -> Tensor:
        self._check_distribution(logits)
        tokens = torch.tensor([token for row in batch.rows for token in self._answer(row)])
        if len(tokens) != len(places) or tokens.max() >= logits.shape[1]:
            raise ModelError(
                f"{type_name(batch.model)} predicts no tokens. Load a model that has its "
                "language-model head."
            )
        return tokens[:, None]

    def _at_places(self, logits: Tensor, wanted: Tensor) -> Tensor:
        return self._log_probs(widened(logits)).gather(1, wanted)[:, 0]

    def label_of(self, row: int) -> str:
        return f"log p({self._texts[row % len(self._texts)]})"


def log_prob_term(
    answer: ArrayLike,
    model: Model,
    rows: int | None,
    positions: Positions | None,
    places: int,
    opens: bool,
) -> LogitTerm:
    """Return the term for `target_log_prob`, which depends on whether an answer has more tokens.

    With `opens`, the answer is the beginning of a decoder's text.
    """
    is_nested = isinstance(answer, list | tuple) and any(
        isinstance(a, list | tuple) for a in answer
    )
    texts = [] if is_nested else as_vector(answer).tolist()
    if texts and all(isinstance(text, str) for text in texts) and class_names(model) is None:
        ids = {text: answer_tokens(text, model, opens) for text in dict.fromkeys(texts)}
        if max(map(len, ids.values())) == 1:
            answer = [ids[text][0] for text in texts]
        elif positions is not None:
            raise ArgumentError(
                "An answer of several tokens ends its row, so it has no `positions`."
            )
        elif len(texts) not in (1, rows):
            raise ArgumentError(f"`target` has {len(texts)} answers for {rows} rows.")
        else:
            return AnswerLogProb(model, texts, [ids[text] for text in texts])
    return ClassLogProb(model, positions, class_indices(answer, model, rows, places))


class DivergenceTerm(_ProbabilityTerm):
    """The divergence from what the unedited model predicts for the user's own rows."""

    def begin(self, batch: Batch) -> Batch:
        with unobserved(batch.model, edits_too=True), torch.no_grad():
            logits = self._logits_for(Passes(batch))[0]
        self._check_distribution(logits)
        self._reference = self._log_probs(logits.to(widest_float(logits.device)))
        return batch

    def _wanted(self, logits: Tensor, places: list[int], batch: Batch) -> Tensor:
        return torch.arange(len(places))

    def _at_places(self, logits: Tensor, wanted: Tensor) -> Tensor:
        # A small divergence is a sum of differences, which single precision would drown.
        reference = self._reference[wanted]
        differences = reference - self._log_probs(logits.to(reference.dtype))
        terms = reference.exp() * differences.where(reference > -torch.inf, 0)
        return terms.sum(1).to(torch.promote_types(logits.dtype, torch.float32))

    def label_of(self, row: int) -> str:
        return "KL divergence"
