"""`Watcher`: the base of everything that watches or edits a layer."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from ..utils.errors import CaptureError, LayerError, index_origin, listing
from ..utils.private import forward_hooks
from ..values.address import FEATURES, Address, Key, names_of
from ..values.selection import Selection
from . import silence
from .call import Call, Listener
from .hook_tables import Tables
from .tap import Tap, dictionary_on, taps_in

W = TypeVar("W", bound="Watcher")


class Watcher(Listener):
    """The base of hooks, recorders and edits. It owns taps, and can be paused and removed."""

    _kind = "internal"  # as list_hooks() shows it
    _minds_batches = True  # it could tell if rows were put into other batches than the user's
    _reads_padding = False  # it must be able to tell its layers' padding from their tokens
    _reads_elements = False  # it reads other tensors of a nested value than the first
    _step = -1

    def __init__(self) -> None:
        self.paused = False
        self.removed = False
        self._index_origin = index_origin.get()
        self._selection: Selection = {}
        self._taps: list[Tap] = []
        self._causes: Mapping[str, str] = {}  # why some layers are likely to stay silent

    @property
    def layers(self) -> list[str]:
        """Return the addresses of the hooked layers."""
        return [str(address) for address in self._selection]

    def _attach(self, selection: Selection) -> None:
        try:
            for address, module in selection.items():
                if address.part == FEATURES and dictionary_on(module) is None:
                    raise LayerError(
                        f"Layer '{address.path}' has no part '{FEATURES}' until hook_dictionary() "
                        "gives it a dictionary.",
                        address.path,
                    )
                self._taps.append(Tap(self, address, Tables.of(module)))
                self._selection[address] = module
        except BaseException:
            Watcher.remove(self)  # a subclass may not be ready for its own
            raise

    def _begin_parts(self) -> None:
        """Take note that the loop is about to run one of the user's batches in several passes."""

    def _end_parts(self, complete: bool) -> None:
        """Take note that the passes over a batch are over, or unless `complete` that one failed."""

    def _end_generation(self, counts: list[int] | None) -> None:
        """Take note of how many tokens were generated for each row, or by None of a failure."""

    def _is_new_step(self, call: Call) -> bool:
        """Return True once for each batch, however many passes it takes."""
        last, self._step = self._step, call.key.step
        return last != self._step

    def _names(self, keys: Iterable[Key]) -> dict[Key, str]:
        return names_of(keys, self._selection)

    def _unheard(self, keys: Iterable[Key], otherwise: str) -> dict[str, str]:
        """Return a cause for each address that none of the keys belongs to."""
        return silence.unheard(self._selection, keys, self._causes, otherwise)

    def remove(self) -> None:
        """Take the hooks off the model. What was captured stays readable."""
        self.removed = True
        while self._taps:
            self._taps.pop().remove()

    def _detach(self, layers: Collection[str]) -> None:
        for tap in self._taps:
            if tap.layer in layers:
                tap.remove()
        self._taps = [tap for tap in self._taps if tap.layer not in layers]
        self._selection = {a: m for a, m in self._selection.items() if str(a) not in layers}

    def pause(self) -> None:
        """Let passes go by unseen until `resume`."""
        self.paused = True

    def resume(self) -> None:
        """Undo `pause`."""
        self.paused = False

    def reset(self) -> None:
        """Free what was captured."""

    def __enter__(self: W) -> W:
        check_attached(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __del__(self) -> None:
        for tap in vars(self).get("_taps", ()):
            tap.remove()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {listing(self.layers)}, {state_of(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        # Only a watcher that the copied object holds gets here; it taps the copy's own tables.
        blank = object.__new__(type(self))
        vars(blank).update(vars(self), _taps=[])
        blank.reset()
        state = {name: value for name, value in vars(blank).items() if name != "_selection"}
        state["_step"] = -1
        state["_layers"] = {tuple(address): m for address, m in self._selection.items()}
        tapped = (tap.address for tap in self._taps)
        state["_taps"] = [(tuple(a), tuple(Tables.of(self._selection[a]))) for a in tapped]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_causes": {}, **state}, _taps=[])
        layers = vars(self).pop("_layers")
        self._selection = {_unpickled(address): module for address, module in layers.items()}
        self.reset()  # an earlier version may have kept other fields
        self._taps += [Tap(self, _unpickled(a), Tables(*tables)) for a, tables in state["_taps"]]


def _unpickled(address: str | tuple[Any, ...]) -> Address:
    """Rebuild an address from a pickle. Those of version 0.1 have paths alone."""
    return Address(address) if isinstance(address, str) else Address(*address)


def check_attached(hook: object) -> None:
    """Refuse a hook that has been removed."""
    if getattr(hook, "removed", False):
        raise CaptureError(
            "This hook has been removed, so it would do nothing and keep its old values. Make a "
            "new one. To switch one hook on and off, use pause_hooks() and resume_hooks()."
        )


def state_of(hook: Any) -> str:
    if hook.removed:
        return "removed"
    return "paused" if hook.paused else "active"


def watchers_on(module: nn.Module) -> list[tuple[Watcher, Address | None]]:
    """Return the watchers that tap a module, then those that sit in its hook tables themselves."""
    tapping: list[Any] = [(tap.watcher(), tap.address) for _, tap in taps_in(forward_hooks(module))]
    tables = [table for name, table in vars(module).items() if name.endswith("_hooks") and table]
    listed = [(h, None) for table in tables if isinstance(table, dict) for h in table.values()]
    return [(hook, address) for hook, address in (*tapping, *listed) if isinstance(hook, Watcher)]
