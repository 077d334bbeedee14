"""The predicted class of a classifier with one logit, which may be the negative one."""

import re

from torch import Tensor

from ...hub.config import class_names, transformers_config
from ...inputs.batch import Batch
from ...modules.models import is_learner
from ...modules.outputs import scores_of
from ...run.targets import Target
from ...utils.types import Model, Nested

_RESHAPES = re.compile(r"\w*(View|queeze|Select|Reshape|Alias|Clone|ToCopy)\w*")


def _is_probability(scores: Tensor) -> bool:
    """Return whether the scores come from a sigmoid, apart from reshaping and copying."""
    node = scores.grad_fn
    while node is not None and _RESHAPES.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith("Sigmoid")


def _is_regression(model: Model) -> bool:
    if is_learner(model):
        return class_names(model) is None and "BCE" not in type(model.loss_func).__name__
    return getattr(transformers_config(model), "problem_type", None) == "regression"


class Predicted(Target):
    """A target that by default is the predicted class, even where there is only one logit.

    Without a target, a single logit below zero is negated, so that the negative class is explained.
    """

    def __init__(self, target: object, model: Model, rows: int | None) -> None:
        super().__init__(target, model, rows)
        self._may_negate = target is None and not _is_regression(model)
        self._negative: dict[int, bool] = {}

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        scores = super().per_row(output, batch)
        if not (self._may_negate and self.class_count == 1):
            return scores
        negative = scores < (0.5 if _is_probability(scores_of(output)) else 0)
        self._negative.update(zip(batch.rows, negative.tolist(), strict=True))
        return scores.where(~negative, -scores)

    def negative_rows(self) -> list[bool] | None:
        """Return whether each row's logit was negated, or None if that does not apply."""
        return [self._negative[row] for row in sorted(self._negative)] or None

    def described(self) -> tuple[list[int] | None, list[str] | None]:
        chosen, labels = super().described()
        if (negative := self.negative_rows()) is None:
            return chosen, labels
        names = class_names(self.model) or ["negative class", "positive class"]
        sides = names if len(names) == 2 else [f"not {names[0]}", names[0]]
        return chosen, [sides[0] if is_negative else sides[1] for is_negative in negative]
