"""A language model's logits at some tokens, in slices, as it gives them or through the lens."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..core.errors import ModelError, ShapeError, shape_text
from ..core.models import type_name, unwrap
from ..core.nested import element_path, get_at, set_at
from ..core.tensors import widened
from ..hooks.call import Call
from ..hooks.lifetime import unobserved
from ..run.loop import JobWatcher
from ..values.selection import select_layers
from .passes import Passes, Places

_MOST_NUMBERS = 1 << 25  # in a slice


def vocabulary_size(passes: Passes) -> int:
    model = unwrap(passes.batch.model)
    if passes.stack.head is None:
        raise ModelError(
            f"{type_name(model)} gives no score for each token of a vocabulary. Load a model that "
            "has its language-model head."
        )
    return max(max(p.shape) for p in model.get_submodule(passes.stack.head).parameters())


class _States(JobWatcher):
    """Keeps layers' values in one pass, and in later ones puts one in after the last block."""

    def __init__(self, passes: Passes, layers: list[str]) -> None:
        super().__init__()
        self._passes, self._last = passes, passes.stack.blocks[-1]
        self.kept: dict[str, Tensor] = {}
        self.substitute: Tensor | None = None
        self.before_tail: int | None = None
        self._attach(select_layers(passes.batch.model, [*layers, self._last]))

    def _value(self, call: Call, value: Any) -> Any:
        path = element_path(value, None, call.layer)
        if self.before_tail is None:
            self.kept[call.layer] = get_at(value, path).clone()
            self.before_tail = self._passes.done if call.layer == self._last else None
        elif call.layer == self._last and self.substitute is not None:
            return set_at(value, path, self.substitute.clone())
        return None


def logits_at(
    passes: Passes, places: Places, layers: list[str] | None = None
) -> Iterator[tuple[str | None, slice, Tensor]]:
    """Each is [place, token], for some of the places: the model's own, or else each layer's."""
    step = max(_MOST_NUMBERS // vocabulary_size(passes), 1)
    slices = [slice(start, start + step) for start in range(0, len(places[0]), step)]
    cut = [(places[0][own], places[1][own]) for own in slices]
    if not layers and (len(slices) == 1 or not passes.stack.blocks):
        yield None, slice(0, len(places[0])), widened(passes.run(places)[0])
        return
    if not passes.stack.blocks:
        raise ModelError(f"No list of blocks was found in {type_name(passes.batch.model)}.")
    with _States(passes, layers or []) as states:
        first = passes.run(([0], [0]) if layers else cut[0], keep=True, through=states.forward)
        shape = states.kept[passes.stack.blocks[-1]].shape
        wanted: list[str | None] = [*layers] if layers else [None]
        for layer in wanted:
            states.substitute = None if layer is None else states.kept.get(layer)
            if layer is not None and getattr(states.substitute, "shape", None) != shape:
                raise ShapeError(
                    f"The lens needs a value of the residual stream's shape, {shape_text(shape)}, "
                    f"from before the last block ends. '{layer}' gives none.",
                    layer,
                )
            for own, some in zip(slices, cut, strict=True):
                if layer is not None or own.start:
                    with unobserved(passes.batch.model):
                        first = passes.run(
                            some, skip=states.before_tail or 0, through=states.forward
                        )
                yield layer, own, widened(first[0])
