"""`logit_attribution`: each head's, MLP's and the embedding's direct part in a score.

With the norms' scales held fixed, the score is linear in what is added to the residual stream. So
each of those values is cut off from what made it, and its part is its product with its gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...inputs.batch import Batch
from ...inputs.choose import source_for
from ...inputs.source import Source
from ...inspection.block_parts import parts_in
from ...inspection.blocks import blocks_of, stack_of
from ...inspection.graph import graph_of
from ...modules.blame import hand_on
from ...modules.models import type_name
from ...operations.names import name_of
from ...run.changes import Changes
from ...run.loop import Job, Loop
from ...run.passes import without_cache
from ...run.targets import Target
from ...utils.errors import ArgumentError, ModelError, check_count, listing
from ...utils.memory import BYTES_PER_LINE, check_fits
from ...utils.tensors import agree, widened
from ...values.results import Table
from ...values.selection import select_layers
from ...values.value import LayerTensor

REST = "(rest)"
_SCALES = ("rsqrt", "sqrt", "std", "var", "norm", "linalg_vector_norm")
_BENDS = {"tanh", "gelu", "relu", "silu", "sigmoid", "erf", "softmax", "log_softmax", "exp"}


class Contribution(NamedTuple):
    row: int
    layer: str
    head: int | None
    contribution: float
    part: str  # "embedding", "head", "mlp" or "rest"
    name: str | None


def _norm(centres: bool, x: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any) -> Tensor:
    names = ("weight", "bias", "eps") if centres else ("weight", "eps")
    given, axes = (
        dict(zip(names, args, strict=False)) | kwargs,
        tuple(range(-len(normalized_shape), 0)),
    )
    eps = given.get("eps") or (1e-5 if centres else torch.finfo(x.dtype).eps)
    own = widened(x) - widened(x).mean(axes, keepdim=True) if centres else widened(x)
    own = (own * (own.detach().square().mean(axes, keepdim=True) + eps).rsqrt()).to(x.dtype)
    own = own if given.get("weight") is None else own * given["weight"]
    return own if given.get("bias") is None else own + given["bias"]


class _FixedScales(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in ("layer_norm", "rms_norm"):
            return _norm(name == "layer_norm", *args, **kwargs or {})
        result = hand_on(func, args, kwargs)
        is_root = name == "pow" and isinstance(args[-1], float) and abs(args[-1]) == 0.5
        return result.detach() if name in _SCALES or is_root else result


def _cut_off(value: LayerTensor) -> Tensor:
    return value.tensor.detach()


class _Attribution(Job):
    any_order = True
    keeps_rows = False

    def __init__(self, source: Source, target: Target, max_bytes: float | None) -> None:
        self._source, self._target, self._max_bytes = source, target, max_bytes
        self._parts: dict[str, str] = {}
        self.lines: dict[int, list[Contribution]] = {}

    def _refusal(self, why: str) -> ModelError:
        return ModelError(
            f"The score of {type_name(self._source.model)} is not a sum of direct parts, as {why}. "
            "patch_sweep() measures what a part does in any model."
        )

    def _find_parts(self, batch: Batch) -> None:
        chart = graph_of(batch.layout.few_rows())
        blocks, stack = blocks_of(chart), stack_of(batch.layout)
        if not blocks:
            raise self._refusal("it has no list of blocks")
        if bends := sorted(stack.after_blocks & _BENDS):
            raise self._refusal(f"it applies {listing(bends)} after its last block")
        self._parts = {chart.address(blocks[0], "input"): "embedding"}
        for block, part, layer in parts_in(chart):
            if part in ("heads", "mlp") and any(own in block.lineage for own in blocks):
                self._parts[layer] = part.removesuffix("s")
        self._end = stack.blocks[-1]

    def run(self, batch: Batch) -> None:
        batch = without_cache(batch)
        if not self._parts:
            self._find_parts(batch)
        layers = select_layers(batch.model, [*self._parts, self._end])
        cuts = {at: _cut_off for at in layers if str(at) in self._parts}
        with Changes(layers, keep=True, replace=cuts, grad=True) as changes:
            with _FixedScales():
                output = changes.forward(batch.model, batch)
            scores = self._target.per_row(output, batch)
            changes.backward(scores.sum())
        keys = {call.layer: call.key for call in changes.calls}
        values = [changes.values[keys[layer]].tensor for layer in (*self._parts, self._end)]
        found = [changes.gradients.get(keys[layer]) for layer in (*self._parts, self._end)]
        *slopes, last = (
            g.tensor if g else torch.zeros_like(v) for g, v in zip(found, values, strict=True)
        )
        if not agree(last, slopes[0]):
            raise self._refusal("its blocks do more to the residual stream than add to it")
        columns = []
        for (layer, part), value, slope in zip(self._parts.items(), values, slopes, strict=False):
            product = (widened(value) * slope).cpu().double()
            sums = (
                product.sum((2, 3))
                if part == "head"
                else product.reshape(len(scores), -1).sum(1, True)
            )
            columns += [
                (layer, n if part == "head" else None, own, part) for n, own in enumerate(sums.T)
            ]
        lines = (len(columns) + 1) * (self._source.size or 1)
        check_fits(lines * BYTES_PER_LINE, self._max_bytes, "Choose fewer rows.")
        rest = scores.detach().cpu().double() - sum(column[2] for column in columns)
        for place, row in enumerate(batch.rows):
            name = self._source.names[row] if self._source.names else None
            self.lines[row] = [
                Contribution(row, layer, head, float(own[place]), part, name)
                for layer, head, own, part in (*columns, (REST, None, rest, "rest"))
            ]


def logit_attribution(
    model: Any,
    x: Any,
    target: Any,
    positions: Any = None,
    batch_size: int = 32,
    progress: bool = False,
    row_names: list[str] | None = None,
    *,
    max_bytes: float | None = None,
) -> Table[Contribution]:
    """What the embedding, each head and each MLP add to the target's score, and the biases' rest.

    >>> parts = logit_attribution(gpt2, "Rome is the capital of", versus(" Italy", " Spain"))
    >>> sum(part.contribution for part in parts) > 0
    True
    """
    if callable(target):
        raise ArgumentError("Only logits add up, so `target` must be tokens, or versus() of them.")
    source = source_for(model, x, row_names)
    job = _Attribution(source, Target(target, model, source.size, positions), max_bytes)
    with Loop(source, check_count(batch_size, "batch_size"), grad=True) as loop:
        loop.run(job, progress=progress)
    return Table((line for row in sorted(job.lines) for line in job.lines[row]), Contribution)
