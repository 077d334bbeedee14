"""The fast path: one backward pass for the batch, then each layer's rule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.layers import distinct, type_name, unwrap, walk
from ..core.nested import first_tensor
from ..core.steering import ValueReads
from ..core.tensors import dense
from ..hooks.call import Call
from ..hooks.conform import tensor_like
from ..hooks.tap import Tap
from ..run.batch import Batch
from ..run.loop import forward
from ..run.losses import Loss
from .backward import OutputGradients
from .rowwise import Parameters, row_losses
from .rules import RULES, as_steps, is_plain_linear, linear_weight_norms

Reasons = dict[str, str]  # why a parameter cannot take this path


class _Use(NamedTuple):
    given: Tensor | None
    version: int
    first_node: int
    last_node: int = -1


class _Uses(OutputGradients):
    """Also notes each call's input, and which autograd nodes it made."""

    _latest: tuple[Call, Mapping[str, Tensor]] | None = None

    def _start(self, call: Call) -> None:
        super()._start(call)
        given = first_tensor(call.inputs)
        version = -1 if given is None else given._version
        call.note = _Use(given, version, torch.autograd._get_sequence_nr())

    def _finish(self, call: Call, output: Any) -> Any:
        call.note = call.note._replace(last_node=torch.autograd._get_sequence_nr())
        return super()._finish(call, output)

    def by_rule(self, call: Call) -> Mapping[str, Tensor]:
        """One rule gives all of a layer's parameters, which are asked for one after another."""
        if self._latest is None or self._latest[0] is not call:
            given, gradient = dense(call.note.given), dense(self.gradients[call])
            self._latest = call, RULES[type(call.module)](call.module, given, gradient)
        return self._latest[1]


def _users(total: Tensor) -> dict[int, list[int]]:
    """For each leaf of the graph, the numbers of the nodes that read it."""
    users = defaultdict(list)
    pending: list[Any] = [total.grad_fn] if total.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        for earlier, _ in node.next_functions:
            if hasattr(earlier, "variable"):
                users[id(earlier.variable)].append(node._sequence_nr())
            elif earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return users


def _may_alter(hook: Any) -> bool:
    tap = getattr(hook, "__self__", None)
    return tap.edits if isinstance(tap, Tap) else True


def _objection(module: nn.Module) -> str | None:
    if type(module) not in RULES or "forward" in vars(module):
        return f"there is no rule for {type_name(module)}"
    if any(map(_may_alter, module._forward_hooks.values())):
        return "another hook may change its output"
    return None


class LayerPath:
    def __init__(self, model: nn.Module, wanted: Parameters) -> None:
        self._model, self._wanted = model, wanted
        names = {id(parameter): name for name, parameter in wanted.items()}
        self._layers: dict[str, nn.Module] = {}
        self._owned: dict[str, dict[str, str]] = {}  # layer: its own names to the full ones
        self.reasons: Reasons = {}
        for layer, module in distinct((n, unwrap(m)) for n, m in walk(model)).items():
            owned = {own: names[id(p)] for own, p in module._parameters.items() if id(p) in names}
            if owned and (objection := _objection(module)):
                self.reasons.update(dict.fromkeys(owned.values(), objection))
            elif owned:
                self._layers[layer], self._owned[layer] = module, owned
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                self.reasons = dict.fromkeys(wanted, f"'{layer}' normalises over the batch")

    def run(self, batch: Batch, loss: Loss, norms: bool) -> Parameters:
        """Gradients or norms of the parameters it can do; `reasons` gains those it cannot."""
        if self.reasons.keys() == self._wanted.keys():
            return {}
        with _Uses(self._layers) as uses:
            inputs = batch.copy()
            with ValueReads() as reads:
                output = forward(self._model, inputs)
            if reads.seen:  # a row alone might take another branch than its batch
                self.reasons = dict.fromkeys(self._wanted, "the model's path depends on its data")
                return {}
            total = row_losses(output, batch, loss)
            users = _users(total)
            uses.backward(total)
        calls = defaultdict(list)
        for call in uses.calls:
            for own, name in self._owned[call.layer].items():
                calls[name].append((call, own))
        rows, results = len(batch.rows), {}
        for name, parameter in self._wanted.items():
            reason = self.reasons.get(name) or _misuse(
                calls[name], users[id(parameter)], uses, rows
            )
            if reason:
                self.reasons[name] = reason
                continue
            reached = [(call, own) for call, own in calls[name] if call in uses.gradients]
            with torch.no_grad():
                if norms and reached and all(is_plain_linear(call.module) for call, _ in reached):
                    results[name] = _linear_norms(reached, uses)
                    continue
                gradients = _summed(reached, uses, parameter, rows)
                results[name] = gradients.reshape(rows, -1).norm(dim=1) if norms else gradients
        return results


def _summed(reached: list[tuple[Call, str]], uses: _Uses, parameter: Tensor, rows: int) -> Tensor:
    parts = [_as_gradient(uses.by_rule(call)[own], parameter) for call, own in reached]
    parts = parts or [parameter.new_zeros(rows, *parameter.shape)]
    return sum(parts[1:], parts[0]).reshape(rows, *parameter.shape)


def _as_gradient(value: Any, parameter: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else tensor_like(value, parameter)


def _misuse(calls: list[tuple[Call, str]], users: list[int], uses: _Uses, rows: int) -> str | None:
    spans = [range(call.note.first_node, call.note.last_node) for call, _ in calls]
    if not all(any(user in span for span in spans) for user in users):
        return "it is also used outside its layer"
    for call, _ in calls:
        given, gradient = call.note.given, uses.gradients.get(call)
        if gradient is None:
            continue
        unbatched = (
            given is not None and given.ndim <= len(getattr(call.module, "kernel_size", ())) + 1
        )
        if given is None or given.shape[:1] != (rows,) or gradient.shape[:1] != (rows,):
            return "its layer's first dimension is not the batch"
        if unbatched and given.is_floating_point():
            return "its layer's first dimension is not the batch"
        if given._version != call.note.version:
            return "its layer's input is overwritten later"
    return None


def _linear_norms(reached: list[tuple[Call, str]], uses: _Uses) -> Tensor:
    def steps(parts: list[Tensor]) -> Tensor:
        joined = [as_steps(dense(part)) for part in parts]
        return joined[0] if len(joined) == 1 else torch.cat(joined, 1)

    gradient = steps([uses.gradients[call] for call, _ in reached])
    if reached[0][1] == "bias":
        return gradient.sum(1).norm(dim=1)
    return linear_weight_norms(steps([call.note.given for call, _ in reached]), gradient)
