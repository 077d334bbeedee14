"""One snapshot: an independent copy of a model, or of its state alone."""

import uuid
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..modules.copies import ModelCopy
from ..modules.layers import named_tensors
from ..modules.models import given_module, unwrap, wrapped_module
from ..utils.errors import ArgumentError, StateError, listing, shape_text
from ..utils.memory import MemoryCounter
from ..utils.private import STATE_VERSIONS, own_modules
from ..utils.rows import widest_float
from ..utils.types import Model

_latest = [datetime.min.replace(tzinfo=timezone.utc)]


def _now() -> datetime:
    """Return a time later than any returned before, as a saved folder is put in order by it."""
    _latest[0] = max(datetime.now(timezone.utc), _latest[0] + timedelta(microseconds=1))
    return _latest[0]


@dataclass(frozen=True, eq=False)
class Entry:
    """A copied model or state dict, with what identifies it in a `Snapshot` and on disk."""

    content: nn.Module | dict[str, Any]
    parameters: list[str]  # the keys of the state that are not buffers
    type: str
    label: str | None
    timestamp: datetime = field(default_factory=_now)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, model: Model, label: str | None) -> "Entry":
        """Copy a model to the CPU. Of a TorchScript module, only the state is copied."""
        if not isinstance(label, str | None):
            raise ArgumentError(f"`label` must be a string, not {type(label).__name__}.")
        module = unwrap(given_module(model))
        if any(is_lazy(p) or p.is_meta for p in module.parameters()):
            raise StateError(
                "A model with lazy, meta or offloaded parameters has no values here to keep."
            )
        if isinstance(module, torch.jit.ScriptModule):
            content: Any = {name: _cpu_copy(value) for name, value in module.state_dict().items()}
        else:
            content = ModelCopy(module, _cpu_copy).model
        return cls(content, list(named_tensors(module)), type(module).__name__, label)

    @property
    def state(self) -> dict[str, Any]:
        return self.content.state_dict() if isinstance(self.content, nn.Module) else self.content

    def restore(self, model: Model) -> None:
        """Load the state into `model`, or raise before any change if it does not fit."""
        module = unwrap(given_module(model))
        saved = self.state
        live = module.state_dict(keep_vars=True)
        keys = _plain_keys(module, list(live))
        if problems := _mismatches(saved, {plain: live[key] for plain, key in keys.items()}):
            raise StateError(
                f"The snapshot does not fit the model, which is unchanged: {'; '.join(problems)}."
            )
        state = type(saved)((key, _fit_for(live[key], saved[plain])) for plain, key in keys.items())
        if hasattr(saved, STATE_VERSIONS):  # without them, layers expect their old keys
            vars(state)[STATE_VERSIONS] = getattr(live, STATE_VERSIONS, None)
        module.load_state_dict(state)


def _fit_for(live: object, saved: object) -> object:
    """Narrow a saved float64 tensor before it is copied to a device that lacks that type."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor) and saved.dtype == torch.float64:
        return saved.to(widest_float(live.device))
    return saved


def _cpu_copy(tensor: Tensor) -> Tensor:
    MemoryCounter.add(tensor)
    with torch.inference_mode(False):
        return tensor.to("cpu", copy=True)


def _plain_keys(model: nn.Module, keys: list[str]) -> dict[str, str]:
    """Return the keys of a state, by their spelling without the prefixes of inner wrappers."""
    plain = dict(zip(keys, keys, strict=True))
    for path, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if wrapped_module(module) is not None:
            wrapped = f"{path}.{next(iter(own_modules(module)))}."
            plain = {
                f"{path}.{name[len(wrapped) :]}" if name.startswith(wrapped) else name: key
                for name, key in plain.items()
            }
    return plain


def _mismatches(saved: dict[str, Any], live: dict[str, Any]) -> list[str]:
    """List, in words, the reasons why a saved state cannot be loaded into a live one."""
    problems = []
    if missing := [name for name in live if name not in saved]:
        problems.append(f"the snapshot lacks {listing(missing)}")
    if extra := [name for name in saved if name not in live]:
        problems.append(f"the model lacks {listing(extra)}")
    first_owner: dict[int, str] = {}
    for name, value in live.items():
        if name not in saved or not isinstance(value, Tensor) or is_lazy(value):
            continue
        tied = first_owner.setdefault(id(value), name)
        if value.is_meta:
            problems.append(f"'{name}' is on the meta device, which holds no values")
        elif value.shape != saved[name].shape:
            shapes = shape_text(saved[name].shape), shape_text(value.shape)
            problems.append(f"'{name}' is {shapes[0]} in the snapshot and {shapes[1]} in the model")
        elif tied != name and not _same(saved[tied], saved[name]):
            problems.append(f"'{name}' is tied to '{tied}' in the model, but not in the snapshot")
    return problems if len(problems) <= 8 else [*problems[:8], f"and {len(problems) - 8} more"]


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
