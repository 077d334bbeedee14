"""Recognising attention that is written out: a softmax whose result multiplies values.

That is known only at the last product. So the steps since each product of two activations are
kept, and are taken again if the queries or keys turn out to be edited.
"""

import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..utils.nested import map_tensors, tensors
from ..utils.tensors import agree, is_weight, laid_out_like
from .attention_parts import AttentionWatchers, HeadLayout, has_values, refuse_chunks
from .names import CASTS, PRODUCTS, RESHAPES, TURNS

_KEEP_WEIGHTS = CASTS | RESHAPES | {"dropout", "masked_fill", "where", "mul", "getitem", "copy"}
_INSTEAD = "take the layers that make those, or its ':pattern'"
_ENDS_SCORES = ("linear", "addmm", "conv1d", "conv2d", "embedding", "layer_norm")


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Product(NamedTuple):
    """Two operands, with the orders of dimensions that make their product `left @ right`."""

    operands: tuple[Tensor, Tensor]
    orders: tuple[list[int], list[int], list[int]] | None = None  # the third is the result's

    def side(self, which: int, tensor: Tensor) -> Tensor:
        """Permute the left operand (0), the right one (1) or the result (2) into that order."""
        return tensor if self.orders is None else tensor.permute(self.orders[which])

    def from_side(self, which: int, tensor: Tensor) -> Tensor:
        """Permute a tensor back from the order that `side` gives to the model's own."""
        return tensor if self.orders is None else tensor.permute(_inverse(self.orders[which]))


def _einsum(equation: str, left: Tensor, right: Tensor) -> Product | None:
    """Read an einsum as a batched matrix product, or return None if it is not one."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    first = inputs.partition(",")[0]
    ellipsis = spare[: max(left.ndim - len(first.replace("...", "")), 0)]
    left_term, _, right_term = inputs.replace("...", ellipsis).partition(",")
    output = output.replace("...", ellipsis)
    batch = [letter for letter in left_term if letter in right_term and letter in output]
    rest = [
        [letter for letter in term if letter not in batch and letter in other_term]
        for term, other_term in ((left_term, output), (left_term, right_term), (right_term, output))
    ]
    rank = len(batch) + 2
    if [len(term) for term in (*rest, left_term, right_term)] != [1, 1, 1, rank, rank]:
        return None
    (row,), (inner,), (column,) = rest
    wanted = ((left_term, row, inner), (right_term, inner, column), (output, row, column))
    orders = [[term.index(letter) for letter in (*batch, *last)] for term, *last in wanted]
    return Product((left, right), (orders[0], orders[1], orders[2]))


def as_product(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    """Return an operation as a `Product` if it multiplies two batches of activations, else None."""
    operands = tensors((args, kwargs)) if name in PRODUCTS else []
    if name == "baddbmm":
        operands = operands[1:]  # the first is added, not multiplied
    if len(operands) != 2 or any(t.ndim < 3 or t.is_nested or is_weight(t) for t in operands):
        return None
    if name == "einsum":
        return _einsum(args[0], *operands) if isinstance(args[0], str) else None
    return Product((operands[0], operands[1]))


@dataclass(eq=False)
class Step:
    """One operation on the way from queries and keys to weights, kept so that it can be rerun."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    parents: dict[int, "Step"] = field(default_factory=dict)  # by the ids of their results
    product: Product | None = None
    is_scaling: bool = False  # it scales what is not yet a score, such as the queries
    softmax: "Step | None" = None  # the softmax whose weights the result still holds
    calls: list[Any] = field(default_factory=list)  # of a softmax: the module calls around it

    def lineage(self) -> list["Step"]:
        """Return this step and those that it comes from, as far back as a product."""
        earlier = [] if self.product else list(self.parents.values())
        return [self, *dict.fromkeys(step for parent in earlier for step in parent.lineage())]

    def with_operands(self, new: dict[int, Tensor]) -> Any:
        """Rerun the operation with some operands replaced, which `new` has by their ids."""
        args, kwargs = map_tensors(lambda t: new.get(id(t), t), (self.args, self.kwargs))
        result = self.function(*args, **kwargs)
        return args[0] if self.name == "setitem" else result

    def again(self, done: dict["Step", Tensor]) -> Tensor:
        """Return the result that this step would have, had the steps in `done` given those."""
        if self not in done:
            new = {key: parent.again(done) for key, parent in self.parents.items()}
            if self.name == "dropout" and self.args[0] is not self.result:  # with the same mask
                mask = (self.result / self.args[0]).nan_to_num().detach()
                done[self] = new[id(self.args[0])] * mask
            else:
                done[self] = self.with_operands(new)
        return done[self]


class AttentionFinder:
    """A tracker that follows scores and weights through the operations of one attention."""

    def __init__(self) -> None:
        self._steps: dict[int, Step] = {}
        self._reshaped: dict[int, tuple[Tensor, tuple[int, ...]]] = {}

    def clear(self) -> None:
        self._steps, self._reshaped = {}, {}

    def shape_before(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape that a tensor was reshaped from, or () if it was not reshaped."""
        return self._reshaped.get(id(tensor), (None, ()))[1]

    def note(self, step: Step) -> None:
        """Keep a step if it may be on the way to attention weights."""
        name, operands = step.name, tensors((step.args, step.kwargs))
        parents = {id(t): self._steps[id(t)] for t in operands if id(t) in self._steps}
        scores = {key: parent for key, parent in parents.items() if not parent.is_scaling}
        step.product = as_product(name, step.args, step.kwargs)
        if step.product is not None:
            step.parents = {key: parent for key, parent in parents.items() if parent.is_scaling}
        elif name == "softmax" or (scores and name not in (*_ENDS_SCORES, *PRODUCTS)):
            weights = (p.softmax for p in scores.values() if p.softmax and name in _KEEP_WEIGHTS)
            step.parents = scores
            step.softmax = step if name == "softmax" else next(weights, None)
        elif name in ("mul", "div") and len(operands) == 1 and operands[0] is not step.result:
            step.is_scaling = True
        else:
            self._steps.pop(id(step.result), None)
            if name in RESHAPES and not step.result.is_nested:
                self._reshaped[id(step.result)] = step.result, tuple(operands[0].shape)
            return
        self._steps[id(step.result)] = step

    def weights_in(self, product: Product) -> Step | None:
        """Return the step that made a product's left operand, if that holds attention weights."""
        step = self._steps.get(id(product.operands[0]))
        if step is None or step.softmax is None:
            return None
        softmax_size = step.softmax.result.shape[_softmax_axis(step.softmax)]
        dropped = softmax_size - product.side(0, step.result).shape[-1]  # 1 for an attention sink
        return step if dropped in (0, 1) else None


def _softmax_axis(step: Step) -> int:
    dim = step.kwargs.get("dim", step.kwargs.get("axis", (*step.args, None)[1]))
    return -1 if dim is None else int(dim) % step.result.ndim - step.result.ndim


def _scores_of(weights: Step, pattern: Tensor) -> Step | None:
    """Return the one product of queries and keys, if the weights come from it in its own order."""
    lineage = weights.lineage()
    products = [step for step in lineage if step.product is not None]
    turned = any(step.name in TURNS for step in lineage)
    if len(products) != 1 or turned or _softmax_axis(weights.softmax or weights) != -1:
        return None
    (scores,) = products
    assert scores.product is not None
    in_order = scores.product.side(2, scores.result).stride() == scores.result.stride()
    fits = scores.result.shape[-2:] == pattern.shape[-2:]
    return scores if in_order and fits and scores.result.numel() == pattern.numel() else None


def _with_queries_and_keys(
    weights: Step, pattern: Tensor, rows: int, watchers: AttentionWatchers
) -> Any:
    """Show the queries and keys to the watchers, and return new weights if they replace either."""
    scores = _scores_of(weights, pattern)
    if scores is None or scores.product is None:
        for part in ("query", "key"):
            watchers.refuse(part, f"its scores are not one product of queries and keys; {_INSTEAD}")
        return None
    product = scores.product
    new = {}  # the operands to replace, by place
    layout = HeadLayout(tuple(scores.result.shape[:-2]), rows)
    for which, part in enumerate(("query", "key")):
        operand = product.operands[which]
        scaling = scores.parents.get(id(operand))  # a scale belongs to the attention
        unscaled = operand if scaling is None else tensors((scaling.args, scaling.kwargs))[0]
        side = product.side(which, unscaled)
        if (replacement := layout.pass_on(watchers, part, side.mT if which else side)) is not None:
            replacement = product.from_side(which, replacement.mT if which else replacement)
            new[which] = (
                replacement
                if scaling is None
                else scaling.with_operands({id(unscaled): replacement})
            )
    if not new:
        return None
    if has_values(pattern):
        repeated = weights.again({scores: _multiplied(scores, {})})
        if not agree(weights.result.detach(), repeated.detach()):
            watchers.refuse(
                ("query", "key")[min(new)],
                f"the steps to its weights cannot be repeated; {_INSTEAD}",
            )
    return weights.again({scores: _multiplied(scores, new)})


def _multiplied(step: Step, new: dict[int, Tensor]) -> Tensor:
    """Rerun a product with the operands in `new`.

    They are given by place, and not by id, since both operands may be one tensor.
    """
    assert step.product is not None
    left, right = (new.get(which, old) for which, old in enumerate(step.product.operands))
    if step.name == "einsum":
        return step.function(step.args[0], left, right)
    if step.name != "baddbmm":
        return step.function(left, right)
    options = {name: value for name, value in step.kwargs.items() if not isinstance(value, Tensor)}
    return tensors((step.args, step.kwargs))[0].baddbmm(left, right, **options)


def by_hand(last: Step, weights: Step, watchers: AttentionWatchers, heads: int | None) -> Tensor:
    """Show the parts of a written-out attention to the watchers, and return its result.

    `last` is the product with the values, as the model has just computed it.
    """
    product = last.product
    assert product is not None
    pattern, value = (
        product.side(which, operand) for which, operand in enumerate(product.operands)
    )
    result = product.side(2, last.result)
    if refuse_chunks(watchers, tuple(result.shape[:-2]), value):
        return last.result
    layout = HeadLayout.of(tuple(result.shape[:-2]), heads, watchers.rows)
    new = {}  # the operands to replace, by place
    if watchers.wants("query") or watchers.wants("key"):
        new_weights = _with_queries_and_keys(weights, pattern, layout.rows, watchers)
        if new_weights is not None:
            new[0], pattern = new_weights, product.side(0, new_weights)
    for which, part, tensor in ((1, "value", value), (0, "pattern", pattern)):
        if (replacement := layout.pass_on(watchers, part, tensor)) is not None:
            new[which] = product.from_side(which, replacement)
    result = product.side(2, _multiplied(last, new)) if new else result
    replacement = layout.pass_on(watchers, "heads", result)
    if replacement is None and not new:
        return last.result
    return laid_out_like(
        last.result, product.from_side(2, result if replacement is None else replacement)
    )
