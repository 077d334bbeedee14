"""Whether whole numbers are ids or measurements. The first layer that they reach can tell."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..inspection.dry_run import attempt
from ..modules.blame import hand_on
from ..modules.copies import ModelCopy
from ..modules.models import Placement
from ..utils.nested import map_tensors, tensors

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LOOKUPS = ("embedding", "embedding_bag")


class _Follower(TorchFunctionMode):
    """Follows integers through a pass, and hands them on as floats where only those will do."""

    def __init__(self, followed: list[Tensor], floating: torch.dtype) -> None:
        super().__init__()
        self.ids: set[int] = set()  # the places, among those followed, that were looked up
        self.measurements: set[int] = set()
        self._floating = floating
        self._sources: Any = WeakIdKeyDictionary({t: {place} for place, t in enumerate(followed)})

    def _sources_of(self, given: Any) -> set[int]:
        return {place for tensor in tensors(given) for place in self._sources.get(tensor, ())}

    def as_floats(self, given: Any) -> Any:
        self.measurements |= self._sources_of(given)
        return map_tensors(lambda t: t.to(self._floating) if t in self._sources else t, given)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        sources = self._sources_of(given)
        if getattr(func, "__name__", "") in _LOOKUPS:
            self.ids |= self._sources_of(args[:1])
            return hand_on(func, *given)
        try:
            result = hand_on(func, *given)
        except RuntimeError:
            if not sources:
                raise
            given = self.as_floats(given)
            return hand_on(func, *given)
        for tensor in tensors(result) if sources else ():
            if tensor.dtype == torch.int64:
                self._sources[tensor] = sources
        return result


def measurements(model: nn.Module, inputs: Any, undecided: list[Tensor]) -> set[int]:
    """The places, in `undecided`, of those integer tensors of `inputs` that must be floats."""
    floating = Placement(model).dtype or torch.get_default_dtype()

    def run(copy: ModelCopy) -> set[int]:
        (args, kwargs), followed = copy.given((inputs, undecided))
        follower = _Follower(followed, floating)
        with ExitStack() as stack:
            # These check their input's type before any operation does.
            for module in (m for m in copy.model.modules() if isinstance(m, nn.RNNBase)):
                hook = module.register_forward_pre_hook(lambda _, a: follower.as_floats(a))
                stack.enter_context(hook)
            followers.append(follower)
            # An id that is out of range is for the real run to report.
            with follower, suppress(IndexError):
                copy.call(args, kwargs)
        return follower.measurements

    followers: list[_Follower] = []
    if (found := attempt(model, run)) is not None:
        return found
    return followers[-1].measurements | (set(range(len(undecided))) - followers[-1].ids)
