"""`HookCallback`: hooks that last for one fit."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastai.callback.core import Callback
from torch import nn

from ..hooks.hook import Hooks, hook_outputs
from ..modules.layers import distinct, is_container, is_leaf, is_parametrization, walk
from ..modules.models import as_module, is_model
from ..utils.errors import check_count, check_function, counting_from, index_origin, position
from ..values.selection import Selection, as_selection, select_layers


class HookCallback(Callback):
    """Calls `hook(module, input, output)` for each of `modules` during a fit.

    Pass `hook`, or define it in a subclass; without one, outputs are stored in `hooks`. `modules`
    is a list of modules or of layer paths, by default every layer with parameters. With `every`,
    it fires on each such training batch, starting with the first, and on no validation batch.
    """

    hook: Any = None
    hooks: Any = None
    _index_origin = 0  # of its maker, as a fit is not called through this package

    def __init__(
        self,
        modules: Any = None,
        every: int | None = None,
        remove_end: bool = True,
        is_forward: bool = True,
        detach: bool = True,
        cpu: bool = True,
        include_paramless: bool = False,
        hook: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.modules, self._index_origin = modules, index_origin.get()
        self.every = None if every is None else check_count(every, "every")
        self.remove_end, self.is_forward = remove_end, is_forward
        self.detach, self.cpu, self.include_paramless = detach, cpu, include_paramless
        if hook is not None:
            check_function(hook, "hook")
            self.hook = hook

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learn":  # which a Learner sets as it takes on a callback, or lets it go
            _unguard(vars(self).get("learn"), self)
            _guard(value)
        super().__setattr__(name, value)

    def _chosen_layers(self) -> Selection:
        model, modules = as_module(self.learn), self.modules
        if modules is None:
            layers = distinct(walk(model)).items()
            return as_selection({n: m for n, m in layers if self._is_default(n, m)})
        if is_model(modules):
            modules = list(select_layers(modules).values())
        if isinstance(modules, Mapping):
            return select_layers(modules)
        listed = list(modules) if isinstance(modules, Iterable) else [modules]
        if isinstance(modules, str) or all(isinstance(item, str) for item in listed):
            return select_layers(model, modules)
        paths = {id(module): name for name, module in distinct(walk(model)).items()}
        chosen = select_layers({str(position(place)): m for place, m in enumerate(listed)})
        return as_selection({paths.get(id(m), a.path): m for a, m in chosen.items()})

    def _is_default(self, name: str, module: nn.Module) -> bool:
        unused = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        if unused or is_container(module) or is_parametrization(name):
            return False
        if is_leaf(module):
            return self.include_paramless or next(module.parameters(), None) is not None
        return next(module.parameters(recurse=False), None) is not None

    def _new_hooks(self) -> Any:
        layers = self._chosen_layers()
        if self.hook is None:
            return hook_outputs(layers, self.detach, self.cpu, grad=not self.is_forward)
        return Hooks(layers, self.hook, self.is_forward, self.detach, self.cpu)

    def remove(self) -> None:
        """Take the hooks off the model. What they captured stays readable."""
        if self.hooks is not None:
            self.hooks.remove()

    def before_fit(self) -> None:
        self.remove()
        with counting_from(self._index_origin):
            self.hooks = self._new_hooks()
        if self.every is not None:
            self.hooks.pause()

    def before_batch(self) -> None:
        if self.every is not None and self.training and self.train_iter % self.every == 0:
            self.hooks.resume()

    def after_batch(self) -> None:
        if self.every is not None:
            self.hooks.pause()

    def after_fit(self) -> None:
        if self.remove_end:
            self.remove()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _guard(state.get("learn"))  # a Learner that version 0.1 exported has no guard

    def __getstate__(self) -> dict[str, Any]:
        """An exported Learner carries no hooks, activations or functions that cannot be pickled."""
        state = dict(super().__getstate__(), hooks=None)
        if not getattr(self.hook, "pickles", True):
            del state["hook"]
        return state


class _Unhooking:
    """One Learner's way to run an event. fastai sends none when a fit fails, so this cleans up."""

    def __init__(self, learn: Any) -> None:
        self._learn = learn

    def __call__(self, run: Any, event_type: str, *args: Any, **kwargs: Any) -> Any:
        learn = self._learn
        try:
            return type(learn)._with_events(learn, run, event_type, *args, **kwargs)
        except BaseException:
            for callback in _hook_callbacks(learn) if event_type == "fit" else ():
                callback.remove()
            raise


def _hook_callbacks(learn: Any) -> list[HookCallback]:
    return [callback for callback in learn.cbs if isinstance(callback, HookCallback)]


def _guard(learn: Any) -> None:
    if learn is not None:
        vars(learn).setdefault("_with_events", _Unhooking(learn))


def _unguard(learn: Any, leaving: HookCallback) -> None:
    guarded = learn is not None and isinstance(vars(learn).get("_with_events"), _Unhooking)
    if guarded and all(callback is leaving for callback in _hook_callbacks(learn)):
        del vars(learn)["_with_events"]
