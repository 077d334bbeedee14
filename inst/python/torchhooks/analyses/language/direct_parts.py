"""`logit_attribution`: each head's, MLP's and the embedding's direct part in a score.

With the norms' scales held fixed, the score is linear in what is added to the residual stream. So
each of those values is cut off from what made it, and its part is its product with its gradient.

If the gradient at the first block's input is not that at the last block's output, the blocks do
more than add, and the model is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...inputs.batch import Batch, without_cache
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.blocks import blocks_of, parts_in, stack_of
from ...inspection.facts import remembered
from ...inspection.graph import outline_of
from ...inspection.wiring import block_number
from ...modules.blame import hand_on
from ...modules.layers import ROOT
from ...modules.models import type_name
from ...operations.names import name_of
from ...run.changes import Changes
from ...run.classes import Classes
from ...run.loop import Job, Loop
from ...run.passes import Passes
from ...run.score import Score
from ...run.targets import Versus
from ...run.terms import ClassTerm, Term
from ...utils.errors import ArgumentError, ModelError, check_count, listing
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.tensors import agree, widened
from ...utils.types import ArrayLike, Input, Model
from ...values.address import Address, parse
from ...values.layout import Layout
from ...values.results import Table
from ...values.selection import select_layers

REST = "(rest)"
_SCALES = ("rsqrt", "sqrt", "std", "var", "norm", "linalg_vector_norm")
_NONLINEAR = {"tanh", "gelu", "relu", "silu", "sigmoid", "erf", "softmax", "log_softmax", "exp"}


class Contribution(NamedTuple):
    """One part's direct share in a row's score, as `logit_attribution` gives it.

    Attributes:
        row: The row's place in the input, from 0.
        layer: The part's address, or "(rest)".
        head: The head's number from 0, or None for any other part.
        contribution: What the part adds to the score.
        part: "embedding", "head", "mlp", or "rest" for what is left of the score, which comes from
            the biases.
        name: The row's name, or None if it has none.
    """

    row: int
    layer: str
    head: int | None
    contribution: float
    part: str
    name: str | None


def _norm_with_fixed_scale(
    centres: bool, x: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any
) -> Tensor:
    """Compute `layer_norm` if `centres`, or else `rms_norm`, with no gradient through the scale."""
    names = ("weight", "bias", "eps") if centres else ("weight", "eps")
    options = dict(zip(names, args, strict=False)) | kwargs
    axes = tuple(range(-len(normalized_shape), 0))
    eps = options.get("eps") or (1e-5 if centres else torch.finfo(x.dtype).eps)
    result = widened(x) - widened(x).mean(axes, keepdim=True) if centres else widened(x)
    scale = (result.detach().square().mean(axes, keepdim=True) + eps).rsqrt()
    result = (result * scale).to(x.dtype)
    result = result if options.get("weight") is None else result * options["weight"]
    return result if options.get("bias") is None else result + options["bias"]


class _FixedScales(TorchFunctionMode):
    """A mode in which the scale of every norm is a constant for gradients."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        if name in ("layer_norm", "rms_norm"):
            return _norm_with_fixed_scale(name == "layer_norm", *args, **kwargs or {})
        result = hand_on(func, args, kwargs)
        is_root = name == "pow" and isinstance(args[-1], float) and abs(args[-1]) == 0.5
        return result.detach() if name in _SCALES or is_root else result


class _WithFixedScales(Passes):
    def _forward(self, batch: Batch, changes: Changes | None) -> Any:
        with _FixedScales():
            return super()._forward(batch, changes)


@remembered()
def _parts_of(layout: Layout) -> dict[str, str]:
    """Return "embedding", "head" or "mlp" for each address that adds to the residual stream."""
    graph = outline_of(layout)
    blocks = blocks_of(graph)
    parts = {graph.address(block, "input"): "embedding" for block in blocks[:1]}
    for block, part, layer in parts_in(graph):
        if part in ("heads", "mlp") and any(listed in block.lineage for listed in blocks):
            parts[layer] = part.removesuffix("s")
    return parts


class _Attribution(Job):
    """The job that splits each row's score into contributions, which it collects in `lines`."""

    any_order = True
    keeps_rows = uses_cache = False
    addresses = (Address(ROOT, "heads"),)  # it reads inside every attention

    def __init__(self, source: Source, target: Term, max_bytes: float | None) -> None:
        self._source, self._target, self._max_bytes = source, target, max_bytes
        self._parts: dict[str, str] = {}
        self.lines: dict[int, list[Contribution]] = {}
        self.blocks: dict[str, int | None] = {}

    def _refusal(self, why: str) -> ModelError:
        return ModelError(
            f"The score of {type_name(self._source.model)} is not a sum of direct parts, as {why}. "
            "patch_sweep() measures what a part does in any model."
        )

    def _find_parts(self, batch: Batch) -> None:
        stack = stack_of(batch.layout)
        self._parts = _parts_of(batch.layout) or {}
        if not self._parts:
            raise self._refusal("it has no list of blocks")
        if nonlinear := sorted(stack.after_blocks & _NONLINEAR):
            raise self._refusal(f"it applies {listing(nonlinear)} after its last block")
        inner = list(self._parts)[1:]
        self.blocks = {layer: block_number(batch.layout, parse(layer).path) for layer in inner}
        self._end = stack.blocks[-1]

    def prepared(self, batch: Batch) -> Batch:
        return without_cache(batch)

    def run(self, batch: Batch) -> None:
        if not self._parts:
            self._find_parts(batch)
        layers = select_layers(batch.model, [*self._parts, self._end])
        cuts = {at: lambda value: value.tensor.detach() for at in layers if str(at) in self._parts}
        with Changes(layers, keep=True, replace=cuts, grad=True) as changes:
            scores = self._target.first_scores(_WithFixedScales(batch), changes=changes)
            changes.backward(scores.sum())
        keys = {call.layer: call.key for call in changes.calls}
        values = [changes.values[keys[layer]].tensor for layer in (*self._parts, self._end)]
        recorded = [changes.gradients.get(keys[layer]) for layer in (*self._parts, self._end)]
        *gradients, end_gradient = (
            gradient.tensor if gradient else torch.zeros_like(value)
            for gradient, value in zip(recorded, values, strict=True)
        )
        if not agree(end_gradient, gradients[0]):
            raise self._refusal("its blocks do more to the residual stream than add to it")
        columns: list[tuple[str, int | None, Tensor, str]] = []
        for index, (layer, part) in enumerate(self._parts.items()):
            product = (widened(values[index]) * gradients[index]).cpu().double()
            if part == "head":
                by_head = product.sum((2, 3)).T
                columns += [(layer, head, shares, part) for head, shares in enumerate(by_head)]
            else:
                columns.append((layer, None, product.reshape(len(scores), -1).sum(1), part))
        lines = (len(columns) + 1) * (self._source.size or 1)
        check_fits(lines * BYTES_PER_LINE, self._max_bytes, "Choose fewer rows.")
        rest = scores.detach().cpu().double() - sum(column[2] for column in columns)
        for place, row in enumerate(batch.rows):
            name = self._source.names[row] if self._source.names else None
            self.lines[row] = [
                Contribution(row, layer, head, float(shares[place]), part, name)
                for layer, head, shares, part in (*columns, (REST, None, rest, "rest"))
            ]


def logit_attribution(
    model: Model,
    x: Input,
    target: Classes | Versus | None,
    positions: ArrayLike | None = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
    *,
    max_bytes: float | None = None,
) -> Table[Contribution]:
    """Split the target's score into what the embedding, each head and each MLP add directly.

    Each norm's scale is held at its value in the pass. What a part does by way of later layers is
    left out; `patch_sweep` measures that. A model whose score is no such sum is refused.

    Args:
        model: A language model, with its head.
        x: Texts or token ids.
        target: A token by its text, such as " Paris" with its space, or by its id: one for all
            rows, or one for each. Or `versus` of two such.
        positions: Where the score is read, among each row's real tokens from 0, or back from -1.
            One list serves all rows, and a list of lists has one for each row. By default, the last
            token.
        batch_size: The number of rows in each forward pass.
        progress: Whether to show a progress bar.
        row_names: A name for each row. By default, those that `x` carries, if any.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.

    Returns:
        A table of `Contribution`. The part "rest" holds the biases, so that each row's
        contributions add up to its score. Its attribute `blocks` has each layer's block, from 0.

    >>> parts = logit_attribution(gpt2, "Rome is the capital of", versus(" Italy", " Spain"))
    >>> sum(part.contribution for part in parts) > 0
    True
    """
    source = source_for(model, x, row_names)
    (_, term), *others = Score(target, model, source, positions).terms
    if others or type(term) is not ClassTerm:
        raise ArgumentError("Only logits add up, so `target` must be tokens, or versus() of them.")
    job = _Attribution(source, term, max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job, progress=progress)
    lines = (line for row in sorted(job.lines) for line in job.lines[row])
    return Table(lines, Contribution, blocks=job.blocks)
