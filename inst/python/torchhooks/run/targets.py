"""The targets that users make: `versus`, `target_log_prob` and `target_kl`."""

from collections.abc import Callable
from typing import Any

from ..utils.errors import ArgumentError
from .classes import Classes


class Versus:
    """A target that is the score of `a` less that of `b`, as `versus` makes it.

    Attributes:
        a: The target whose score is taken.
        b: The target whose score is subtracted.
    """

    def __init__(self, a: "Target", b: "Target") -> None:
        self.a, self.b = a, b

    def __repr__(self) -> str:
        return f"versus({self.a!r}, {self.b!r})"


class LogProb:
    """A target that is the log-probability of an answer, as `target_log_prob` makes it.

    Attributes:
        answer: The class, token or text: one for all rows, or one for each.
    """

    def __init__(self, answer: Classes) -> None:
        self.answer = answer

    def __repr__(self) -> str:
        return f"target_log_prob({self.answer!r})"


class Divergence:
    """A target that is the divergence from the unedited model, as `target_kl` makes it."""

    def __repr__(self) -> str:
        return "target_kl()"


TargetObject = Versus | LogProb | Divergence
Target = Classes | TargetObject | Callable[..., Any]


def versus(a: Target, b: Target) -> Versus:
    """Return a `target` that is the score of `a` less that of `b`.

    Args:
        a: Any target, such as a class or a token, by its text or its index from 0: one for all
            rows, or one for each.
        b: The target to compare it with.

    >>> slopes = layer_gradients(model, x, "2", target=versus(0, 2))
    >>> slopes["2"][0].tolist()
    [1.0, 0.0, -1.0]
    """
    if a is None or b is None:
        raise ArgumentError("versus() compares two targets, such as classes or tokens.")
    return Versus(a, b)


def target_log_prob(answer: Classes) -> LogProb:
    """Return a `target` that is the natural logarithm of an answer's probability.

    A text is tokenized alone and appended to the row, so begin it with a space if one is to come
    first. It may have any number of tokens, or just one for a masked model. An encoder-decoder's
    answer is its decoder's text, or continues that.

    Edits apply to the answer's tokens too, but `positions` count the row's own, and a patch is for
    those alone. Results by token are also for the row's own.

    Args:
        answer: A class by its label or its index from 0, a token by its id, or a text: one for all
            rows, or one for each.

    >>> scores = score_rows(gpt2, ["I live in"] * 2, target_log_prob([" New York", " New Pork"]))
    >>> bool(scores[0] > scores[1])
    True
    """
    if answer is None or callable(answer) or isinstance(answer, TargetObject):
        raise ArgumentError("`answer` must be classes, tokens or texts.")
    return LogProb(answer)


def target_kl() -> Divergence:
    """Return a `target` that is how far the prediction has moved from the unedited model's.

    It is the Kullback-Leibler divergence KL(unedited || this), in nats. The unedited prediction is
    that for `x` without any of this package's edits. It stays fixed, also for a sweep's `source`
    and for an attribution's altered inputs.

    >>> with hook_ablate(model, "1", units=[0, 1, 2, 3]):
    ...     bool(score_rows(model, x, target_kl()).sum() > 0)
    True
    """
    return Divergence()
