"""The base of jobs that take the gradients of a target at some layers."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..hooks import silence
from ..hooks.lifetime import unobserved
from ..inputs.batch import Batch
from ..inspection.infer_axes import infer_axes
from ..utils.errors import CaptureError
from ..utils.types import Element
from ..values.address import Key, names_of
from ..values.answers import without_answer
from ..values.selection import Selection
from ..values.value import Value
from .changes import Changes
from .score import Score, ScoringJob
from .terms import Term

_NO_PATH = "the target does not depend on it through differentiable operations"


class Explained(NamedTuple):
    """The target's gradient at one call of a layer."""

    gradient: Value
    value: Tensor | None  # if the job keeps it
    packing: PackedSequence | None  # of which the tensor is the data


def _differentiable(tensor: Tensor) -> Tensor:
    """Return a copy of a floating-point input that requires gradients.

    On a frozen model, a graph from the input on spares the layers a copy of their own.
    """
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    return tensor.detach().requires_grad_().clone()


def _at_own_tokens(gradient: Value) -> Value:
    """Leave out the gradient at any answer's tokens, also where those took the padding's place."""
    own = without_answer(gradient)
    if own is gradient or own.is_shared or (real := own.real()) is None:
        return own
    return infer_axes(own.with_tensor(own.tensor.where(real, 0)))


def _added(gradient: Value, other: Value) -> Value:
    if gradient.tensor.shape != other.tensor.shape:
        raise CaptureError(
            f"Layer '{gradient.layer}' has another shape for each side of versus(), so their "
            "gradients cannot be subtracted. Take each side by itself.",
            gradient.layer,
        )
    return infer_axes(gradient.with_tensor(gradient.tensor + other.tensor))


class TargetGradients(ScoringJob):
    """The base of jobs that work on the gradients of a target."""

    keeps_values = False

    def __init__(self, layers: Selection, score: Score, element: Element = None) -> None:
        score.check_has_gradient()
        self.layers, self.score, self._element = layers, score, element
        self.reads_elements = element is not None
        self.reads, self.addresses = [*layers.values(), score.module], list(layers)
        self._called: dict[Key, bool] = {}  # whether a gradient has reached it

    def explain(self, batch: Batch) -> Iterator[Explained]:
        """Yield the gradient at each call that the target depends on."""
        sums: dict[Key, Explained] = {}
        with nullcontext() if self.score.is_one_plain_pass else unobserved(batch.model):
            for sign, term in self.score.terms:
                for key, explained in self._of_term(sign, term, batch):
                    if key in sums:
                        total = _added(explained.gradient, sums[key].gradient)
                        explained = explained._replace(gradient=total)
                    sums[key] = explained
        yield from sums.values()

    def _of_term(self, sign: int, term: Term, batch: Batch) -> Iterator[tuple[Key, Explained]]:
        batch = term.begin(batch if self.score.is_one_plain_pass else batch.copy())
        batch = batch.mapped(_differentiable)
        with Changes(self.layers, self.keeps_values, grad=True, element=self._element) as changes:
            changes.backward(sign * term.total_in(batch, changes))
        for key in (call.key for call in sorted(changes.calls, key=lambda call: call.order)):
            self._called[key] = self._called.get(key, False) or key in changes.gradients
            if key in changes.gradients:
                value = changes.values[key] if self.keeps_values else None
                if value is not None and batch.answer:
                    value = without_answer(infer_axes(value))
                gradient = _at_own_tokens(infer_axes(changes.gradients[key]))
                tensor = None if value is None else value.tensor
                yield key, Explained(gradient, tensor, changes.packings.get(key))

    def names(self) -> dict[Key, str]:
        return names_of(self._called, self.layers)

    def report_silent(self) -> None:
        causes = silence.structural_causes(None, self.layers)
        silent = silence.unheard(self.layers, self._called, causes, silence.SKIPPED)
        silent |= {name: _NO_PATH for key, name in self.names().items() if not self._called[key]}
        silence.report_silent(silent, fatal=not any(self._called.values()))
