"""The targets that users make, as plain descriptions."""

from collections.abc import Callable, Sequence
from typing import Any

from ..utils.errors import ArgumentError, check_count
from ..utils.types import ArrayLike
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


class Unit:
    """A target that is a unit of a layer, as `target_unit` makes it.

    Attributes:
        layer: The layer's address.
        unit: The unit's index: one for all rows, or one for each.
    """

    def __init__(self, layer: str, unit: int | Sequence[int]) -> None:
        self.layer, self.unit = layer, unit

    def __repr__(self) -> str:
        return f"target_unit({self.layer!r}, {self.unit!r})"


class Box:
    """A target that is one of a detector's boxes, as `target_box` makes it.

    Attributes:
        n: The box's rank by confidence, from 1.
    """

    def __init__(self, n: int) -> None:
        self.n = n

    def __repr__(self) -> str:
        return f"target_box({self.n})"


class Region:
    """A target that is a class within a part of a picture, as `target_region` makes it.

    Attributes:
        mask: The pixels that count.
        label: The class: one for all rows, or one for each.
    """

    def __init__(self, mask: ArrayLike, label: Classes) -> None:
        self.mask, self.label = mask, label

    def __repr__(self) -> str:
        return f"target_region(mask, {self.label!r})"


TargetObject = Versus | LogProb | Divergence | Unit | Box | Region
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


def target_unit(layer: str, unit: int | Sequence[int]) -> Unit:
    """Return a `target` that is one unit of a layer inside the model.

    It is the unit's mean over its map or over the row's real tokens. With `positions`, it is its
    value there. The units are the layer's channels, heads or features.

    Args:
        layer: The address of one layer.
        unit: The unit's index, from 0: one for all rows, or one for each.

    >>> torch.allclose(score_rows(model, x, target_unit("0", 2)), model[0](x)[:, 2])
    True
    """
    if not isinstance(layer, str):
        raise ArgumentError("`layer` must be the address of one layer.")
    return Unit(layer, unit)


def target_box(n: int = 1) -> Box:
    """Return a `target` that is the class logit of a detector's `n`-th most confident box.

    The box is chosen by the unedited model on the unaltered input, and then stays that box. That
    needs a detector with fixed queries, such as DETR. For such a model, a class as `target` stands
    for the box that is most confident of that class.

    Args:
        n: The box's rank by confidence, from 1.

    >>> target_box(2)
    target_box(2)
    """
    return Box(check_count(n, "n"))


def target_region(mask: ArrayLike, label: Classes) -> Region:
    """Return a `target` that is a segmenter's mean logit for a class within a mask.

    Args:
        mask: True or false for each pixel, as [height, width] or with one of those for each row.
            Its size is that of the model's output, of its input, or of the photo.
        label: The class, by its label or its index from 0: one for all rows, or one for each.

    >>> top = torch.tensor([[True, True], [False, False]])
    >>> score_rows(nn.Identity(), torch.arange(4.0).view(1, 1, 2, 2), target_region(top, 0))
    tensor([0.5000])
    """
    return Region(mask, label)
