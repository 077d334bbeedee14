"""The predicted class of a classifier with one logit, which may be the negative one."""

import re
from typing import Any

from torch import Tensor

from ...hub.config import class_names, transformers_config
from ...inputs.batch import Batch
from ...modules.models import is_learner
from ...modules.outputs import scores_of
from ...run.targets import Target

_RESHAPES = re.compile(r"\w*(View|queeze|Select|Reshape|Alias|Clone|ToCopy)\w*")


def _is_probability(scores: Tensor) -> bool:
    node = scores.grad_fn
    while node is not None and _RESHAPES.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return type(node).__name__.startswith("Sigmoid")


def _is_regression(model: Any) -> bool:
    if is_learner(model):
        return class_names(model) is None and "BCE" not in type(model.loss_func).__name__
    return getattr(transformers_config(model), "problem_type", None) == "regression"


class Predicted(Target):
    """Without a target, a single logit below zero is turned round."""

    def __init__(self, target: Any, model: Any, rows: int | None) -> None:
        super().__init__(target, model, rows)
        self._may_turn = target is None and not _is_regression(model)
        self._negative: dict[int, bool] = {}

    def per_row(self, output: Any, batch: Batch) -> Tensor:
        scores = super().per_row(output, batch)
        if not (self._may_turn and self.class_count == 1):
            return scores
        negative = scores < (0.5 if _is_probability(scores_of(output)) else 0)
        self._negative.update(zip(batch.rows, negative.tolist(), strict=True))
        return scores.where(~negative, -scores)

    def negative_rows(self) -> list[bool] | None:
        return [self._negative[row] for row in sorted(self._negative)] or None

    def described(self) -> tuple[list[int] | None, list[str] | None]:
        chosen, labels = super().described()
        if (negative := self.negative_rows()) is None:
            return chosen, labels
        known = class_names(self.model) or ["negative class", "positive class"]
        sides = known if len(known) == 2 else [f"not {known[0]}", known[0]]
        return chosen, [sides[not own] for own in negative]
